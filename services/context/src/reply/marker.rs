//! Finding a marker such as `</think>` in a stream.
//!
//! A marker's `<` is its only one, so a failed match never hides the start of another.

use std::mem;

/// Passes text on until a marker. It holds back what may be the marker, and white space before it.
pub struct Until {
    marker: &'static str,
    held: String,
    matched: usize,
}

impl Until {
    pub fn new(marker: &'static str) -> Self {
        Self { marker, held: String::new(), matched: 0 }
    }

    /// Returns whether `character` completes the marker.
    pub fn push(&mut self, character: char, mut release: impl FnMut(&str)) -> bool {
        if self.matched > 0 && !self.marker[self.matched..].starts_with(character) {
            release(&self.held);
            self.held.clear();
            self.matched = 0;
        }
        self.held.push(character);
        if self.marker[self.matched..].starts_with(character) {
            self.matched += character.len_utf8();
        } else if !character.is_whitespace() {
            release(&self.held);
            self.held.clear();
        }
        self.matched == self.marker.len()
    }

    /// White space, and then as much of the marker as has come.
    pub fn held(&self) -> &str {
        &self.held
    }
}

/// Finds out whether a marker is the next thing after white space. The default has no marker.
#[derive(Default)]
pub struct Edge {
    /// What has yet to come of it.
    marker: &'static str,
    is_inside: bool,
    held: String,
}

pub enum Seen {
    Nothing,
    Marker,
    /// All that was pushed.
    Other(String),
}

impl Edge {
    pub fn new(marker: &'static str) -> Self {
        Self { marker, ..Self::default() }
    }

    pub fn push(&mut self, character: char) -> Seen {
        self.held.push(character);
        match self.marker.strip_prefix(character) {
            Some("") => Seen::Marker,
            Some(rest) => {
                self.marker = rest;
                self.is_inside = true;
                Seen::Nothing
            }
            None if character.is_whitespace() && !self.is_inside => Seen::Nothing,
            None => Seen::Other(mem::take(&mut self.held)),
        }
    }

    pub fn held(&self) -> &str {
        &self.held
    }
}
