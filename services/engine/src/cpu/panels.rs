//! A weight matrix, packed once into the order in which the inner loop reads it.
//!
//! A strip holds one vector of output columns as `[depth][lane]` pairs, and a panel is one tile's
//! width of strips. The first strips of all panels lie together, then the second ones, and so on:
//! a core reads several streams at once faster than one. Depth and columns are padded with zeros.

use std::{io, marker::PhantomData};

use super::{
    arena::{Arena, Slab},
    pairs::{self, LINE_PAIRS, Pair},
    simd::{InstructionSet, Simd, with_simd},
    threads,
    tile::{Columns, MOST_VECTORS},
};
use crate::{checkpoint::Projection, model::Parts};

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
        let depth = inputs.div_ceil(2).next_multiple_of(LINE_PAIRS);
        let mut pairs = arena.take(columns * depth)?;
        let (mut scales, mut biases) = (vec![0.0; columns], vec![0.0; columns]);

        let panels = columns / width;
        let factors = scales.chunks_mut(S::LANES).zip(biases.chunks_mut(S::LANES));
        let mut strips: Vec<_> = pairs.chunks_mut(S::LANES * depth).map(Some).collect();
        let strips = (0..strips.len()).filter_map(|strip| strips[place::<S>(strip, panels)].take());
        threads::for_each(strips.zip(factors).enumerate(), |(index, (strip, (scales, biases)))| {
            let (mut values, mut encoded) = (vec![0.0; 2 * depth], vec![0; depth]);
            for lane in 0..S::LANES {
                let Some((part, row)) = parts.source(index * S::LANES + lane, S::LANES) else {
                    continue;
                };
                biases[lane] = part.bias.as_ref().map_or(0.0, |bias| bias[row]);
                scales[lane] = simd.enter(
                    #[inline(always)]
                    || {
                        part.weights.read(row * inputs, &mut values[..inputs]);
                        pairs::encode(simd, &values, encoded.as_chunks_mut().0.iter_mut())
                    },
                );
                for (step, &pair) in strip.chunks_exact_mut(S::LANES).zip(&encoded) {
                    step[lane] = pair;
                }
            }
        });
        Ok(Self { instructions, inputs, outputs, gated, depth, pairs, scales, biases })
    }

    /// Copies out the weights of one output. An embedding table is read this way, so that a model
    /// which ties it to its output layer holds it once.
    pub fn unpack(&self, output: usize, weights: &mut [f32]) {
        with_simd!(self.instructions, |simd| self.unpack_with(simd, output, weights));
    }

    fn unpack_with<S: Simd>(&self, _: S, output: usize, weights: &mut [f32]) {
        let panel = self.panel::<S>(output / S::TILE_COLUMNS);
        let column = &panel.strips[output / S::LANES % S::TILE_VECTORS][output % S::LANES..];
        for (half, weights) in weights.chunks_mut(self.depth).enumerate() {
            for (weight, &pair) in weights.iter_mut().zip(column.iter().step_by(S::LANES)) {
                *weight = pairs::split(pair)[half] * self.scales[output];
            }
        }
    }

    /// The number of panels.
    #[inline(always)]
    pub(super) fn count<S: Simd>(&self) -> usize {
        self.scales.len() / S::TILE_COLUMNS
    }

    #[inline(always)]
    pub(super) fn panel<S: Simd>(&self, index: usize) -> Panel<'_, S> {
        let length = S::LANES * self.depth;
        let mut strips = [&[][..]; MOST_VECTORS];
        for (vector, strip) in strips.iter_mut().enumerate().take(S::TILE_VECTORS) {
            let place = place::<S>(index * S::TILE_VECTORS + vector, self.count::<S>());
            *strip = &self.pairs[place * length..][..length];
        }
        Panel { strips, layout: PhantomData }
    }
}

/// Where a strip is stored, counted in strips.
#[inline(always)]
fn place<S: Simd>(strip: usize, panels: usize) -> usize {
    strip % S::TILE_VECTORS * panels + strip / S::TILE_VECTORS
}

pub(super) struct Panel<'a, S> {
    pub strips: [&'a [Pair]; MOST_VECTORS],
    layout: PhantomData<S>,
}

impl<S: Simd> Columns for &Panel<'_, S> {
    #[inline(always)]
    fn pitch(self) -> usize {
        S::LANES
    }

    #[inline(always)]
    fn at(&self, line: usize, column: usize) -> &[Pair] {
        &self.strips[column / S::LANES % S::TILE_VECTORS][line * LINE_PAIRS * S::LANES..]
    }
}
