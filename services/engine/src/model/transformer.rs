//! The decoder-only transformer that Llama, Qwen2 and Qwen3 share, written once for all back ends.

use candle_core::Result;

use crate::{
    batch::Queries,
    checkpoint::{LoadError, Projection},
};

/// How projections make up a matrix.
#[derive(Clone, Copy)]
pub enum Parts<'a> {
    /// Their outputs follow one another.
    Stacked(&'a [Projection<'a>]),
    /// The output is `silu(gate) * up`.
    Gated { gate: &'a Projection<'a>, up: &'a Projection<'a> },
}

#[cfg(any(test, feature = "cuda"))]
impl<'a> Parts<'a> {
    /// For a back end that keeps whole projections one after another.
    pub fn in_order(self) -> Vec<&'a Projection<'a>> {
        match self {
            Self::Stacked(parts) => parts.iter().collect(),
            Self::Gated { gate, up } => vec![gate, up],
        }
    }
}

/// Arranges weights the way that one back end reads them.
pub trait Packer {
    type Matrix;
    type Norm;

    fn matrix(&mut self, parts: Parts) -> std::result::Result<Self::Matrix, LoadError>;

    fn norm(&mut self, gains: Vec<f32>) -> std::result::Result<Self::Norm, LoadError>;
}

/// One step of one back end. It holds the batch and its activations, and each operation takes
/// what the one before it left. An operation is as large as what a back end may want to fuse.
pub trait Pass<Matrix, Norm> {
    /// Starts the residual with each token's row of `table`.
    fn embed(&mut self, table: &Matrix) -> Result<()>;

    /// Projects the normalised residual to queries, keys and values.
    fn project_heads(&mut self, norm: &Norm, qkv: &Matrix) -> Result<()>;

    /// Stores every row's keys and values, and attends for `queries`. Only those rows go on.
    fn attend(&mut self, layer: usize, norms: Option<&[Norm; 2]>, queries: Queries) -> Result<()>;

    /// Adds the projection of the attended heads to the residual.
    fn add_attended(&mut self, output: &Matrix) -> Result<()>;

    /// Adds the gated feed-forward network of the normalised residual to it.
    fn add_mlp(&mut self, norm: &Norm, gate_and_up: &Matrix, down: &Matrix) -> Result<()>;

    /// Projects the normalised residual to logits.
    fn project_logits(&mut self, norm: &Norm, output: &Matrix) -> Result<()>;
}

/// A model's weights.
pub struct Transformer<Matrix, Norm> {
    pub(super) embeddings: Matrix,
    pub(super) layers: Vec<Layer<Matrix, Norm>>,
    pub(super) final_norm: Norm,
    /// Absent if `embeddings` serves.
    pub(super) output: Option<Matrix>,
}

pub(super) struct Layer<Matrix, Norm> {
    pub attention_norm: Norm,
    pub qkv: Matrix,
    /// The norms of the query heads and of the key heads.
    pub head_norms: Option<[Norm; 2]>,
    pub attention_output: Matrix,
    pub mlp_norm: Norm,
    pub gate_and_up: Matrix,
    pub down: Matrix,
}

impl<Matrix, Norm> Transformer<Matrix, Norm> {
    pub fn forward(&self, pass: &mut impl Pass<Matrix, Norm>) -> Result<()> {
        pass.embed(&self.embeddings)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let is_last = index + 1 == self.layers.len();
            let queries = if is_last { Queries::Sampled } else { Queries::All };
            pass.project_heads(&layer.attention_norm, &layer.qkv)?;
            pass.attend(index, layer.head_norms.as_ref(), queries)?;
            pass.add_attended(&layer.attention_output)?;
            pass.add_mlp(&layer.mlp_norm, &layer.gate_and_up, &layer.down)?;
        }
        pass.project_logits(&self.final_norm, self.output.as_ref().unwrap_or(&self.embeddings))
    }
}
