//! Creates the database, or checks it and opens it.
//!
//! A database that fails a check is left exactly as it was found.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rocksdb::{BlockBasedOptions, Cache, DB, DBRecoveryMode, LogLevel, Options, WriteBatch};

use super::{classify, unwritable, write_synced};
use crate::store::{StoreError, decode, keys::Key, put, records::VERSION};

const WRITE_BUFFER_BYTES: usize = 4 << 20;
/// The files' indexes are in it too, and must fit for a read to cost one block.
const CACHE_BYTES: usize = 32 << 20;
const FILTER_BITS_PER_KEY: f64 = 10.0;

/// Builds the database beside `path` and moves it there, so that a crash leaves no half of one.
pub(super) fn create(path: &Path) -> Result<(), StoreError> {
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
pub(super) fn open_checked(path: &Path, acknowledged: &File) -> Result<DB, StoreError> {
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

pub(super) fn options() -> Options {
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
