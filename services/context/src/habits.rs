//! What a template does, found by running it on made-up messages when the model is loaded.
//!
//! Nothing here goes by a model's name, so fine-tunes and edited templates are judged as they are.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::escape::Controls;
use crate::template::{Input, Template, Turn};
use crate::{Latches, Role};

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ToolFormat {
    /// JSON with `name` and `arguments` in `<tool_call>` tags, as Qwen2.5 and Qwen3 write it.
    Hermes,
    /// `<function=NAME>` and `<parameter=NAME>` tags in `<tool_call>` tags.
    Qwen3Coder,
    /// A whole reply of JSON, with `name` and `parameters`.
    Llama3,
    /// The template knows none of those, so Hearth explains the Hermes syntax in ordinary text.
    Plain,
}

/// The user's message that stands for a whole history. Nothing up to its end is used.
pub(crate) const STAND_IN: &str = "stand-in history";

const REPLY: &str = "made-up reply";
const NOTE: &str = "made-up note";

pub(crate) struct Habits {
    pub tool_format: ToolFormat,
    /// It writes a system message that comes first.
    pub takes_system: bool,
    /// It writes a later system message where that stands.
    pub takes_late_system: bool,
    /// It takes two messages in a row from one role.
    pub takes_repeats: bool,
    /// It writes the thinking of the latest reply, at least.
    pub shows_thinking: bool,
    /// The frame of a reply when the thinking switch is unset, off and on.
    frames: [Option<Frame>; 3],
}

/// What a template writes around a reply. The cue and the headers start at one control token.
pub(crate) struct Frame {
    /// Follows the user's text.
    pub closing: String,
    /// Comes next in a prompt.
    pub cue: String,
    /// What comes next instead once the reply is history: before a later message, and as the last.
    pub headers: [String; 2],
    /// Follows the reply's text.
    pub ending: String,
}

impl Habits {
    pub fn probe(template: &Template, controls: &Controls) -> Self {
        let run = |turns| template.render(&Input::new(turns), Latches::default()).ok();
        let shows = |turns, text| run(turns).is_some_and(|output| output.contains(text));
        let (user, system) = (|| Turn::new(Role::User, STAND_IN), || Turn::new(Role::System, NOTE));
        let reply = || Turn::new(Role::Assistant, REPLY);
        let thoughtful = Turn { reasoning_content: Some(NOTE.to_owned()), ..reply() };

        let late = run(vec![user(), reply(), user(), system(), reply(), user()]);
        let order =
            |output: &str| Some((output.find(REPLY)?, output.find(NOTE)?, output.rfind(REPLY)?));
        let late = late.as_deref().and_then(order);
        Self {
            tool_format: tool_format(template).unwrap_or(ToolFormat::Plain),
            takes_system: shows(vec![system(), user()], NOTE),
            takes_late_system: late.is_some_and(|(first, note, last)| first < note && note < last),
            takes_repeats: shows(vec![user(), Turn::new(Role::User, NOTE)], NOTE),
            shows_thinking: shows(vec![user(), thoughtful], NOTE),
            frames: [None, Some(false), Some(true)]
                .map(|thinking| frame(template, controls, Latches { day: None, thinking })),
        }
    }

    /// `None` if no control token leads into a reply.
    pub fn frame(&self, latches: Latches) -> Option<&Frame> {
        self.frames[latches.thinking.map_or(0, |on| 1 + usize::from(on))].as_ref()
    }
}

fn tool_format(template: &Template) -> Option<ToolFormat> {
    let schema = json!({
        "type": "object",
        "properties": { "key": { "type": "string", "description": "which" } },
    });
    let function = json!({ "name": "f", "description": "made-up tool", "parameters": schema });
    let call = json!({ "name": "f", "arguments": { "key": "v" } });
    let tool_calls = vec![json!({ "type": "function", "function": call })];
    let mut input = Input::new(vec![
        Turn::new(Role::User, STAND_IN),
        Turn { tool_calls, ..Turn::new(Role::Assistant, "") },
        Turn::new(Role::Tool, NOTE),
    ]);
    input.tools.push(json!({ "type": "function", "function": function }));

    let output = template.render(&input, Latches::default()).ok()?;
    if !output.contains("made-up tool") || !output.contains(NOTE) {
        return None;
    }
    let output: String = output.split_whitespace().collect();
    let spellings = [
        (ToolFormat::Hermes, r#"<tool_call>{"name":"f","arguments":{"key":"v"}}</tool_call>"#),
        (ToolFormat::Qwen3Coder, "<tool_call><function=f><parameter=key>v</parameter>"),
        (ToolFormat::Llama3, r#"<|end_header_id|>{"name":"f","parameters":{"key":"v"}}"#),
    ];
    spellings.into_iter().find(|(_, call)| output.contains(call)).map(|(format, _)| format)
}

fn frame(template: &Template, controls: &Controls, latches: Latches) -> Option<Frame> {
    let after_stand_in = |later: &[(Role, &str)], cued: bool| {
        let mut input = Input { cued, ..Input::new(vec![Turn::new(Role::User, STAND_IN)]) };
        input.turns.extend(later.iter().map(|&(role, text)| Turn::new(role, text)));
        let output = template.render(&input, latches).ok()?;
        Some(output.split_once(STAND_IN)?.1.to_owned())
    };
    let prompt = after_stand_in(&[], true)?;
    let earlier = after_stand_in(&[(Role::Assistant, REPLY), (Role::User, NOTE)], true)?;
    let last = after_stand_in(&[(Role::Assistant, REPLY)], false)?;
    let (earlier, _) = earlier.split_once(REPLY)?;
    let (last, ending) = last.split_once(REPLY)?;

    let is_shared =
        |end: usize| [earlier, last].iter().all(|text| text.starts_with(&prompt[..end]));
    let cut = controls.find(&prompt).take_while(|control| is_shared(control.end)).last()?.start;
    Some(Frame {
        closing: prompt[..cut].to_owned(),
        cue: prompt[cut..].to_owned(),
        headers: [earlier, last].map(|text| text[cut..].to_owned()),
        ending: ending.to_owned(),
    })
}
