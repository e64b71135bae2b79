//! The engine of `hearth up` or of a worker.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use hearth_cluster::ServedModel;
use hearth_engine::{Backend, Device, Engine, Loaded, SimConfig, Spec};
use tokio::task::spawn_blocking;

use super::storage::Storage;
use crate::model::{self, ModelOptions};
use crate::operator::parse_time;
use crate::size::Size;

#[derive(clap::Args)]
pub struct EngineOptions {
    /// What computes the model. vllm is a server beside a worker; sim is a simulation for load and fault tests
    #[arg(long, env = "HEARTH_ENGINE", default_value = "candle")]
    engine: EngineKind,
    /// Where it computes [default: cuda:0 in the CUDA build or with --hbm, else cpu]
    #[arg(long, env = "HEARTH_DEVICE", value_name = "cpu|cuda:N")]
    device: Option<Device>,
    /// Bounds the KV on the GPU [default: what the weights leave]
    #[arg(long, env = "HEARTH_HBM", value_name = "SIZE")]
    hbm: Option<Size>,
    /// The costs and sizes of --engine sim, such as step=0.01,window=4096
    #[arg(long, env = "HEARTH_SIM", value_name = "SETTINGS")]
    sim: Option<SimConfig>,
    /// An engine that owes a token for this much longer than its work explains has hung
    #[arg(long, env = "HEARTH_STALL_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = parse_time)]
    pub stall_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum EngineKind {
    Candle,
    Vllm,
    Sim,
}

impl EngineOptions {
    /// Whether the engine is a vLLM server, which has flags of its own for the rest.
    pub fn is_vllm(&self) -> anyhow::Result<bool> {
        let is_vllm = self.engine == EngineKind::Vllm;
        ensure!(
            !is_vllm || (self.hbm.is_none() && self.device.is_none() && self.sim.is_none()),
            "--hbm, --device and --sim do not apply to --engine vllm: use the flags of `vllm serve`"
        );
        Ok(is_vllm)
    }

    fn backend(&self) -> anyhow::Result<Backend> {
        ensure!(
            self.engine != EngineKind::Vllm,
            "--engine vllm is for `hearth worker`, which runs beside each vLLM server"
        );
        let hbm_bytes = self.hbm.map(|Size(bytes)| bytes);
        let wants_hbm = hbm_bytes.is_some_and(|bytes| bytes > 0);
        if self.engine == EngineKind::Sim {
            ensure!(
                !wants_hbm && self.device.is_none_or(|device| device == Device::Cpu),
                "--hbm and --device are for a CUDA GPU, and --engine sim uses none"
            );
            return Ok(Backend::Sim(self.sim.clone().unwrap_or_default()));
        }
        ensure!(self.sim.is_none(), "--sim is for --engine sim");
        let prefers_gpu = wants_hbm || (cfg!(feature = "cuda") && hbm_bytes.is_none());
        match self.device.unwrap_or(if prefers_gpu { Device::Cuda(0) } else { Device::Cpu }) {
            Device::Cuda(device) => Ok(Backend::Cuda { device, hbm_bytes }),
            Device::Cpu => {
                ensure!(!wants_hbm, "--hbm needs a CUDA GPU, and --device is cpu");
                Ok(Backend::Cpu)
            }
        }
    }

    /// The model's folder, with every file that this engine reads.
    pub async fn locate(&self, model: &ModelOptions) -> anyhow::Result<PathBuf> {
        match self.backend()? {
            Backend::Sim(_) => model::locate_without_weights(model.source()).await,
            _ => model::locate(model.source()).await,
        }
    }

    /// Loads the model in `folder`, and serves it from a pool opened for its blocks' size.
    pub async fn start(
        &self,
        model: &ModelOptions,
        folder: &Path,
        storage: &Storage,
    ) -> anyhow::Result<(Engine, ServedModel)> {
        let (folder, backend) = (folder.to_owned(), self.backend()?);
        if self.engine == EngineKind::Sim {
            tracing::warn!("the engine is simulated: its replies mean nothing");
        }
        let loaded = spawn_blocking(move || Loaded::load(&folder, &backend)).await?;
        let loaded = loaded.with_context(|| format!("cannot load {}", model.source()))?;
        let Spec { key_root, window_tokens, block_bytes, .. } = loaded.spec();
        let pool = storage.open(Some(block_bytes))?;
        let engine = spawn_blocking(move || loaded.start(pool)).await??;
        let (name, room_tokens) = (model.name().to_owned(), Some(engine.room_tokens()));
        Ok((engine, ServedModel { name, key_root, window_tokens, room_tokens }))
    }
}
