//! vLLM's KV events, as they are on the wire.
//!
//! A batch is the msgpack array `[time, events, rank]`. An event is a map with a `type` or, up to
//! vLLM 0.23, an array that starts with it. Both are read, and what is unknown is passed over.

use std::fmt;

use hearth_kvstore::Token;
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, Visitor},
};

/// The fields are in the order of the array form.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(tag = "type")]
pub enum Event {
    BlockStored(Stored),
    BlockRemoved(Removed),
    AllBlocksCleared {},
    /// An event that Hearth's connector adds to vLLM's own.
    HearthScheduled(Scheduled),
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Stored {
    pub block_hashes: Vec<Hash>,
    pub parent_block_hash: Option<Hash>,
    pub token_ids: Vec<Token>,
    block_size: IgnoredAny,
    lora_id: IgnoredAny,
    medium: Option<String>,
    lora_name: IgnoredAny,
    /// For each block, what else is in its hash.
    extra_keys: Option<Vec<Option<Vec<Lenient<String>>>>>,
    group_idx: IgnoredAny,
    kv_cache_spec_kind: IgnoredAny,
    kv_cache_spec_sliding_window: IgnoredAny,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Removed {
    pub block_hashes: Vec<Hash>,
    medium: Option<String>,
    group_idx: IgnoredAny,
}

/// vLLM's own counts for a prompt that it has begun to compute.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct Scheduled {
    pub attempt: String,
    pub cached_tokens: usize,
    /// How many of the cached tokens were in vLLM's own cache. The rest came from the pool.
    pub local_tokens: usize,
}

/// vLLM's name for a block: the low 64 bits of its digest, which may also be sent whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hash(pub u64);

#[derive(Debug, Deserialize, PartialEq)]
#[serde(untagged)]
enum Lenient<Known> {
    Known(Known),
    Other(IgnoredAny),
}

#[derive(Deserialize)]
struct Batch(IgnoredAny, Vec<Lenient<Event>>, #[serde(default)] IgnoredAny);

/// The events of one batch that are about the engine's own memory.
pub fn decode(payload: &[u8]) -> Result<Vec<Event>, rmp_serde::decode::Error> {
    let Batch(_, events, _) = rmp_serde::from_slice(payload)?;
    let events = events.into_iter().filter_map(|event| match event {
        Lenient::Known(event) => Some(event),
        Lenient::Other(_) => None,
    });
    Ok(events.filter(Event::is_on_the_device).collect())
}

impl Event {
    /// The CPU build calls its memory `GPU` too.
    fn is_on_the_device(&self) -> bool {
        match self {
            Self::BlockStored(Stored { medium, .. })
            | Self::BlockRemoved(Removed { medium, .. }) => {
                medium.as_deref().is_none_or(|medium| medium == "GPU")
            }
            _ => true,
        }
    }
}

impl Stored {
    /// The cache salt of a prompt's first block, unless an adapter or a picture is in its hash too.
    pub fn salt(&self) -> Option<&str> {
        match self.extra_keys.as_ref()?.first()?.as_deref()? {
            [Lenient::Known(salt)] => Some(salt),
            _ => None,
        }
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HashVisitor)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = Hash;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a number or a digest")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Hash, E> {
        Ok(Hash(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Hash, E> {
        Ok(Hash(number.cast_unsigned()))
    }

    fn visit_bytes<E: de::Error>(self, digest: &[u8]) -> Result<Hash, E> {
        let low = digest.last_chunk().ok_or_else(|| E::invalid_length(digest.len(), &self))?;
        Ok(Hash(u64::from_be_bytes(*low)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn batch(events: Value) -> Vec<u8> {
        rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap()
    }

    #[test]
    fn maps_and_arrays_say_the_same() {
        let maps = batch(json!([
            { "type": "BlockStored", "block_hashes": [u64::MAX], "parent_block_hash": null,
              "token_ids": [1, 2], "block_size": 2, "lora_id": null, "medium": "GPU",
              "lora_name": null, "extra_keys": [["salt"]], "group_idx": 0, "newer": [1] },
            { "type": "BlockRemoved", "block_hashes": [7], "medium": "GPU" },
            { "type": "BlockRemoved", "block_hashes": [8], "medium": "CPU" },
            { "type": "Newer", "field": 1 },
            { "type": "AllBlocksCleared" },
        ]));
        let arrays = json!([
            1.5,
            [
                [
                    "BlockStored",
                    [-1],
                    null,
                    [1, 2],
                    2,
                    null,
                    "GPU",
                    null,
                    [["salt"]],
                    0,
                    "full",
                    null
                ],
                ["BlockRemoved", [7], "GPU"],
                ["AllBlocksCleared"],
            ]
        ]);
        let events = decode(&maps).unwrap();
        assert_eq!(events, decode(&rmp_serde::to_vec(&arrays).unwrap()).unwrap());
        let [Event::BlockStored(stored), Event::BlockRemoved(_), _] = &events[..] else {
            panic!("{events:?}");
        };
        assert_eq!((stored.salt(), &stored.token_ids[..]), (Some("salt"), &[1, 2][..]));
    }

    #[test]
    fn a_whole_digest_names_the_block_that_its_low_bits_do() {
        let start = b"\x92\x00\x91\x92\xacBlockRemoved\x91\xc4\x20";
        let payload = [&start[..], &[0xee; 24], &258_u64.to_be_bytes()].concat();
        let removed = Removed { block_hashes: vec![Hash(258)], ..Default::default() };
        assert_eq!(decode(&payload).unwrap(), [Event::BlockRemoved(removed)]);
        for length in 0..payload.len() {
            assert!(decode(&payload[..length]).is_err());
        }
    }
}
