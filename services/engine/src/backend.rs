//! Chooses what an engine computes with.
//!
//! Loading a model and starting its engine are two steps, because the pool is opened in between and
//! needs the size of a block.

use std::path::Path;

use hearth_kvstore::{
    Pool,
    hbm::{Hbm, Slab},
};

use crate::{
    Device, Engine, LoadError, Model,
    runner::{Runner, Spec},
    sim::{Sim, SimConfig},
    stand_in::Staged,
};

/// What computes, and in which tier.
#[derive(Clone, Debug)]
pub enum Backend {
    /// The model on the CPU, over blocks in DRAM.
    Cpu,
    /// The model on a GPU, over blocks in HBM.
    Cuda {
        /// The GPU's ordinal.
        device: usize,
        /// The size of the HBM tier. The default is what the weights leave.
        hbm_bytes: Option<u64>,
    },
    /// No model: a simulation for load and fault tests, over blocks in DRAM.
    Sim(SimConfig),
}

type Start = Box<dyn FnOnce(Pool) -> Result<Engine, LoadError> + Send>;

/// An engine that lacks only its pool.
pub struct Loaded {
    spec: Spec,
    start: Start,
}

impl Loaded {
    /// Loads a Hugging Face model folder.
    pub fn load(folder: &Path, backend: &Backend) -> Result<Self, LoadError> {
        match backend {
            Backend::Cpu => Ok(Self::in_dram(Model::load(folder)?)),
            &Backend::Cuda { device, hbm_bytes } => {
                Self::on_gpu(Model::load_on(folder, Device::Cuda(device))?, hbm_bytes)
            }
            Backend::Sim(config) => Ok(Self::in_dram(Sim::load(folder, config)?)),
        }
    }

    /// A model that is on a GPU, over an HBM tier of this size or of what the weights leave.
    pub fn on_gpu(model: Model, hbm_bytes: Option<u64>) -> Result<Self, LoadError> {
        let gpu = model.gpu().ok_or_else(|| not_started("the model is not on a CUDA GPU"))?;
        let (hbm_bytes, spare_bytes) = (hbm_bytes.unwrap_or(gpu.spare_bytes), gpu.spare_bytes);
        if hbm_bytes > spare_bytes {
            return Err(not_started(format!(
                "--hbm is {hbm_bytes} bytes, and the model leaves {spare_bytes} on CUDA GPU {}",
                gpu.ordinal
            )));
        }
        let slab =
            Slab::on_gpu(gpu.ordinal, model.block_bytes(), hbm_bytes).map_err(not_started)?;
        Ok(Self::in_hbm(model, slab))
    }

    /// A model that is on the CPU, over an HBM tier that is really host memory. It is slow, and
    /// serves to check what a GPU worker does where there is no GPU.
    pub fn on_stand_in(model: Model, hbm_bytes: u64) -> Result<Self, LoadError> {
        let (slab, device) =
            Slab::stand_in(model.block_bytes(), hbm_bytes, 0).map_err(not_started)?;
        Ok(Self::in_hbm(Staged::new(model, device, hbm_bytes).map_err(not_started)?, slab))
    }

    /// What the engine will serve.
    pub fn spec(&self) -> Spec {
        self.spec
    }

    /// Starts serving from `pool`, whose blocks must be of the spec's size.
    pub fn start(self, pool: Pool) -> Result<Engine, LoadError> {
        (self.start)(pool)
    }

    fn in_dram(runner: impl Runner) -> Self {
        let spec = runner.spec();
        Self { spec, start: Box::new(|pool| Engine::run(runner, pool).map_err(not_started)) }
    }

    pub(crate) fn in_hbm(runner: impl Runner, slab: Slab) -> Self {
        let spec = runner.spec();
        let start = move |pool: Pool| {
            let hbm = Hbm::attach(&pool, slab).map_err(not_started)?;
            Engine::run(runner, hbm).map_err(not_started)
        };
        Self { spec, start: Box::new(start) }
    }
}

fn not_started(error: impl ToString) -> LoadError {
    LoadError::Start(error.to_string())
}
