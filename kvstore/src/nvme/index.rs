//! The durable copy of the NVMe tier's catalog, in RocksDB. It is read once, at start.
//!
//! A commit is in the operating system's hands when it returns, so it survives `kill -9`. It is
//! not synced: what a power cut reorders, the checksums catch.

use std::{fs, io, path::PathBuf};

use rocksdb::{DB, ErrorKind, IteratorMode, LogLevel, Options, WriteBatch};

use super::Record;
use crate::BlockId;

#[derive(Clone, Debug)]
pub(crate) enum Change {
    Put(Record),
    Delete(BlockId),
}

pub(crate) struct Index {
    dir: PathBuf,
    /// Opened by the first commit and closed by a failed one: after an error RocksDB refuses
    /// writes until it is opened again.
    database: Option<DB>,
}

impl Index {
    /// Reads every record. It writes nothing to a sound index, so it works on a full disk. One
    /// that cannot be read is started afresh.
    pub fn load(dir: PathBuf) -> (Self, Vec<Record>) {
        let index = Self { dir, database: None };
        if !index.dir.exists() {
            return (index, Vec::new());
        }
        let records = index.read().unwrap_or_else(|error| {
            tracing::warn!(%error, "the NVMe index is damaged; the tier starts empty");
            index.erase();
            Vec::new()
        });
        (index, records)
    }

    /// Applies all of `changes` or none.
    pub fn commit(&mut self, changes: &[Change]) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        for change in changes {
            match change {
                Change::Put(record) => batch.put(Record::name(&record.key.id()), record.encode()),
                Change::Delete(id) => batch.delete(Record::name(id)),
            }
        }
        self.write(batch).map_err(|error| {
            if error.kind() == ErrorKind::Corruption {
                self.erase();
            }
            io::Error::other(error)
        })
    }

    fn write(&mut self, batch: WriteBatch) -> Result<(), rocksdb::Error> {
        let database = match self.database.take() {
            Some(database) => database,
            None => DB::open(&options(), &self.dir)?,
        };
        database.write(batch)?;
        self.database = Some(database);
        Ok(())
    }

    fn read(&self) -> io::Result<Vec<Record>> {
        let database =
            DB::open_for_read_only(&options(), &self.dir, false).map_err(io::Error::other)?;
        let records = database.iterator(IteratorMode::Start).map(|item| {
            let (name, value) = item.map_err(io::Error::other)?;
            Record::decode(&name, &value).ok_or_else(|| io::Error::other("a malformed record"))
        });
        records.collect()
    }

    fn erase(&self) {
        if let Err(error) = fs::remove_dir_all(&self.dir) {
            tracing::debug!(%error, "cannot remove the damaged NVMe index");
        }
    }
}

/// Small in memory and on disk: a record is about 300 bytes for a megabyte of block.
fn options() -> Options {
    let mut table = rocksdb::BlockBasedOptions::default();
    table.disable_cache();
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(2 << 20);
    options.set_max_open_files(64);
    options.set_max_manifest_file_size(4 << 20);
    options.set_manifest_preallocation_size(64 << 10);
    options.set_log_level(LogLevel::Warn);
    options.set_max_log_file_size(1 << 20);
    options.set_keep_log_file_num(2);
    options.set_stats_dump_period_sec(0);
    options
}
