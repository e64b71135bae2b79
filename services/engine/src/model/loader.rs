//! Builds a [`Transformer`] from a checkpoint, by the names that transformers gives its tensors.

use super::transformer::{Layer, Packer, Parts, Transformer};
use crate::checkpoint::{Checkpoint, Config, LoadError, Weights};

impl<Matrix, Norm> Transformer<Matrix, Norm> {
    pub fn load(
        checkpoint: &Checkpoint,
        packer: impl Packer<Matrix = Matrix, Norm = Norm>,
    ) -> Result<Self, LoadError> {
        let Checkpoint { config, weights } = checkpoint;
        let mut loader = Loader { config, weights, packer };
        let mut table = |name| loader.stacked("", config.hidden_size, &[(name, config.vocabulary)]);
        Ok(Self {
            embeddings: table("model.embed_tokens")?,
            output: (!config.tied_embeddings).then(|| table("lm_head")).transpose()?,
            layers: (0..config.layers)
                .map(|index| loader.layer(index))
                .collect::<Result<_, _>>()?,
            final_norm: loader.norm("model.norm", config.hidden_size)?,
        })
    }
}

struct Loader<'a, P> {
    config: &'a Config,
    weights: &'a Weights,
    packer: P,
}

impl<P: Packer> Loader<'_, P> {
    fn layer(&mut self, index: usize) -> Result<Layer<P::Matrix, P::Norm>, LoadError> {
        let &Config { hidden_size, intermediate_size, query_heads, kv_heads, head_size, .. } =
            self.config;
        let layer = format!("model.layers.{index}.");
        let queries = query_heads.saturating_mul(head_size);
        let keys = kv_heads.saturating_mul(head_size);
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let head_norms = if self.config.head_norms {
            let mut norm = |name| self.norm(&format!("{layer}self_attn.{name}"), head_size);
            Some([norm("q_norm")?, norm("k_norm")?])
        } else {
            None
        };
        let widening = |name| {
            self.weights.projection(&format!("{layer}mlp.{name}"), hidden_size, intermediate_size)
        };
        let (gate, up) = (&widening("gate_proj")?, &widening("up_proj")?);
        let output = [("self_attn.o_proj", hidden_size)];
        Ok(Layer {
            attention_norm: self.norm(&format!("{layer}input_layernorm"), hidden_size)?,
            qkv: self.stacked(&layer, hidden_size, &qkv)?,
            head_norms,
            attention_output: self.stacked(&layer, queries, &output)?,
            mlp_norm: self.norm(&format!("{layer}post_attention_layernorm"), hidden_size)?,
            gate_and_up: self.packer.matrix(Parts::Gated { gate, up })?,
            down: self.stacked(&layer, intermediate_size, &[("mlp.down_proj", hidden_size)])?,
        })
    }

    /// Packs the named projections, each with its number of outputs, into one matrix.
    fn stacked(
        &mut self,
        prefix: &str,
        inputs: usize,
        parts: &[(&str, usize)],
    ) -> Result<P::Matrix, LoadError> {
        let parts = parts
            .iter()
            .map(|&(name, outputs)| {
                self.weights.projection(&format!("{prefix}{name}"), inputs, outputs)
            })
            .collect::<Result<Vec<_>, _>>()?;
        self.packer.matrix(Parts::Stacked(&parts))
    }

    fn norm(&mut self, name: &str, size: usize) -> Result<P::Norm, LoadError> {
        self.packer.norm(self.weights.vector(&format!("{name}.weight"), size)?)
    }
}
