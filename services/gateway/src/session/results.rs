//! Reads back a tool's result as the client sent it, even if the model saw only a preview. It comes
//! in pieces that any gRPC client accepts.
//!
//! A search lets go of the session's lock now and then, so it holds up no turn. A long result is read
//! from the store once, and kept until its last piece has been asked for.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use hearth_proto::v1::{self, part::Kind, read_result_request::Result as Wanted};
use prost::Message;

use super::{Sessions, history, views::key};
use crate::{
    cache::Shelf,
    error::Error,
    store::{SessionKey, Store, Stored, TurnIndex},
};

const PIECE_BYTES: usize = 1 << 20;
/// How many are searched under one taking of the lock.
const TURNS_AT_ONCE: u32 = 64;
/// Room for two of the longest results.
const READINGS_BYTES: usize = 66 << 20;

/// For each session, the result that a client is part of the way through.
pub struct Readings(Shelf<Arc<Reading>>);

struct Reading {
    place: v1::PartRef,
    text: String,
    is_error: bool,
    /// It was found as the latest result of its call.
    is_latest: bool,
}

/// One text of a turn's messages or attachments.
struct Text<'a> {
    place: v1::PartRef,
    text: &'a mut String,
    is_error: bool,
}

enum Search {
    Found(v1::ReadResultResponse),
    /// Among the turns before this one.
    GoesOn(u32),
}

impl Sessions {
    pub async fn read_result(
        self: &Arc<Self>,
        session_key: SessionKey,
        v1::ReadResultRequest { result, offset, .. }: v1::ReadResultRequest,
    ) -> Result<v1::ReadResultResponse, Error> {
        let wanted = result.filter(|wanted| *wanted != Wanted::CallId(String::new()));
        let wanted = wanted.ok_or_else(|| Error::Invalid("give `call_id` or `part`".to_owned()))?;
        let (first, mut end) = match &wanted {
            Wanted::CallId(_) => (0, u32::MAX),
            Wanted::Part(part) => (part.turn_index, part.turn_index.saturating_add(1)),
        };
        while first < end {
            let wanted = wanted.clone();
            let search = self.locked(session_key.clone(), move |this, session, _| {
                this.readings.search(&this.store, &session, first..end, &wanted, offset)
            });
            match search.await? {
                Search::Found(piece) => return Ok(piece),
                Search::GoesOn(before) => end = before,
            }
        }
        Err(Error::NotFound("the session has no such result".to_owned()))
    }
}

impl Readings {
    pub fn new() -> Self {
        Self(Shelf::new(READINGS_BYTES))
    }

    pub fn forget(&self, session: &Stored) {
        self.0.remove(key(session));
    }

    /// Looks in the last few of `turns`.
    fn search(
        &self,
        store: &Store,
        session: &Stored,
        turns: Range<u32>,
        wanted: &Wanted,
        offset: u64,
    ) -> Result<Search, Error> {
        let end = turns.end.min(session.turn_count);
        let start = turns.start.max(end.saturating_sub(TURNS_AT_ONCE)).min(end);
        let kept = self.0.get(key(session)).filter(|kept| {
            let is_named = matches!(wanted, Wanted::Part(_));
            offset > 0 && is_at(wanted, &kept.place) && (is_named || kept.is_latest)
        });
        let found = match kept {
            Some(kept) => Some(kept),
            None => find(store, session, start..end, wanted)?.map(Arc::new),
        };
        let Some(reading) = found else { return Ok(Search::GoesOn(start)) };
        let piece = reading.piece(offset)?;
        if piece.next_offset > 0 {
            self.0.put(key(session), Arc::clone(&reading), reading.text.len());
        } else {
            self.forget(session);
        }
        Ok(Search::Found(piece))
    }
}

impl Reading {
    fn piece(&self, offset: u64) -> Result<v1::ReadResultResponse, Error> {
        let rest = usize::try_from(offset).ok().and_then(|offset| self.text.get(offset..));
        let rest =
            rest.ok_or_else(|| Error::Invalid("`offset` is not from this result".to_owned()))?;
        let length = rest.floor_char_boundary(PIECE_BYTES);
        Ok(v1::ReadResultResponse {
            text: rest[..length].to_owned(),
            next_offset: if length < rest.len() { offset + length as u64 } else { 0 },
            total_bytes: self.text.len() as u64,
            part: Some(self.place.clone()),
            is_error: self.is_error,
        })
    }
}

fn find(
    store: &Store,
    session: &Stored,
    turns: Range<u32>,
    wanted: &Wanted,
) -> Result<Option<Reading>, Error> {
    let is_latest = matches!(wanted, Wanted::CallId(_));
    for index in turns.rev() {
        let mut turn = history::describe(store.turn(session, TurnIndex(index))?);
        let found = texts(index, &mut turn.messages, &mut turn.attachments)
            .into_iter()
            .rfind(|it| is_at(wanted, &it.place));
        if let Some(Text { place, text, is_error }) = found {
            return Ok(Some(Reading { place, text: std::mem::take(text), is_error, is_latest }));
        }
    }
    Ok(None)
}

fn is_at(wanted: &Wanted, place: &v1::PartRef) -> bool {
    let indices = |part: &v1::PartRef| {
        (part.turn_index, part.message_index, part.part_index, part.attachment_index)
    };
    match wanted {
        Wanted::CallId(call_id) => place.call_id == *call_id,
        Wanted::Part(part) => indices(part) == indices(place),
    }
}

/// Empties the longest texts of `turn` until it has at most `most_bytes`.
pub fn omit_longest(turn: &mut v1::Turn, index: u32, most_bytes: usize) {
    let mut bytes = turn.encoded_len();
    if bytes <= most_bytes {
        return;
    }
    let mut texts = texts(index, &mut turn.messages, &mut turn.attachments);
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

fn texts<'a>(
    turn_index: u32,
    messages: &'a mut [v1::ChatMessage],
    attachments: &'a mut [v1::Attachment],
) -> Vec<Text<'a>> {
    let mut texts = Vec::new();
    for (index, v1::Attachment { text, .. }) in (0..).zip(attachments) {
        let place = v1::PartRef { turn_index, attachment_index: Some(index), ..Default::default() };
        texts.push(Text { place, text, is_error: false });
    }
    for (message_index, message) in (0..).zip(messages) {
        let place = |part_index, call_id| v1::PartRef {
            turn_index,
            message_index,
            part_index,
            call_id,
            attachment_index: None,
        };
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
                Some(
                    Kind::Text(text)
                    | Kind::Thinking(text)
                    | Kind::Call(v1::ToolCall { arguments_json: text, .. }),
                ) => {
                    texts.push(Text { place: place(index, String::new()), text, is_error: false });
                }
                None => {}
            }
        }
        if part_count == 0 || !message.text.is_empty() {
            let (place, text) = (place(part_count, String::new()), &mut message.text);
            texts.push(Text { place, text, is_error: false });
        }
    }
    texts
}
