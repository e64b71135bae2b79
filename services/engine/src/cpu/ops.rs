//! The kernels' face to the model: candle custom operations on contiguous `[rows, width]` tensors.

use std::cell::RefCell;

use candle_core::{CpuStorage, CustomOp1, Device, InplaceOp2, Layout, Result, Shape, Tensor, bail};
use hearth_kvstore::Token;

use super::{
    InstructionSet, KvLayout, Norm, Panels, attention::attend, heads::Heads, simd::with_simd,
};
use crate::{
    batch::{Queries, Span},
    rope::Rotations,
};

impl Panels {
    /// Looks `tokens` up in an embedding table.
    pub fn embed(&self, tokens: &[Token]) -> Result<Tensor> {
        let mut rows = vec![0.0; tokens.len() * self.inputs];
        for (&token, row) in tokens.iter().zip(rows.chunks_mut(self.inputs)) {
            self.unpack(token as usize, row);
        }
        Tensor::from_vec(rows, (tokens.len(), self.inputs), &Device::Cpu)
    }

    /// The projection of `input` after `norm`.
    pub fn project(&self, input: &Tensor, norm: &Norm) -> Result<Tensor> {
        input.apply_op1_no_bwd(&Project { panels: self, norm })
    }

    /// Adds the projection of `input` to `residual`, in place.
    pub fn project_onto(&self, input: &Tensor, residual: &Tensor) -> Result<()> {
        residual.inplace_op2(input, &ProjectOnto(self))
    }
}

struct Project<'a> {
    panels: &'a Panels,
    norm: &'a Norm,
}

impl CustomOp1 for Project<'_> {
    fn name(&self) -> &'static str {
        "project"
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let rows = layout.dims()[0];
        let mut output = vec![0.0; rows * self.panels.outputs];
        self.panels.add_product(floats(input, layout)?, Some(self.norm), &mut output);
        Ok((CpuStorage::F32(output), (rows, self.panels.outputs).into()))
    }
}

struct ProjectOnto<'a>(&'a Panels);

impl InplaceOp2 for ProjectOnto<'_> {
    fn name(&self) -> &'static str {
        "project-onto"
    }

    fn cpu_fwd(
        &self,
        residual: &mut CpuStorage,
        residual_layout: &Layout,
        input: &CpuStorage,
        layout: &Layout,
    ) -> Result<()> {
        let (CpuStorage::F32(residual), Some((start, end))) =
            (residual, residual_layout.contiguous_offsets())
        else {
            bail!("the residual must be contiguous f32 rows")
        };
        self.0.add_product(floats(input, layout)?, None, &mut residual[start..end]);
        Ok(())
    }
}

/// One layer's paged attention.
pub struct Attention {
    pub instructions: InstructionSet,
    pub layout: KvLayout,
    pub layer: usize,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
}

impl Attention {
    /// Stores the keys and values of every row of `qkv`, then attends for the rows of `queries`.
    pub fn forward(
        &self,
        qkv: &Tensor,
        rotations: &Rotations,
        spans: &mut [Span],
        queries: Queries,
    ) -> Result<Tensor> {
        qkv.apply_op1_no_bwd(&Attend {
            attention: self,
            rotations,
            spans: RefCell::new(spans),
            queries,
        })
    }
}

struct Attend<'a, 'blocks> {
    attention: &'a Attention,
    rotations: &'a Rotations,
    spans: RefCell<&'a mut [Span<'blocks>]>,
    queries: Queries,
}

impl CustomOp1 for Attend<'_, '_> {
    fn name(&self) -> &'static str {
        "paged-attention"
    }

    fn cpu_fwd(&self, qkv: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let heads = Heads {
            layout: self.attention.layout,
            layer: self.attention.layer,
            qkv: floats(qkv, layout)?,
            rotations: self.rotations,
            query_norm: self.attention.query_norm.as_ref(),
            key_norm: self.attention.key_norm.as_ref(),
        };
        let mut spans = self.spans.borrow_mut();
        let attended = with_simd!(self.attention.instructions, |simd| {
            heads.store(simd, &mut spans);
            attend(simd, heads, &spans, self.queries)
        });
        let width = heads.layout.query_heads * heads.layout.head_size;
        let shape = (attended.len() / width, width).into();
        Ok((CpuStorage::F32(attended), shape))
    }
}

fn floats<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("the kernels take contiguous rows")
    };
    Ok(&storage.as_slice()?[start..end])
}
