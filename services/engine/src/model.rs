//! The decoder-only transformer that Llama, Qwen2 and Qwen3 share.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use hearth_kvstore::{KeyRoot, ModelIdentity};

use crate::{
    batch::{Queries, Span},
    checkpoint::{Config, LoadError, Weights},
    cpu::{self, Arena, Attention, InstructionSet, KvLayout, Norm, Panels, Parts},
    rope::Rope,
};

/// A loaded model.
pub struct Model {
    config: Config,
    key_root: KeyRoot,
    rope: Rope,
    embeddings: Panels,
    layers: Vec<Layer>,
    final_norm: Norm,
    /// Absent if `embeddings` serves.
    output: Option<Panels>,
}

struct Layer {
    attention_norm: Norm,
    qkv: Panels,
    attention: Attention,
    attention_output: Panels,
    mlp_norm: Norm,
    gate_and_up: Panels,
    down: Panels,
}

impl Model {
    /// Loads a Hugging Face model folder for the fastest kernels that this CPU has.
    pub fn load(folder: &Path) -> Result<Self, LoadError> {
        Self::load_for(folder, InstructionSet::best())
    }

    /// Loads a Hugging Face model folder for the given kernels.
    pub fn load_for(folder: &Path, instructions: InstructionSet) -> Result<Self, LoadError> {
        let config = Config::read(folder)?;
        let weights = Weights::open(folder)?;
        let loader =
            Loader { config: &config, weights: &weights, instructions, arena: Arena::default() };
        loader.model()
    }

    /// The root of every block key of this model.
    pub fn key_root(&self) -> KeyRoot {
        self.key_root
    }

    /// The size of one KV block.
    pub fn block_bytes(&self) -> usize {
        KvLayout::new(&self.config).block_bytes()
    }

    /// The most tokens in a prompt and its reply together.
    pub fn window_tokens(&self) -> usize {
        self.config.window_tokens
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    /// Writes the KV of every span, and returns a row of logits for each one that wants it.
    pub(crate) fn forward(&self, spans: &mut [Span]) -> candle_core::Result<Vec<f32>> {
        let tokens: Vec<_> = spans.iter().flat_map(|span| span.tokens).copied().collect();
        let rotations = self.rope.at(spans.iter().flat_map(Span::positions));
        let Config { intermediate_size, query_heads, head_size, .. } = self.config;
        let buffer =
            |rows: usize, width: usize| Tensor::zeros((rows, width), DType::F32, &Device::Cpu);

        let mut hidden = self.embeddings.embed(&tokens)?;
        let qkv = buffer(tokens.len(), KvLayout::new(&self.config).qkv_width())?;
        let mut attended = buffer(tokens.len(), query_heads * head_size)?;
        let mut gated = buffer(tokens.len(), intermediate_size)?;
        let mut queries = Queries::All;
        for (index, layer) in self.layers.iter().enumerate() {
            layer.qkv.project(&hidden, &layer.attention_norm, &qkv)?;
            if index + 1 == self.layers.len() {
                queries = Queries::Sampled;
                let rows = queries.rows(spans);
                (attended, gated) =
                    (attended.narrow(0, 0, rows.len())?, gated.narrow(0, 0, rows.len())?);
                hidden = hidden.index_select(&Tensor::new(rows, hidden.device())?, 0)?;
            }
            layer.attention.forward(&qkv, &rotations, spans, queries, &attended)?;
            layer.attention_output.project_onto(&attended, &hidden)?;
            layer.gate_and_up.project(&hidden, &layer.mlp_norm, &gated)?;
            layer.down.project_onto(&gated, &hidden)?;
        }
        let logits = buffer(hidden.dim(0)?, self.config.vocabulary)?;
        self.output.as_ref().unwrap_or(&self.embeddings).project(
            &hidden,
            &self.final_norm,
            &logits,
        )?;
        logits.flatten_all()?.to_vec1()
    }
}

struct Loader<'a> {
    config: &'a Config,
    weights: &'a Weights,
    instructions: InstructionSet,
    arena: Arena,
}

impl Loader<'_> {
    fn model(mut self) -> Result<Model, LoadError> {
        let config = self.config;
        let table = |name| [(name, config.vocabulary)];
        let embeddings = self.stacked("", config.hidden_size, &table("model.embed_tokens"))?;
        let output = (!config.tied_embeddings)
            .then(|| self.stacked("", config.hidden_size, &table("lm_head")))
            .transpose()?;
        Ok(Model {
            embeddings,
            output,
            layers: (0..config.layers).map(|index| self.layer(index)).collect::<Result<_, _>>()?,
            final_norm: self.norm("model.norm", config.hidden_size)?,
            rope: Rope::new(config.rope_theta, config.head_size, &config.rope_scaling),
            key_root: KeyRoot::new(&self.identity()),
            config: config.clone(),
        })
    }

    /// Everything that KV bytes depend on, beside the tokens.
    fn identity(&self) -> ModelIdentity {
        let Config { layers, query_heads, kv_heads, head_size, norm_epsilon, head_norms, .. } =
            self.config;
        let shape = format!("{layers} layers of {query_heads}/{kv_heads} heads of {head_size}");
        ModelIdentity {
            weights_digest: self.weights.digest(),
            adapter: None,
            rope: serde_json::json!([self.config.rope_theta, self.config.rope_scaling]).to_string(),
            kv_dtype: cpu::DTYPE_NAME.to_owned(),
            layout: format!(
                "{}, {shape}, epsilon {norm_epsilon}, head norms {head_norms}",
                cpu::LAYOUT_NAME
            ),
        }
    }

    fn layer(&mut self, index: usize) -> Result<Layer, LoadError> {
        let &Config { hidden_size, intermediate_size, query_heads, kv_heads, head_size, .. } =
            self.config;
        let layer = format!("model.layers.{index}.");
        let (queries, keys) =
            (query_heads.saturating_mul(head_size), kv_heads.saturating_mul(head_size));
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let head_norm = |name| {
            self.config
                .head_norms
                .then(|| self.norm(&format!("{layer}self_attn.{name}"), head_size))
                .transpose()
        };
        let (query_norm, key_norm) = (head_norm("q_norm")?, head_norm("k_norm")?);
        let widening = |name| {
            self.weights.projection(&format!("{layer}mlp.{name}"), hidden_size, intermediate_size)
        };
        let (gate, up) = (&widening("gate_proj")?, &widening("up_proj")?);
        Ok(Layer {
            attention_norm: self.norm(&format!("{layer}input_layernorm"), hidden_size)?,
            qkv: self.stacked(&layer, hidden_size, &qkv)?,
            attention: Attention {
                instructions: self.instructions,
                layout: KvLayout::new(self.config),
                layer: index,
                query_norm,
                key_norm,
            },
            attention_output: self.stacked(
                &layer,
                queries,
                &[("self_attn.o_proj", hidden_size)],
            )?,
            mlp_norm: self.norm(&format!("{layer}post_attention_layernorm"), hidden_size)?,
            gate_and_up: Panels::pack(
                self.instructions,
                &mut self.arena,
                Parts::Gated { gate, up },
            )?,
            down: self.stacked(&layer, intermediate_size, &[("mlp.down_proj", hidden_size)])?,
        })
    }

    /// Packs the named projections, each with its number of outputs, into one matrix.
    fn stacked(
        &mut self,
        prefix: &str,
        inputs: usize,
        parts: &[(&str, usize)],
    ) -> Result<Panels, LoadError> {
        let parts = parts
            .iter()
            .map(|&(name, outputs)| {
                self.weights.projection(&format!("{prefix}{name}"), inputs, outputs)
            })
            .collect::<Result<Vec<_>, _>>()?;
        Ok(Panels::pack(self.instructions, &mut self.arena, Parts::Stacked(&parts))?)
    }

    fn norm(&self, name: &str, size: usize) -> Result<Norm, LoadError> {
        let gains = self.weights.vector(&format!("{name}.weight"), size)?;
        Ok(Norm { gains, epsilon: self.config.norm_epsilon })
    }
}
