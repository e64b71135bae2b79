//! Takes a sequence's KV from another chain, as far as its splice says and that chain is at hand.
//!
//! The source is only read, and is pinned only meanwhile. Once any of it is missing, the rest of the
//! prompt is computed.

use hearth_kvstore::{BLOCK_TOKENS, Stretch};

use super::Active;
use crate::{
    batch::{Carry, Span},
    runner::{Runner, StepError},
    store::Store,
};

impl<S: Store> Active<S> {
    /// How many of the pending tokens come before any that can be carried.
    pub fn computable(&self) -> usize {
        let until = self.next_stretch().map(|stretch| stretch.to - self.computed());
        until.filter(|&tokens| tokens > 0).unwrap_or(self.pending())
    }

    /// Carries the stretches that the sequence has come to.
    pub fn splice(&mut self, store: &S, runner: &mut impl Runner) -> Result<(), StepError> {
        while let Some(stretch) = self.next_stretch().filter(|next| next.to == self.computed()) {
            let Some(splice) = self.sequence.splice.take() else { break };
            let Stretch { from, to, tokens } = stretch;
            let blocks = from / BLOCK_TOKENS..(from + tokens).div_ceil(BLOCK_TOKENS);
            let held = store.pin_leading(&splice.source()[blocks]);
            let (held_tokens, offset) = (held.len() * BLOCK_TOKENS, from % BLOCK_TOKENS);
            let count = tokens.min(held_tokens.saturating_sub(offset));
            if count == 0 || self.make_room(store, count).is_err() {
                break;
            }

            let mut source = Span { start: held_tokens, ..Span::default() };
            S::lend(&held, &mut [], &mut source);
            let (target, distance) = (self.lend(count, 0).0, from.cast_signed() - to.cast_signed());
            match runner.carry(&mut Carry { source, from: offset, distance, target }) {
                Err(StepError::OutOfMemory) => break,
                carried => carried?,
            }
            self.pass(count, Some(S::TIER));
            self.sequence.usage.iter_mut().for_each(|usage| usage.carried_tokens += count);
            self.sequence.splice = (count == tokens).then_some(splice);
        }
        Ok(())
    }

    /// The last token is always computed.
    fn next_stretch(&self) -> Option<Stretch> {
        let next = self.sequence.splice.as_ref()?.next_from(self.computed())?;
        let tokens = next.tokens.min(self.sequence.cacheable().len().saturating_sub(next.to));
        (tokens > 0).then_some(Stretch { tokens, ..next })
    }
}
