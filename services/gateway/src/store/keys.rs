//! The stored keys. `records` has the values.
//!
//! A session's head is under its id, and its turns are in a log with a name of its own, which forks
//! can go on reading once the id is gone. Names follow their length, so no choice of them reaches
//! another session's keys.

use std::ops::Range;

use super::records::LogName;
use crate::auth::TenantName;

/// Names a session. Tenants may use the same id for different sessions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey {
    pub tenant: TenantName,
    pub session_id: String,
}

/// A turn's position in its session, from 0. Inherited turns count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TurnIndex(pub u32);

#[derive(Clone, Copy)]
pub struct Log<'a>(pub &'a TenantName, pub &'a LogName);

pub enum Key<'a> {
    /// Holds `VERSION`.
    Version,
    /// Holds a `Departure`, while a parcel is under way.
    Departure,
    /// Holds nothing. The parcel with this id was taken.
    Receipt(&'a str),
    /// Holds a `Head`.
    Head(&'a SessionKey),
    /// Holds a `Reminder` to see, at this time, whether the session has expired.
    Reminder(u64, &'a SessionKey),
    /// Holds the `Opening`, in the first log of a lineage.
    Opening(Log<'a>),
    /// Holds the `Opening` that a clear has put in its place.
    Reopening(Log<'a>),
    /// Holds a `Decided`.
    Decision(Log<'a>, u32),
    /// Holds an `Offer` as JSON, if there ever were tools.
    Offer(Log<'a>),
    /// Holds `Sections` as JSON.
    Sections(Log<'a>),
    /// Holds the number of turns, unless it is 0.
    TurnCount(Log<'a>),
    /// Holds a `TurnRecord`.
    Turn(Log<'a>, TurnIndex),
    /// Holds a `Transcript`, apart from its turn because only a replay reads it.
    Transcript(Log<'a>, TurnIndex),
    /// Holds the index of the turn with this id.
    TurnId(Log<'a>, &'a str),
    /// In a log that has been forked: the index up to which the named log's session reads it.
    Reader(Log<'a>, &'a LogName),
}

const SESSIONS: u8 = b's';
const LOGS: u8 = b'l';
const REMINDERS: u8 = b'x';
/// No text has this byte, and no kind of key.
const PAST_ALL: u8 = 0xFF;

impl Key<'_> {
    pub fn encode(&self) -> Vec<u8> {
        match *self {
            Key::Version => b"version".to_vec(),
            Key::Departure => b"departure".to_vec(),
            Key::Receipt(parcel_id) => [b"receipt/", parcel_id.as_bytes()].concat(),
            Key::Head(session) => [&session.prefix()[..], b"s"].concat(),
            Key::Reminder(time, session) => {
                [&[REMINDERS][..], &time.to_be_bytes(), &session.prefix()].concat()
            }
            Key::Opening(log) => log.key(b'o', &[]),
            Key::Reopening(log) => log.key(b'p', &[]),
            Key::Decision(log, number) => log.key(b'c', &number.to_be_bytes()),
            Key::Offer(log) => log.key(b'f', &[]),
            Key::Sections(log) => log.key(b'v', &[]),
            Key::TurnCount(log) => log.key(b'n', &[]),
            Key::Turn(log, index) => log.key(b't', &index.0.to_be_bytes()),
            Key::Transcript(log, index) => log.key(b'd', &index.0.to_be_bytes()),
            Key::TurnId(log, turn_id) => log.key(b'i', turn_id.as_bytes()),
            Key::Reader(log, reader) => log.key(b'r', reader.name.as_bytes()),
        }
    }
}

impl SessionKey {
    fn prefix(&self) -> Vec<u8> {
        prefix(SESSIONS, &[self.tenant.as_str(), &self.session_id])
    }

    /// The keys of the tenant's sessions that come after this one.
    pub(super) fn later(&self) -> Range<Vec<u8>> {
        within(self.prefix()).end..within(prefix(SESSIONS, &[self.tenant.as_str()])).end
    }

    /// The session that a key of [`later`](Self::later) belongs to.
    pub(super) fn owner_of(&self, key: &[u8]) -> Option<Self> {
        let rest = key.strip_prefix(&prefix(SESSIONS, &[self.tenant.as_str()])[..])?;
        Some(Self { tenant: self.tenant.clone(), session_id: split_name(rest)?.0.to_owned() })
    }

    /// The session whose head has `key`, if it is a head's.
    pub(super) fn of_head(key: &[u8]) -> Option<Self> {
        let (tenant, rest) = split_name(key.strip_prefix(&[SESSIONS])?)?;
        let (session_id, b"s") = split_name(rest)? else { return None };
        Some(Self { tenant: TenantName::unchecked(tenant), session_id: session_id.to_owned() })
    }
}

impl Log<'_> {
    fn prefix(self) -> Vec<u8> {
        let Self(tenant, LogName { name, is_session_id }) = self;
        prefix(if *is_session_id { SESSIONS } else { LOGS }, &[tenant.as_str(), name])
    }

    fn key(self, kind: u8, suffix: &[u8]) -> Vec<u8> {
        [&self.prefix()[..], &[kind], suffix].concat()
    }

    pub fn all(self) -> Range<Vec<u8>> {
        within(self.prefix())
    }

    pub fn readers(self) -> Range<Vec<u8>> {
        within(self.key(b'r', &[]))
    }

    pub fn turns_from(self, first: TurnIndex) -> Range<Vec<u8>> {
        Key::Turn(self, first).encode()..within(self.key(b't', &[])).end
    }

    /// What only the log's own session reads.
    pub fn private(self) -> [Range<Vec<u8>>; 7] {
        [b'f', b'v', b'n', b'd', b'i', b'p', b'c'].map(|kind| within(self.key(kind, &[])))
    }
}

pub fn all_sessions() -> Range<Vec<u8>> {
    within(vec![SESSIONS])
}

/// Whether it is a head's or a log's.
pub fn is_of_a_session(key: &[u8]) -> bool {
    matches!(key.first(), Some(&(SESSIONS | LOGS)))
}

pub fn reminders_before(time: u64) -> Range<Vec<u8>> {
    vec![REMINDERS]..[&[REMINDERS][..], &time.to_be_bytes()].concat()
}

fn prefix(space: u8, names: &[&str]) -> Vec<u8> {
    let mut key = vec![space];
    for name in names {
        key.extend((name.len() as u32).to_be_bytes());
        key.extend(name.as_bytes());
    }
    key
}

fn split_name(key: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = key.split_first_chunk()?;
    let (name, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some((str::from_utf8(name).ok()?, rest))
}

fn within(prefix: Vec<u8>) -> Range<Vec<u8>> {
    let end = [&prefix[..], &[PAST_ALL]].concat();
    prefix..end
}
