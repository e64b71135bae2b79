//! RocksDB, set up never to lose a write in silence.
//!
//! An existing database is never created afresh or repaired. A crash or a full disk may tear the
//! end of its log, so RocksDB is told to accept that; but a log that was cut, overwritten or deleted
//! looks the same to it. So the file `acknowledged` records how far the synced writes reach, and a
//! database that ends before that point is reported as damaged.

mod opening;

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use parking_lot::RwLock;
use rocksdb::{
    BottommostLevelCompaction, CompactOptions, DB, ErrorKind, ReadOptions, WriteBatch, WriteOptions,
};

use self::opening::{create, open_checked, options};
use super::StoreError;

const OWNER_ONLY: u32 = 0o700;

pub struct Database {
    path: PathBuf,
    acknowledged: File,
    state: RwLock<State>,
}

/// After one failed write RocksDB refuses all others, until it is opened again.
enum State {
    Writable(DB),
    ReadOnly(DB),
    Closed,
}

impl Database {
    /// Opens a sound database even if it cannot be written now, as on a full disk.
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(dir).map_err(unwritable)?;
        fs::set_permissions(dir, Permissions::from_mode(OWNER_ONLY)).map_err(unwritable)?;
        let path = dir.join("log");
        if !path.try_exists().map_err(unwritable)? {
            create(&path)?;
        }
        let acknowledged = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path.join("acknowledged"))
            .map_err(unwritable)?;
        // RocksDB's own lock would pass for a full disk below, and a reader does not take it.
        acknowledged.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => unwritable("another gateway has it open"),
            TryLockError::Error(error) => unwritable(error),
        })?;
        let database = Self { path, acknowledged, state: RwLock::new(State::Closed) };
        if let Err(error) = database.reopen() {
            if matches!(*database.state.read(), State::Closed) {
                return Err(error);
            }
            report_read_only(&error);
        }
        Ok(database)
    }

    pub fn id(&self) -> Result<String, StoreError> {
        Ok(String::from_utf8_lossy(&self.read(DB::get_db_identity)?).into_owned())
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.read(|db| db.get(key))
    }

    /// Shows `visitor` the first `most` keys of `range`, each with its value.
    pub fn visit(
        &self,
        range: Range<Vec<u8>>,
        most: usize,
        mut visitor: impl FnMut(&[u8], &[u8]),
    ) -> Result<(), StoreError> {
        let mut bounds = ReadOptions::default();
        bounds.set_iterate_upper_bound(range.end);
        self.read(|db| {
            let mut entries = db.raw_iterator_opt(bounds);
            entries.seek(range.start);
            for _ in 0..most {
                let Some((key, value)) = entries.item() else { break };
                visitor(key, value);
                entries.next();
            }
            entries.status()
        })
    }

    pub fn compact(&self) -> Result<(), StoreError> {
        // After a failed write, the old handle would refuse the flush for ever.
        self.reopen()?;
        let mut options = CompactOptions::default();
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.read(|db| {
            db.flush().map(|()| db.compact_range_opt::<&[u8], &[u8]>(None, None, &options))
        })
    }

    fn read<T>(
        &self,
        read: impl FnOnce(&DB) -> Result<T, rocksdb::Error>,
    ) -> Result<T, StoreError> {
        if matches!(*self.state.read(), State::Closed) {
            // Whether reads work again is seen below.
            let _ = self.reopen();
        }
        match &*self.state.read() {
            State::Writable(db) | State::ReadOnly(db) => {
                read(db).map_err(|error| classify(error, StoreError::Unreadable))
            }
            State::Closed => Err(StoreError::Unreadable("it could not be reopened".to_owned())),
        }
    }

    /// Returns once `batch` is on disk.
    pub fn write(&self, batch: WriteBatch) -> Result<(), StoreError> {
        if !matches!(*self.state.read(), State::Writable(_)) {
            self.reopen()?;
        }
        let written = match &*self.state.read() {
            State::Writable(db) => write_synced(db, batch).map(|()| self.acknowledge(db)),
            _ => Err(StoreError::Unwritable("another write has just failed".to_owned())),
        };
        if let Err(error) = &written {
            report_read_only(error);
            let mut state = self.state.write();
            *state = match std::mem::replace(&mut *state, State::Closed) {
                State::Writable(db) => State::ReadOnly(db),
                other => other,
            };
        }
        written
    }

    /// The mark is only a lower bound, so it needs no sync, and a failure to raise it does no harm.
    fn acknowledge(&self, db: &DB) {
        let _ = self.acknowledged.write_all_at(&db.latest_sequence_number().to_be_bytes(), 0);
    }

    fn reopen(&self) -> Result<(), StoreError> {
        let mut state = self.state.write();
        if matches!(*state, State::Writable(_)) {
            return Ok(());
        }
        // The old handle holds RocksDB's lock.
        *state = State::Closed;
        match open_checked(&self.path, &self.acknowledged) {
            Ok(db) => {
                *state = State::Writable(db);
                Ok(())
            }
            Err(error) => {
                if matches!(error, StoreError::Unwritable(_)) {
                    let reader = DB::open_for_read_only(&options(), &self.path, false);
                    *state = reader.map_or(State::Closed, State::ReadOnly);
                }
                Err(error)
            }
        }
    }
}

fn write_synced(db: &DB, batch: WriteBatch) -> Result<(), StoreError> {
    let mut synced = WriteOptions::default();
    synced.set_sync(true);
    db.write_opt(batch, &synced).map_err(|error| classify(error, StoreError::Unwritable))
}

fn report_read_only(error: &StoreError) {
    tracing::error!(%error, "sessions are read-only until a write succeeds");
}

fn classify(error: rocksdb::Error, otherwise: fn(String) -> StoreError) -> StoreError {
    match error.kind() {
        ErrorKind::Corruption => StoreError::Damaged(error.into_string()),
        _ => otherwise(error.into_string()),
    }
}

fn unwritable(error: impl ToString) -> StoreError {
    StoreError::Unwritable(error.to_string())
}
