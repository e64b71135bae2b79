//! The tuned CPU kernels as a back end of the transformer.

use candle_core::{DType, Device, Result, Tensor};

use super::{
    InstructionSet, KvLayout, Norm, Panels,
    arena::Arena,
    carry,
    kv_layout::{DTYPE_NAME, LAYOUT_NAME},
    ops::Attention,
    simd::with_simd,
};
use crate::{
    batch::{Carry, Queries, Span},
    checkpoint::{Checkpoint, LoadError},
    model::{Computer, Packer, Parts, Pass, Profile, Transformer},
    rope::{Rope, Rotations},
};

const CHUNK_TOKENS: usize = 288;
const SHORT_STEP_TOKENS: usize = 32;

/// A model that is packed for one instruction set.
pub struct CpuModel {
    transformer: Transformer<Panels, Norm>,
    instructions: InstructionSet,
    layout: KvLayout,
    intermediate_size: usize,
    rope: Rope,
}

struct CpuPacker {
    instructions: InstructionSet,
    arena: Arena,
    epsilon: f32,
}

struct CpuPass<'a, 'span> {
    model: &'a CpuModel,
    spans: &'a mut [Span<'span>],
    rotations: Rotations,
    hidden: Tensor,
    qkv: Tensor,
    attended: Tensor,
    gated: Tensor,
    logits: Vec<f32>,
}

impl CpuModel {
    pub fn load(
        checkpoint: &Checkpoint,
        instructions: InstructionSet,
    ) -> std::result::Result<Self, LoadError> {
        let config = &checkpoint.config;
        let packer =
            CpuPacker { instructions, arena: Arena::default(), epsilon: config.norm_epsilon };
        Ok(Self {
            transformer: Transformer::load(checkpoint, packer)?,
            instructions,
            layout: KvLayout::new(config),
            intermediate_size: config.intermediate_size,
            rope: config.rope(),
        })
    }
}

impl Computer for CpuModel {
    fn profile(&self) -> Profile {
        Profile {
            kv_dtype: DTYPE_NAME,
            kv_layout: LAYOUT_NAME,
            block_bytes: self.layout.block_bytes(),
            chunk_tokens: CHUNK_TOKENS,
            short_step_tokens: SHORT_STEP_TOKENS,
            gpu: None,
        }
    }

    fn forward(&self, spans: &mut [Span], read: &mut dyn FnMut(&[f32])) -> Result<()> {
        let rows: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let buffer = |width: usize| Tensor::zeros((rows, width), DType::F32, &Device::Cpu);
        let mut pass = CpuPass {
            model: self,
            rotations: self.rope.at(spans.iter().flat_map(Span::positions)),
            spans,
            hidden: buffer(0)?,
            qkv: buffer(self.layout.qkv_width())?,
            attended: buffer(self.layout.query_heads * self.layout.head_size)?,
            gated: buffer(self.intermediate_size)?,
            logits: Vec::new(),
        };
        self.transformer.forward(&mut pass)?;
        read(&pass.logits);
        Ok(())
    }

    fn carry(&self, job: &mut Carry) -> Result<()> {
        let turn = self.rope.back_by(job.distance);
        with_simd!(self.instructions, |simd| carry::carry(simd, self.layout, &turn, job));
        Ok(())
    }
}

impl Packer for CpuPacker {
    type Matrix = Panels;
    type Norm = Norm;

    fn matrix(&mut self, parts: Parts) -> std::result::Result<Panels, LoadError> {
        Ok(Panels::pack(self.instructions, &mut self.arena, parts)?)
    }

    fn norm(&mut self, gains: Vec<f32>) -> std::result::Result<Norm, LoadError> {
        Ok(Norm { gains, epsilon: self.epsilon })
    }
}

impl Pass<Panels, Norm> for CpuPass<'_, '_> {
    fn embed(&mut self, table: &Panels) -> Result<()> {
        let tokens: Vec<_> = self.spans.iter().flat_map(|span| span.tokens).copied().collect();
        self.hidden = table.embed(&tokens)?;
        Ok(())
    }

    fn project_heads(&mut self, norm: &Norm, qkv: &Panels) -> Result<()> {
        qkv.project(&self.hidden, norm, &self.qkv)
    }

    fn attend(&mut self, layer: usize, norms: Option<&[Norm; 2]>, queries: Queries) -> Result<()> {
        if queries == Queries::Sampled {
            let rows = queries.rows(self.spans);
            self.attended = self.attended.narrow(0, 0, rows.len())?;
            self.gated = self.gated.narrow(0, 0, rows.len())?;
            self.hidden = self.hidden.index_select(&Tensor::new(rows, &Device::Cpu)?, 0)?;
        }
        let CpuModel { instructions, layout, .. } = *self.model;
        let (query_norm, key_norm) = norms.map(|[query, key]| (query, key)).unzip();
        let attention = Attention { instructions, layout, layer, query_norm, key_norm };
        attention.forward(&self.qkv, &self.rotations, self.spans, queries, &self.attended)
    }

    fn add_attended(&mut self, output: &Panels) -> Result<()> {
        output.project_onto(&self.attended, &self.hidden)
    }

    fn add_mlp(&mut self, norm: &Norm, gate_and_up: &Panels, down: &Panels) -> Result<()> {
        gate_and_up.project(&self.hidden, norm, &self.gated)?;
        down.project_onto(&self.gated, &self.hidden)
    }

    fn project_logits(&mut self, norm: &Norm, output: &Panels) -> Result<()> {
        self.logits = output.logits(&self.hidden, norm)?;
        Ok(())
    }
}
