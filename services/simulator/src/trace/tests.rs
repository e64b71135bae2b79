use std::{fs, time::Duration};

use hearth_kvstore::Stop;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::{Trace, TraceError};

const MOONCAKE: &str = r#"{"timestamp":1500,"input_length":1100,"output_length":7,"hash_ids":[0,1,5]}
{"timestamp":1000,"input_length":600,"output_length":9,"hash_ids":[0,1]}
"#;

fn read(text: impl AsRef<[u8]>) -> Result<Trace, TraceError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace");
    fs::write(&path, text).unwrap();
    Trace::read(path)
}

fn nested_session(scope: &str) -> serde_json::Value {
    json!({ "block_size": 64, "hash_id_scope": scope, "requests": [
        { "t": 0.0, "type": "n", "in": 128, "out": 5, "hash_ids": [1, 2], "stop": "tool_use",
          "api_time": 2.5 },
        { "t": 3.0, "type": "subagent", "requests": [
            { "t": 9.0, "type": "n", "in": 128, "out": 1, "hash_ids": [1, 7], "stop": "" },
        ] },
        { "t": 10.0, "type": "s", "in": 192, "out": 2, "hash_ids": [1, 2, 3], "stop": "end_turn" },
    ] })
}

#[test]
fn mooncake_requests_are_put_in_order() {
    let trace = read(MOONCAKE).unwrap();
    let [first, second] = &trace.requests[..] else { panic!("{trace:?}") };
    assert_eq!((trace.block_tokens, trace.sessions, trace.distinct_blocks()), (512, 0, 3));
    assert_eq!((first.prompt_tokens, first.output_tokens), (600, 9));
    assert_eq!((first.arrival, second.arrival), (Duration::ZERO, Duration::from_millis(500)));
    assert_eq!(first.block_ids(1), second.block_ids(1)[..2]);
    assert_eq!(second.block_ids(2), [first.block_ids(1)[1]]);
}

#[test]
fn nested_subagents_and_runs_mean_the_same() {
    let runs = json!({ "start": 40, "block_size": 64, "requests": [
        { "t": 0, "api_time": 2.5, "out": 5, "stop": "tool_use", "hash_runs": [[1, 2]] },
        { "t": 10, "out": 2, "stop": "end_turn", "subagent": false, "hash_runs": [[1, 3]] },
        { "t": 12, "out": 1, "stop": "", "subagent": true, "hash_runs": [[1, 1], [7, 1]] },
    ] });
    let trace = read(runs.to_string()).unwrap();
    assert_eq!(trace, read(nested_session("local").to_string()).unwrap());
    let stops: Vec<_> = trace.requests.iter().map(|request| request.stop).collect();
    assert_eq!(stops, [Stop::ToolUse, Stop::EndTurn, Stop::Unknown]);
    assert_eq!(trace.distinct_blocks(), 4);
    assert_eq!(read(nested_session("per_context").to_string()).unwrap().distinct_blocks(), 5);
}

#[test]
fn the_sessions_of_a_folder_are_spread_out_and_share_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["a.json", "b.json"] {
        fs::write(folder.path().join(name), nested_session("local").to_string()).unwrap();
    }
    fs::write(folder.path().join("README.md"), "Not a trace").unwrap();
    let trace = Trace::read_spread(folder.path(), Duration::from_secs(100)).unwrap();
    let arrivals: Vec<_> = trace.requests.iter().map(|request| request.arrival.as_secs()).collect();
    assert_eq!(arrivals, [0, 10, 12, 50, 60, 62]);
    assert_ne!(trace.requests[0].block_ids(1)[0], trace.requests[3].block_ids(1)[0]);
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let session = nested_session("local");
    for (clean, saved) in [
        (MOONCAKE, &*MOONCAKE.replace("1100", "1100.0").replace(",5]", ",5.0]")),
        (&session.to_string(), &format!("{session:#}")),
    ] {
        let saved = format!("\u{FEFF}\n{saved}\n  ").replace('\n', "\r\n\r\n");
        assert_eq!(read(saved).unwrap(), read(clean).unwrap());
    }
}

#[test]
fn a_bad_line_is_named() {
    let session = |request: &str| format!(r#"{{"block_size":512,"requests":[{request}]}}"#);
    for (line, cause) in [
        (r#"{"timestamp":1,"input_length":5,"#.to_owned(), "EOF"),
        ("[1, 2]".into(), "expected a JSON object"),
        (r#"{"id":"a"}"#.into(), "expected a `timestamp`"),
        (r#"{"timestamp":1,"output_length":1,"hash_ids":[1]}"#.into(), "`input_length`"),
        (MOONCAKE.replace("1500", "-4"), "is not between"),
        (MOONCAKE.replace("1100", "1100.5"), "not a number of tokens"),
        (MOONCAKE.replace("1100", "20"), "do not fill 3 blocks"),
        (MOONCAKE.replace("1100", "99999999999"), "more than the limit"),
        (session(r#"{"t":1}"#), "one of `hash_ids` and `hash_runs`"),
        (session(r#"{"t":1e300,"hash_ids":[]}"#), "is not between"),
        (session(r#"{"t":1,"hash_runs":[[1,4000000000000]]}"#), "more than 1048576 blocks"),
        (session(r#"{"t":1,"hash_runs":[[18446744073709551615,2]]}"#), "passes 64 bits"),
    ] {
        for (before, number) in [(format!("{MOONCAKE}\n"), 4), (String::new(), 1)] {
            let message = read(format!("{before}{line}\n{MOONCAKE}")).unwrap_err().to_string();
            let is_named = message.contains(&format!("trace, line {number}: "));
            assert!(is_named && message.contains(cause), "{message}");
        }
    }
    let mixed = read(format!("{MOONCAKE}{}", nested_session("local"))).unwrap_err();
    assert!(mixed.to_string().ends_with("line 3: blocks of 64 tokens follow blocks of 512"));
    assert!(matches!(read("\n"), Err(TraceError::Empty(_))));
}

#[test]
fn a_bad_value_in_an_indented_file_is_named() {
    let text = format!("\n{:#}", nested_session("local")).replace("2.5", "\"soon\"");
    let line = text.lines().position(|line| line.contains("soon")).unwrap() + 1;
    assert!(read(text).unwrap_err().to_string().contains(&format!("line {line}: invalid type")));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_damage_panics(place: prop::sample::Index, byte: u8) {
        let mut bytes = nested_session("local").to_string().into_bytes();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(trace) = read(bytes) {
            prop_assert!(trace.requests.is_sorted_by_key(|request| request.arrival));
        }
    }
}
