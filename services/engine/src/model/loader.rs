//! Builds a [`Model`] from a checkpoint, by the names that transformers gives its tensors.

use hearth_kvstore::{KeyRoot, ModelIdentity};

use super::{Layer, Model};
use crate::{
    checkpoint::{Config, LoadError, Weights},
    cpu::{self, Arena, Attention, InstructionSet, KvLayout, Norm, Panels, Parts},
    rope::Rope,
};

pub fn load(
    config: &Config,
    weights: &Weights,
    instructions: InstructionSet,
) -> Result<Model, LoadError> {
    Loader { config, weights, instructions, arena: Arena::default() }.model()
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

    /// What KV depends on, beside the tokens. The instruction set changes only its rounding, and is
    /// left out so that unlike machines can share blocks.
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
