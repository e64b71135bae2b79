//! The store against a real RocksDB, whole and damaged.

use std::{collections::HashSet, fs, os::unix::fs::PermissionsExt, path::PathBuf};

use hearth_proto::v1;
use proptest::{prelude::ProptestConfig, prop_assert_eq, proptest, test_runner::RngSeed};
use rand::{Rng, SeedableRng, rngs::StdRng};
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

fn fresh(session_id: &str) -> Stored {
    let head = Head { log: LogName::random(), ..Head::default() };
    Stored { key: key("acme", session_id), head, turn_count: 0 }
}

fn append(store: &Store, session: &mut Stored, turn_id: &str) {
    let (changes, transcript) = Default::default();
    store.append_turn(session, &changes, &record(turn_id), &transcript).unwrap();
    session.turn_count += 1;
}

fn one(store: &Store) -> Stored {
    store.session(&key("acme", "one")).unwrap().unwrap()
}

/// A closed store that holds one session with the turns "0" to "9".
fn filled() -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let mut session = fresh("one");
    store.create(&session, &Opening::default(), &Changes::default()).unwrap();
    (0..10).for_each(|index| append(&store, &mut session, &index.to_string()));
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
    let session = one(&store);
    assert_eq!(session.turn_count, 10);
    assert_eq!(store.find_turn(&session, "7").unwrap(), Some((TurnIndex(7), record("7"))));
    assert_eq!(store.find_turn(&session, "10").unwrap(), None);
    assert!(store.session(&key("other", "one")).unwrap().is_none());
    assert_eq!(fs::metadata(dir.path()).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn an_overwritten_turn_is_not_found_under_its_old_id() {
    let dir = filled();
    let store = Store::open(dir.path()).unwrap();
    let mut session = Stored { turn_count: 9, ..one(&store) };
    append(&store, &mut session, "new");
    assert_eq!(store.find_turn(&session, "9").unwrap(), None);
}

#[test]
fn a_write_torn_by_a_crash_loses_nothing_acknowledged() {
    let dir = filled();
    let log = write_ahead_log(&dir);
    let mut bytes = fs::read(&log).unwrap();
    bytes.extend_from_within(..12);
    fs::write(&log, bytes).unwrap();
    assert_eq!(one(&Store::open(dir.path()).unwrap()).turn_count, 10);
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
    assert_eq!(one(&Store::open(dir.path()).unwrap()).turn_count, 10);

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
    put(&mut batch, &Key::Version, &(records::VERSION + 1));
    Store::open(dir.path()).unwrap().database.write(batch).unwrap();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Version(_))));
}

/// Whatever the order of turns, forks and deletions, each session reads its own history, and the
/// store holds each turn that some session reads exactly once.
#[test]
fn forks_share_turns_and_deletion_leaves_only_what_is_read() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let values = || {
        let mut values = Vec::new();
        let everything = vec![]..vec![0xFF];
        store
            .database
            .visit(everything, usize::MAX, |_, value| values.push(value.to_vec()))
            .unwrap();
        values
    };
    let mut random = StdRng::seed_from_u64(1);
    let mut alive: Vec<(Stored, Vec<String>)> = Vec::new();
    for step in 0.. {
        let (name, mut new) = (step.to_string(), fresh(&step.to_string()));
        let chosen = random.random_range(0..alive.len().max(1));
        match if step < 200 { random.random_range(0..7) } else { 0 } {
            _ if alive.is_empty() && step >= 200 => break,
            _ if alive.is_empty() => {
                store.create(&new, &Opening::default(), &Changes::default()).unwrap();
                alive.push((new, Vec::new()));
            }
            0 | 1 => store.delete(&alive.remove(chosen).0).unwrap(),
            2 | 3 => {
                store.fork(&alive[chosen].0, &mut new).unwrap();
                alive.push((new, alive[chosen].1.clone()));
            }
            _ => {
                append(&store, &mut alive[chosen].0, &name);
                alive[chosen].1.push(name);
            }
        }
        for (session, history) in &alive {
            let session = store.session(&session.key).unwrap().unwrap();
            store.opening(&session).unwrap();
            let turns = (0..session.turn_count).map(|at| store.turn(&session, TurnIndex(at)));
            assert!(turns.map(Result::unwrap).eq(history.iter().map(|name| record(name))));
        }
        let read: HashSet<_> = alive.iter().flat_map(|(_, history)| history).collect();
        let is_turn = |value: &&Vec<u8>| String::from_utf8_lossy(value).contains("the reply to");
        assert_eq!(values().iter().filter(is_turn).count(), read.len());
        let listed = store.sessions_after(&key("acme", ""), usize::MAX).unwrap();
        assert!(listed.iter().eq(alive.iter().map(|(session, _)| &session.key)));
    }
    assert_eq!(values(), [records::VERSION.encode_to_vec()]);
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
            let name = LogName { name: text[left..right].to_owned(), is_session_id: true };
            Key::TurnId(Log(&TenantName::unchecked(&text[..left]), &name), &text[right..]).encode()
        };
        prop_assert_eq!(encode(first) == encode(second), first == second);
    }
}

#[test]
fn a_family_moves_whole_and_leaves_nothing_behind() {
    let (dir, heirs_dir) = (filled(), TempDir::new().unwrap());
    let (store, heir) = (Store::open(dir.path()).unwrap(), Store::open(heirs_dir.path()).unwrap());
    let mut fork = fresh("fork");
    fork.head.ttl_seconds = 1;
    store.fork(&one(&store), &mut fork).unwrap();
    store.create(&fresh("apart"), &Opening::default(), &Changes::default()).unwrap();
    let mut families = store.families().unwrap();
    families.sort_by_key(Vec::len);
    assert_eq!(families, [vec![key("acme", "apart")], vec![key("acme", "one"), fork.key.clone()]]);
    for member in &families[1] {
        assert_eq!(store.pack(std::slice::from_ref(member)).unwrap(), None);
    }

    let sessions = families.concat();
    let parcel = Departure::default().parcel(store.pack(&sessions).unwrap().unwrap());
    assert_eq!(heir.objection(&parcel).unwrap(), None);
    heir.adopt(&parcel).unwrap();
    assert!(heir.objection(&parcel).unwrap().is_some());
    assert_eq!(heir.turn(&fork, TurnIndex(9)).unwrap(), record("9"));
    assert_eq!(heir.reminders_before(u64::MAX, 9).unwrap()[0].session(), fork.key);

    store.end_departure(&sessions).unwrap();
    let is_left = |key: &[u8], _: &[u8]| assert!(!keys::is_of_a_session(key), "{key:?}");
    store.database.visit(vec![]..vec![0xFF], usize::MAX, is_left).unwrap();
}
