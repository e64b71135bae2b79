//! Tracks the cache edits that enter the block keys of a stored session's prompt.
//!
//! A prompt inherits the edits of the session's last turn, as far as the two prompts start alike.
//! Edits are kept only with that turn's block ids, so a gateway that has forgotten those ids
//! computes the prompt exactly.

use std::sync::Arc;

use hearth_kvstore::{BLOCK_TOKENS, Scope, Splice, Token};

use super::{BlockIds, Caching, Memory, Recall, memory::Rendered, shelf::Key};
use crate::auth::TenantName;

/// A session's last prompt, and what the model wrote after it.
struct Basis {
    rendered: Arc<Rendered>,
    blocks: Arc<BlockIds>,
    reply: Vec<Token>,
}

impl Memory {
    /// Records a prompt's edits in its `scope`, and returns the one that is yet to be made.
    pub fn edit(
        &self,
        tenant: &TenantName,
        caching: &Caching,
        recall: &Recall,
        scope: &mut Scope,
    ) -> Option<Splice> {
        let session = caching.owned_session()?;
        if let Some((base, _)) = &recall.base {
            base.blocks.get()?.scope.edits.iter().for_each(|&edit| scope.record(edit));
            return None;
        }
        let Basis { rendered, blocks, reply } = self.basis(tenant, session, caching)?;
        // An edit must not bring purged KV back.
        if blocks.scope.purge_epoch != scope.purge_epoch {
            return None;
        }
        let (earlier, prompt) = (&rendered.prompt, recall.prompt());
        for &edit in &blocks.scope.edits {
            let end = (edit.depth as usize + 1) * BLOCK_TOKENS;
            if prompt.tokens.get(..end).is_some_and(|start| earlier.tokens.starts_with(start)) {
                scope.record(edit);
            }
        }
        if !caching.view.edits_cache() {
            return None;
        }

        let mut source = Arc::unwrap_or_clone(blocks);
        source.extend(&[&earlier.tokens[source.tokens()..], &reply].concat());
        let splice = Splice::new(source.ids.into(), prompt.kept_from(earlier, &reply))?;
        scope.record(splice.edit());
        Some(splice)
    }

    fn basis(&self, tenant: &TenantName, session: &str, caching: &Caching) -> Option<Basis> {
        let root = Key::root(tenant);
        let latest = || self.ledger.latest(root.then_text(session), 1).pop();
        let turn = self.turn(root, caching.compare_with.or_else(latest)?)?;
        let rendered = self.prompts.get(turn.prompt_key)?;
        let generated = turn.reply.get().and_then(|reply| reply.generated.as_ref());
        let reply = generated.map(|ids| ids.tokens.to_vec()).unwrap_or_default();
        Some(Basis { blocks: Arc::clone(rendered.blocks.get()?), rendered, reply })
    }
}
