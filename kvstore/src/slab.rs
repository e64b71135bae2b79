//! Arrays that grow a chunk at a time. Nothing is ever copied, so no push stalls the pool's lock.

use std::{
    num::NonZeroU32,
    ops::{Index, IndexMut},
};

const CHUNK_ITEMS: usize = 1024;

/// A `Vec` that never moves its items.
pub(crate) struct Chunked<T> {
    chunks: Vec<Vec<T>>,
    len: usize,
}

impl<T> Default for Chunked<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), len: 0 }
    }
}

impl<T> Chunked<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, item: T) {
        if self.len == self.chunks.len() * CHUNK_ITEMS {
            self.chunks.push(Vec::with_capacity(CHUNK_ITEMS));
        }
        self.chunks[self.len / CHUNK_ITEMS].push(item);
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        self.chunks[self.len / CHUNK_ITEMS].pop()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.iter().flatten()
    }
}

impl<T> Index<usize> for Chunked<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.chunks[index / CHUNK_ITEMS][index % CHUNK_ITEMS]
    }
}

impl<T> IndexMut<usize> for Chunked<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.chunks[index / CHUNK_ITEMS][index % CHUNK_ITEMS]
    }
}

/// Names an item of a [`Slab`] until it is vacated. Four bytes, in an `Option` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Handle(NonZeroU32);

impl Handle {
    pub const MIN: Self = Self(NonZeroU32::MIN);

    pub fn at(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("fewer than 2^32 items, as they would take 100 GB"))
    }

    /// Counts from zero, with few gaps, so that a table beside the slab can be an array.
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Items that link to each other by [`Handle`].
pub(crate) struct Slab<T> {
    items: Chunked<T>,
    vacant: Chunked<Handle>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { items: Chunked::default(), vacant: Chunked::default() }
    }
}

impl<T> Slab<T> {
    pub fn insert(&mut self, item: T) -> Handle {
        if let Some(handle) = self.vacant.pop() {
            self[handle] = item;
            return handle;
        }
        self.items.push(item);
        Handle::at(self.items.len() - 1)
    }

    /// Lets the place be reused. The item lies there until then.
    pub(crate) fn vacate(&mut self, handle: Handle) {
        self.vacant.push(handle);
    }

    /// Every place, vacated ones included.
    pub fn places(&self) -> &Chunked<T> {
        &self.items
    }
}

impl<T> Index<Handle> for Slab<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.items[handle.index()]
    }
}

impl<T> IndexMut<Handle> for Slab<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        &mut self.items[handle.index()]
    }
}
