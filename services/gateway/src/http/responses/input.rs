//! Input items to messages. The items of one reply become one message, and keep their order.
//!
//! Only an `item_reference` is known by its `id`: clients draw new ones for the same text.

use hearth_context::{Message, Part, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{compaction, item, store::Stored};
use crate::http::{
    body::MAX_BODY_BYTES,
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
    id: Value,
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

/// What the items so far have said.
#[derive(Default)]
pub struct Input {
    pub history: History,
    pub additional_tools: Vec<Declared>,
    referred_bytes: usize,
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

    pub fn is_compaction(&self) -> bool {
        let refers_to_one = || self.id.as_str().is_some_and(|id| id.starts_with("cmp_"));
        self.is("compaction") || self.is("item_reference") && refers_to_one()
    }

    pub fn add_to(self, input: &mut Input, stored: &Stored) -> Result<(), String> {
        let Input { history, additional_tools, referred_bytes } = input;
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
            "item_reference" => {
                let json = self.id.as_str().and_then(|id| stored.item(id)).ok_or(
                    "this gateway does not hold the item that it refers to: send the item itself, \
                     as clients do with `store: false`",
                )?;
                *referred_bytes += json.len();
                if *referred_bytes > MAX_BODY_BYTES {
                    return Err(format!("the references are to over {} MiB", MAX_BODY_BYTES >> 20));
                }
                let item: Self = serde_json::from_str(&json).map_err(|error| error.to_string())?;
                return item.add_to(input, stored);
            }
            "compaction" => return compaction::resume(history, self.encrypted_content.as_deref()),
            "compaction_trigger" => return Err("a `compaction_trigger` must be last".to_owned()),
            "additional_tools" => {
                additional_tools.extend(self.tools.into_iter().flatten());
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
