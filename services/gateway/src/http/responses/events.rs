//! Numbers and writes the events of one response. A response that is not streamed goes through the
//! same events, but none is written.

use serde::Serialize;

use crate::http::sse::Frames;

pub struct Events<'a> {
    pub frames: Option<&'a mut Frames>,
    pub next_number: u64,
}

#[derive(Serialize)]
struct Event<Fields> {
    r#type: &'static str,
    sequence_number: u64,
    #[serde(flatten)]
    fields: Fields,
}

impl Events<'_> {
    pub fn send<Fields: Serialize>(&mut self, name: &'static str, fields: impl FnOnce() -> Fields) {
        if let Some(frames) = &mut self.frames {
            let event = Event { r#type: name, sequence_number: self.next_number, fields: fields() };
            frames.event(name, &event);
            self.next_number += 1;
        }
    }
}
