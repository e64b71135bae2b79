//! A model's hyperparameters. What the engine would compute wrongly is refused here, by name.

use std::{num::NonZeroUsize, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{LoadError, read_json};
use crate::rope::{Rope, Scaling};

/// Far above any size of a real model, and small enough that products of two cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

/// The checked content of `config.json`.
#[derive(Clone)]
pub struct Config {
    pub layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub window_tokens: usize,
    pub norm_epsilon: f32,
    pub rope_theta: f32,
    pub rope_scaling: Scaling,
    /// The embedding table is the output layer too.
    pub tied_embeddings: bool,
    /// Queries and keys are normalised head by head.
    pub head_norms: bool,
}

#[derive(Deserialize)]
struct File {
    num_hidden_layers: NonZeroUsize,
    hidden_size: NonZeroUsize,
    intermediate_size: NonZeroUsize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<NonZeroUsize>,
    vocab_size: NonZeroUsize,
    max_position_embeddings: NonZeroUsize,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    use_sliding_window: Option<bool>,
    quantization_config: Option<Value>,
    rope_theta: Option<f32>,
    /// transformers 5 writes `rope_parameters`, and earlier releases `rope_scaling`.
    rope_parameters: Option<Map<String, Value>>,
    rope_scaling: Option<Map<String, Value>>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let path = folder.join("config.json");
        Self::parse(read_json(&path)?, &path)
    }

    /// `path` is only named in errors.
    pub fn parse(json: Value, path: &Path) -> Result<Self, LoadError> {
        let family = json["model_type"].as_str().unwrap_or_default().to_owned();
        if !["llama", "qwen2", "qwen3"].contains(&family.as_str()) {
            return unsupported(format!("its model_type is {family:?}, not llama, qwen2 or qwen3"));
        }
        let file: File =
            serde_json::from_value(json).map_err(|error| LoadError::file(path, error))?;
        if let Some(activation) = file.hidden_act.filter(|name| name != "silu") {
            return unsupported(format!("its hidden_act is {activation:?}, not silu"));
        }
        if file.use_sliding_window == Some(true) {
            return unsupported("it uses sliding-window attention");
        }
        if file.quantization_config.is_some() {
            return unsupported("it is quantized; use its bfloat16 checkpoint");
        }

        let query_heads = file.num_attention_heads.get();
        let kv_heads = file.num_key_value_heads.map_or(query_heads, usize::from);
        let usual_head_size =
            if family == "qwen3" { 128 } else { file.hidden_size.get() / query_heads };
        let head_size = file.head_dim.map_or(usual_head_size, usize::from);
        if !query_heads.is_multiple_of(kv_heads) || head_size == 0 || !head_size.is_multiple_of(2) {
            return unsupported(format!(
                "it has {query_heads} query and {kv_heads} KV heads of size {head_size}"
            ));
        }

        let mut rope = file.rope_scaling.or(file.rope_parameters).unwrap_or_default();
        let rope_theta = rope.get("rope_theta").and_then(Value::as_f64).map(|theta| theta as f32);
        let kind = rope.remove("type").unwrap_or("default".into());
        rope.entry("rope_type").or_insert(kind);
        rope.entry("original_max_position_embeddings")
            .or_insert(file.max_position_embeddings.get().into());
        let rope_scaling = serde_json::from_value(rope.into())
            .or_else(|error| unsupported(format!("in its RoPE scaling, {error}")))?;

        let config = Self {
            layers: file.num_hidden_layers.get(),
            hidden_size: file.hidden_size.get(),
            intermediate_size: file.intermediate_size.get(),
            query_heads,
            kv_heads,
            head_size,
            vocabulary: file.vocab_size.get(),
            window_tokens: file.max_position_embeddings.get(),
            norm_epsilon: file.rms_norm_eps.unwrap_or(1e-6),
            rope_theta: rope_theta.or(file.rope_theta).unwrap_or(10_000.0),
            rope_scaling,
            tied_embeddings: file.tie_word_embeddings.unwrap_or(false),
            head_norms: family == "qwen3",
        };
        config.check_ranges().map(|()| config)
    }

    /// Outside them the engine would overflow, or compute nothing but NaN.
    fn check_ranges(&self) -> Result<(), LoadError> {
        for (name, size) in [
            ("num_hidden_layers", self.layers),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_attention_heads", self.query_heads),
            ("head_dim", self.head_size),
            ("vocab_size", self.vocabulary),
            ("max_position_embeddings", self.window_tokens),
        ] {
            if size > LARGEST_SIZE {
                return unsupported(format!("its {name} is {size}, over {LARGEST_SIZE}"));
            }
        }
        if !(0.0..1.0).contains(&self.norm_epsilon) {
            return unsupported(format!("its rms_norm_eps is {:e}", self.norm_epsilon));
        }
        // The first two pairs of a head show whatever is wrong with the others.
        let Rope { frequencies, amplitude } = Rope::new(self.rope_theta, 4, &self.rope_scaling);
        if !frequencies.iter().chain([&amplitude]).all(|&it| it > 0.0 && it.is_finite()) {
            return unsupported("its rope_theta or its RoPE scaling is zero, negative or infinite");
        }
        Ok(())
    }

    pub fn rope(&self) -> Rope {
        Rope::new(self.rope_theta, self.head_size, &self.rope_scaling)
    }

    /// The length of a row of queries, keys and values, in that order.
    #[cfg(any(test, feature = "cuda"))]
    pub fn qkv_width(&self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_size
    }
}

fn unsupported<T>(reason: impl Into<String>) -> Result<T, LoadError> {
    Err(LoadError::Unsupported(reason.into()))
}
