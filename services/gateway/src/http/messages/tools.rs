//! A request's tools: those that open the prompt, and those that its history adds and removes.
//!
//! A change in the history becomes a notice where it stands, so it leaves the prefix as it was.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    sync::Arc,
};

use hearth_context::{Tool, topology::Notice};

use super::wire::{self, ToolChange, required};
use crate::turn::limits::{self, MAX_DEPTH, MAX_SCHEMA_BYTES, MAX_TOOLS};

/// A reference of a few bytes copies a whole tool into the prompt.
const MAX_ANNOUNCED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Toolbox {
    /// The names of tools that the vendor runs or defines, which the model is not offered.
    pub skipped: Vec<String>,
    first: Vec<Arc<Tool>>,
    known: BTreeMap<String, Arc<Tool>>,
    /// The tools on offer as of the last notice.
    offered: BTreeMap<String, Arc<Tool>>,
    /// The changes since the last notice. `None` is a removal.
    pending: BTreeMap<String, Option<Arc<Tool>>>,
    removed: BTreeSet<String>,
    has_changed: bool,
    announced_bytes: usize,
}

impl Toolbox {
    pub fn new(tools: Vec<wire::Tool>) -> Result<Self, String> {
        if tools.len() > MAX_TOOLS {
            let count = tools.len();
            return Err(format!(
                "a request may have at most {MAX_TOOLS} tools, and this has {count}"
            ));
        }
        // Nothing here would find the tools that wait for the vendor's search.
        let is_search = |kind: &String| kind.starts_with("tool_search_tool");
        let defers = !tools.iter().any(|tool| tool.r#type.as_ref().is_some_and(is_search));

        let mut toolbox = Self::default();
        for (index, tool) in tools.into_iter().enumerate() {
            let is_deferred = defers && tool.defer_loading == Some(true);
            let tool =
                toolbox.define(tool).map_err(|cause| format!("`tools[{index}]`: {cause}"))?;
            if let Some(tool) = tool.filter(|_| !is_deferred) {
                toolbox.offered.insert(tool.name.clone(), Arc::clone(&tool));
                toolbox.first.push(tool);
            }
        }
        Ok(toolbox)
    }

    pub fn add(&mut self, change: ToolChange) -> Result<(), String> {
        let name = match change.definition {
            Some(definition) => self.define(definition)?.map(|tool| tool.name.clone()),
            None => self.resolve(change)?,
        };
        name.map_or(Ok(()), |name| self.load(&name))
    }

    pub fn remove(&mut self, change: ToolChange) -> Result<(), String> {
        if let Some(name) = self.resolve(change)? {
            self.pending.insert(name, None);
        }
        Ok(())
    }

    /// Offers a tool from here on. An old search result may name one that has gone since.
    pub fn load(&mut self, name: &str) -> Result<(), String> {
        let Some(tool) = self.known.get(name) else { return Ok(()) };
        if self.offered.get(name).is_some_and(|offered| Arc::ptr_eq(offered, tool)) {
            self.pending.remove(name);
            return Ok(());
        }
        let schema_bytes = limits::measure(&tool.schema, MAX_DEPTH).unwrap_or(MAX_SCHEMA_BYTES);
        self.announced_bytes += name.len() + tool.description.len() + schema_bytes;
        if self.announced_bytes > MAX_ANNOUNCED_BYTES {
            return Err(format!(
                "the history adds over {} MiB of tools",
                MAX_ANNOUNCED_BYTES >> 20
            ));
        }
        self.pending.insert(name.to_owned(), Some(Arc::clone(tool)));
        Ok(())
    }

    /// What has changed since the last call.
    pub fn take_notice(&mut self) -> Option<Notice> {
        let are_first = self.first.is_empty() && !self.has_changed;
        let (mut added, mut changed, mut removed) = (Vec::new(), Vec::new(), Vec::new());
        for (name, tool) in std::mem::take(&mut self.pending) {
            if let Some(tool) = tool {
                self.removed.remove(&name);
                match self.offered.insert(name, Arc::clone(&tool)) {
                    Some(_) => changed.push(Tool::clone(&tool)),
                    None => added.push(Tool::clone(&tool)),
                }
            } else if self.offered.remove(&name).is_some() {
                self.removed.insert(name.clone());
                removed.push(name);
            }
        }
        let is_news = !(added.is_empty() && changed.is_empty() && removed.is_empty());
        self.has_changed |= is_news;
        is_news.then_some(Notice::Tools { added, changed, removed, are_first })
    }

    /// Takes a notice from a compaction block, for the client may have dropped what led to it.
    pub fn recall(&mut self, notice: &Notice) {
        let Notice::Tools { added, changed, removed, .. } = notice else { return };
        self.has_changed = true;
        for tool in added.iter().chain(changed) {
            let known = self.known.entry(tool.name.clone());
            let known = known.or_insert_with(|| Arc::new(tool.clone()));
            self.offered.insert(tool.name.clone(), Arc::clone(known));
            self.removed.remove(&tool.name);
        }
        for name in removed {
            self.offered.remove(name);
            self.removed.insert(name.clone());
        }
    }

    /// The tools that can be called at the end of the history, unless they are the first.
    pub fn offered_if_changed(&self) -> Option<Arc<[Tool]>> {
        self.has_changed.then(|| self.offered.values().map(|tool| Tool::clone(tool)).collect())
    }

    pub fn removed(&self) -> Vec<String> {
        self.removed.iter().cloned().collect()
    }

    pub fn into_first(self) -> Vec<Tool> {
        // Without these, each tool has one owner and need not be copied.
        drop((self.known, self.offered));
        self.first.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// `None` if it is skipped.
    fn define(&mut self, tool: wire::Tool) -> Result<Option<Arc<Tool>>, String> {
        // A `function` is in OpenAI's form. Skipping it would hide the mistake.
        let is_own = |kind: &str| ["custom", "function"].contains(&kind);
        if let Some(kind) = tool.r#type.filter(|kind| !is_own(kind)) {
            self.skipped.push(tool.name.unwrap_or(kind));
            return Ok(None);
        }
        let name = required(tool.name, "name")?;
        let schema = required(tool.input_schema, "input_schema")?;
        if !schema.is_object() {
            return Err("`input_schema` must be an object".to_owned());
        }
        let mut description = tool.description.unwrap_or_default();
        for example in tool.input_examples.into_iter().flatten() {
            // Writing to a string cannot fail.
            let _ = write!(description, "\nExample input: {example}");
        }
        let tool = Arc::new(Tool { name, description, schema, strict: tool.strict == Some(true) });
        self.known.insert(tool.name.clone(), Arc::clone(&tool));
        Ok(Some(tool))
    }

    /// The name that a change refers to. `None` if that tool is skipped.
    fn resolve(&self, change: ToolChange) -> Result<Option<String>, String> {
        if change.r#type.starts_with("mcp_") {
            return Ok(None);
        }
        let name = required(change.name, "tool.name")?;
        if self.known.contains_key(&name) {
            Ok(Some(name))
        } else if self.skipped.iter().take(MAX_TOOLS).any(|skipped| *skipped == name) {
            Ok(None)
        } else {
            Err(format!("no tool is named `{name:.64}`"))
        }
    }
}
