//! The durable log of every session. All calls block.
//!
//! A write that returned `Ok` is on disk, and a turn is written whole or not at all. Callers make
//! sure that one session has one writer at a time.

mod database;
mod decisions;
#[cfg(test)]
mod fuzz;
mod index;
mod keys;
mod lineage;
mod parcel;
mod records;
#[cfg(test)]
mod tests;

use std::path::Path;

use hearth_context::topology::Sections;
use parking_lot::Mutex;
use prost::Message;
use rocksdb::WriteBatch;
use serde::{Serialize, de::DeserializeOwned};

use self::{
    database::Database,
    keys::{Key, Log},
};
pub use self::{
    keys::{SessionKey, TurnIndex},
    parcel::{Departure, Family},
    records::{Decided, Head, LogName, Offer, Opening, Reminder, Transcript, TurnRecord, ViewMark},
};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot write to the session store: {0}")]
    Unwritable(String),
    #[error("cannot read the session store: {0}")]
    Unreadable(String),
    #[error("the session store is damaged: {0}")]
    Damaged(String),
    #[error(
        "the session store has format version {0}, and this build reads versions 1 to {known}",
        known = records::VERSION
    )]
    Version(u32),
}

pub struct Store {
    database: Database,
    /// Held to change who reads a log, which sessions with different writers share.
    readers: Mutex<()>,
}

/// A session that exists.
#[derive(Clone, Debug)]
pub struct Stored {
    pub key: SessionKey,
    pub head: Head,
    pub turn_count: u32,
}

/// What a write sets besides the head. `None` stays as it is.
#[derive(Default)]
pub struct Changes {
    pub offer: Option<Offer>,
    pub sections: Option<Sections>,
    pub reopening: Option<Opening>,
    pub decided: Vec<Decided>,
}

impl Stored {
    fn log(&self) -> Log<'_> {
        Log(&self.key.tenant, &self.head.log)
    }

    /// The log that has a turn.
    fn log_of(&self, index: TurnIndex) -> Log<'_> {
        let stretch = self.head.inherited.iter().find(|stretch| index.0 < stretch.end);
        stretch.map_or(self.log(), |stretch| Log(&self.key.tenant, &stretch.log))
    }
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        Ok(Self { database: Database::open(dir)?, readers: Mutex::default() })
    }

    /// Drawn when the store was made.
    pub fn id(&self) -> Result<String, StoreError> {
        self.database.id()
    }

    /// Rewrites the files, so that they keep nothing that was deleted.
    pub fn compact(&self) -> Result<(), StoreError> {
        self.database.compact()
    }

    pub fn session(&self, key: &SessionKey) -> Result<Option<Stored>, StoreError> {
        let Some(mut head) = self.get::<Head>(&Key::Head(key))? else { return Ok(None) };
        if head.log.name.is_empty() {
            head.log = LogName { name: key.session_id.clone(), is_session_id: true };
        }
        let turn_count = self.get(&Key::TurnCount(Log(&key.tenant, &head.log)))?.unwrap_or(0);
        Ok(Some(Stored { key: key.clone(), head, turn_count }))
    }

    pub fn create(
        &self,
        session: &Stored,
        opening: &Opening,
        changes: &Changes,
    ) -> Result<(), StoreError> {
        let mut batch = begin(session, changes);
        put(&mut batch, &Key::Opening(session.log()), opening);
        index::remind(&mut batch, &session.key, session.head.expiry_unix_ms());
        self.database.write(batch)
    }

    pub fn put_head(&self, session: &Stored) -> Result<(), StoreError> {
        self.change(session, &Changes::default())
    }

    pub fn change(&self, session: &Stored, changes: &Changes) -> Result<(), StoreError> {
        self.database.write(begin(session, changes))
    }

    pub fn opening(&self, session: &Stored) -> Result<Opening, StoreError> {
        if let Some(reopening) = self.get(&Key::Reopening(session.log()))? {
            return Ok(reopening);
        }
        let first = session.head.inherited.first().map_or(&session.head.log, |first| &first.log);
        if first.is_session_id {
            let system_prompt = session.head.system_prompt.clone();
            return Ok(Opening { system_prompt, conversation: String::new() });
        }
        let opening = self.get(&Key::Opening(Log(&session.key.tenant, first)))?;
        opening.ok_or_else(|| StoreError::Damaged("the session's opening is missing".to_owned()))
    }

    pub fn offer(&self, session: &Stored) -> Result<Option<Offer>, StoreError> {
        self.get_json(&Key::Offer(session.log()))
    }

    /// The same, unparsed.
    pub fn offer_json(&self, session: &Stored) -> Result<Option<String>, StoreError> {
        self.get(&Key::Offer(session.log()))
    }

    pub fn sections(&self, session: &Stored) -> Result<Option<Sections>, StoreError> {
        self.get_json(&Key::Sections(session.log()))
    }

    /// Reads a turn that `turn_count` or `find_turn` has vouched for.
    pub fn turn(&self, session: &Stored, index: TurnIndex) -> Result<TurnRecord, StoreError> {
        self.get(&Key::Turn(session.log_of(index), index))?.ok_or_else(|| missing(index))
    }

    /// Reads the events that one of the session's own turns streamed.
    pub fn transcript(&self, session: &Stored, index: TurnIndex) -> Result<Transcript, StoreError> {
        self.get(&Key::Transcript(session.log(), index))?.ok_or_else(|| missing(index))
    }

    /// Looks among the session's own turns.
    pub fn find_turn(
        &self,
        session: &Stored,
        turn_id: &str,
    ) -> Result<Option<(TurnIndex, TurnRecord)>, StoreError> {
        let Some(index) = self.get(&Key::TurnId(session.log(), turn_id))?.map(TurnIndex) else {
            return Ok(None);
        };
        let record = self.turn(session, index)?;
        // A write that was reported as failed can still reach the disk, and then be overwritten.
        Ok((record.request.turn_id == turn_id).then_some((index, record)))
    }

    /// Writes the head, and `record` after the `turn_count` turns that its prompt was made from.
    pub fn append_turn(
        &self,
        session: &Stored,
        changes: &Changes,
        record: &TurnRecord,
        transcript: &Transcript,
    ) -> Result<(), StoreError> {
        let (log, index) = (session.log(), TurnIndex(session.turn_count));
        let mut batch = begin(session, changes);
        put(&mut batch, &Key::Turn(log, index), record);
        put(&mut batch, &Key::Transcript(log, index), transcript);
        put(&mut batch, &Key::TurnId(log, &record.request.turn_id), &index.0);
        put(&mut batch, &Key::TurnCount(log), &(index.0 + 1));
        self.database.write(batch)
    }

    fn get<Value: Message + Default>(&self, key: &Key) -> Result<Option<Value>, StoreError> {
        let bytes = self.database.get(&key.encode())?;
        bytes.map(|bytes| decode(&bytes)).transpose()
    }

    fn get_json<Value: DeserializeOwned>(&self, key: &Key) -> Result<Option<Value>, StoreError> {
        self.get::<String>(key)?.map(|text| from_json(&text)).transpose()
    }
}

fn begin(session: &Stored, changes: &Changes) -> WriteBatch {
    let mut batch = WriteBatch::default();
    put(&mut batch, &Key::Head(&session.key), &session.head);
    if let Some(offer) = &changes.offer {
        put(&mut batch, &Key::Offer(session.log()), &to_json(offer));
    }
    if let Some(sections) = &changes.sections {
        put(&mut batch, &Key::Sections(session.log()), &to_json(sections));
    }
    if let Some(opening) = &changes.reopening {
        put(&mut batch, &Key::Reopening(session.log()), opening);
    }
    for decided in &changes.decided {
        put(&mut batch, &Key::Decision(session.log(), decided.number), decided);
    }
    batch
}

fn put(batch: &mut WriteBatch, key: &Key, value: &impl Message) {
    batch.put(key.encode(), value.encode_to_vec());
}

fn decode<Value: Message + Default>(bytes: &[u8]) -> Result<Value, StoreError> {
    Value::decode(bytes).map_err(|error| StoreError::Damaged(error.to_string()))
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every stored map has text for keys")
}

/// The parser's own message may quote a prompt.
pub fn from_json<Value: DeserializeOwned>(text: &str) -> Result<Value, StoreError> {
    serde_json::from_str(text).map_err(|error| {
        StoreError::Damaged(format!("a record is malformed at column {}", error.column()))
    })
}

fn missing(index: TurnIndex) -> StoreError {
    StoreError::Damaged(format!("turn {} of the session is missing", index.0))
}
