//! Turns a `--model` value into a folder that holds every file needed. A model that is already on
//! disk costs no network call.

mod hub;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::builder::NonEmptyStringValueParser;
use hearth_context::{ModelFiles, Renderer};

use crate::text_file;

pub const DEFAULT: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// How often the cache is looked at while another process fills it.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// The `--model` flag.
#[derive(clap::Args)]
pub struct Choice {
    /// A Hugging Face model, or a folder
    #[arg(long = "model", env = "HEARTH_MODEL", value_name = "ID|DIR", default_value = DEFAULT)]
    pub name: String,
}

/// The model that a server is for.
#[derive(clap::Args)]
pub struct ModelOptions {
    #[command(flatten)]
    choice: Choice,
    /// What clients and other members call the model [default: the value of --model]
    #[arg(long, env = "HEARTH_SERVED_NAME", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    served_name: Option<String>,
}

impl ModelOptions {
    /// Where its files are.
    pub fn source(&self) -> &str {
        &self.choice.name
    }

    pub fn name(&self) -> &str {
        self.served_name.as_deref().unwrap_or(self.source())
    }
}

/// The files of a model that a process reads.
#[derive(Clone, Copy, PartialEq)]
enum Files {
    All,
    WithoutWeights,
}

/// The folder of `model`, which is downloaded if it has to be.
pub async fn locate(model: &str) -> anyhow::Result<PathBuf> {
    locate_files(model, Files::All).await
}

/// As [`locate`], but the weights need not be there and are not downloaded.
pub async fn locate_without_weights(model: &str) -> anyhow::Result<PathBuf> {
    locate_files(model, Files::WithoutWeights).await
}

async fn locate_files(model: &str, files: Files) -> anyhow::Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        check_complete(folder, files)?;
        return Ok(folder.to_owned());
    }
    let repository = hub::Repository::new(model)?;
    let (mut lock, mut has_waited) = (None, false);
    loop {
        match repository.cached().await {
            Some(folder) if check_complete(&folder, files).is_ok() => return Ok(folder),
            _ if lock.is_some() => return repository.download(files).await,
            _ => lock = repository.try_lock()?,
        }
        if lock.is_none() {
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!(model, "waiting for another process to download the model");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

/// Builds the tokenizer and template of the model in `folder`.
pub fn load_renderer(folder: &Path) -> anyhow::Result<Renderer> {
    let required = |name| text_file::read(&folder.join(name));
    let optional = |name| folder.join(name).exists().then(|| required(name)).transpose();
    Ok(Renderer::new(&ModelFiles {
        tokenizer_json: required(TOKENIZER)?,
        tokenizer_config_json: required(TOKENIZER_CONFIG)?,
        chat_template_jinja: optional(CHAT_TEMPLATE)?,
        config_json: required(CONFIG)?,
        generation_config_json: optional(GENERATION_CONFIG)?,
    })?)
}

fn check_complete(folder: &Path, files: Files) -> anyhow::Result<()> {
    let weights = match files {
        Files::All => hearth_engine::weight_files(folder)?,
        Files::WithoutWeights => Default::default(),
    };
    let weights = weights.iter().map(String::as_str);
    for name in [CONFIG, TOKENIZER, TOKENIZER_CONFIG].into_iter().chain(weights) {
        ensure!(folder.join(name).is_file(), "the model folder {} has no {name}", folder.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_is_complete_only_with_every_shard() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let complaint = || check_complete(folder.path(), Files::All).unwrap_err().to_string();
        assert!(complaint().ends_with("has no config.json"));
        for name in [CONFIG, TOKENIZER, TOKENIZER_CONFIG, "one.safetensors"] {
            write(name, "");
        }
        assert!(complaint().ends_with("has no model.safetensors"));
        check_complete(folder.path(), Files::WithoutWeights).unwrap();

        write(hearth_engine::WEIGHTS_INDEX, r#"{"weight_map": {"a": "../one.safetensors"}}"#);
        assert!(complaint().ends_with("outside its folder"));
        write(
            hearth_engine::WEIGHTS_INDEX,
            r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#,
        );
        assert!(complaint().ends_with("has no two.safetensors"));
        write("two.safetensors", "");
        check_complete(folder.path(), Files::All).unwrap();
    }
}
