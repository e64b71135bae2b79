//! Translates `system` and `messages`. Every block keeps its place, system messages included, so a
//! history that grows at its end gives a prompt that does.

use hearth_context::{Message, Part, Place, Role, Section, ToolCall, ToolResult};
use serde_json::json;

use super::{
    marks::Marks,
    signature,
    tools::Toolbox,
    wire::{self, Block, ClearAt, required},
};
use crate::{
    http::context::Handover,
    turn::{Breakpoint, limits},
};

pub struct History {
    pub sections: Vec<Section>,
    pub messages: Vec<Message>,
    /// The text of a last message from the assistant, which the reply continues.
    pub prefill: Option<String>,
    pub toolbox: Toolbox,
    pub marks: Marks,
    /// How many messages came from a compaction block. Nothing is added to those.
    sealed: usize,
}

impl History {
    pub fn read(
        tools: Vec<wire::Tool>,
        system: Vec<Block>,
        messages: Vec<wire::Message>,
        awaits_reply: bool,
    ) -> Result<Self, String> {
        let mut marks = Marks::default();
        for tool in &tools {
            marks.note(tool.cache_control, Place::Tools);
        }
        let mut history = Self {
            sections: Vec::new(),
            messages: Vec::with_capacity(messages.len()),
            prefill: None,
            toolbox: Toolbox::new(tools)?,
            marks,
            sealed: 0,
        };
        for (index, block) in system.into_iter().enumerate() {
            let read = history.block(Role::System, block, true);
            read.map_err(|cause| format!("`system[{index}]`: {cause}"))?;
        }
        let last_user = messages.iter().rposition(|message| message.role == wire::Role::User);
        for (index, message) in messages.into_iter().enumerate() {
            let is_cleared = message.role == wire::Role::System
                && message.clear_at == Some(ClearAt::NextUserMessage)
                && last_user > Some(index);
            let read = history.message(message, !is_cleared);
            read.map_err(|cause| format!("`messages[{index}].{cause}"))?;
        }
        if awaits_reply {
            history.take_prefill()?;
        }
        if history.messages.is_empty() {
            return Err("`messages` must hold a message from the user".to_owned());
        }
        Ok(history)
    }

    fn message(&mut self, message: wire::Message, is_shown: bool) -> Result<(), String> {
        let role = match message.role {
            wire::Role::User => Role::User,
            wire::Role::Assistant => Role::Assistant,
            wire::Role::System => Role::System,
        };
        if role != Role::System {
            if message.content.is_none() {
                return Err("content` is required".to_owned());
            }
            self.open(role);
        }
        let blocks = message.content.map(|blocks| blocks.0).unwrap_or_default();
        for (index, block) in blocks.into_iter().enumerate() {
            let read = self.block(role, block, is_shown);
            read.map_err(|cause| format!("content[{index}]`: {cause}"))?;
        }
        if let Some(last) = self.messages.last_mut() {
            last.notices.extend(self.toolbox.take_notice());
        }
        Ok(())
    }

    fn block(&mut self, role: Role, mut block: Block, is_shown: bool) -> Result<(), String> {
        let marker = block.cache_control;
        match (std::mem::take(&mut block.r#type).as_str(), role) {
            ("text", _) if !is_shown => {}
            ("text", Role::System) if self.messages.is_empty() => {
                self.push_section(required(block.text, "text")?);
            }
            ("text", _) => self.push(role, Part::Text(required(block.text, "text")?)),
            ("thinking", Role::Assistant) => {
                let shown = block.thinking.filter(|text| !text.is_empty());
                let text = shown.or_else(|| signature::open(&block.signature?));
                self.push(role, Part::Thinking(text.unwrap_or_default()));
            }
            // Only the vendor's own models can read it.
            ("redacted_thinking", Role::Assistant) => {}
            ("tool_use", Role::Assistant) => {
                let (id, name) = (required(block.id, "id")?, required(block.name, "name")?);
                let arguments = block.input.unwrap_or_else(|| json!({}));
                self.push(role, Part::Call(ToolCall { id, name, arguments }));
            }
            ("tool_result", Role::User) => {
                let result = self.result(block)?;
                self.push(role, Part::Result(result));
            }
            ("compaction", Role::Assistant | Role::User) => self.resume(block)?,
            ("tool_addition", Role::System) => self.toolbox.add(*required(block.tool, "tool")?)?,
            ("tool_removal", Role::System) => {
                self.toolbox.remove(*required(block.tool, "tool")?)?
            }
            (
                kind @ ("thinking" | "redacted_thinking" | "tool_use" | "tool_result"
                | "compaction" | "tool_addition" | "tool_removal"),
                _,
            ) => return Err(format!("a `{kind}` block cannot have the role `{}`", role.name())),
            (kind, _) => return Err(unsupported(kind)),
        }
        self.marks.note(marker, self.end());
        Ok(())
    }

    fn result(&mut self, result: Block) -> Result<ToolResult, String> {
        let mut whole = String::new();
        for block in result.content.into_iter().flat_map(|blocks| blocks.0) {
            let text = match block.r#type.as_str() {
                "text" => required(block.text, "text")?,
                "tool_reference" => {
                    let name = required(block.tool_name, "tool_name")?;
                    self.toolbox.load(&name)?;
                    name
                }
                kind => return Err(unsupported(kind)),
            };
            self.marks.follow(self.end(), text.len());
            self.marks.note(block.cache_control, self.end());
            if whole.is_empty() {
                whole = text;
            } else {
                whole.extend(["\n", &text]);
            }
        }
        Ok(ToolResult {
            call_id: required(result.tool_use_id, "tool_use_id")?,
            text: whole,
            is_error: result.is_error == Some(true) || result.status.as_deref() == Some("failed"),
        })
    }

    /// Puts what a compaction block holds in place of all the messages so far.
    fn resume(&mut self, block: Block) -> Result<(), String> {
        let Some(content) = block.content else { return Ok(()) };
        let text = content.0.into_iter().filter_map(|block| block.text).collect();
        self.messages = Handover::unpack(Some(text), block.encrypted_content.as_deref())?;
        self.sealed = self.messages.len();
        self.marks.breakpoints.retain(|mark| !matches!(mark.after, Place::Message(_)));
        let notices = self.messages.iter().flat_map(|message| &message.notices);
        notices.for_each(|notice| self.toolbox.recall(notice));
        Ok(())
    }

    /// The first marker in the system prompt ends what all sessions have in common.
    fn push_section(&mut self, text: String) {
        let last_mark = self.marks.breakpoints.last();
        let is_static = last_mark.is_none_or(|mark| mark.after == Place::Tools);
        let name = format!("system[{}]", self.sections.len());
        self.sections.push(Section { name, text, is_static });
    }

    fn push(&mut self, role: Role, part: Part) {
        self.open(role);
        let bytes = match &part {
            Part::Text(text) => text.len(),
            Part::Call(call) => limits::measure(&call.arguments, limits::MAX_DEPTH).unwrap_or(0),
            // A template may drop the one, and the other's blocks have been noted.
            Part::Thinking(_) | Part::Result(_) => 0,
        };
        self.marks.follow(self.end(), bytes);
        if let Some(last) = self.messages.last_mut() {
            last.parts.push(part);
        }
    }

    /// Neighbours of one role are one message, unless something was announced between them.
    fn open(&mut self, role: Role) {
        let last = self.messages[self.sealed..].last();
        if last.is_none_or(|last| last.role != role || !last.notices.is_empty()) {
            self.messages.push(Message::with_parts(role, Vec::new()));
        }
    }

    /// The end of what has been read.
    fn end(&self) -> Place {
        let message = self.messages.len().checked_sub(1).map(Place::Message);
        let section = self.sections.len().checked_sub(1).map(Place::Section);
        message.or(section).unwrap_or(Place::Tools)
    }

    fn take_prefill(&mut self) -> Result<(), String> {
        let place = self.end();
        let is_own = self.messages.len() > self.sealed;
        let is_open =
            |last: &mut Message| is_own && last.role == Role::Assistant && last.notices.is_empty();
        let Some(last) = self.messages.pop_if(is_open) else { return Ok(()) };
        if !last.parts.iter().all(|part| matches!(part, Part::Text(_))) {
            return Err("the reply continues a last message from the assistant, which may hold \
                        only text: a `tool_use` block needs its `tool_result` after it"
                .to_owned());
        }
        self.prefill = Some(last.text().into_owned()).filter(|text| !text.is_empty());
        let end = self.end();
        for mark in self.marks.breakpoints.iter_mut().filter(|mark| mark.after == place) {
            *mark = Breakpoint::new(end, mark.ttl);
        }
        Ok(())
    }
}

fn unsupported(kind: &str) -> String {
    format!("content of type `{kind:.64}` is not supported: this model reads only text")
}
