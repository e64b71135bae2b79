//! Lists the tool results in a view, each with its call and with what has been done to it.

use std::collections::HashMap;

use super::{PartAt, View};
use crate::{Part, ToolCall, ToolResult};

/// What has happened to a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResultState {
    /// It has not been sent yet.
    Fresh,
    /// It was sent whole, so the budget leaves it alone.
    Frozen,
    /// A preview stands for it.
    Replaced,
    /// A placeholder stands for it.
    Cleared,
}

/// A tool's result in the view.
#[derive(Clone, Copy, Debug)]
pub struct ShownResult<'a> {
    /// Where the whole of it is.
    pub part: PartAt,
    /// The result as the model sees it.
    pub result: &'a ToolResult,
    /// The call that it answers, if that is in view.
    pub call: Option<(PartAt, &'a ToolCall)>,
    /// What has happened to it.
    pub state: ResultState,
}

impl<'a> ShownResult<'a> {
    /// The name of the tool that gave it. It is empty if the call is not in view.
    pub(crate) fn tool(&self) -> &'a str {
        self.call.map_or("", |(_, call)| &call.name)
    }
}

impl View {
    /// The results in view, oldest first.
    pub fn results(&self) -> Vec<ShownResult<'_>> {
        let fresh_start = self.fresh_start();
        let (mut calls, mut results) = (HashMap::new(), Vec::new());
        for (at, part) in self.parts() {
            match part {
                Part::Call(call) => drop(calls.insert(call.id.as_str(), (at, call))),
                Part::Result(result) => {
                    let is_sent = at.message < fresh_start;
                    let whole = if is_sent { ResultState::Frozen } else { ResultState::Fresh };
                    let state = self.item(at.message).edits.get(&at.part).copied().unwrap_or(whole);
                    let call = calls.get(result.call_id.as_str()).copied();
                    results.push(ShownResult { part: at, result, call, state });
                }
                Part::Text(_) | Part::Thinking(_) => {}
            }
        }
        results
    }
}
