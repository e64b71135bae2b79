//! Changes the table, and knows when it must be replaced.
//!
//! A new table is a third full. It is replaced at two thirds, or below a quarter, so an entry of
//! 16 bytes costs 24 to 64. A block has a row exactly if it has more holders than a word lists.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    holders::{Change, GROUP_POOLS, Holders, Lane, MOST_LISTED, MOST_POOLS, PoolNumber},
    numbers::Dropped,
    table::{Row, Shape, Table},
};

/// The most changes that are applied between two checks for room.
pub const BATCH: usize = 512;
/// How many changes ahead a bucket is asked for.
const LOOK_AHEAD: usize = 32;

#[derive(Default)]
pub struct Writer {
    blocks: usize,
    /// The copies of blocks over all pools, including pools that have been dropped.
    copies: usize,
    /// The rows from here on have never been used.
    next_row: u32,
    free_rows: Vec<u32>,
}

impl Writer {
    pub fn empty_table() -> Table {
        Table::new(Self::default().shape(0, 0))
    }

    pub fn copies(&self) -> usize {
        self.copies
    }

    /// Whether `table` can take one batch of `pool`'s changes, and is not too large.
    pub fn fits(&self, table: &Table, pool: PoolNumber) -> bool {
        let Shape { slots, rows, groups } = table.shape();
        (slots / 4..=slots * 2 / 3).contains(&(self.blocks + BATCH))
            && self.rows() + BATCH <= rows
            && pool.group() < groups
    }

    /// Returns the number of copies that it added, less those that it removed.
    pub fn apply(&mut self, table: &Table, change: Change, fingerprints: &[u64]) -> isize {
        let mut ahead = fingerprints.iter().map(|&fingerprint| table.key(fingerprint));
        ahead.by_ref().take(LOOK_AHEAD).for_each(|key| table.prefetch(key));
        let alone = self.after(table, Holders::NONE, change);
        // Neighbours in a chain have the same holders, so the last result usually serves again.
        let mut latest = (Holders::NONE, alone);
        let mut changed = 0;
        for &fingerprint in fingerprints {
            if let Some(key) = ahead.next() {
                table.prefetch(key);
            }
            let key = table.key(fingerprint);
            let Some(slot) = table.find(key) else {
                if !change.removed {
                    table.insert(key, alone);
                    self.blocks += 1;
                    changed += 1;
                }
                continue;
            };
            let before = table.holders(slot);
            let after =
                if before == latest.0 { latest.1 } else { self.after(table, before, change) };
            if before.row().is_none() && after.row().is_none() {
                latest = (before, after);
            }
            changed += isize::from(after != before);
            if after == Holders::NONE {
                table.remove(key, slot);
                self.blocks -= 1;
            } else {
                table.set(slot, after);
            }
        }
        let added = if change.removed { -changed } else { changed };
        self.copies = self.copies.wrapping_add_signed(added);
        added
    }

    /// A table of the right size with the entries of `old`, less the `dropped` pools.
    pub fn rebuild(&mut self, old: &Table, dropped: &Dropped, pools: usize) -> Table {
        let copies = self.copies - dropped.copies;
        let table = old.successor(self.shape(self.blocks.min(copies), pools));
        *self = Self { copies, ..Self::default() };

        let mut gone = [0; MOST_POOLS / GROUP_POOLS];
        dropped.pools.iter().for_each(|pool| gone[pool.group()] |= pool.bit());
        let stays = |pool: PoolNumber| gone[pool.group()] & pool.bit() == 0;
        self.blocks = table.copy_from(old, |holders| {
            if holders.row().is_none() && dropped.pools.is_empty() {
                holders
            } else {
                self.carry(old, &table, holders, stays)
            }
        });
        table
    }

    /// The holders that stay, with their row, if they need one, in `table`.
    #[inline(never)]
    fn carry(
        &mut self,
        old: &Table,
        table: &Table,
        holders: Holders,
        stays: impl Fn(PoolNumber) -> bool,
    ) -> Holders {
        match holders.row() {
            Some(row) => self.gather(table, lanes(old.row(row)).filter(|lane| stays(lane.pool))),
            None if holders.listed().all(|(pool, _)| stays(pool)) => holders,
            None => self.gather(table, holders.listed_lanes().filter(|lane| stays(lane.pool))),
        }
    }

    fn rows(&self) -> usize {
        self.next_row as usize - self.free_rows.len()
    }

    /// Rows cost nothing until they are used, so there are plenty.
    fn shape(&self, blocks: usize, pools: usize) -> Shape {
        Shape {
            slots: 3 * (blocks + BATCH),
            rows: 2 * (self.rows() + BATCH) + blocks / 8,
            groups: pools.div_ceil(GROUP_POOLS).max(1),
        }
    }

    fn gather(&mut self, table: &Table, lanes: impl Iterator<Item = Lane>) -> Holders {
        lanes.fold(Holders::NONE, |holders, lane| {
            self.after(table, holders, Change { lane, removed: false })
        })
    }

    /// The holders after `change`. Their row, if they have one, is changed in place.
    fn after(&mut self, table: &Table, holders: Holders, change: Change) -> Holders {
        let Some(number) = holders.row() else {
            return holders.listed_after(change).unwrap_or_else(|| {
                let lanes = holders.listed_lanes().chain([change.lane]);
                let empty = self.new_row(table);
                lanes.fold(empty, |row, lane| self.after(table, row, Change { lane, ..change }))
            });
        };
        let (row, Lane { pool, tier }) = (table.row(number), change.lane);
        let word = &row[pool.group()][tier as usize];
        let bits = word.load(Relaxed);
        if (bits & pool.bit() == 0) == change.removed {
            return holders;
        }
        word.store(bits ^ pool.bit(), Relaxed);
        if change.removed && pools(row) <= MOST_LISTED {
            self.free_rows.push(number);
            return self.gather(table, lanes(row));
        }
        holders.flipped(change.lane)
    }

    fn new_row(&mut self, table: &Table) -> Holders {
        let row = self.free_rows.pop().unwrap_or_else(|| {
            self.next_row += 1;
            self.next_row - 1
        });
        table.row(row).as_flattened().iter().for_each(|word| word.store(0, Relaxed));
        Holders::empty_row(row)
    }
}

fn lanes(row: &Row) -> impl Iterator<Item = Lane> {
    row.iter().enumerate().flat_map(|(group, words)| {
        Lane::all_in(group, words.each_ref().map(|word| word.load(Relaxed)))
    })
}

fn pools(row: &Row) -> usize {
    let in_any_tier =
        row.iter().map(|words| words.iter().fold(0, |any, word| any | word.load(Relaxed)));
    in_any_tier.map(|pools| pools.count_ones() as usize).sum()
}
