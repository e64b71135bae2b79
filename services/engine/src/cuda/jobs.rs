//! The kernels' arguments and tiles. They mirror `kernels/`, where each field is explained.

use bytemuck::{Pod, Zeroable};

use super::card::Address;

macro_rules! mirrors {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}

mirrors! {
    Gather { source: Address, indices: Address, target: Address, width: u64 }
    AddNorm {
        hidden: Address, addend: Address, bias: Address, gains: Address, normed: Address,
        width: u32, epsilon: f32,
    }
    Gate { projected: Address, bias: Address, gated: Address, width: u64 }
    Pages { layer_offset: u64, query_heads: u32, kv_heads: u32 }
    Row { block: Address, position: u32, blanks: u32 }
    Rotations {
        rows: Address, frequencies: Address, table: Address, frequency_count: u64, amplitude: f64,
    }
    Store {
        pages: Pages, qkv: Address, bias: Address, query_gains: Address, key_gains: Address,
        rotations: Address, rows: Address, head_size: u32, epsilon: f32,
    }
    Carry { sources: Address, targets: Address, turn: Address, head_size: u32, pages: u32 }
    Task {
        query_row: u32, output_row: u32, tokens: u32, position: u32, first_block: u32,
        first_key: u32, end_key: u32, part: u32,
    }
    Partials { totals: Address, weights: Address }
    Attend {
        pages: Pages, partials: Partials, tasks: Address, blocks: Address, qkv: Address,
        attended: Address,
    }
    Split { output_row: u32, tokens: u32, first_part: u32, parts: u32 }
    Merge {
        partials: Partials, splits: Address, attended: Address, query_heads: u32, kv_heads: u32,
        head_size: u32, tile_rows: u32,
    }
}

/// The `part` of a task that covers its whole context.
pub const WHOLE: u32 = u32::MAX;
pub const WARP: usize = 32;
/// Those for which attention is compiled.
pub const HEAD_SIZES: [usize; 2] = [64, 128];
/// Room in shared memory to align the tiles, and for the tallies that follow them.
const SPARE_BYTES: usize = 1024 + 32;

/// The instructions behind prefill attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorCores {
    /// `mma`, which later cards have too.
    Ampere,
    /// `wgmma`, which only compute capability 9.0 has.
    Hopper,
}

/// The shape of one attention kernel.
#[derive(Clone, Copy)]
pub struct Tile {
    /// For each of [`HEAD_SIZES`].
    kernels: [&'static str; 2],
    /// Tokens times the query heads of one KV head.
    pub rows: usize,
    pub keys: usize,
    stages: usize,
    /// Blocks of threads that keep one multiprocessor busy to the end of a launch.
    pub blocks_wanted: usize,
}

impl TensorCores {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ampere => "ampere",
            Self::Hopper => "hopper",
        }
    }

    /// The narrow tile, for decode, and the wide one, for prefill.
    pub fn tiles(self) -> [Tile; 2] {
        let (kernels, keys, stages) = match self {
            Self::Ampere => (["attend_ampere_64", "attend_ampere_128"], 64, 2),
            Self::Hopper => (["attend_hopper_64", "attend_hopper_128"], 128, 3),
        };
        [Tile::NARROW, Tile { kernels, rows: 128, keys, stages, blocks_wanted: 2 }]
    }
}

impl Tile {
    /// One warp, with two blocks of KV always on their way.
    pub const NARROW: Self = Self {
        kernels: ["attend_narrow_64", "attend_narrow_128"],
        rows: 16,
        keys: 32,
        stages: 3,
        blocks_wanted: 4,
    };

    pub fn kernel(self, head_size: usize) -> &'static str {
        self.kernels[usize::from(head_size == HEAD_SIZES[1])]
    }

    pub fn threads(self) -> usize {
        self.rows / 16 * WARP
    }

    pub fn shared_bytes(self, head_size: usize) -> usize {
        self.stages * 2 * self.keys * head_size * size_of::<half::bf16>() + SPARE_BYTES
    }
}
