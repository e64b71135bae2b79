//! Turns a template's output into ids: the tokenizer's own, except that escaped text stays text.

use tokenizers::{EncodeOptions, Tokenizer};

use crate::escape::{Controls, MARK, unescape};
use crate::{LoadError, Token};

pub(crate) struct Encoder {
    tokenizer: Tokenizer,
    controls: Controls,
}

#[derive(Clone, Copy, PartialEq)]
enum Spellings {
    AsControlTokens,
    AsText,
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer) -> Result<Self, LoadError> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let spellings = added.filter(|(_, token)| token.special).map(|(_, token)| token.content);
        let controls = Controls::new(spellings.collect())
            .map_err(|error| LoadError::file("tokenizer.json", error))?;
        Ok(Self { tokenizer, controls })
    }

    /// Prepares a message's text for the template.
    pub fn escape(&self, text: &str) -> String {
        self.controls.escape(text)
    }

    /// Appends the ids of `text`, which a template wrote from escaped messages.
    ///
    /// No token spans a control token, so the stretches between them can be encoded apart. Only those
    /// with an escape are, which leaves the tokenizer's rules for white space around control tokens
    /// in force everywhere else.
    pub fn encode(&self, text: &str, ids: &mut Vec<Token>) -> tokenizers::Result<()> {
        let mut done = 0;
        let mut stretch_start = 0;
        for control in self.controls.find(text).chain(std::iter::once(text.len()..text.len())) {
            let stretch = &text[stretch_start..control.start];
            if stretch.contains(MARK) {
                self.tokenize(&text[done..stretch_start], Spellings::AsControlTokens, ids)?;
                self.tokenize(&unescape(stretch), Spellings::AsText, ids)?;
                done = control.start;
            }
            stretch_start = control.end;
        }
        self.tokenize(&text[done..], Spellings::AsControlTokens, ids)
    }

    fn tokenize(
        &self,
        text: &str,
        spellings: Spellings,
        ids: &mut Vec<Token>,
    ) -> tokenizers::Result<()> {
        let options = EncodeOptions::no_specials()
            .without_truncation()
            .with_encode_special_tokens(spellings == Spellings::AsText);
        // Unlike `encode`, this stays on the calling thread and off the engine's cores.
        let mut tokens = Vec::new();
        self.tokenizer.encode_into(text, &options, &mut tokens)?;
        ids.extend(tokens.into_iter().map(Token::from));
        Ok(())
    }
}
