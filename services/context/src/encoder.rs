//! Turns a template's output into ids: the tokenizer's own, except that escaped text stays text.
//!
//! A prompt is encoded in parts, and a SentencePiece tokenizer puts a space before each. That space
//! is kept only where the whole text would have it.

use tokenizers::piece_normalizers::PrependScheme;
use tokenizers::pipeline::PieceNormalizer;
use tokenizers::{EncodeOptions, Tokenizer};

use crate::escape::{Controls, MARK, unescape};
use crate::vocabulary::is_byte_level;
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

/// What comes just before a part of a prompt.
#[derive(Clone, Copy)]
enum After {
    Nothing,
    Control,
    Text,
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

    /// Appends the ids of `text`, which a template wrote from escaped messages. Any `ids` so far
    /// end in a reply.
    ///
    /// No token spans a control token, so the stretches between them can be encoded apart. Only those
    /// with an escape are, which leaves the tokenizer's rules for white space around control tokens
    /// in force everywhere else.
    pub fn encode(&self, text: &str, ids: &mut Vec<Token>) -> tokenizers::Result<()> {
        let mut after = match self.controls.find(text).next() {
            _ if ids.is_empty() => After::Nothing,
            Some(control) if control.start == 0 => After::Control,
            _ => After::Text,
        };
        let mut done = 0;
        let mut stretch_start = 0;
        for control in self.controls.find(text).chain(std::iter::once(text.len()..text.len())) {
            let stretch = &text[stretch_start..control.start];
            if stretch.contains(MARK) {
                if stretch_start > 0 {
                    let plain = &text[done..stretch_start];
                    ids.extend(self.part(plain, after, Spellings::AsControlTokens)?);
                    after = After::Control;
                }
                ids.extend(self.part(&unescape(stretch), after, Spellings::AsText)?);
                (done, after) = (control.start, After::Control);
            }
            stretch_start = control.end;
        }
        ids.extend(self.part(&text[done..], after, Spellings::AsControlTokens)?);
        Ok(())
    }

    fn part(
        &self,
        text: &str,
        after: After,
        spellings: Spellings,
    ) -> tokenizers::Result<Vec<Token>> {
        if self.adds_stray_space(after) {
            // The mark takes the space, and is cut off with it: no vocabulary joins it to anything.
            let lead = self.tokenize(&MARK.to_string(), spellings)?;
            let led = self.tokenize(&format!("{MARK}{text}"), spellings)?;
            if let Some(ids) = led.strip_prefix(lead.as_slice()) {
                return Ok(ids.to_vec());
            }
        }
        self.tokenize(text, spellings)
    }

    /// Whether a part that is encoded alone may get a space that it has not in the whole text.
    fn adds_stray_space(&self, after: After) -> bool {
        match after {
            After::Nothing => false,
            After::Control => matches!(
                self.tokenizer.get_piece_normalizer(),
                Some(PieceNormalizer::Metaspace(rule)) if rule.prepend() == PrependScheme::First
            ),
            After::Text => !is_byte_level(&self.tokenizer),
        }
    }

    fn tokenize(&self, text: &str, spellings: Spellings) -> tokenizers::Result<Vec<Token>> {
        let options = EncodeOptions::no_specials()
            .without_truncation()
            .with_encode_special_tokens(spellings == Spellings::AsText);
        // Unlike `encode`, this stays on the calling thread and off the engine's cores.
        let mut tokens = Vec::new();
        self.tokenizer.encode_into(text, &options, &mut tokens)?;
        Ok(tokens.into_iter().map(Token::from).collect())
    }
}
