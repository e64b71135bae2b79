//! Every sequence that the engine has accepted and not finished, whichever thread has it.
//!
//! A sequence is counted for as long as its [`Tally`] lives, so no way of ending leaves it behind.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

/// How far one sequence has come.
#[derive(Clone, Copy)]
pub struct Standing {
    /// It has been given room.
    pub admitted: bool,
    /// Nobody waits for it.
    pub idle: bool,
    /// Its first token has yet to come.
    pub prefilling: bool,
    /// The tokens that have KV or, before they have been looked up, are thought to.
    pub computed: usize,
    /// The tokens in its prompt and its reply so far.
    pub length: usize,
    /// How many more blocks its present tokens will take.
    pub lacking_blocks: usize,
}

/// Clones share one table.
#[derive(Clone, Default)]
pub struct Census(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    standings: HashMap<u64, Standing>,
    lines: u64,
}

/// One sequence's line in the census.
pub struct Tally {
    census: Census,
    line: u64,
}

impl Census {
    /// A line that counts once it has been set.
    pub fn enrol(&self) -> Tally {
        let mut table = self.0.lock();
        table.lines += 1;
        Tally { census: self.clone(), line: table.lines }
    }

    /// The standing of every sequence, in no order.
    pub fn standings(&self) -> Vec<Standing> {
        self.0.lock().standings.values().copied().collect()
    }

    /// How many are idle.
    pub fn idle(&self) -> usize {
        self.0.lock().standings.values().filter(|standing| standing.idle).count()
    }

    /// Whether somebody waits for any of them.
    pub fn has_live(&self) -> bool {
        self.0.lock().standings.values().any(|standing| !standing.idle)
    }

    /// How many sequences have been admitted, and the blocks that they have yet to take.
    pub fn admitted(&self) -> (usize, usize) {
        let table = self.0.lock();
        let admitted = table.standings.values().filter(|standing| standing.admitted);
        admitted
            .fold((0, 0), |(count, blocks), standing| (count + 1, blocks + standing.lacking_blocks))
    }
}

impl Tally {
    /// Replaces what the line said.
    pub fn set(&self, standing: Standing) {
        self.census.0.lock().standings.insert(self.line, standing);
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.census.0.lock().standings.remove(&self.line);
    }
}
