//! Which pages of the arena, or of a slab file, hold what. Blocks of any size share them.
//!
//! The pages are cut into spans that are linked in address order. No two free spans are neighbours.
//! A block takes the smallest free span that it fits in, or else a [`Window`] that eviction clears.

mod clearing;
mod shape;

use std::{collections::BTreeSet, iter, ops::Range};

pub(crate) use clearing::{Window, cheapest_window};
pub(crate) use shape::{Shape, Trend};

use crate::slab::{Handle, Slab};

/// The unit of space, and what direct I/O needs of addresses, offsets and lengths.
pub(crate) const PAGE_BYTES: usize = 4096;

/// A number of pages, or the number of a page.
pub(crate) type Pages = u32;

/// The room that a block takes on every tier. It is at most `MAX_BLOCK_BYTES` long.
pub(crate) fn pages_for(block_bytes: usize) -> Pages {
    block_bytes.div_ceil(PAGE_BYTES) as Pages
}

pub(crate) fn bytes_of(pages: Pages) -> u64 {
    u64::from(pages) * PAGE_BYTES as u64
}

/// Pages that have been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent(Handle);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Free,
    /// Being filled, and not a block yet.
    Reserved,
    /// A block, named by its handle in the tier's tree.
    Block(Handle),
}

#[derive(Clone, Copy)]
struct Span {
    start: Pages,
    end: Pages,
    before: Option<Handle>,
    after: Option<Handle>,
    content: Content,
}

#[derive(Default)]
pub(crate) struct Space {
    spans: Slab<Span>,
    last: Option<Handle>,
    /// The free spans, ordered by length and then by start.
    free: BTreeSet<(Pages, Pages, Handle)>,
    used: Pages,
}

impl Space {
    pub fn pages(&self) -> Pages {
        self.last.map_or(0, |last| self.spans[last].end)
    }

    pub fn used(&self) -> Pages {
        self.used
    }

    pub fn range(&self, extent: Extent) -> Range<Pages> {
        let span = &self.spans[extent.0];
        span.start..span.end
    }

    /// Adds free pages, up to `end`.
    pub fn grow_to(&mut self, end: Pages) {
        if end > self.pages() {
            let added = self.append(end);
            self.give_back(added);
        }
    }

    /// Adds pages that are taken, up to `end`.
    pub fn append(&mut self, end: Pages) -> Extent {
        let start = self.pages();
        let span = Span { start, end, before: self.last, after: None, content: Content::Reserved };
        self.used += end - start;
        let handle = self.spans.insert(span);
        self.link(span.before, Some(handle));
        self.link(Some(handle), None);
        Extent(handle)
    }

    /// Takes free pages, if there are enough in one piece.
    pub fn take(&mut self, shape: Shape) -> Option<Extent> {
        let mut spans = self.free.range((shape.pages, 0, Handle::MIN)..);
        let (handle, start) = spans.find_map(|&(pages, first, handle)| {
            let start = shape.first_start_from(first)?;
            (start - first <= pages - shape.pages).then_some((handle, start))
        })?;
        Some(self.carve(handle, start..start + shape.pages))
    }

    /// Notes which block is in `extent`, so that a window can evict it.
    pub fn assign(&mut self, extent: Extent, block: Handle) {
        self.spans[extent.0].content = Content::Block(block);
    }

    pub fn give_back(&mut self, extent: Extent) {
        self.release(extent.0);
    }

    /// Takes a window. Returns the blocks that were in it, each with its first page: their extents
    /// are gone.
    pub fn seize(&mut self, window: Window) -> (Extent, Vec<(Handle, Pages)>) {
        let mut evicted = Vec::new();
        let mut handle = window.first;
        loop {
            if let Span { content: Content::Block(block), start, .. } = self.spans[handle] {
                evicted.push((block, start));
                handle = self.release(handle);
            }
            match self.spans[handle] {
                Span { end, after: Some(after), .. } if end < window.pages.end => handle = after,
                _ => return (self.carve(handle, window.pages), evicted),
            }
        }
    }

    /// The spans from `first` on, in address order.
    fn spans_from(&self, first: Handle) -> impl Iterator<Item = &Span> {
        let handles = iter::successors(Some(first), |&handle| self.spans[handle].after);
        handles.map(|handle| &self.spans[handle])
    }

    fn if_free(&self, handle: Option<Handle>) -> Option<Handle> {
        handle.filter(|&handle| self.spans[handle].content == Content::Free)
    }

    /// Frees a span, which swallows its free neighbours.
    fn release(&mut self, handle: Handle) -> Handle {
        let mut span = self.spans[handle];
        debug_assert!(span.content != Content::Free);
        self.used -= span.end - span.start;
        if let Some(before) = self.if_free(span.before) {
            Span { start: span.start, before: span.before, .. } = self.unlist(before);
            self.spans.vacate(before);
        }
        if let Some(after) = self.if_free(span.after) {
            Span { end: span.end, after: span.after, .. } = self.unlist(after);
            self.spans.vacate(after);
        }
        self.spans[handle] = span;
        self.list(handle);
        handle
    }

    /// Reserves `pages` of a free span. What is left on either side stays free.
    fn carve(&mut self, handle: Handle, pages: Range<Pages>) -> Extent {
        let span = self.unlist(handle);
        let Range { start, end } = pages;
        self.spans[handle] = Span { start, end, content: Content::Reserved, ..span };
        self.used += end - start;
        if span.start < start {
            let rest = self.spans.insert(Span { end: start, after: Some(handle), ..span });
            self.list(rest);
        }
        if end < span.end {
            let rest = self.spans.insert(Span { start: end, before: Some(handle), ..span });
            self.list(rest);
        }
        Extent(handle)
    }

    /// Makes a span free, and known to the neighbours that it names.
    fn list(&mut self, handle: Handle) {
        self.spans[handle].content = Content::Free;
        let span = self.spans[handle];
        self.free.insert((span.end - span.start, span.start, handle));
        self.link(span.before, Some(handle));
        self.link(Some(handle), span.after);
    }

    fn unlist(&mut self, handle: Handle) -> Span {
        let span = self.spans[handle];
        let listed = self.free.remove(&(span.end - span.start, span.start, handle));
        debug_assert!(listed);
        span
    }

    fn link(&mut self, before: Option<Handle>, after: Option<Handle>) {
        if let Some(before) = before {
            self.spans[before].after = after;
        }
        match after {
            Some(after) => self.spans[after].before = before,
            None => self.last = before,
        }
    }
}
