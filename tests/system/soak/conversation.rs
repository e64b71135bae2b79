//! One seeded conversation: what it sends, all that it was told, and the checks of that.

use hearth_proto::v1::{self, session_settings::Scope};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::fleet::API_KEYS;
use crate::grpc::{Client, turn};

const WORDS: [&str; 8] = ["open", "the", "file", "and", "run", "every", "test", "again"];

pub struct Conversation {
    pub number: u64,
    pub tenant: usize,
    pub is_grpc: bool,
    /// One of a few, so that conversations share prefixes, and tenants would if they could.
    pub system_prompt: String,
    /// Set once a gateway has acknowledged the session.
    pub session_id: Option<String>,
    /// An earlier attempt to create it may have done so.
    pub may_exist: bool,
    pub turns: Vec<Turn>,
    /// How many of them have been acknowledged.
    pub finished: usize,
    pub random: StdRng,
}

pub struct Turn {
    pub text: String,
    pub seed: u64,
    pub max_tokens: u32,
    /// The text of each stream. Those before the last broke off, or were hung up on.
    pub streams: Vec<String>,
    /// The number of the last gRPC event of the last stream.
    pub last_event: u32,
}

fn words(random: &mut StdRng, count: usize) -> String {
    Vec::from_iter((0..count).map(|_| *WORDS.choose(random).unwrap())).join(" ")
}

impl Conversation {
    pub fn new(number: u64, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let turns = Vec::from_iter((0..random.random_range(2..9)).map(|_| {
            // The long ones are worth a prefill worker.
            let length = random.random_range(5..60) + 300 * usize::from(random.random_ratio(1, 3));
            let (seed, max_tokens) = (random.random(), random.random_range(1..40));
            let text = words(&mut random, length);
            Turn { text, seed, max_tokens, streams: Vec::new(), last_event: 0 }
        }));
        Self {
            number,
            tenant: random.random_range(0..API_KEYS.len()),
            is_grpc: random.random(),
            system_prompt: words(&mut StdRng::seed_from_u64(random.random_range(0..4)), 100),
            session_id: None,
            may_exist: false,
            turns,
            finished: 0,
            random,
        }
    }

    pub fn is_over(&self) -> bool {
        self.finished == self.turns.len()
    }

    pub fn request(&self, session_id: &str, index: usize) -> v1::SendTurnRequest {
        let Turn { text, seed, max_tokens, .. } = &self.turns[index];
        let sampling = v1::Sampling { temperature: 1.0, seed: Some(*seed), ..Default::default() };
        let request = turn(session_id, &index.to_string(), text, *max_tokens);
        v1::SendTurnRequest { sampling: Some(sampling), ..request }
    }

    /// Plays it again on `reference`, a lone process that sees no fault and reads no cache.
    pub async fn check_tokens(&self, reference: &Client) -> Result<(), String> {
        let settings = v1::SessionSettings { scope: Scope::None.into(), ..Default::default() };
        let request = v1::CreateSessionRequest {
            system_prompt: self.system_prompt.clone(),
            settings: Some(settings),
            ..Default::default()
        };
        let session = reference.service().create_session(request).await.unwrap();
        let session_id = session.into_inner().session.unwrap().session_id;
        for (index, turn) in self.turns.iter().enumerate().take(self.finished + 1) {
            let reply = reference.send(self.request(&session_id, index)).await.unwrap();
            assert_eq!(reply.usage().cached_tokens, 0);
            let (right, streams) = (&reply.text, &turn.streams);
            let is_cut_short = index < self.finished && turn.reply() != right;
            if is_cut_short || !streams.iter().all(|text| right.starts_with(text)) {
                return Err(format!("turn {index} streamed {streams:?}, and not {right:?}"));
            }
        }
        Ok(())
    }

    /// Its session holds each acknowledged turn, once and in order, and at most the next besides.
    pub async fn check_stored(&self, client: &Client) -> Result<(), String> {
        let Some(session_id) = &self.session_id else { return Ok(()) };
        let (_, stored) = client.read(session_id).await.map_err(|status| status.to_string())?;
        if !(self.finished..=self.finished + 1).contains(&stored.len()) {
            return Err(format!("{} turns are stored, of {}", stored.len(), self.finished));
        }
        for (index, turn) in stored.iter().enumerate().take(self.finished) {
            let sent = self.request(session_id, index);
            let expected = (&sent.turn_id, &sent.messages, self.turns[index].reply());
            if (&turn.turn_id, &turn.messages, turn.reply.as_str()) != expected {
                return Err(format!("turn {index} is stored as {turn:?}"));
            }
        }
        Ok(())
    }
}

impl Turn {
    pub fn reply(&self) -> &str {
        self.streams.last().map_or("", String::as_str)
    }
}
