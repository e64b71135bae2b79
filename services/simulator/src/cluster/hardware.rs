//! What a simulated cluster is made of, and what work costs on it.

use hearth_scheduler::Rates;

/// Llama-3.1-8B in BF16: 32 layers, 8 KV heads of 128 numbers, for keys and for values.
const KV_BYTES_PER_TOKEN: u64 = 32 * 8 * 128 * 2 * 2;
const WEIGHT_BYTES: f64 = 16.06e9;
/// Two for each of the 6.98 billion weights in its layers.
const FLOP_PER_TOKEN: f64 = 2.0 * 6.98e9;
/// Two products over 32 heads of 128 numbers, in each of 32 layers.
const FLOP_PER_PAIR: f64 = 2.0 * 2.0 * 32.0 * 128.0 * 32.0;

/// An H100 SXM, taken to reach 60% of its dense BF16 peak and 80% of its memory bandwidth.
const FLOP_PER_SECOND: f64 = 0.6 * 989e12;
const HBM_BYTES_PER_SECOND: f64 = 0.8 * 3.35e12;
/// PCIe 5 x16, one PCIe 4 drive, and one 400 Gb/s port.
const PCIE_BYTES_PER_SECOND: f64 = 50e9;
const NVME_BYTES_PER_SECOND: f64 = 6e9;
const NETWORK_BYTES_PER_SECOND: f64 = 43.5e9;

/// The workers, which are all alike. Sizes are those of one worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hardware {
    /// Workers that only prefill.
    pub prefill_workers: usize,
    /// Workers that decode. Without prefill workers they also prefill for each other.
    pub decode_workers: usize,
    /// The HBM for KV, beside the weights. Zero if the engine computes in DRAM.
    pub hbm_bytes: u64,
    /// The DRAM for KV.
    pub dram_bytes: u64,
    /// The disk for KV. It may be zero.
    pub nvme_bytes: u64,
    /// The size of one token's KV.
    pub token_bytes: u64,
    /// The cost model.
    pub rates: Rates,
}

/// Llama-3.1-8B on two servers of eight H100s.
impl Default for Hardware {
    fn default() -> Self {
        let token_bytes = KV_BYTES_PER_TOKEN as f64;
        Self {
            prefill_workers: 0,
            decode_workers: 16,
            hbm_bytes: 60_000_000_000,
            dram_bytes: 192_000_000_000,
            nvme_bytes: 3_000_000_000_000,
            token_bytes: KV_BYTES_PER_TOKEN,
            rates: Rates {
                step: WEIGHT_BYTES / HBM_BYTES_PER_SECOND,
                token: FLOP_PER_TOKEN / FLOP_PER_SECOND,
                pair: FLOP_PER_PAIR / FLOP_PER_SECOND,
                context: token_bytes / HBM_BYTES_PER_SECOND,
                dram_token: token_bytes / PCIE_BYTES_PER_SECOND,
                nvme_token: token_bytes / NVME_BYTES_PER_SECOND,
                peer_token: token_bytes / NETWORK_BYTES_PER_SECOND,
                chunk_tokens: 2048,
            },
        }
    }
}

impl Hardware {
    pub(super) fn workers(&self) -> usize {
        self.prefill_workers + self.decode_workers
    }

    /// An engine that computes in DRAM loads nothing from there.
    pub(super) fn worker_rates(&self) -> Rates {
        let dram_token = if self.hbm_bytes == 0 { 0.0 } else { self.rates.dram_token };
        Rates { dram_token, ..self.rates }
    }
}

/// A drive, a bus, or one direction of a port. It carries one transfer after another.
#[derive(Default)]
pub(super) struct Link {
    free_at: f64,
}

impl Link {
    /// When a transfer that is ready at `ready`, and takes `seconds` by itself, ends.
    pub fn carry(&mut self, ready: f64, seconds: f64) -> f64 {
        if seconds == 0.0 {
            return ready;
        }
        self.free_at = self.free_at.max(ready) + seconds;
        self.free_at
    }
}
