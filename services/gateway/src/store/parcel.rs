//! Sessions on their way to another gateway, as records whose meaning does not matter here.
//!
//! A session is its head and every record of every log that it reads. Forks share logs, so a whole
//! family travels together. The sender notes a departure before the parcel leaves, and the heir
//! keeps a receipt, so that the parcel is taken once whoever crashes.

use std::collections::{BTreeSet, HashMap};

use hearth_proto::v1::{Parcel, SessionAddress, StoreRecord};
use rocksdb::WriteBatch;

use super::{
    Head, SessionKey, Store, StoreError, Stored, decode, index,
    keys::{self, Key, Log},
    put,
    records::{LogName, VERSION},
};
use crate::auth::TenantName;

/// Sessions that descend from one.
pub type Family = Vec<SessionKey>;

/// A parcel that its heir may or may not have taken.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Departure {
    #[prost(string, tag = "1")]
    pub parcel_id: String,
    #[prost(string, tag = "2")]
    pub heir_id: String,
    #[prost(message, repeated, tag = "3")]
    pub sessions: Vec<SessionAddress>,
}

impl From<&SessionKey> for SessionAddress {
    fn from(key: &SessionKey) -> Self {
        Self { tenant: key.tenant.as_str().to_owned(), session_id: key.session_id.clone() }
    }
}

impl From<&SessionAddress> for SessionKey {
    fn from(SessionAddress { tenant, session_id }: &SessionAddress) -> Self {
        Self { tenant: TenantName::unchecked(tenant), session_id: session_id.clone() }
    }
}

impl Departure {
    pub fn keys(&self) -> Vec<SessionKey> {
        self.sessions.iter().map(SessionKey::from).collect()
    }

    pub fn parcel(&self, records: Vec<StoreRecord>) -> Parcel {
        let (id, sessions) = (self.parcel_id.clone(), self.sessions.clone());
        Parcel { id, store_version: VERSION, sessions, records }
    }
}

impl Stored {
    /// Oldest first.
    fn lineage(&self) -> impl Iterator<Item = &LogName> {
        self.head.inherited.iter().map(|stretch| &stretch.log).chain([&self.head.log])
    }
}

impl Store {
    /// Every session of every tenant.
    pub fn families(&self) -> Result<Vec<Family>, StoreError> {
        let mut heads = Vec::new();
        let note = |key: &[u8], _: &[u8]| heads.extend(SessionKey::of_head(key));
        self.database.visit(keys::all_sessions(), usize::MAX, note)?;
        let mut families: HashMap<_, Family> = HashMap::new();
        for key in heads {
            let Some(session) = self.session(&key)? else { continue };
            let first = session.lineage().next().map(|name| Log(&key.tenant, name).all());
            families.entry(first).or_default().push(key);
        }
        Ok(families.into_values().collect())
    }

    /// The records of `sessions`, none of which is being written. `None` if some other session
    /// reads one of their logs, as after a new fork.
    pub fn pack(&self, sessions: &[SessionKey]) -> Result<Option<Vec<StoreRecord>>, StoreError> {
        let (mut records, mut logs, mut readers) = (Vec::new(), HashMap::new(), BTreeSet::new());
        for key in sessions {
            let Some(session) = self.session(key)? else { continue };
            let head = Key::Head(key).encode();
            let value = self.database.get(&head)?;
            records.extend(value.map(|value| StoreRecord { key: head, value }));
            for log in session.lineage().map(|name| Log(&key.tenant, name)) {
                logs.insert(log.all(), log.readers());
                readers.insert(Key::Reader(log, &session.head.log).encode());
            }
        }
        let mut is_whole = true;
        for (all, its_readers) in logs {
            self.database.visit(all, usize::MAX, |key, value| {
                let record = StoreRecord { key: key.to_vec(), value: value.to_vec() };
                is_whole &= !its_readers.contains(&record.key) || readers.contains(key);
                // A log of version 1 lies beside the head of whichever session has its id now.
                if SessionKey::of_head(key).is_none() {
                    records.push(record);
                }
            })?;
        }
        Ok(is_whole.then_some(records))
    }

    pub fn departure(&self) -> Result<Option<Departure>, StoreError> {
        self.get(&Key::Departure)
    }

    pub fn begin_departure(&self, departure: &Departure) -> Result<(), StoreError> {
        let mut batch = WriteBatch::default();
        put(&mut batch, &Key::Departure, departure);
        self.database.write(batch)
    }

    /// Deletes the sessions that the heir has `taken`: all of the parcel's, or none.
    pub fn end_departure(&self, taken: &[SessionKey]) -> Result<(), StoreError> {
        let shared = || StoreError::Damaged("a session that has left shares a log".to_owned());
        let mut batch = WriteBatch::default();
        for record in self.pack(taken)?.ok_or_else(shared)? {
            batch.delete(record.key);
        }
        batch.delete(Key::Departure.encode());
        self.database.write(batch)
    }

    pub fn has_adopted(&self, parcel_id: &str) -> Result<bool, StoreError> {
        Ok(self.database.get(&Key::Receipt(parcel_id).encode())?.is_some())
    }

    /// Why `parcel` cannot be taken, if so.
    pub fn objection(&self, parcel: &Parcel) -> Result<Option<&'static str>, StoreError> {
        if parcel.store_version > VERSION {
            return Ok(Some("its build is too old to read these sessions"));
        }
        for StoreRecord { key, .. } in &parcel.records {
            if !keys::is_of_a_session(key) || self.database.get(key)?.is_some() {
                return Ok(Some("the records clash with its own"));
            }
        }
        Ok(None)
    }

    /// Writes the records, the sessions' reminders and the receipt, all or none.
    pub fn adopt(&self, parcel: &Parcel) -> Result<(), StoreError> {
        let mut batch = WriteBatch::default();
        for StoreRecord { key, value } in &parcel.records {
            batch.put(key, value);
            if let Some(session) = SessionKey::of_head(key) {
                index::remind(&mut batch, &session, decode::<Head>(value)?.expiry_unix_ms());
            }
        }
        batch.put(Key::Receipt(&parcel.id).encode(), []);
        self.database.write(batch)
    }
}
