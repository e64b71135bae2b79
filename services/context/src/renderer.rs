//! Turns a conversation into a prompt.
//!
//! The ids equal those of transformers' `apply_chat_template`, with two exceptions. A message's text
//! never becomes a control token. And a reply keeps the ids that the model wrote, which are often
//! not the ones that its text would be given.
//!
//! `tokenizer.json` is the authority, as it is for `PreTrainedTokenizerFast`.

use std::sync::Arc;

use crate::encoder::Encoder;
use crate::splice::{self, Splice};
use crate::template::Template;
use crate::vocabulary::Vocabulary;
use crate::{LoadError, Message, ModelFiles, ReplyDecoder, Role, Token};

/// Why a conversation has no prompt. Sending it again will not help.
#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    /// There is nothing to answer.
    #[error("a conversation needs at least one message")]
    Empty,
    /// The template raised an exception, for instance over the order of the roles.
    #[error("the model's chat template refused the conversation: {0}")]
    Template(minijinja::Error),
    /// The tokenizer failed.
    #[error("the model's tokenizer refused the conversation: {0}")]
    Tokenizer(tokenizers::Error),
}

/// A model's template and tokenizer.
pub struct Renderer {
    template: Template,
    encoder: Encoder,
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Vec<Token>,
}

impl Renderer {
    /// Compiles the template and builds the tokenizer.
    pub fn new(files: &ModelFiles) -> Result<Self, LoadError> {
        let settings = files.settings()?;
        let template = Template::new(&settings.template, &settings.named_tokens)?;
        let tokenizer = tokenizers::from_str(&files.tokenizer_json)
            .map_err(|error| LoadError::file("tokenizer.json", error))?;

        let mut stop_tokens = settings.eos_ids;
        let eos_spelling = settings.named_tokens.get("eos_token");
        stop_tokens.extend(eos_spelling.and_then(|spelling| tokenizer.token_to_id(spelling)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        if stop_tokens.is_empty() {
            return Err(LoadError::NoStopToken);
        }

        let vocabulary = Arc::new(Vocabulary::new(&tokenizer));
        Ok(Self { template, encoder: Encoder::new(tokenizer)?, vocabulary, stop_tokens })
    }

    /// The prompt for the reply that follows `messages`.
    pub fn render(&self, messages: &[Message]) -> Result<Vec<Token>, RenderError> {
        if messages.is_empty() {
            return Err(RenderError::Empty);
        }
        let escaped: Vec<(Role, String)> = messages
            .iter()
            .map(|message| (message.role, self.encoder.escape(&message.text)))
            .collect();
        let prompt = self.template.render(&escaped).map_err(RenderError::Template)?;

        let mut ids = Vec::new();
        let mut done = 0;
        for Splice { message, range } in self.splices(messages, &escaped, &prompt) {
            let before = &prompt[done..range.start];
            self.encoder.encode(before, &mut ids).map_err(RenderError::Tokenizer)?;
            ids.extend(messages[message].generated.iter().flatten());
            done = range.end;
        }
        self.encoder.encode(&prompt[done..], &mut ids).map_err(RenderError::Tokenizer)?;
        Ok(ids)
    }

    /// The tokens with which the model ends its turn.
    pub fn stop_tokens(&self) -> &[Token] {
        &self.stop_tokens
    }

    /// What `token` spells, which may be part of a character. Empty for an unknown id.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        self.vocabulary.spelling(token)
    }

    /// A decoder for one reply, which ends just before the first of `stop_strings`.
    pub fn reply(&self, stop_strings: Vec<String>) -> ReplyDecoder {
        ReplyDecoder::new(Arc::clone(&self.vocabulary), stop_strings)
    }

    fn splices(
        &self,
        messages: &[Message],
        escaped: &[(Role, String)],
        prompt: &str,
    ) -> Vec<Splice> {
        let spliced: Vec<bool> = messages.iter().map(|message| self.has_own_ids(message)).collect();
        if !spliced.contains(&true) {
            return Vec::new();
        }
        let mut outlined = escaped.to_vec();
        for (index, (_, text)) in outlined.iter_mut().enumerate() {
            if spliced[index] {
                *text = splice::placeholder(index);
            }
        }
        // A template that takes the real text but not a placeholder costs a miss, not the turn.
        let Ok(outline) = self.template.render(&outlined) else {
            return Vec::new();
        };
        splice::locate(prompt, &outline, |index| {
            spliced.get(index)?.then(|| escaped[index].1.as_str())
        })
    }

    fn has_own_ids(&self, message: &Message) -> bool {
        message.generated.as_ref().is_some_and(|ids| {
            message.role == Role::Assistant
                && !ids.is_empty()
                && self.vocabulary.decode(ids) == message.text
        })
    }
}
