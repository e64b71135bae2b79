//! A weight matrix, packed once into the order in which the inner loop reads it.
//!
//! A panel holds one tile's width of output columns as `[depth][column]` pairs, so that a product
//! reads memory straight through. Depth and columns are padded with zeros.

use std::{io, marker::PhantomData};

use super::{
    arena::{Arena, Slab},
    pairs::{Encoding, Pair},
    simd::{InstructionSet, Simd, with_simd},
    threads,
    tile::{Columns, STRIDE_PAIRS},
};
use crate::checkpoint::Projection;

/// One or more projections of the same input, packed for one instruction set.
pub struct Panels {
    pub(super) instructions: InstructionSet,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Vectors of columns alternate between a gate and the value that it lets through.
    pub(super) gated: bool,
    /// In pairs.
    pub(super) depth: usize,
    pub(super) pairs: Slab,
    /// For each column.
    pub(super) scales: Vec<f32>,
    pub(super) biases: Vec<f32>,
}

/// How projections make up a matrix.
#[derive(Clone, Copy)]
pub enum Parts<'a> {
    /// Their outputs follow one another.
    Stacked(&'a [Projection<'a>]),
    /// The output is `silu(gate) * up`.
    Gated { gate: &'a Projection<'a>, up: &'a Projection<'a> },
}

impl<'a> Parts<'a> {
    /// The projection and its row behind a packed column, or `None` for padding.
    fn source(self, column: usize, lanes: usize) -> Option<(&'a Projection<'a>, usize)> {
        match self {
            Self::Stacked(parts) => {
                let mut rows = parts.iter().scan(0, |first, part| {
                    let row = column.checked_sub(*first)?;
                    *first += part.outputs;
                    Some((part, row))
                });
                rows.find(|(part, row)| *row < part.outputs)
            }
            Self::Gated { gate, up } => {
                let vector = column / lanes;
                let row = vector / 2 * lanes + column % lanes;
                (row < gate.outputs).then_some(([gate, up][vector % 2], row))
            }
        }
    }
}

impl Panels {
    pub fn pack(instructions: InstructionSet, arena: &mut Arena, parts: Parts) -> io::Result<Self> {
        with_simd!(instructions, |simd| Self::pack_with(simd, instructions, arena, parts))
    }

    fn pack_with<S: Simd>(
        simd: S,
        instructions: InstructionSet,
        arena: &mut Arena,
        parts: Parts,
    ) -> io::Result<Self> {
        let (inputs, outputs, gated) = match parts {
            Parts::Stacked(parts) => {
                (parts[0].inputs, parts.iter().map(|part| part.outputs).sum(), false)
            }
            Parts::Gated { gate, .. } => (gate.inputs, gate.outputs, true),
        };
        let width = S::TILE_COLUMNS;
        let columns = (outputs << usize::from(gated)).next_multiple_of(width);
        let depth = inputs.div_ceil(2).next_multiple_of(STRIDE_PAIRS);
        let mut pairs = arena.take(columns * depth)?;
        let (mut scales, mut biases) = (vec![0.0; columns], vec![0.0; columns]);

        let factors = scales.chunks_mut(width).zip(biases.chunks_mut(width));
        let panels = pairs.chunks_mut(width * depth).zip(factors).enumerate();
        threads::for_each(panels, |(index, (panel, (scales, biases)))| {
            let (mut values, mut encoded) = (vec![0.0; 2 * depth], vec![0; depth]);
            for column in 0..width {
                let Some((part, row)) = parts.source(index * width + column, S::LANES) else {
                    continue;
                };
                biases[column] = part.bias.as_ref().map_or(0.0, |bias| bias[row]);
                scales[column] = simd.enter(
                    #[inline(always)]
                    || {
                        part.weights.read(row * inputs, &mut values[..inputs]);
                        S::WEIGHTS.encode(simd, &values, &mut encoded)
                    },
                );
                for (step, &pair) in panel.chunks_exact_mut(width).zip(&encoded) {
                    step[column] = pair;
                }
            }
        });
        Ok(Self { instructions, inputs, outputs, gated, depth, pairs, scales, biases })
    }

    /// Copies out the weights of one output. An embedding table is read this way, so that a model
    /// which ties it to its output layer holds it once.
    pub fn unpack(&self, output: usize, weights: &mut [f32]) {
        fn format<S: Simd>(_: S) -> (usize, Encoding) {
            (S::TILE_COLUMNS, S::WEIGHTS)
        }
        let (width, encoding) = with_simd!(self.instructions, |simd| format(simd));
        let column = &self.pairs[output / width * width * self.depth + output % width..];
        for (half, weights) in weights.chunks_mut(self.depth).enumerate() {
            for (weight, &pair) in weights.iter_mut().zip(column.iter().step_by(width)) {
                *weight = encoding.split(pair)[half] * self.scales[output];
            }
        }
    }

    /// A panel's pairs. Past the last panel, there are none.
    #[inline(always)]
    pub(super) fn panel<S: Simd>(&self, index: usize) -> Panel<'_, S> {
        let length = S::TILE_COLUMNS * self.depth;
        let pairs = self.pairs.get(index * length..(index + 1) * length).unwrap_or_default();
        Panel { pairs, layout: PhantomData }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Panel<'a, S> {
    pub pairs: &'a [Pair],
    layout: PhantomData<S>,
}

impl<S: Simd> Columns for Panel<'_, S> {
    const ENCODING: Encoding = S::WEIGHTS;

    #[inline(always)]
    fn pitch(self) -> usize {
        S::TILE_COLUMNS
    }

    #[inline(always)]
    fn at(&self, stride: usize, column: usize) -> &[Pair] {
        let length = STRIDE_PAIRS * S::TILE_COLUMNS;
        &self.pairs[stride * length..][..length][column..]
    }
}
