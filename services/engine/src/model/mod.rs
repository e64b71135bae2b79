//! A loaded model: one forward pass and one loader, over the back end of its device.

mod device;
mod loader;
mod transformer;

use std::{path::Path, sync::Arc};

use hearth_kvstore::{KeyRoot, ModelIdentity};

pub use self::{
    device::{Device, Gpu, KernelError, compare_kernels},
    transformer::{Packer, Parts, Pass, Transformer},
};
use crate::{
    batch::{Carry, Span},
    checkpoint::{Checkpoint, Config, LoadError},
    cpu::{CpuModel, InstructionSet},
};

/// A loaded model. Its clones share the weights.
#[derive(Clone)]
pub struct Model {
    config: Config,
    key_root: KeyRoot,
    profile: Profile,
    computer: Arc<dyn Computer>,
}

/// A transformer together with the back end that runs it.
pub trait Computer: Send + Sync {
    fn profile(&self) -> Profile;

    /// Writes the KV of every span, and lends `read` a row of logits for each one that wants it.
    /// It returns once the device has finished, whatever the outcome.
    fn forward(&self, spans: &mut [Span], read: &mut dyn FnMut(&[f32])) -> candle_core::Result<()>;

    /// Writes the target's KV from the source's. It too returns once the device has finished.
    fn carry(&self, carry: &mut Carry) -> candle_core::Result<()>;
}

/// What the rest of the engine must know of a back end.
#[derive(Clone)]
pub struct Profile {
    /// The number format and the arrangement of KV. Both are part of every block key.
    pub kv_dtype: &'static str,
    pub kv_layout: &'static str,
    pub block_bytes: usize,
    /// The sizes of a step, which [`Spec`](crate::Spec) explains.
    pub chunk_tokens: usize,
    pub short_step_tokens: usize,
    pub gpu: Option<Gpu>,
}

impl Model {
    /// Loads a Hugging Face model folder for the fastest kernels that this CPU has.
    pub fn load(folder: &Path) -> Result<Self, LoadError> {
        Self::load_on(folder, Device::Cpu)
    }

    /// Loads a Hugging Face model folder for the given CPU kernels.
    pub fn load_for(folder: &Path, instructions: InstructionSet) -> Result<Self, LoadError> {
        let checkpoint = Checkpoint::open(folder)?;
        Ok(Self::around(&checkpoint, CpuModel::load(&checkpoint, instructions)?))
    }

    /// Loads a Hugging Face model folder onto a device.
    pub fn load_on(folder: &Path, device: Device) -> Result<Self, LoadError> {
        if device != Device::Cpu && !cfg!(feature = "cuda") {
            return Err(device::no_cuda());
        }
        Self::new(&Checkpoint::open(folder)?, device)
    }

    /// Puts a checkpoint on a device. A GPU must first pass a short check of its kernels.
    pub fn new(checkpoint: &Checkpoint, device: Device) -> Result<Self, LoadError> {
        match device {
            Device::Cpu => {
                Ok(Self::around(checkpoint, CpuModel::load(checkpoint, InstructionSet::best())?))
            }
            Device::Cuda(ordinal) => device::load_on_gpu(checkpoint, ordinal),
        }
    }

    pub(crate) fn around(checkpoint: &Checkpoint, computer: impl Computer + 'static) -> Self {
        let profile = computer.profile();
        Self {
            config: checkpoint.config.clone(),
            key_root: KeyRoot::new(&identity(checkpoint, &profile)),
            profile,
            computer: Arc::new(computer),
        }
    }

    /// Refuses a folder whose `config.json` cannot be served. It needs no other file.
    pub fn check_config(folder: &Path) -> Result<(), LoadError> {
        Config::read(folder).map(drop)
    }

    /// The root of every block key of this model.
    pub fn key_root(&self) -> KeyRoot {
        self.key_root
    }

    /// The size of one KV block.
    pub fn block_bytes(&self) -> usize {
        self.profile.block_bytes
    }

    /// The most tokens in a prompt and its reply together.
    pub fn window_tokens(&self) -> usize {
        self.config.window_tokens
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    /// The card that it is on, if any.
    pub fn gpu(&self) -> Option<Gpu> {
        self.profile.gpu.clone()
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Writes the KV of every span, and lends `read` a row of logits for each one that wants it.
    pub(crate) fn forward<Output: Default>(
        &self,
        spans: &mut [Span],
        mut read: impl FnMut(&[f32]) -> Output,
    ) -> candle_core::Result<Output> {
        let mut output = Output::default();
        self.computer.forward(spans, &mut |logits| output = read(logits))?;
        Ok(output)
    }

    pub(crate) fn carry(&self, carry: &mut Carry) -> candle_core::Result<()> {
        self.computer.carry(carry)
    }
}

/// What KV depends on, beside the tokens. The instruction set or the kind of card changes only its
/// rounding, and is left out so that unlike machines can share blocks.
fn identity(checkpoint: &Checkpoint, profile: &Profile) -> ModelIdentity {
    let Checkpoint { config, weights } = checkpoint;
    let Config { layers, query_heads, kv_heads, head_size, norm_epsilon, head_norms, .. } = config;
    let shape = format!("{layers} layers of {query_heads}/{kv_heads} heads of {head_size}");
    ModelIdentity {
        weights_digest: weights.digest(),
        adapter: None,
        rope: serde_json::json!([config.rope_theta, config.rope_scaling]).to_string(),
        kv_dtype: profile.kv_dtype.to_owned(),
        layout: format!(
            "{}, {shape}, epsilon {norm_epsilon}, head norms {head_norms}",
            profile.kv_layout
        ),
    }
}
