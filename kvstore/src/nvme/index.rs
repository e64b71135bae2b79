//! A drive's records, in RocksDB. All are read at start, and one again with each block.
//!
//! A commit is in the operating system's hands when it returns, so it survives `kill -9`. It is
//! not synced: what a power cut reorders, the checksums catch.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use parking_lot::RwLock;
use rocksdb::{
    BlockBasedOptions, Cache, DB, DBCompactionStyle, ErrorKind, LogLevel, Options, PrefixRange,
    ReadOptions, WriteBatch,
};

use super::{
    Neighbours,
    record::{RECORD, Record, Removal, Summary, listed_key, listing_name},
};
use crate::{BlockKey, OpenError, space::Pages};

const SCAN_READAHEAD_BYTES: usize = 2 << 20;
/// Listed siblings that have just been evicted are passed over, up to this many.
const MOST_STALE: usize = 64;

pub(super) struct Index {
    dir: PathBuf,
    database: RwLock<Database>,
}

enum Database {
    Writable(DB),
    /// On a full disk, or after a failed commit: RocksDB then refuses writes until it is opened again.
    ReadOnly(DB),
    Closed,
}

impl Database {
    fn open(dir: &Path) -> (Self, Result<(), rocksdb::Error>) {
        match DB::open(&options(), dir) {
            Ok(database) => (Self::Writable(database), Ok(())),
            Err(error) => {
                let database = DB::open_for_read_only(&options(), dir, false);
                (database.map_or(Self::Closed, Self::ReadOnly), Err(error))
            }
        }
    }

    fn readable(&self) -> Option<&DB> {
        match self {
            Self::Writable(database) | Self::ReadOnly(database) => Some(database),
            Self::Closed => None,
        }
    }
}

impl Index {
    /// Opens as much as the disk allows. An index that cannot even be read is started afresh.
    pub fn open(dir: PathBuf) -> Result<Self, OpenError> {
        let existed = dir.exists();
        let (database, opened) = Database::open(&dir);
        let is_lost = existed && database.readable().is_none();
        let index = Self { dir, database: RwLock::new(database) };
        if is_lost && let Err(error) = opened {
            index.erase(&error);
        }
        Ok(index)
    }

    /// Visits every record in address order. If that fails, the index is erased.
    pub fn scan(&self, visit: impl FnMut(Summary)) -> io::Result<()> {
        let scanned =
            self.database.read().readable().map_or(Ok(()), |database| scan(database, visit));
        scanned.inspect_err(|error| self.erase(error))
    }

    pub fn record(&self, page: Pages) -> Option<Record> {
        record(self.database.read().readable()?, page)
    }

    /// The siblings of `key` that sort next to it, of those that are `current`.
    pub fn neighbours(&self, key: &BlockKey, current: impl Fn(&BlockKey) -> bool) -> Neighbours {
        let database = self.database.read();
        let Some(database) = database.readable() else { return Neighbours::default() };
        let mut options = ReadOptions::default();
        options.set_iterate_range(PrefixRange(listing_name(key.link(), &[])));
        let mut cursor = database.raw_iterator_opt(options);
        let name = listing_name(key.link(), key.tokens());
        let [before, after] = [false, true].map(|forward| {
            if forward {
                cursor.seek(&name)
            } else {
                cursor.seek_for_prev(&name)
            }
            for _ in 0..MOST_STALE {
                if let Some(sibling) = listed_key(key.link(), cursor.key()?).filter(&current) {
                    return Some(sibling);
                }
                if forward { cursor.next() } else { cursor.prev() }
            }
            None
        });
        Neighbours { before, after }
    }

    /// Applies the removals and then adds the records: all of that, or none. One commit at a time.
    pub fn commit(&self, removals: &[Removal], records: &[Record]) -> io::Result<()> {
        self.write(removals, records).map_err(|error| {
            if error.kind() == ErrorKind::Corruption {
                self.erase(&error);
            }
            io::Error::other(error)
        })
    }

    pub fn compact(&self) {
        if let Database::Writable(database) = &*self.database.read() {
            database.compact_range::<&[u8], &[u8]>(None, None);
        }
    }

    fn write(&self, removals: &[Removal], records: &[Record]) -> Result<(), rocksdb::Error> {
        loop {
            let written = match &*self.database.read() {
                Database::Writable(database) => {
                    Some(database.write(batch(database, removals, records)))
                }
                _ => None,
            };
            if let Some(Ok(())) = written {
                return Ok(());
            }
            let mut database = self.database.write();
            // The old handle must let go of the folder first.
            *database = Database::Closed;
            let opened;
            (*database, opened) = Database::open(&self.dir);
            written.unwrap_or(opened)?;
        }
    }

    fn erase(&self, error: &dyn std::error::Error) {
        tracing::warn!(%error, dir = %self.dir.display(), "an NVMe index is damaged; it starts empty");
        let mut database = self.database.write();
        *database = Database::Closed;
        if let Err(error) = fs::remove_dir_all(&self.dir) {
            tracing::debug!(%error, "cannot remove the damaged NVMe index");
        }
    }
}

fn scan(database: &DB, mut visit: impl FnMut(Summary)) -> io::Result<()> {
    let mut options = ReadOptions::default();
    options.set_iterate_range(PrefixRange([RECORD]));
    options.set_readahead_size(SCAN_READAHEAD_BYTES);
    options.fill_cache(false);
    let mut cursor = database.raw_iterator_opt(options);
    cursor.seek_to_first();
    while let Some((name, value)) = cursor.item() {
        visit(Summary::decode(name, value).ok_or_else(|| io::Error::other("a malformed record"))?);
        cursor.next();
    }
    cursor.status().map_err(io::Error::other)
}

fn record(database: &DB, page: Pages) -> Option<Record> {
    Record::decode(page, &database.get_pinned(Record::name(page)).ok()??)
}

fn batch(database: &DB, removals: &[Removal], records: &[Record]) -> WriteBatch {
    let mut batch = WriteBatch::default();
    for removal in removals {
        if removal.has_tokens
            && let Some(Record { key, .. }) = record(database, removal.page)
        {
            batch.delete(listing_name(key.link(), key.tokens()));
        }
        batch.delete(Record::name(removal.page));
    }
    for record in records {
        batch.put(Record::name(record.page), record.encode());
        if record.key.has_tokens() {
            batch.put(listing_name(record.key.link(), record.key.tokens()), []);
        }
    }
    batch
}

/// About 10 MB of memory, however many blocks there are.
fn options() -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(1 << 20));
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(2 << 20);
    // Rewrites less than leveled compaction, and an index is tiny beside its blocks.
    options.set_compaction_style(DBCompactionStyle::Universal);
    options.set_max_open_files(64);
    options.set_max_manifest_file_size(4 << 20);
    options.set_manifest_preallocation_size(64 << 10);
    options.set_log_level(LogLevel::Warn);
    options.set_max_log_file_size(1 << 20);
    options.set_keep_log_file_num(2);
    options.set_stats_dump_period_sec(0);
    options
}
