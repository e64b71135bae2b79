//! An engine's paged KV cache in host memory. Page `n` is row `n` of each of its layers, one layer
//! after another and each in C order, whatever their strides.

use std::sync::Arc;

use pyo3::{
    buffer::PyUntypedBuffer,
    exceptions::{PyIndexError, PyValueError},
    prelude::*,
};

use crate::blocks::{Blocks, Span, buffers};

/// A page in more pieces than this is not in its layers' order of memory, and would crawl.
const MOST_PIECES: usize = 1 << 16;

/// One piece of every page.
struct Piece {
    /// Where the piece lies in page 0.
    first: Span,
    page_stride: usize,
}

/// Arrays whose first axis is the page.
#[pyclass(frozen, module = "hearthkv")]
pub struct Pages {
    layers: Arc<[PyUntypedBuffer]>,
    pieces: Vec<Piece>,
    count: usize,
    /// The bytes of one page, over all layers.
    #[pyo3(get)]
    page_bytes: usize,
}

#[pymethods]
impl Pages {
    #[new]
    fn new(layers: &Bound<'_, PyAny>) -> PyResult<Self> {
        let layers = buffers(layers)?;
        let rows = |layer: &PyUntypedBuffer| layer.shape().first().copied();
        let count = layers.first().and_then(rows);
        let Some(count) = count.filter(|_| layers.iter().all(|layer| rows(layer) == count)) else {
            return Err(PyValueError::new_err("pages need layers, each with as many rows"));
        };
        let mut pieces = Vec::new();
        for layer in layers.iter() {
            cut(layer, &mut pieces).map_err(PyValueError::new_err)?;
        }
        let page_bytes = pieces.iter().map(|piece| piece.first.bytes).sum();
        Ok(Self { layers, pieces, count, page_bytes })
    }

    fn __len__(&self) -> usize {
        self.count
    }

    /// One block for each of `pages`.
    fn select(&self, pages: Vec<usize>) -> PyResult<Blocks> {
        if let Some(page) = pages.iter().find(|page| **page >= self.count) {
            return Err(PyIndexError::new_err(format!("no page {page} among {}", self.count)));
        }
        let spans = |page: usize| {
            let span = |Piece { first, page_stride }: &Piece| Span {
                address: first.address + page * page_stride,
                bytes: first.bytes,
            };
            self.pieces.iter().map(span).collect()
        };
        Ok(Blocks::within(self.layers.clone(), pages.into_iter().map(spans).collect()))
    }
}

/// Appends the pieces of a layer's rows. Neighbours in memory become one piece.
fn cut(layer: &PyUntypedBuffer, pieces: &mut Vec<Piece>) -> Result<(), &'static str> {
    let strides: Result<Vec<usize>, _> =
        layer.strides().iter().map(|&stride| stride.try_into()).collect();
    let strides = strides.map_err(|_| "a layer's strides must not be negative")?;
    if layer.len_bytes() == 0 || layer.suboffsets().is_some() {
        return Err("a layer must be a plain array, and not empty");
    }
    let axes = layer.shape().iter().copied().zip(strides.iter().copied()).skip(1);
    let mut axes: Vec<_> = axes.filter(|(length, _)| *length > 1).collect();
    let mut bytes = layer.item_size();
    while let Some((length, _)) = axes.pop_if(|(_, stride)| *stride == bytes) {
        bytes *= length;
    }
    if pieces.len() + axes.iter().map(|(length, _)| length).product::<usize>() > MOST_PIECES {
        return Err("a page is in too many pieces: give each layer its axes in order of memory");
    }
    let mut addresses = vec![layer.buf_ptr().expose_provenance()];
    for (length, stride) in axes {
        let along = |start: &usize| (0..length).map(|index| start + index * stride).collect();
        addresses = addresses.iter().flat_map::<Vec<_>, _>(along).collect();
    }
    let page_stride = strides[0];
    for address in addresses {
        let adjoins = |last: &&mut Piece| {
            last.page_stride == page_stride && last.first.address + last.first.bytes == address
        };
        match pieces.last_mut().filter(adjoins) {
            Some(last) => last.first.bytes += bytes,
            None => pieces.push(Piece { first: Span { address, bytes }, page_stride }),
        }
    }
    Ok(())
}
