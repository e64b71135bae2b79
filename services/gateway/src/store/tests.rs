//! The store against a real RocksDB, whole and damaged.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use hearth_proto::v1;
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;

use super::*;
use crate::auth::TenantName;

fn key(tenant: &str, session_id: &str) -> SessionKey {
    SessionKey { tenant: TenantName::unchecked(tenant), session_id: session_id.to_owned() }
}

fn record(turn_id: &str) -> TurnRecord {
    TurnRecord {
        request: v1::SendTurnRequest { turn_id: turn_id.to_owned(), ..Default::default() },
        reply: format!("the reply to {turn_id}"),
        ..Default::default()
    }
}

/// A closed store that holds one session with the turns "0" to "9".
fn filled() -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let session = key("acme", "one");
    store.put_session(&session, &SessionRecord::default()).unwrap();
    for index in 0..10 {
        let record = record(&index.to_string());
        store.append_turn(&session, TurnIndex(index), &record, &Transcript::default()).unwrap();
    }
    dir
}

fn write_ahead_log(dir: &TempDir) -> PathBuf {
    let files = fs::read_dir(dir.path().join("log")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|name| name == "log")).max().unwrap()
}

#[test]
fn turns_outlive_the_store_and_belong_to_one_tenant() {
    let dir = filled();
    let store = Store::open(dir.path()).unwrap();
    let session = key("acme", "one");
    assert_eq!(store.turn_count(&session).unwrap(), 10);
    assert_eq!(store.find_turn(&session, "7").unwrap(), Some((TurnIndex(7), record("7"))));
    assert_eq!(store.find_turn(&session, "10").unwrap(), None);
    assert_eq!(store.session(&key("other", "one")).unwrap(), None);
    assert_eq!(fs::metadata(dir.path()).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn an_overwritten_turn_is_not_found_under_its_old_id() {
    let dir = filled();
    let store = Store::open(dir.path()).unwrap();
    let session = key("acme", "one");
    store.append_turn(&session, TurnIndex(9), &record("new"), &Transcript::default()).unwrap();
    assert_eq!(store.find_turn(&session, "9").unwrap(), None);
}

#[test]
fn a_write_torn_by_a_crash_loses_nothing_acknowledged() {
    let dir = filled();
    let log = write_ahead_log(&dir);
    let mut bytes = fs::read(&log).unwrap();
    bytes.extend_from_within(..12);
    fs::write(&log, bytes).unwrap();
    assert_eq!(Store::open(dir.path()).unwrap().turn_count(&key("acme", "one")).unwrap(), 10);
}

#[test]
fn damage_is_reported_and_the_files_are_left_for_repair() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes[300] ^= 1,
        |bytes| bytes.fill(0x5a),
    ];
    let dir = filled();
    let log = write_ahead_log(&dir);
    let intact = fs::read(&log).unwrap();
    for damage in damages {
        let mut bytes = intact.clone();
        damage(&mut bytes);
        fs::write(&log, bytes).unwrap();
        assert!(matches!(Store::open(dir.path()), Err(StoreError::Damaged(_))));
    }
    fs::write(&log, intact).unwrap();
    assert_eq!(Store::open(dir.path()).unwrap().turn_count(&key("acme", "one")).unwrap(), 10);

    fs::remove_file(dir.path().join("log/CURRENT")).unwrap();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Damaged(_))));
}

#[test]
fn a_store_that_is_open_elsewhere_is_refused() {
    let dir = filled();
    let _holder = Store::open(dir.path()).unwrap();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Unwritable(_))));
}

#[test]
fn another_format_version_is_refused() {
    let dir = filled();
    let mut batch = WriteBatch::default();
    put(&mut batch, &Key::Version, &2_u32);
    Store::open(dir.path()).unwrap().database.write(batch).unwrap();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Version(2))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Cuts one string into tenant, session id and turn id in two ways.
    #[test]
    fn different_names_give_different_keys(
        text in "[is\\x00\\x01]{6}",
        first in (0..=3_usize, 3..=6_usize),
        second in (0..=3_usize, 3..=6_usize),
    ) {
        let encode = |(left, right): (usize, usize)| {
            Key::TurnId(&key(&text[..left], &text[left..right]), &text[right..]).encode()
        };
        prop_assert_eq!(encode(first) == encode(second), first == second);
    }
}
