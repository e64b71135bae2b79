//! Finds the turn whose prompt a visit should have read, and says why it read less.
//!
//! Workers are asked only about a break, or about a miss that the client wants explained.

use std::{collections::HashSet, sync::Arc};

use hearth_kvstore::BLOCK_TOKENS;
use hearth_proto::v1;

use super::Visit;
use crate::cache::{
    BlockIds, Diagnosis, Inquirer, cause::Cause, divergence::Outline, inquiry::Loss, memory::Turn,
};

/// A miss is a break if it is more than both of these.
const BREAK_TOKENS: u32 = 2000;
const BREAK_PERCENT: u64 = 5;
/// How many of a session's latest turns a changed history is compared with.
const MOST_CANDIDATES: usize = 16;
/// The last block of a prompt is partial, and stays on the worker that computed it.
const LOOSE_TOKENS: u32 = BLOCK_TOKENS as u32;

impl Visit {
    /// The turn whose prompt this one should have read.
    pub(super) fn previous(&self, outline: &Outline) -> Option<Arc<Turn>> {
        if let Some(id) = self.caching.compare_with {
            return self.find(id);
        }
        let parent = self.recall.parent.and_then(|id| self.find(id));
        let Some(found) = self.recall.found.as_ref().filter(|found| !found.is_next) else {
            return parent;
        };
        // The history has changed, or is new. A session's name alone does not say which.
        let author = found.reply_digest.map(|digest| self.root().then(digest.0));
        let author = author.and_then(|key| self.memory.authors.get(key));
        let name = self.caching.session.as_ref().map(|name| self.root().then_text(name.as_str()));
        let named = name.map(|name| self.memory.ledger.latest(name, MOST_CANDIDATES));
        let named = named.unwrap_or_default();
        let ours: HashSet<_> = outline.message_digests().collect();
        let is_related = |turn: &Arc<Turn>| {
            let theirs = turn.outline.message_digests().chain(turn.reply_digest.get().copied());
            let theirs: HashSet<_> = theirs.collect();
            let is_alike = 2 * ours.intersection(&theirs).count() >= ours.len().min(theirs.len());
            match (author == Some(turn.id), named.contains(&turn.id)) {
                (true, is_named) => is_named || is_alike,
                // A side request, such as for a title, may quote the history under a short prompt.
                (false, _) => is_alike && 2 * outline.prompt_tokens >= turn.outline.prompt_tokens,
            }
        };
        let candidates = author.iter().chain(&named).filter_map(|&id| self.find(id));
        candidates.into_iter().find(is_related).or(parent)
    }

    pub(super) async fn diagnose(
        &self,
        inquirer: &Inquirer,
        previous: &Turn,
        turn: &Turn,
        usage: &v1::PromptUsage,
        blocks: &BlockIds,
    ) -> Diagnosis {
        let (expected, read) = (previous.outline.prompt_tokens, usage.cached_tokens);
        let missed_tokens = expected.saturating_sub(read);
        let is_break = missed_tokens > BREAK_TOKENS
            && 100 * u64::from(missed_tokens) > BREAK_PERCENT * u64::from(expected);
        let is_asked = self.caching.diagnose;
        if !is_break && !is_asked {
            return Diagnosis::None;
        }
        if let Some(stage) = self.caching.view.breaking_stage() {
            let cause = Cause::Compaction(stage.to_owned());
            return Diagnosis::Miss(cause.report(missed_tokens, is_break));
        }
        let divergence = previous.outline.divergence(&turn.outline, &blocks.ids, &self.renderer);
        let shared = divergence.as_ref().map_or(expected, |divergence| divergence.offset);
        // Of two causes, the one that cost more.
        let lost = shared.saturating_sub(read);
        let index = read as usize / BLOCK_TOKENS;
        let cause = match (divergence, blocks.ids.get(index)) {
            (_, Some(&id)) if lost > LOOSE_TOKENS && lost > expected.saturating_sub(shared) => {
                let gap = self.received.saturating_duration_since(previous.received);
                let before = &previous.route;
                let now = &turn.route;
                let lease = previous.leases.covering(read);
                inquirer.cause(Loss { id, index, before, now, gap, lease }).await
            }
            (Some(divergence), _) if missed_tokens > 0 => divergence.cause,
            _ if is_break => Cause::Unknown,
            _ => return Diagnosis::Hit,
        };
        Diagnosis::Miss(cause.report(missed_tokens, is_break))
    }
}
