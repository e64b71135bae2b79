//! The tools that a model has been told of, each known by its name and its digest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Notice;
use crate::digest::Hasher;
use crate::{Digest, Tool};

/// A set of tools, without their text. The order in which they came does not count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolSet(BTreeMap<String, Digest>);

impl ToolSet {
    /// Makes a set of `tools`. If several share a name, the last one counts.
    pub fn new(tools: &[Tool]) -> Self {
        Self(tools.iter().map(|tool| (tool.name.clone(), tool.digest())).collect())
    }

    /// Whether there is no tool.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Their names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Covers them all.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::new("tools");
        self.0.values().fold(&mut hasher, |hasher, digest| hasher.digest(*digest)).finish()
    }

    /// The first tool, by name, that only one set has, or that differs between them.
    pub fn first_difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let names = self.0.keys().chain(other.0.keys());
        names.filter(|name| self.0.get(*name) != other.0.get(*name)).min().map(String::as_str)
    }

    /// Becomes `tools`, and returns what the model must be told, if anything.
    pub fn update(&mut self, tools: &[Tool]) -> Option<Notice> {
        let before = std::mem::replace(self, Self::new(tools));
        if before == *self {
            return None;
        }
        let by_name: BTreeMap<&String, &Tool> =
            tools.iter().map(|tool| (&tool.name, tool)).collect();
        let (changed, added) = (by_name.into_values())
            .filter(|tool| before.0.get(&tool.name) != self.0.get(&tool.name))
            .cloned()
            .partition(|tool| before.0.contains_key(&tool.name));
        let are_first = before.is_empty();
        let removed = before.0.into_keys().filter(|name| !self.0.contains_key(name)).collect();
        Some(Notice::Tools { added, changed, removed, are_first })
    }
}
