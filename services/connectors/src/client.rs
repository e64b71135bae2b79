//! The pool's client. A call checks its arguments with the GIL, and then waits without it.

use std::{env, fs, num::NonZeroUsize, time::Duration};

use hearth_kvstore::transfer::{self, ClientOptions, Loaded, Secret, Stored, TransferError};
use pyo3::{
    create_exception,
    exceptions::{PyOSError, PyValueError},
    prelude::*,
};

use crate::{
    blocks::Blocks,
    keys::Keys,
    resume::{self, Holding},
};

create_exception!(hearthkv, PoolError, PyOSError, "A call failed. To a cache, that is a miss.");
create_exception!(hearthkv, Refused, PoolError, "Calls will fail until a setting is changed.");

/// One pool. Any number of threads may use it at once.
#[pyclass(frozen, module = "hearthkv")]
pub struct Client {
    client: transfer::Client,
    /// The address of the pool's transfer port.
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (address, *, secret = None, transport = None, timeout = 2.0, lanes = None))]
    fn new(
        address: String,
        secret: Option<String>,
        transport: Option<&str>,
        timeout: f64,
        lanes: Option<NonZeroUsize>,
    ) -> PyResult<Self> {
        let is_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
        if address.contains('/') || !address.rsplit_once(':').is_some_and(is_port) {
            return Err(PyValueError::new_err(format!("{address:?} is not of the form HOST:PORT")));
        }
        let timeout = Duration::try_from_secs_f64(timeout).ok().filter(|time| !time.is_zero());
        let secret = if secret.is_some() { secret } else { secret_from_environment()? };
        let options = ClientOptions {
            // As Hearth reads it: from a file that an editor may have saved.
            secret: secret.map(|text| Secret::new(text.trim_start_matches('\u{FEFF}').trim())),
            transport: transport.map(str::parse).transpose().map_err(PyValueError::new_err)?,
            timeout: timeout.ok_or_else(|| PyValueError::new_err("timeout must be above zero"))?,
            lanes: lanes.unwrap_or_else(|| ClientOptions::default().lanes),
        };
        Ok(Self { client: transfer::Client::new(&address, options), address })
    }

    /// Whether the pool has each block, on any tier.
    fn exists(&self, py: Python<'_>, keys: &Keys) -> PyResult<Vec<bool>> {
        py.detach(|| self.client.exists(&keys.block_ids())).map_err(|error| self.raise(error))
    }

    /// The token counts at which a sequence can resume, given its chains as keys, tokens in a
    /// block and tokens in the window.
    #[pyo3(signature = (chains, held_tokens = 0))]
    fn resumable(
        &self,
        py: Python<'_>,
        chains: Vec<(Py<Keys>, NonZeroUsize, Option<usize>)>,
        held_tokens: usize,
    ) -> PyResult<Vec<usize>> {
        let ids: Vec<_> = chains.iter().flat_map(|(keys, ..)| keys.get().block_ids()).collect();
        let found = py.detach(|| self.client.exists(&ids)).map_err(|error| self.raise(error))?;
        let (mut rest, mut holdings) = (&found[..], Vec::new());
        for (keys, block_tokens, window_tokens) in chains {
            let found;
            (found, rest) = rest.split_at(keys.get().0.len());
            holdings.push(Holding::new(found, block_tokens.get(), window_tokens));
        }
        Ok(resume::ends(&holdings, held_tokens))
    }

    /// Stores the blocks that the pool lacks, and tells of each whether it is now readable.
    fn put(&self, py: Python<'_>, keys: &Keys, blocks: &Bound<'_, PyAny>) -> PyResult<Vec<bool>> {
        let blocks = one_for_each(keys, blocks)?;
        let stored = py.detach(|| self.client.put_pieces(keys.0.iter().zip(blocks.sources())));
        let stored = stored.map_err(|error| self.raise(error))?;
        Ok(stored.into_iter().map(Stored::is_readable).collect())
    }

    /// Fills the blocks from their starts, and gives the bytes that came for each: 0 for a miss.
    fn get(&self, py: Python<'_>, keys: &Keys, blocks: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
        let mut blocks = one_for_each(keys, blocks)?;
        let loaded = py.detach(|| {
            let mut wanted: Vec<_> = keys.block_ids().into_iter().zip(blocks.sinks()?).collect();
            self.client.get_pieces(&mut wanted).map_err(|error| self.raise(error))
        })?;
        let length = |(index, loaded)| match loaded {
            Loaded::Hit { bytes, .. } => Ok(bytes),
            Loaded::Miss | Loaded::Damaged => Ok(0),
            Loaded::TooLarge { bytes } => Err(PyValueError::new_err(format!(
                "block {index} has {bytes} bytes, which is more than its buffer"
            ))),
        };
        loaded.into_iter().enumerate().map(length).collect()
    }

    /// The transports that have carried blocks so far.
    fn transports(&self) -> Vec<String> {
        let traffic = self.client.traffic().into_iter();
        let used = traffic.filter(|traffic| traffic.sent_blocks + traffic.received_blocks > 0);
        used.map(|traffic| traffic.transport.to_string()).collect()
    }
}

impl Client {
    fn raise(&self, error: TransferError) -> PyErr {
        let message = format!("the pool at {}: {error}", self.address);
        match error {
            TransferError::BlockSize { .. } => PyValueError::new_err(error.to_string()),
            TransferError::Denied
            | TransferError::Version { .. }
            | TransferError::NoSharedMemory
            | TransferError::NoRdma => Refused::new_err(message),
            _ => PoolError::new_err(message),
        }
    }
}

fn one_for_each(keys: &Keys, blocks: &Bound<'_, PyAny>) -> PyResult<Blocks> {
    let blocks = Blocks::of(blocks)?;
    match (keys.0.len(), blocks.__len__()) {
        (keys, count) if keys == count => Ok(blocks),
        (keys, count) => Err(PyValueError::new_err(format!("{keys} keys for {count} blocks"))),
    }
}

fn secret_from_environment() -> PyResult<Option<String>> {
    let Some(path) = env::var_os("HEARTH_CLUSTER_SECRET_FILE") else {
        return Ok(env::var("HEARTH_CLUSTER_SECRET").ok());
    };
    let unreadable = |error| PyOSError::new_err(format!("cannot read {}: {error}", path.display()));
    fs::read_to_string(&path).map(Some).map_err(unreadable)
}
