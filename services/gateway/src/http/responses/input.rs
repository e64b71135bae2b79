//! Input items to messages. The items of one reply become one message, and keep their order.
//!
//! An item's `id` is never read: clients draw new ones for the same text.

use hearth_context::{Message, Part, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{compaction, item};
use crate::http::{
    one_or_many::OneOrMany,
    openai::{
        history::{self, Content, History, Speaker},
        tools::{self, CUSTOM_INPUT, Declared},
    },
};

/// The fields of every kind of item, since an enum with a tag would be read twice.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an input item object")]
pub struct InputItem {
    r#type: Option<String>,
    role: Option<Speaker>,
    content: Content,
    encrypted_content: Option<String>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Value,
    input: Option<String>,
    output: Content,
    tools: Option<Vec<Declared>>,
}

impl From<String> for InputItem {
    fn from(text: String) -> Self {
        let content = Some(OneOrMany(vec![text.into()]));
        Self { role: Some(Speaker::User), content, ..Self::default() }
    }
}

impl InputItem {
    pub fn is(&self, kind: &str) -> bool {
        self.r#type.as_deref() == Some(kind)
    }

    pub fn add_to(self, history: &mut History, declared: &mut Vec<Declared>) -> Result<(), String> {
        let part = match self.r#type.as_deref().unwrap_or("message") {
            "message" => match self.role.ok_or("a message has no `role`")? {
                Speaker::Assistant => Part::Text(history::text(self.content)?),
                speaker => return history.say(speaker, self.content),
            },
            "reasoning" => {
                let shown = Some(history::text(self.content)?).filter(|text| !text.is_empty());
                // Another server's reasoning cannot be read, and would mean nothing to this model.
                match shown.or_else(|| item::unpack(&self.encrypted_content?)) {
                    Some(text) => Part::Thinking(text),
                    None => return Ok(()),
                }
            }
            "function_call" | "custom_tool_call" => {
                let name = self.name.ok_or("a call has no `name`")?;
                let name = tools::flat_name(self.namespace.as_deref(), &name);
                let custom = self.input.map(|input| json!({ CUSTOM_INPUT: input }));
                history.call(self.call_id, name, custom.unwrap_or(self.arguments))?
            }
            "function_call_output" | "custom_tool_call_output" => {
                return history.answer(self.call_id, self.output);
            }
            "compaction" => return compaction::resume(history, self.encrypted_content.as_deref()),
            "compaction_trigger" => return Err("a `compaction_trigger` must be last".to_owned()),
            "additional_tools" => {
                declared.extend(self.tools.into_iter().flatten());
                return Ok(());
            }
            other => return Err(format!("an item of type `{other:.64}` is not supported")),
        };
        add_to_reply(&mut history.messages, part);
        Ok(())
    }
}

fn add_to_reply(messages: &mut Vec<Message>, part: Part) {
    // One reply never has two text items in a row.
    let continues = |last: &&mut Message| {
        let are_texts = matches!((last.parts.last(), &part), (Some(Part::Text(_)), Part::Text(_)));
        last.role == Role::Assistant && !are_texts
    };
    match messages.last_mut().filter(continues) {
        Some(reply) => reply.parts.push(part),
        None => messages.push(Message::with_parts(Role::Assistant, vec![part])),
    }
}
