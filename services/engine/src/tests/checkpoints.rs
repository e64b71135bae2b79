//! Tiny checkpoints of each family. No size is a multiple of a vector, so all padding is used.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const FAMILIES: [&str; 3] = ["llama", "qwen2", "qwen3"];
pub const VOCABULARY: usize = 211;
pub const WINDOW: usize = 640;
const LAYERS: usize = 2;
const HIDDEN: usize = 72;
const INTERMEDIATE: usize = 101;
const QUERY_HEADS: usize = 6;

pub struct Checkpoint {
    pub config: Value,
    pub tensors: HashMap<String, Tensor>,
}

impl Checkpoint {
    pub fn new(family: &str) -> Self {
        let (kv_heads, head_size, dtype) = match family {
            "llama" => (2, 12, DType::BF16),
            "qwen2" => (6, 12, DType::F16),
            _ => (1, 80, DType::F32),
        };
        let mut config = json!({
            "model_type": family, "vocab_size": VOCABULARY, "max_position_embeddings": WINDOW,
            "num_hidden_layers": LAYERS, "max_window_layers": LAYERS, "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE, "num_attention_heads": QUERY_HEADS,
            "num_key_value_heads": kv_heads, "head_dim": head_size, "hidden_act": "silu",
            "rms_norm_eps": 1e-5, "rope_theta": 5000.0, "tie_word_embeddings": family == "qwen3",
            "attention_bias": false, "use_sliding_window": false, "sliding_window": WINDOW,
        });
        if family == "llama" {
            config["rope_scaling"] = json!({
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            });
        }

        let mut random = StdRng::seed_from_u64(7);
        let mut tensors = HashMap::new();
        let mut add = |name: String, shape: &[usize]| {
            let range = match shape {
                [_, inputs] => -2.0 / (*inputs as f32).sqrt()..2.0 / (*inputs as f32).sqrt(),
                _ if name.ends_with("bias") => -1.0..1.0,
                _ => 0.5..1.5,
            };
            let values =
                (0..shape.iter().product()).map(|_| random.random_range(range.clone())).collect();
            let tensor = Tensor::from_vec(values, shape, &Device::Cpu).unwrap();
            tensors.insert(name, tensor.to_dtype(dtype).unwrap());
        };
        add("model.embed_tokens.weight".into(), &[VOCABULARY, HIDDEN]);
        add("model.norm.weight".into(), &[HIDDEN]);
        if family != "qwen3" {
            add("lm_head.weight".into(), &[VOCABULARY, HIDDEN]);
        }
        for layer in 0..LAYERS {
            let mut add =
                |name: &str, shape: &[usize]| add(format!("model.layers.{layer}.{name}"), shape);
            for (name, heads) in [("q", QUERY_HEADS), ("k", kv_heads), ("v", kv_heads)] {
                add(&format!("self_attn.{name}_proj.weight"), &[heads * head_size, HIDDEN]);
                if family == "qwen2" {
                    add(&format!("self_attn.{name}_proj.bias"), &[heads * head_size]);
                }
                if family == "qwen3" && name != "v" {
                    add(&format!("self_attn.{name}_norm.weight"), &[head_size]);
                }
            }
            add("self_attn.o_proj.weight", &[HIDDEN, QUERY_HEADS * head_size]);
            add("mlp.gate_proj.weight", &[INTERMEDIATE, HIDDEN]);
            add("mlp.up_proj.weight", &[INTERMEDIATE, HIDDEN]);
            add("mlp.down_proj.weight", &[HIDDEN, INTERMEDIATE]);
            add("input_layernorm.weight", &[HIDDEN]);
            add("post_attention_layernorm.weight", &[HIDDEN]);
        }
        Self { config, tensors }
    }

    pub fn save(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        candle_core::safetensors::save(&self.tensors, folder.path().join("model.safetensors"))
            .unwrap();
        folder
    }
}
