//! Reads back a tool's result as the client sent it, even if the model saw only a preview. It comes
//! in pieces that any gRPC client accepts.

use std::cmp::Reverse;

use hearth_proto::v1::{self, part::Kind, read_result_request::Result as Wanted};
use prost::Message;

use crate::{
    error::Error,
    store::{Store, Stored, TurnIndex},
};

const PIECE_BYTES: usize = 1 << 20;

/// One text of a turn's messages.
struct Text<'a> {
    place: v1::PartRef,
    text: &'a mut String,
    is_error: bool,
}

pub fn read(
    store: &Store,
    session: &Stored,
    request: v1::ReadResultRequest,
) -> Result<v1::ReadResultResponse, Error> {
    let wanted = request.result.filter(|wanted| *wanted != Wanted::CallId(String::new()));
    let wanted = wanted.ok_or_else(|| Error::Invalid("give `call_id` or `part`".to_owned()))?;
    let turns = match &wanted {
        Wanted::CallId(_) => 0..session.turn_count,
        Wanted::Part(part) => {
            part.turn_index..part.turn_index.saturating_add(1).min(session.turn_count)
        }
    };
    let is_wanted = |Text { place, .. }: &Text| match &wanted {
        Wanted::CallId(call_id) => place.call_id == *call_id,
        Wanted::Part(part) => {
            (part.message_index, part.part_index) == (place.message_index, place.part_index)
        }
    };
    for index in turns.rev() {
        let mut messages = store.turn(session, TurnIndex(index))?.request.messages;
        if let Some(found) = texts(index, &mut messages).into_iter().rfind(is_wanted) {
            return piece(found, request.offset);
        }
    }
    Err(Error::NotFound("the session has no such result".to_owned()))
}

/// Empties the longest texts of `turn` until it has at most `most_bytes`.
pub fn omit_longest(turn: &mut v1::Turn, index: u32, most_bytes: usize) {
    let mut bytes = turn.encoded_len();
    if bytes <= most_bytes {
        return;
    }
    let mut texts = texts(index, &mut turn.messages);
    texts.sort_by_key(|found| Reverse(found.text.len()));
    for Text { place, text, .. } in texts {
        let freed_bytes = text.len().saturating_sub(place.encoded_len() + 8);
        if bytes <= most_bytes || freed_bytes == 0 {
            break;
        }
        bytes -= freed_bytes;
        *text = String::new();
        turn.omitted.push(place);
    }
}

fn texts(turn_index: u32, messages: &mut [v1::ChatMessage]) -> Vec<Text<'_>> {
    let mut texts = Vec::new();
    for (message_index, message) in (0..).zip(messages) {
        let place =
            |part_index, call_id| v1::PartRef { turn_index, message_index, part_index, call_id };
        let part_count = message.parts.len() as u32;
        for (index, part) in (0..).zip(&mut message.parts) {
            match &mut part.kind {
                Some(Kind::Result(v1::ToolResult { call_id, text, is_error })) => {
                    texts.push(Text {
                        place: place(index, call_id.clone()),
                        text,
                        is_error: *is_error,
                    });
                }
                Some(Kind::Text(text) | Kind::Thinking(text)) => {
                    texts.push(Text { place: place(index, String::new()), text, is_error: false });
                }
                Some(Kind::Call(_)) | None => {}
            }
        }
        if part_count == 0 || !message.text.is_empty() {
            let (place, text) = (place(part_count, String::new()), &mut message.text);
            texts.push(Text { place, text, is_error: false });
        }
    }
    texts
}

fn piece(
    Text { place, text, is_error }: Text,
    offset: u64,
) -> Result<v1::ReadResultResponse, Error> {
    let rest = usize::try_from(offset).ok().and_then(|offset| text.get(offset..));
    let rest = rest.ok_or_else(|| Error::Invalid("`offset` is not from this result".to_owned()))?;
    let length = rest.floor_char_boundary(PIECE_BYTES);
    Ok(v1::ReadResultResponse {
        text: rest[..length].to_owned(),
        next_offset: if length < rest.len() { offset + length as u64 } else { 0 },
        total_bytes: text.len() as u64,
        part: Some(place),
        is_error,
    })
}
