//! Mutants of all that a vLLM server says.

use hearth_fuzz::Fuzz;
use hearth_kvstore::{BLOCK_TOKENS, KeyRoot, Scope, transfer::MAX_BLOCK_BYTES};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    chunk::Chunk,
    description::Answer,
    events::{self, Event},
    resident::Resident,
};

fn resident() -> (Resident, String) {
    let mut resident = Resident::new(KeyRoot::from_bytes([7; 32]));
    let salt = resident.salt(&Scope::new("red"));
    (resident, salt)
}

fn batch() -> Value {
    let tokens = vec![5; BLOCK_TOKENS];
    let events = json!([
        { "type": "BlockStored", "block_hashes": [1], "token_ids": tokens, "medium": "GPU",
          "extra_keys": [[resident().1]] },
        ["BlockStored", [2], 1, tokens, 32, null, "GPU"],
        { "type": "HearthScheduled", "attempt": "a", "cached_tokens": 64, "local_tokens": 32 },
        ["BlockRemoved", [1], "GPU"],
    ]);
    json!([1.5, events, 0])
}

/// The index holds no more than was stored, and nothing once all of that is removed.
fn follow(payload: &[u8]) -> Result<(), String> {
    let events = events::decode(payload).map_err(|error| format!("{:.200}", error.to_string()))?;
    let (mut resident, mut hashes) = (resident().0, Vec::new());
    for event in events {
        match event {
            Event::BlockStored(stored) => {
                resident.store(&stored);
                hashes.extend(stored.block_hashes);
            }
            Event::BlockRemoved(removed) => resident.remove(&removed.block_hashes),
            Event::AllBlocksCleared {} | Event::HearthScheduled(_) => {}
        }
    }
    assert!(resident.block_count() <= hashes.len());
    resident.remove(&hashes);
    assert_eq!(resident.block_count(), 0);
    Ok(())
}

#[test]
fn events_leave_nothing_behind() {
    // The index has a channel for its watchers.
    let fuzz = || Fuzz::new(200).with_memory(16 << 20);
    fuzz().run(&[batch()], |batch| follow(&rmp_serde::to_vec(batch).unwrap()));
    fuzz().run(&[rmp_serde::to_vec(&batch()).unwrap()], |payload| follow(payload));
}

#[test]
fn a_chunk_is_refused_or_has_its_tokens() {
    let scores = json!({ "token_logprobs": [-7.0], "top_logprobs": [{ "token_id:9": -7.0, "token_id:4": -2 }] });
    let samples = [
        json!({ "choices": [{ "token_ids": [9, 4], "finish_reason": "stop", "logprobs": scores }] }),
        json!({ "choices": [], "usage": { "error": { "message": "Bad.", "code": 400 } } }),
    ];
    Fuzz::new(2000).run(&samples, |data| {
        let chunk = Chunk::read(&data.to_string(), 1).map_err(|it| it.message().to_owned())?;
        let sent = data["choices"][0]["token_ids"].as_array();
        assert!(
            sent.is_none_or(|sent| chunk.tokens.iter().map(|it| json!(it.token)).eq(sent.clone()))
        );
        assert!(chunk.tokens.iter().all(|token| token.top.len() <= 1));
        Ok::<_, String>(())
    });
}

#[test]
fn a_description_is_refused_or_is_of_a_server_that_can_be_used() {
    let sample = json!({
        "version": 1, "key_root": "07".repeat(32), "block_tokens": 32, "layer_groups": 1,
        "shards": 2, "shard_bytes": 4096, "window_tokens": 8192, "capacity_tokens": 9000,
        "chunk_tokens": 2048, "data_parallel": 1, "priorities": true, "grammar_backend": "guidance",
        "events": "tcp://127.0.0.1:5557", "replay": "tcp://127.0.0.1:5558",
    });
    Fuzz::new(2000).run(&[sample], |json| {
        let server = Answer::deserialize(json).map_err(|_| "it is of another version")?.check()?;
        assert!(server.events.ip().is_loopback() && server.replay.ip().is_loopback());
        assert!((1..=MAX_BLOCK_BYTES).contains(&server.shard_bytes));
        Ok::<_, String>(())
    });
}
