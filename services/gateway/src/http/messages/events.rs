//! Writes a reply as a stream of events.
//!
//! One block is open at a time, and a delta only ever goes to a block of its own type. Every frame is
//! named, since the Python SDK skips one that is not.

use serde::Serialize;
use serde_json::{Value, json};

use super::{response::Envelope, signature};
use crate::{
    error::Error,
    http::{error::ApiError, sse::Frames},
    turn::Step,
};

pub struct Events {
    pub envelope: Envelope,
    open: Option<Open>,
    /// The index of the content block that is open, or else of the next one.
    index: usize,
}

enum Open {
    Text,
    /// With the text so far, which is signed at the end.
    Thinking(String),
    Call,
    Compaction,
}

/// The event that is sent for each token, and so is written without building a `Value`.
#[derive(Serialize)]
#[serde(tag = "type", rename = "content_block_delta")]
struct BlockDelta<'a> {
    index: usize,
    delta: Delta<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "input_json_delta")]
    Arguments { partial_json: &'a str },
}

impl Events {
    pub fn new(envelope: Envelope) -> Self {
        Self { envelope, open: None, index: 0 }
    }

    pub fn write(&mut self, step: Result<Step, Error>, frames: &mut Frames) {
        match step {
            Ok(Step::KeepAlive) => send(frames, &json!({ "type": "ping" })),
            Ok(Step::Started(start)) => {
                let message = self.envelope.opening(&start.usage, &start.diagnosis);
                send(frames, &json!({ "type": "message_start", "message": message }));
                self.hand_over(frames);
            }
            Ok(Step::Text(delta)) if delta.text.is_empty() => {}
            Ok(Step::Text(delta)) => {
                if !matches!(self.open, Some(Open::Text)) {
                    self.start(Open::Text, json!({ "type": "text", "text": "" }), frames);
                }
                self.delta(Delta::Text { text: &delta.text }, frames);
            }
            Ok(Step::Thinking(text)) => self.think(&text, frames),
            Ok(Step::CallStarted { id, name }) => {
                let block = json!({ "type": "tool_use", "id": id, "name": name, "input": {} });
                self.start(Open::Call, block, frames);
            }
            Ok(Step::CallArguments(json)) => {
                self.delta(Delta::Arguments { partial_json: &json }, frames);
            }
            Ok(Step::CallEnded) => self.stop(frames),
            Ok(Step::Ended(outcome)) => {
                self.stop(frames);
                send(frames, &self.envelope.closing(&outcome));
                send(frames, &json!({ "type": "message_stop" }));
            }
            Err(error) => send(frames, &ApiError::from(error).anthropic_body()),
        }
    }

    /// A compaction is the first block, and comes in one delta.
    fn hand_over(&mut self, frames: &mut Frames) {
        let Some(mut delta) = self.envelope.compaction() else { return };
        let block = json!({ "type": "compaction", "content": null, "encrypted_content": null });
        self.start(Open::Compaction, block, frames);
        delta["type"] = "compaction_delta".into();
        send(
            frames,
            &json!({ "type": "content_block_delta", "index": self.index, "delta": delta }),
        );
        self.stop(frames);
    }

    fn think(&mut self, text: &str, frames: &mut Frames) {
        if let Some(Open::Thinking(so_far)) = &mut self.open {
            so_far.push_str(text);
        } else {
            let block = json!({ "type": "thinking", "thinking": "", "signature": "" });
            self.start(Open::Thinking(text.to_owned()), block, frames);
        }
        if self.envelope.shape.omits_thinking {
            // Steps are arriving, so no keep-alive would come.
            send(frames, &json!({ "type": "ping" }));
        } else {
            self.delta(Delta::Thinking { thinking: text }, frames);
        }
    }

    fn start(&mut self, open: Open, block: Value, frames: &mut Frames) {
        self.stop(frames);
        self.open = Some(open);
        let index = self.index;
        send(
            frames,
            &json!({ "type": "content_block_start", "index": index, "content_block": block }),
        );
    }

    fn delta(&self, delta: Delta, frames: &mut Frames) {
        frames.event("content_block_delta", &BlockDelta { index: self.index, delta });
    }

    fn stop(&mut self, frames: &mut Frames) {
        let Some(open) = self.open.take() else { return };
        if let Open::Thinking(text) = open {
            let signature = signature::sign(&text, self.envelope.shape.omits_thinking);
            self.delta(Delta::Signature { signature: &signature }, frames);
        }
        send(frames, &json!({ "type": "content_block_stop", "index": self.index }));
        self.index += 1;
    }
}

fn send(frames: &mut Frames, event: &Value) {
    frames.event(event["type"].as_str().unwrap_or_default(), event);
}
