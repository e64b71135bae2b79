//! Checkpoints as they are published, and ones that must be refused.

use std::{collections::HashMap, fs};

use serde_json::{Value, json};

use super::{checkpoints::Checkpoint, logits_after, random_tokens};
use crate::Model;

fn with_config(key: &str, value: Value) -> Checkpoint {
    let mut checkpoint = Checkpoint::new("llama");
    checkpoint.config[key] = value;
    checkpoint
}

fn load(checkpoint: &Checkpoint) -> Model {
    Model::load(checkpoint.save().path()).unwrap()
}

#[test]
fn shards_and_the_newer_config_form_give_the_same_model() {
    let mut checkpoint = Checkpoint::new("llama");
    let tokens = random_tokens(40, 1);
    let expected = logits_after(&load(&checkpoint), &tokens);

    let config = checkpoint.config.as_object_mut().unwrap();
    let mut rope = config.remove("rope_scaling").unwrap();
    rope["rope_theta"] = config.remove("rope_theta").unwrap();
    config.insert("rope_parameters".into(), rope);
    let folder = checkpoint.save();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let mut index = json!({});
    let (mlp, rest): (HashMap<_, _>, _) =
        checkpoint.tensors.into_iter().partition(|(name, _)| name.contains("mlp"));
    for (file, tensors) in [("a.safetensors", mlp), ("b.safetensors", rest)] {
        tensors.keys().for_each(|name| index["weight_map"][name] = file.into());
        candle_core::safetensors::save(&tensors, folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("model.safetensors.index.json"), format!("\u{feff}{index}\r\n"))
        .unwrap();
    assert_eq!(logits_after(&Model::load(folder.path()).unwrap(), &tokens), expected);
}

#[test]
fn whatever_changes_the_kv_changes_the_key_root() {
    let root = load(&Checkpoint::new("llama")).key_root();
    assert!(load(&with_config("max_position_embeddings", 512.into())).key_root() == root);

    let mut retrained = Checkpoint::new("llama");
    let gains = retrained.tensors.get_mut("model.layers.0.input_layernorm.weight").unwrap();
    *gains = gains.affine(1.1, 0.0).unwrap();
    for other in [
        retrained,
        with_config("rope_theta", 5001.into()),
        with_config("rope_scaling", Value::Null),
        with_config("rms_norm_eps", 1e-6.into()),
        with_config("num_hidden_layers", 1.into()),
    ] {
        assert!(load(&other).key_root() != root, "{}", other.config);
    }
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    for (key, value, named) in [
        ("model_type", json!("gpt2"), "gpt2"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("use_sliding_window", json!(true), "sliding-window"),
        ("quantization_config", json!({}), "quantized"),
        ("rope_scaling", json!({"type": "longrope"}), "longrope"),
        ("rope_theta", json!(0), "rope_theta"),
        ("rope_scaling", json!({"type": "linear", "factor": 0}), "RoPE scaling"),
        ("rms_norm_eps", json!(-1), "rms_norm_eps"),
        ("max_position_embeddings", json!(1_u64 << 32), "over 16777216"),
        ("num_key_value_heads", json!(4), "4 KV heads"),
        ("num_attention_heads", json!(0), "config.json"),
        ("hidden_size", json!(64), "model.embed_tokens.weight has the shape"),
        ("num_hidden_layers", json!(3), "is missing"),
    ] {
        let error = Model::load(with_config(key, value).save().path()).err().unwrap().to_string();
        assert!(error.contains(named), "{key}: {error}");
    }

    let folder = Checkpoint::new("llama").save();
    let weights = folder.path().join("model.safetensors");
    fs::OpenOptions::new().write(true).open(weights).unwrap().set_len(20_000).unwrap();
    assert!(Model::load(folder.path()).err().unwrap().to_string().contains("model.safetensors"));
}
