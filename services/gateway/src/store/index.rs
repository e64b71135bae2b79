//! Finds sessions without their ids: in key order for listings, and by the time at which they may
//! expire.
//!
//! A session with a TTL has a *reminder* at that time. Turns do not move it. If it comes due while
//! the session is still in use, it is moved then.

use std::ops::Range;

use rocksdb::WriteBatch;

use super::{
    Reminder, SessionKey, Store, StoreError, decode,
    keys::{self, Key},
    put,
};
use crate::auth::TenantName;

impl Store {
    /// Up to `most` of the tenant's sessions after `cursor`. One may prove to be deleted.
    pub fn sessions_after(
        &self,
        cursor: &SessionKey,
        most: usize,
    ) -> Result<Vec<SessionKey>, StoreError> {
        let mut found: Vec<SessionKey> = Vec::new();
        while found.len() < most {
            let Some(key) = self.first_key(found.last().unwrap_or(cursor).later())? else { break };
            let malformed = || StoreError::Damaged("a session's key is malformed".to_owned());
            found.push(cursor.owner_of(&key).ok_or_else(malformed)?);
        }
        Ok(found)
    }

    pub fn is_empty(&self) -> Result<bool, StoreError> {
        Ok(self.first_key(keys::all_sessions())?.is_none())
    }

    pub fn reminders_before(&self, unix_ms: u64, most: usize) -> Result<Vec<Reminder>, StoreError> {
        let mut due = Vec::new();
        let range = keys::reminders_before(unix_ms);
        self.database.visit(range, most, |_, value| due.push(decode(value)))?;
        due.into_iter().collect()
    }

    /// Replaces `reminder` by one at `next_unix_ms`, or by none.
    pub fn put_off(
        &self,
        reminder: &Reminder,
        next_unix_ms: Option<u64>,
    ) -> Result<(), StoreError> {
        let (mut batch, session) = (WriteBatch::default(), reminder.session());
        batch.delete(Key::Reminder(reminder.unix_ms, &session).encode());
        remind(&mut batch, &session, next_unix_ms);
        self.database.write(batch)
    }

    fn first_key(&self, range: Range<Vec<u8>>) -> Result<Option<Vec<u8>>, StoreError> {
        let mut first = None;
        self.database.visit(range, 1, |key, _| first = Some(key.to_vec()))?;
        Ok(first)
    }
}

impl Reminder {
    pub fn session(&self) -> SessionKey {
        let tenant = TenantName::unchecked(&self.tenant);
        SessionKey { tenant, session_id: self.session_id.clone() }
    }
}

pub fn remind(batch: &mut WriteBatch, session: &SessionKey, unix_ms: Option<u64>) {
    let Some(unix_ms) = unix_ms else { return };
    let (tenant, session_id) = (session.tenant.as_str().to_owned(), session.session_id.clone());
    put(batch, &Key::Reminder(unix_ms, session), &Reminder { unix_ms, tenant, session_id });
}
