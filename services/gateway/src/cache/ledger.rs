//! The latest turns of each session, as `hearth explain` shows them. It holds no prompt text.

use std::collections::VecDeque;

use hearth_proto::v1;
use prost::Message;
use serde::Deserialize;

use super::{
    ResponseId,
    shelf::{Key, Shelf},
};
use crate::auth::TenantName;

const LEDGER_BYTES: usize = 64 << 20;
const MOST_TURNS: usize = 256;
const MOST_ADVICE: usize = 16;

/// What a prompt token costs, where one that is computed and not leased costs 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    read: Price,
    write_5m: Price,
    write_1h: Price,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
struct Price(f64);

pub struct Ledger {
    prices: Prices,
    sessions: Shelf<Page>,
}

#[derive(Default)]
struct Page {
    turns: VecDeque<v1::ExplainedTurn>,
    earlier_turns: u64,
    advice: Vec<String>,
}

impl Default for Prices {
    fn default() -> Self {
        Self { read: Price(0.1), write_5m: Price(1.25), write_1h: Price(2.0) }
    }
}

impl TryFrom<f64> for Price {
    type Error = &'static str;

    fn try_from(price: f64) -> Result<Self, Self::Error> {
        (0.0..f64::INFINITY).contains(&price).then_some(Self(price)).ok_or("a price is 0 or more")
    }
}

impl Prices {
    fn cost(&self, usage: &v1::PromptUsage) -> f64 {
        f64::from(usage.plain_tokens())
            + f64::from(usage.cached_tokens) * self.read.0
            + f64::from(usage.written_5m_tokens) * self.write_5m.0
            + f64::from(usage.written_1h_tokens) * self.write_1h.0
    }
}

impl Ledger {
    pub fn new(prices: Prices) -> Self {
        Self { prices, sessions: Shelf::new(LEDGER_BYTES) }
    }

    pub fn explain(&self, tenant: &TenantName, session: &str) -> Option<v1::ExplainResponse> {
        self.sessions.read(Key::root(tenant).then_text(session), |page| v1::ExplainResponse {
            session: session.to_owned(),
            turns: page.turns.iter().cloned().collect(),
            earlier_turns: page.earlier_turns,
            advice: page.advice.clone(),
        })
    }

    pub(super) fn record(&self, session: Key, mut turn: v1::ExplainedTurn, advice: &[String]) {
        turn.cost = turn.usage.as_ref().map_or(0.0, |usage| self.prices.cost(usage));
        self.sessions.update(session, |page| {
            let mut page = page.unwrap_or_default();
            if page.turns.len() == MOST_TURNS {
                page.turns.pop_front();
                page.earlier_turns += 1;
            }
            page.turns.push_back(turn);
            for line in advice {
                if page.advice.len() < MOST_ADVICE && !page.advice.contains(line) {
                    page.advice.push(line.clone());
                }
            }
            let bytes = page.turns.capacity() * size_of::<v1::ExplainedTurn>()
                + page.turns.iter().map(Message::encoded_len).sum::<usize>()
                + page.advice.iter().map(String::capacity).sum::<usize>();
            (page, bytes)
        });
    }

    /// The newest first.
    pub(super) fn latest(&self, session: Key, count: usize) -> Vec<ResponseId> {
        let ids = self.sessions.read(session, |page| {
            let turns = page.turns.iter().rev().take(count);
            turns.map(|turn| ResponseId::parse(&turn.response_id)).collect()
        });
        ids.unwrap_or_default()
    }

    pub(super) fn retain(&self, root: Key, stays: impl Fn(Key) -> bool) {
        self.sessions.retain(root, |key, _| stays(key));
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.sessions.used_bytes()
    }
}
