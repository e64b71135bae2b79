//! Collects a request's `cache_control` markers as breakpoints, while its blocks are read in order.

use hearth_context::Place;

use super::wire::CacheControl;
use crate::{
    cache::MAX_BREAKPOINTS,
    turn::{Breakpoint, Ttl},
};

/// The request's `cache_control` markers.
#[derive(Default)]
pub struct Marks {
    pub breakpoints: Vec<Breakpoint>,
    on_last_block: Option<Ttl>,
}

impl Marks {
    /// The TTL that a top-level marker adds. It adds none if the last block has its own.
    pub fn automatic(&self, marker: Option<CacheControl>) -> Result<Option<Ttl>, String> {
        match (marker.map(CacheControl::ttl), self.on_last_block) {
            (Some(asked), Some(marked)) if asked != marked => {
                Err("`cache_control` has another `ttl` than the last block's".to_owned())
            }
            (_, Some(_)) => Ok(None),
            (asked, None) => Ok(asked),
        }
    }

    pub fn note(&mut self, marker: Option<CacheControl>, after: Place) {
        self.on_last_block = marker.map(CacheControl::ttl);
        self.breakpoints.extend(self.on_last_block.map(|ttl| Breakpoint::new(after, ttl)));
    }

    /// Notes more text in a message, which follows the markers that it has so far.
    pub fn follow(&mut self, message: Place, bytes: usize) {
        let earlier = self.breakpoints.iter_mut().rev().take(MAX_BREAKPOINTS);
        earlier.filter(|mark| mark.after == message).for_each(|mark| mark.before_bytes += bytes);
    }
}
