//! The caller's memory, block by block. This is the only place where an address becomes a slice.
//!
//! A buffer is held for as long as any block in it, so Python can neither free nor resize it. As
//! with `socket.recv_into`, other threads must leave it alone during a call.

#![allow(unsafe_code)]

use std::{ptr, slice, sync::Arc};

use hearth_kvstore::transfer::{Sink, Source};
use pyo3::{buffer::PyUntypedBuffer, exceptions::PyValueError, prelude::*};

/// A contiguous run of bytes. It is never empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
}

/// Where a batch of blocks lies. Each may be in many places.
#[pyclass(frozen, module = "hearthkv")]
#[derive(Clone)]
pub struct Blocks {
    places: Arc<[Vec<Span>]>,
    buffers: Arc<[PyUntypedBuffer]>,
}

impl Blocks {
    /// Every span of `places` must lie in one of the `buffers`.
    pub fn within(buffers: Arc<[PyUntypedBuffer]>, places: Vec<Vec<Span>>) -> Self {
        Self { places: places.into(), buffers }
    }

    /// Takes `Blocks`, or a buffer for each block.
    pub fn of(blocks: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(blocks) = blocks.cast::<Self>() {
            return Ok(blocks.get().clone());
        }
        let buffers = buffers(blocks)?;
        if buffers.iter().any(|buffer| !buffer.is_c_contiguous() || buffer.len_bytes() == 0) {
            return Err(PyValueError::new_err(
                "a block's buffer must be contiguous, and not empty",
            ));
        }
        let whole = |buffer: &PyUntypedBuffer| {
            vec![Span { address: buffer.buf_ptr().expose_provenance(), bytes: buffer.len_bytes() }]
        };
        Ok(Self { places: buffers.iter().map(whole).collect(), buffers })
    }

    pub fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        let bytes = |span: &Span| {
            // SAFETY: the span lies in a buffer that `self` holds, or its caller has vouched for it.
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(span.address), span.bytes) }
        };
        self.places.iter().map(move |spans| spans.iter().map(bytes).collect())
    }

    pub fn sinks(&mut self) -> PyResult<impl Iterator<Item = Sink<'_>>> {
        if self.buffers.iter().any(PyUntypedBuffer::readonly) {
            return Err(PyValueError::new_err("cannot get a block into read-only memory"));
        }
        let mut spans = self.places.concat();
        spans.sort_unstable();
        if spans.windows(2).any(|pair| pair[0].address + pair[0].bytes > pair[1].address) {
            return Err(PyValueError::new_err("cannot get blocks into memory that overlaps"));
        }
        let bytes = |span: &Span| {
            let start = ptr::with_exposed_provenance_mut(span.address);
            // SAFETY: as in `sources`. The memory is writable, and no two spans overlap.
            unsafe { slice::from_raw_parts_mut(start, span.bytes) }
        };
        Ok(self.places.iter().map(move |spans| spans.iter().map(bytes).collect()))
    }
}

#[pymethods]
impl Blocks {
    /// Deals the pieces of host memory at `addresses` to `count` blocks, in equal runs. As with
    /// `ctypes`, nothing checks that the memory exists.
    #[staticmethod]
    fn at(addresses: Vec<usize>, sizes: Vec<usize>, count: usize) -> PyResult<Self> {
        let pieces = addresses.len();
        if sizes.len() != pieces || !pieces.is_multiple_of(count) || pieces < count {
            let sizes = sizes.len();
            let cause = format!("{pieces} addresses and {sizes} sizes do not make {count} blocks");
            return Err(PyValueError::new_err(cause));
        }
        let spans = addresses.into_iter().zip(sizes);
        let spans: Vec<_> = spans.map(|(address, bytes)| Span { address, bytes }).collect();
        let is_absurd = |span: &Span| {
            let end = span.address.saturating_add(span.bytes);
            span.bytes > 0 && (span.address == 0 || isize::try_from(end).is_err())
        };
        if spans.iter().any(is_absurd) {
            return Err(PyValueError::new_err("an address is null, or outside any memory"));
        }
        let filled = |run: &[Span]| run.iter().copied().filter(|span| span.bytes > 0).collect();
        let runs = spans.chunks(pieces.checked_div(count).unwrap_or(1));
        Ok(Self { places: runs.map(filled).collect(), buffers: Arc::new([]) })
    }

    /// The bytes of each block.
    pub fn sizes(&self) -> Vec<usize> {
        self.places.iter().map(|spans| spans.iter().map(|span| span.bytes).sum()).collect()
    }

    pub fn __len__(&self) -> usize {
        self.places.len()
    }
}

/// Holds the buffer of each of `objects`.
pub fn buffers(objects: &Bound<'_, PyAny>) -> PyResult<Arc<[PyUntypedBuffer]>> {
    objects.try_iter()?.map(|object| PyUntypedBuffer::get(&object?)).collect()
}
