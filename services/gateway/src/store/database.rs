//! RocksDB, set up never to lose a write in silence.
//!
//! An existing database is never created afresh or repaired. A crash or a full disk may tear the
//! end of its log, so RocksDB is told to accept that; but a log that was cut, overwritten or deleted
//! looks the same to it. So the file `acknowledged` records how far the synced writes reach, and a
//! database that ends before that point is reported as damaged.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use parking_lot::RwLock;
use rocksdb::{
    BlockBasedOptions, BottommostLevelCompaction, Cache, CompactOptions, DB, DBRecoveryMode,
    ErrorKind, LogLevel, Options, ReadOptions, WriteBatch, WriteOptions,
};

use super::{StoreError, decode, keys::Key, put, records::VERSION};

const WRITE_BUFFER_BYTES: usize = 4 << 20;
/// The files' indexes are in it too, and must fit for a read to cost one block.
const CACHE_BYTES: usize = 32 << 20;
const FILTER_BITS_PER_KEY: f64 = 10.0;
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

/// Builds the database beside `path` and moves it there, so that a crash leaves no half of one.
fn create(path: &Path) -> Result<(), StoreError> {
    let draft = path.with_extension("new");
    if draft.try_exists().map_err(unwritable)? {
        fs::remove_dir_all(&draft).map_err(unwritable)?;
    }
    let mut options = options();
    options.create_if_missing(true);
    let db = DB::open(&options, &draft).map_err(unwritable)?;
    write_version(&db)?;
    drop(db);

    fs::rename(&draft, path).map_err(unwritable)?;
    let parent = File::open(path.join("..")).map_err(unwritable)?;
    parent.sync_all().map_err(unwritable)
}

/// Checks before it opens for writing, which would replace the damaged files by what is left.
fn open_checked(path: &Path, acknowledged: &File) -> Result<DB, StoreError> {
    let reader = DB::open_for_read_only(&options(), path, false)
        .map_err(|error| StoreError::Damaged(error.into_string()))?;

    let mut mark = [0; 8];
    match acknowledged.read_exact_at(&mut mark, 0) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
            return Err(StoreError::Unreadable(error.to_string()));
        }
        _ => {}
    }
    let (found, expected) = (reader.latest_sequence_number(), u64::from_be_bytes(mark));
    if found < expected {
        return Err(StoreError::Damaged(format!(
            "its log ends at record {found}, but {expected} were written"
        )));
    }

    let version = reader
        .get(Key::Version.encode())
        .map_err(|error| classify(error, StoreError::Unreadable))?
        .ok_or_else(|| StoreError::Damaged("it has no format version".to_owned()))?;
    let version = decode(&version)?;
    if !(1..=VERSION).contains(&version) {
        return Err(StoreError::Version(version));
    }
    drop(reader);
    let db = DB::open(&options(), path).map_err(|error| classify(error, StoreError::Unwritable))?;
    if version < VERSION {
        write_version(&db)?;
    }
    Ok(db)
}

fn write_version(db: &DB) -> Result<(), StoreError> {
    let mut batch = WriteBatch::default();
    put(&mut batch, &Key::Version, &VERSION);
    write_synced(db, batch)
}

fn options() -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(CACHE_BYTES));
    // Each new turn asks for its id, which is in no file.
    table.set_bloom_filter(FILTER_BITS_PER_KEY, false);
    table.set_cache_index_and_filter_blocks(true);

    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(WRITE_BUFFER_BYTES);
    options.set_max_open_files(64);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    // The default mode drops everything after a bad record, wherever that is.
    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
    options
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
