//! Reads a model's settings from the files that Hugging Face models ship, in each of their spellings.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Token;

/// The contents of the files that say how a model reads and writes text.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles {
    /// `tokenizer.json`.
    pub tokenizer_json: String,
    /// `tokenizer_config.json`.
    pub tokenizer_config_json: String,
    /// `chat_template.jinja`, which overrides a template in `tokenizer_config.json`.
    pub chat_template_jinja: Option<String>,
    /// `config.json`.
    pub config_json: String,
    /// `generation_config.json`.
    pub generation_config_json: Option<String>,
}

/// Why a model cannot be used for chat.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// A file is damaged, or uses something unsupported.
    #[error("cannot read {file}: {reason}")]
    File {
        /// Its name.
        file: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// It is not a chat model.
    #[error("the model has no chat template; choose an instruction-tuned one")]
    NoTemplate,
    /// The template does not compile.
    #[error("the model's chat template is invalid")]
    Template(#[from] minijinja::Error),
    /// No reply could ever end.
    #[error("the model names no end-of-sequence token")]
    NoStopToken,
}

impl LoadError {
    pub(crate) fn file(file: &'static str, reason: impl ToString) -> Self {
        Self::File { file, reason: reason.to_string() }
    }
}

/// What the files other than `tokenizer.json` say.
pub(crate) struct Settings {
    pub template: String,
    /// The spellings of `bos_token`, `eos_token` and their like.
    pub named_tokens: BTreeMap<String, String>,
    pub eos_ids: Vec<Token>,
}

#[derive(Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is neither a string nor a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

#[derive(Deserialize)]
struct EosConfig {
    eos_token_id: Option<EosIds>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is neither a token id nor a list of them")]
enum EosIds {
    One(Token),
    Many(Vec<Token>),
}

impl ModelFiles {
    pub(crate) fn settings(&self) -> Result<Settings, LoadError> {
        let config: TokenizerConfig = parse("tokenizer_config.json", &self.tokenizer_config_json)?;
        let template = (self.chat_template_jinja.clone())
            .or_else(|| config.chat_template?.into_default())
            .ok_or(LoadError::NoTemplate)?;

        let mut named_tokens = BTreeMap::new();
        for (name, value) in config.rest {
            let spelling = value.get("content").unwrap_or(&value).as_str();
            if let Some(spelling) = spelling.filter(|_| name.ends_with("_token")) {
                named_tokens.insert(name, spelling.to_owned());
            }
        }

        let mut eos_ids = read_eos_ids("config.json", &self.config_json)?;
        if let Some(json) = &self.generation_config_json {
            eos_ids.extend(read_eos_ids("generation_config.json", json)?);
        }
        Ok(Settings { template, named_tokens, eos_ids })
    }
}

impl Templates {
    fn into_default(self) -> Option<String> {
        match self {
            Self::One(template) => Some(template),
            Self::Named(list) => {
                list.into_iter().find(|entry| entry.name == "default").map(|entry| entry.template)
            }
        }
    }
}

fn read_eos_ids(file: &'static str, json: &str) -> Result<Vec<Token>, LoadError> {
    Ok(match parse::<EosConfig>(file, json)?.eos_token_id {
        None => Vec::new(),
        Some(EosIds::One(id)) => vec![id],
        Some(EosIds::Many(ids)) => ids,
    })
}

fn parse<T: DeserializeOwned>(file: &'static str, json: &str) -> Result<T, LoadError> {
    serde_json::from_str(json).map_err(|error| LoadError::file(file, error))
}
