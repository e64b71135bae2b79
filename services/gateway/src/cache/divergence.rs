//! Finds where a prompt stops extending an earlier one, and what the client changed there. It needs
//! only digests, so neither prompt's text is kept for it.

use std::sync::Arc;

use hearth_context::{Digest, Latches, Place, Prompt, Renderer, Span, topology::ToolSet};
use hearth_kvstore::{BLOCK_TOKENS, BlockId, KeyRoot, Scope};

use super::{BlockIds, cause::Cause};

pub struct Outline {
    pub prompt_tokens: u32,
    pub section_names: Arc<[String]>,
    pub scope: Scope,
    spans: Vec<Span>,
    tools: Arc<ToolSet>,
    latches: Latches,
    root: KeyRoot,
    /// The last block before the reply's opening, which a template may write in two ways.
    last_block: Option<(usize, BlockId)>,
}

/// The tokens before `offset` are the same in both prompts.
#[derive(Debug, PartialEq)]
pub struct Divergence {
    pub offset: u32,
    pub cause: Cause,
}

impl Outline {
    pub fn new(prompt: &Prompt, section_names: Arc<[String]>, blocks: &BlockIds) -> Self {
        let whole_blocks = prompt.spans.last().map_or(0, |span| span.end / BLOCK_TOKENS);
        let last = whole_blocks.checked_sub(1);
        Self {
            prompt_tokens: prompt.tokens.len() as u32,
            section_names,
            scope: blocks.scope.clone(),
            spans: prompt.spans.clone(),
            tools: Arc::clone(&prompt.tools),
            latches: prompt.seam.latches(),
            root: blocks.root,
            last_block: last.and_then(|index| Some((index, *blocks.ids.get(index)?))),
        }
    }

    pub fn bytes(&self) -> usize {
        let names = self.section_names.iter().map(|name| size_of::<String>() + name.len());
        size_of_val(self.spans.as_slice()) + tool_set_bytes(&self.tools) + names.sum::<usize>()
    }

    pub fn message_digests(&self) -> impl Iterator<Item = Digest> {
        let messages = self.spans.iter().filter(|span| matches!(span.place, Place::Message(_)));
        messages.map(|span| span.digest)
    }

    /// `None` if `later`, whose blocks are `ids`, extends this prompt.
    pub fn divergence(
        &self,
        later: &Self,
        ids: &[BlockId],
        renderer: &Renderer,
    ) -> Option<Divergence> {
        let rewrites = !renderer.is_incremental();
        let at_start = |cause| Some(Divergence { offset: 0, cause });
        if self.root != later.root {
            return at_start(Cause::Model);
        }
        let same_tokens = self.last_block.is_none_or(|(index, id)| ids.get(index) == Some(&id));
        let changed = self.first_difference(later, |ours, theirs| ours.digest != theirs.digest);
        let moved = self.first_difference(later, |ours, theirs| ours.end != theirs.end);
        if same_tokens {
            // What changed, if anything, is in the last block.
            return changed.map(|index| self.change(later, index));
        }
        if changed.is_none() && !self.scope.has_same_ids(&later.scope) {
            return at_start(Cause::Setting("cache scope"));
        }
        let setting = [
            ("date", renderer.uses_date() && self.latches.day != later.latches.day),
            ("thinking", self.latches.thinking != later.latches.thinking),
        ];
        let setting = setting.into_iter().find_map(|(name, differs)| differs.then_some(name));
        match (changed, moved) {
            (Some(changed), _) if moved.is_none_or(|moved| changed <= moved) || !rewrites => {
                Some(self.change(later, changed))
            }
            (_, moved) => Some(Divergence {
                offset: self.start_of(moved.unwrap_or(0)),
                cause: match setting {
                    Some(name) => Cause::Setting(name),
                    None if rewrites => Cause::Template,
                    None => Cause::Forgotten,
                },
            }),
        }
    }

    /// The index of the first of this prompt's spans that `later` lacks, or has otherwise.
    fn first_difference(&self, later: &Self, differ: fn(&Span, &Span) -> bool) -> Option<usize> {
        (0..self.spans.len()).find(|&index| {
            later.spans.get(index).is_none_or(|theirs| differ(&self.spans[index], theirs))
        })
    }

    fn change(&self, later: &Self, index: usize) -> Divergence {
        let section = |outline: &Self, index: usize| {
            Cause::System(outline.section_names.get(index).cloned().unwrap_or_default())
        };
        let tool = self.tools.first_difference(&later.tools);
        let theirs = later.spans.get(index).map(|span| span.place);
        let cause = match (self.spans[index].place, theirs, tool) {
            (Place::Tools, _, Some(name)) | (_, Some(Place::Tools), Some(name)) => {
                Cause::Tool(name.to_owned())
            }
            (_, Some(Place::Section(index)), _) => section(later, index),
            (Place::Section(index), ..) => section(self, index),
            (Place::Message(index), ..) | (_, Some(Place::Message(index)), _) => {
                Cause::Message(index)
            }
            (Place::Tools, ..) => Cause::Forgotten,
        };
        Divergence { offset: self.start_of(index), cause }
    }

    fn start_of(&self, index: usize) -> u32 {
        index.checked_sub(1).map_or(0, |before| self.spans[before].end as u32)
    }
}

/// About how much memory it takes.
pub fn tool_set_bytes(tools: &ToolSet) -> usize {
    tools.names().map(|name| name.len() + 96).sum()
}
