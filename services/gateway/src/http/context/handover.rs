//! A compacted view that the client keeps, and sends back in place of the history before it.
//!
//! It holds the recap and the rounds that were kept word for word, so any replica renders the next
//! prompt as an extension of this one. It is encoded and not encrypted: it says nothing that the
//! client does not know, and a client may write any history for its own model.

use base64::{Engine, prelude::BASE64_STANDARD};
use hearth_context::{Message, Role, compaction::View};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::http::body::read_json;

/// Opens the encoded form, and versions it.
const PREFIX: &str = "hearth1:";

#[derive(Clone)]
pub struct Handover {
    /// What a client can read, and what counts if it sends back nothing else.
    pub text: String,
    pub messages: Vec<Message>,
}

#[derive(Deserialize, Serialize)]
struct Packed<Messages> {
    text_digest: u64,
    messages: Messages,
}

impl Handover {
    pub fn of(view: &View) -> Self {
        Self { text: view.recap_to_date(), messages: view.conversation().messages }
    }

    pub fn pack(&self) -> String {
        let packed =
            Packed { text_digest: xxh3_64(self.text.as_bytes()), messages: &self.messages };
        let json = serde_json::to_vec(&packed).expect("a message has only string keys");
        PREFIX.to_owned() + &BASE64_STANDARD.encode(json)
    }

    /// The messages that an echo stands for. Text that the client has changed wins.
    pub fn unpack(text: Option<String>, packed: Option<&str>) -> Result<Vec<Message>, String> {
        let packed = packed.and_then(|packed| {
            let json = BASE64_STANDARD.decode(packed.strip_prefix(PREFIX)?).ok()?;
            let packed: Packed<Vec<Message>> = read_json(&json).ok()?;
            let is_same = |text: &String| xxh3_64(text.as_bytes()) == packed.text_digest;
            (text.as_ref().is_none_or(is_same) && !packed.messages.is_empty()).then_some(packed)
        });
        match (packed, text) {
            (Some(Packed { mut messages, .. }), _) => {
                // Ids would go into the prompt unescaped.
                messages.iter_mut().for_each(|message| message.generated = None);
                Ok(messages)
            }
            (None, Some(text)) if !text.is_empty() => Ok(vec![Message::new(Role::User, text)]),
            (None, Some(_)) => Err("a compaction's `content` must not be empty".to_owned()),
            (None, None) => Err("this server did not write that compaction, and cannot read it: \
                                 send the conversation that it stands for"
                .to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use hearth_context::Part;

    use super::*;

    #[test]
    fn an_echo_gives_back_the_messages_but_never_token_ids() {
        let reply = Message::reply(vec![Part::Text("Yes.".into())], vec![1, 2]);
        let messages = vec![Message::new(Role::User, "recap"), reply];
        let packed = Handover { text: "recap".into(), messages }.pack();
        for text in [None, Some("recap".to_owned())] {
            let echoed = Handover::unpack(text, Some(&packed)).unwrap();
            assert_eq!(echoed[1], Message::new(Role::Assistant, "Yes."));
        }
        let edited = Handover::unpack(Some("mine".into()), Some(&packed)).unwrap();
        assert_eq!(edited, [Message::new(Role::User, "mine")]);
        assert!(Handover::unpack(None, Some(&packed[..packed.len() - 8])).is_err());
    }
}
