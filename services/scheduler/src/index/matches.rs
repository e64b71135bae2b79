//! The answer to a query, and how it is put together.
//!
//! Each pool has three runs of leading blocks: in HBM, in HBM or DRAM, and in any tier. A run
//! starts at the first block and ends at the first one that the search sees it lack.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{
    IndexedPool,
    holders::{GROUP_POOLS, Holders, PoolNumber, set_bits},
    table::Table,
};

/// The leading blocks of a prompt that one pool holds: first those in HBM, then those in DRAM,
/// then those on NVMe. A block behind a slower one counts as slow too.
///
/// It is exact when each run is all that the pool has of the prompt in those tiers. Otherwise the
/// search may step over a hole. A run then still starts with the first block and ends where the
/// pool has one block and lacks the next, so it is never shorter than the unbroken one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// The blocks that some tier has.
    pub blocks: usize,
    /// How many of them are ready to use.
    pub in_hbm: usize,
    /// How many of them would have to be read from NVMe.
    pub on_disk: usize,
}

impl Held {
    /// How many of them are neither in HBM nor only on NVMe.
    pub fn in_dram(&self) -> usize {
        self.blocks - self.in_hbm - self.on_disk
    }
}

/// What every pool holds of one prompt.
#[derive(Default)]
pub struct Matches {
    /// For each group of pools, their three kinds of runs.
    groups: SmallVec<[[Runs; 3]; 4]>,
    any_running: bool,
}

/// One kind of run in each of 64 pools. The words have a bit for each pool.
///
/// Usually most pools hold a start that they all have in common, and a few the whole session. So
/// the shortest runs share one length, as do the longest, and only others take up memory.
struct Runs {
    running: u64,
    shortest: Ended,
    longest: Ended,
    others: Option<Box<[usize; GROUP_POOLS]>>,
}

#[derive(Clone, Copy, Default)]
struct Ended {
    pools: u64,
    length: usize,
}

impl Runs {
    fn new(running: u64) -> Self {
        Self { running, shortest: Ended::default(), longest: Ended::default(), others: None }
    }

    #[inline]
    fn keep_only(&mut self, continuing: u64, length: usize) {
        let pools = self.running & !continuing;
        self.running &= continuing;
        if self.shortest.pools == 0 {
            self.shortest = Ended { pools, length };
        } else if pools != 0 && self.running == 0 {
            self.longest = Ended { pools, length };
        } else if pools != 0 {
            let others = self.others.get_or_insert_with(|| Box::new([0; GROUP_POOLS]));
            set_bits(pools).for_each(|pool| others[pool] = length);
        }
    }

    #[inline]
    fn length(&self, pool: PoolNumber) -> usize {
        if self.shortest.pools & pool.bit() != 0 {
            self.shortest.length
        } else if self.longest.pools & pool.bit() != 0 {
            self.longest.length
        } else {
            self.others.as_ref().map_or(0, |others| others[usize::from(pool.0) % GROUP_POOLS])
        }
    }
}

impl Matches {
    /// What `pool` held when the query was made.
    #[inline]
    pub fn held(&self, pool: &IndexedPool) -> Held {
        self.held_by(pool.number())
    }

    #[inline]
    pub(crate) fn held_by(&self, pool: PoolNumber) -> Held {
        let Some(group) = self.groups.get(pool.group()) else { return Held::default() };
        let [in_hbm, in_memory, blocks] = group.each_ref().map(|runs| runs.length(pool));
        Held { blocks, in_hbm, on_disk: blocks - in_memory }
    }

    pub(super) fn any_running(&self) -> bool {
        self.any_running
    }

    /// Takes the holders of the first block.
    pub(super) fn start(&mut self, table: &Table, holders: Holders) {
        self.groups.clear();
        for group in 0..table.shape().groups {
            self.groups.push(runs_with(table, holders, group).map(Runs::new));
        }
        self.any_running = holders != Holders::NONE;
    }

    /// Takes the holders of the block at `position`, and ends the runs that lack it.
    pub(super) fn advance(&mut self, table: &Table, position: usize, holders: Holders) {
        self.keep_only(position, |group| runs_with(table, holders, group));
    }

    pub(super) fn finish(&mut self, prompt_blocks: usize) {
        if self.any_running {
            self.keep_only(prompt_blocks, |_| [0; 3]);
        }
    }

    fn keep_only(&mut self, position: usize, continuing: impl Fn(usize) -> [u64; 3]) {
        self.any_running = false;
        // The third kind of run contains the others.
        let groups = self.groups.iter_mut().enumerate();
        for (number, group) in groups.filter(|(_, group)| group[2].running != 0) {
            for (runs, continuing) in group.iter_mut().zip(continuing(number)) {
                runs.keep_only(continuing, position);
            }
            self.any_running |= group[2].running != 0;
        }
    }
}

/// The runs in one group of pools that a block with these holders can be part of.
#[inline]
fn runs_with(table: &Table, holders: Holders, group: usize) -> [u64; 3] {
    let mut tiers = [0; 3];
    if let Some(row) = holders.row() {
        tiers = table.row(row)[group].each_ref().map(|word| word.load(Relaxed));
    } else {
        for (pool, held) in holders.listed().filter(|(pool, _)| pool.group() == group) {
            for (tier, word) in tiers.iter_mut().enumerate() {
                *word |= pool.bit() * u64::from(held >> tier & 1);
            }
        }
    }
    let [hbm, dram, nvme] = tiers;
    [hbm, hbm | dram, hbm | dram | nvme]
}
