//! Keeps a session's move and the calls to that session from overlapping.
//!
//! A gate is fair. Calls that arrive while a move is waiting are let in as soon as the move ends or
//! gives up.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::store::SessionKey;

const LEAST_ROOM: usize = 1024;

/// Held by a call.
pub type Pass = OwnedRwLockReadGuard<()>;
/// Held by a move.
pub type Bar = OwnedRwLockWriteGuard<()>;

#[derive(Default)]
pub struct Gates(Mutex<Table>);

#[derive(Default)]
struct Table {
    gates: HashMap<SessionKey, Weak<RwLock<()>>>,
    /// At this size, the gates that nobody holds are forgotten.
    room: usize,
}

impl Gates {
    pub fn of(&self, key: &SessionKey) -> Arc<RwLock<()>> {
        let mut table = self.0.lock();
        if let Some(gate) = table.gates.get(key).and_then(Weak::upgrade) {
            return gate;
        }
        if table.gates.len() >= table.room {
            table.gates.retain(|_, gate| gate.strong_count() > 0);
            table.room = LEAST_ROOM.max(2 * table.gates.len());
        }
        let gate = Arc::default();
        table.gates.insert(key.clone(), Arc::downgrade(&gate));
        gate
    }
}
