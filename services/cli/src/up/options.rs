//! What an operator may say. One struct is the flags, the variables and the config file, so that the
//! three cannot drift apart.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::ValueEnum;
use hearth_cluster::Tenant;
use serde::Deserialize;

use super::size::Size;
use crate::text_file;

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// A Hugging Face model, or a folder [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(long, env = "HEARTH_MODEL", value_name = "ID|DIR")]
    pub model: Option<String>,
    /// Where to serve HTTP; port 0 picks a free one [default: 127.0.0.1:8080]
    #[arg(long, env = "HEARTH_HTTP", value_name = "ADDR")]
    pub http: Option<String>,
    /// Where to serve gRPC; port 0 picks a free one [default: 127.0.0.1:50051]
    #[arg(long, env = "HEARTH_GRPC", value_name = "ADDR")]
    pub grpc: Option<String>,
    /// Holds the sessions and the NVMe tier [default: ~/.local/share/hearth]
    #[arg(long, env = "HEARTH_DATA_DIR", value_name = "DIR")]
    #[serde(alias = "data-dir")]
    pub data_dir: Option<PathBuf>,
    /// Bounds all KV in memory [default: 2GiB, less on a small machine]
    #[arg(long, env = "HEARTH_DRAM", value_name = "SIZE")]
    pub dram: Option<Size>,
    /// Bounds the KV on disk; 0 keeps none there [default: 8GiB, less on a small disk]
    #[arg(long, env = "HEARTH_NVME", value_name = "SIZE")]
    pub nvme: Option<Size>,
    /// What computes the model [default: candle]
    #[arg(long, env = "HEARTH_ENGINE")]
    pub engine: Option<EngineKind>,
    /// Prefill workers; with 0, decode workers compute their own prompts [default: 1]
    #[arg(long, env = "HEARTH_PREFILL", value_name = "N")]
    pub prefill: Option<usize>,
    /// Decode workers [default: 1]
    #[arg(long, env = "HEARTH_DECODE", value_name = "N")]
    pub decode: Option<usize>,
    /// When a prefill worker computes the prompt [default: auto]
    #[arg(long, env = "HEARTH_DISAGGREGATE", value_name = "WHEN")]
    pub disaggregate: Option<Disaggregate>,
    /// Only the file holds these, which keeps keys out of the process list.
    #[arg(skip)]
    #[serde(rename = "tenant")]
    pub tenants: Vec<Tenant>,
}

#[derive(Clone, Copy, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    #[default]
    Candle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Disaggregate {
    #[default]
    Auto,
    Always,
    Never,
}

impl From<Disaggregate> for hearth_scheduler::Disaggregate {
    fn from(when: Disaggregate) -> Self {
        match when {
            Disaggregate::Auto => Self::Auto,
            Disaggregate::Always => Self::Always,
            Disaggregate::Never => Self::Never,
        }
    }
}

impl Options {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = text_file::read(path)?;
        // The parser's own report quotes the line, which may hold a key.
        toml::from_str(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            anyhow!("{}, line {line}: {}", path.display(), error.message())
        })
    }

    /// Fills what these options leave unsaid from `file`.
    pub fn or(self, file: Self) -> Self {
        Self {
            model: self.model.or(file.model),
            http: self.http.or(file.http),
            grpc: self.grpc.or(file.grpc),
            data_dir: self.data_dir.or(file.data_dir),
            dram: self.dram.or(file.dram),
            nvme: self.nvme.or(file.nvme),
            engine: self.engine.or(file.engine),
            prefill: self.prefill.or(file.prefill),
            decode: self.decode.or(file.decode),
            disaggregate: self.disaggregate.or(file.disaggregate),
            tenants: file.tenants,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> anyhow::Result<Options> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Options::read(file.path())
    }

    #[test]
    fn a_file_saved_on_windows_fills_what_the_flags_leave() {
        let text = "\u{FEFF}dram = '1Gi'\r\nnvme = 0\r\ndecode = 2\r\ndata-dir = 'here'\r\n\
                    [[tenant]]\r\nname = 'red'\r\napi_keys = ['r1']\r\n";
        let options = Options { decode: Some(3), ..Options::default() }.or(read(text).unwrap());
        assert_eq!((options.dram, options.nvme), (Some(Size(1 << 30)), Some(Size(0))));
        assert_eq!(options.decode, Some(3));
        assert_eq!(options.data_dir, Some("here".into()));
        assert_eq!(options.tenants[0].api_keys, ["r1"]);
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let cases = [
            ("decode = 1\ndrum = '1Gi'", "line 2: unknown field `drum`"),
            ("dram = 'lots'", "line 1: \"lots\" is not a size"),
            ("[[tenant]]\nname = 'red'\napi_key = 'r1'", "line 3: unknown field `api_key`"),
        ];
        for (text, expected) in cases {
            let error = read(text).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
