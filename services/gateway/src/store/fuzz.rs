//! Mutants of a session's records, as if their damage had passed RocksDB's checksums.

use hearth_context::Tool;
use hearth_fuzz::{Fuzz, Protobuf};
use hearth_proto::v1::{self, StoreRecord};
use tempfile::TempDir;

use super::*;
use crate::auth::TenantName;

fn key(session_id: &str) -> SessionKey {
    SessionKey { tenant: TenantName::unchecked("acme"), session_id: session_id.to_owned() }
}

fn fresh(session_id: &str) -> Stored {
    let log = LogName { name: format!("log of {session_id}"), is_session_id: false };
    let head = Head { log, active_unix_ms: 5, ttl_seconds: 60, ..Head::default() };
    Stored { key: key(session_id), head, turn_count: 0 }
}

/// Gives the store a session with one record of each kind, and a fork of it.
fn fill(store: &Store) {
    let mut parent = fresh("parent");
    let opening = Opening { system_prompt: "Be brief.".into(), conversation: "{}".into() };
    store.create(&parent, &opening, &Changes::default()).unwrap();
    let changes = Changes {
        offer: Some(Offer { tools: vec![Tool::default()], removed: vec!["grep".into()] }),
        sections: Some(Sections::default()),
        reopening: Some(opening),
        decided: vec![Decided { number: 0, at: 1, entry: "{}".into() }],
    };
    parent.head.view.decision_count = 1;
    let request = v1::SendTurnRequest { turn_id: "first".into(), ..Default::default() };
    let record = TurnRecord { request, generated: vec![1, 2], ..Default::default() };
    let transcript = Transcript { events: vec![vec![1]], ..Default::default() };
    store.append_turn(&parent, &changes, &record, &transcript).unwrap();
    parent.turn_count = 1;
    let mut child = fresh("child");
    child.head.view = parent.head.view.clone();
    store.fork(&parent, &mut child).unwrap();
}

fn read_all(store: &Store) -> Result<(), StoreError> {
    for key in store.families()?.concat().into_iter().chain(store.sessions_after(&key(""), 9)?) {
        let Some(session) = store.session(&key)? else { continue };
        session.head.expiry_unix_ms();
        store.opening(&session)?;
        store.offer(&session)?;
        store.sections(&session)?;
        store.decisions_in_view(&session)?;
        store.find_turn(&session, "first")?;
        store.pack(&[key])?;
        for index in (0..session.turn_count).map(TurnIndex) {
            store.turn(&session, index)?;
        }
    }
    Ok(())
}

#[test]
fn a_record_is_read_or_reported_as_damaged() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    fill(&store);
    let records = store.pack(&[key("parent"), key("child")]).unwrap().unwrap();
    let mut samples: Vec<_> = records.iter().map(Protobuf::of).collect();
    samples.sort_by(|one, other| one.0.cmp(&other.0));

    Fuzz::new(300).run(&samples, |bytes| {
        let StoreRecord { key, value } = bytes.read()?;
        let (mut damage, mut repair) = (WriteBatch::default(), WriteBatch::default());
        damage.put(&key, value);
        repair.delete(&key);
        records.iter().for_each(|record| repair.put(&record.key, &record.value));
        store.database.write(damage).unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| read_all(&store)));
        store.database.write(repair).unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(|error| {
            assert!(matches!(error, StoreError::Damaged(_)), "{error}");
            format!("{:.200}", error.to_string())
        })
    });
}
