//! Log-probabilities, as both dialects list them.
//!
//! They are written straight from the tokens: as JSON values they would take 25 KB for each.

use std::borrow::Cow;

use hearth_proto::v1;
use serde::{Serialize, Serializer};

#[derive(Clone, Default)]
pub struct Logprobs(pub Vec<v1::TokenLogprobs>);

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().filter_map(|token| {
            let top_logprobs = Some(token.top.iter().map(entry).collect());
            Some(Entry { top_logprobs, ..entry(token.chosen.as_ref()?) })
        }))
    }
}

fn entry(token: &v1::TokenLogprob) -> Entry<'_> {
    Entry {
        token: String::from_utf8_lossy(&token.piece),
        // JSON has no infinity. This is what OpenAI sends for an impossible token.
        logprob: token.logprob.max(-9999.0).into(),
        bytes: &token.piece,
        top_logprobs: None,
    }
}
