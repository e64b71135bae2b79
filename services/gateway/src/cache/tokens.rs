//! A turn's tokens: a prompt that it shares with the memory, and what the turn has added.

use std::{ops::Range, sync::Arc};

use hearth_kvstore::Token;

use super::memory::Rendered;

#[derive(Clone)]
pub struct Tokens {
    pub(super) rendered: Arc<Rendered>,
    /// The opening that the client gave the reply, and then the reply so far.
    pub added: Vec<Token>,
}

impl Tokens {
    pub fn len(&self) -> usize {
        self.rendered.prompt.tokens.len() + self.added.len()
    }

    pub fn copy(&self, range: Range<usize>) -> Vec<Token> {
        let prompt = &self.rendered.prompt.tokens;
        let shared = range.start.min(prompt.len())..range.end.min(prompt.len());
        let added = range.start - shared.start..range.end - shared.end;
        [&prompt[shared], &self.added[added]].concat()
    }

    pub fn copy_from(&self, start: usize) -> Vec<Token> {
        self.copy(start..self.len())
    }
}
