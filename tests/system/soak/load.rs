//! The clients. An arrival is one attempt at the next turn of the conversation that has waited longest.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use rand::{Rng, rngs::StdRng};
use tokio::time::{sleep, sleep_until, timeout};

use super::{
    attempt::{Door, Ending},
    conversation::Conversation,
    tally::Tally,
};
use crate::{grpc::Client, server::SHORT_PATIENCE};

/// With fewer than this waiting, an arrival starts a new conversation.
const WAITING: usize = 60;
/// More than the cluster admits.
const SATURATING_CLIENTS: usize = 80;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Load<'a> {
    pub doors: Vec<Door>,
    /// Only then may a turn fail for another reason than overload.
    pub faults_are_on: Cell<bool>,
    tally: &'a Tally,
    random: RefCell<StdRng>,
    waiting: RefCell<VecDeque<Conversation>>,
    over: RefCell<Vec<Conversation>>,
}

impl<'a> Load<'a> {
    pub fn new(doors: Vec<Door>, tally: &'a Tally, random: StdRng) -> Self {
        let (faults_are_on, waiting, over) = Default::default();
        Self { doors, faults_are_on, tally, random: RefCell::new(random), waiting, over }
    }

    /// The attempts a second that are served when clients keep the cluster full.
    pub async fn measure_capacity(&self, warm_up: Duration, length: Duration) -> f64 {
        let end = Instant::now() + warm_up + length;
        let client = async || {
            while Instant::now() < end {
                if !self.arrive().await {
                    sleep(RETRY_AFTER).await;
                }
            }
        };
        let measure = async {
            sleep(warm_up).await;
            let before = self.served();
            sleep(length).await;
            (self.served() - before) as f64 / length.as_secs_f64()
        };
        tokio::join!(measure, join_all((0..SATURATING_CLIENTS).map(|_| client()))).0
    }

    /// Arrivals come at random, whatever became of the earlier ones, until `meanwhile` is over.
    pub async fn offer(&self, per_second: f64, meanwhile: impl Future<Output = ()>) {
        let arrivals = stream::unfold(Instant::now(), async |last| {
            let chance: f64 = self.random.borrow_mut().random();
            let next = last + Duration::from_secs_f64(-(1.0 - chance).ln() / per_second);
            sleep_until(next.into()).await;
            Some(((), next))
        });
        let arrive = async |()| _ = self.arrive().await;
        arrivals.take_until(meanwhile).for_each_concurrent(None, arrive).await;
    }

    pub fn served(&self) -> u64 {
        self.tally.get("attempts: finished") + self.tally.get("attempts: hung up")
    }

    /// Returns whether it was served.
    async fn arrive(&self) -> bool {
        let (mut conversation, started) = (self.next_conversation(), Instant::now());
        let ending = timeout(SHORT_PATIENCE, conversation.attempt(&self.doors)).await;
        let ending = ending.unwrap_or_else(|_| Ending::Wrong("a stream is stuck".into()));
        self.tally.time_attempt(started.elapsed());
        let is_excused = self.faults_are_on.get();
        let (name, violation) = match &ending {
            Ending::Finished => ("finished", None),
            Ending::HungUp => ("hung up", None),
            Ending::Overloaded => ("refused for load", None),
            Ending::DiskFull => ("refused for a full disk", (!is_excused).then_some("a full disk")),
            Ending::Unavailable(why) => ("unavailable", (!is_excused).then_some(&**why)),
            Ending::ConnectionLost(why) => ("lost their gateway", (!is_excused).then_some(&**why)),
            Ending::Wrong(why) => ("wrong", Some(&**why)),
        };
        self.tally.count(&format!("attempts: {name}"));
        if let Some(why) = violation {
            self.blame(&conversation, &format!("attempt {name}"), why);
        }
        if conversation.is_over() || matches!(ending, Ending::Wrong(_)) {
            self.over.borrow_mut().push(conversation);
        } else {
            self.waiting.borrow_mut().push_back(conversation);
        }
        matches!(ending, Ending::Finished | Ending::HungUp)
    }

    fn next_conversation(&self) -> Conversation {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() >= WAITING {
            return waiting.pop_front().unwrap();
        }
        self.tally.count("conversations");
        Conversation::new(self.tally.get("conversations"), self.random.borrow_mut().random())
    }

    /// Checks every conversation's tokens against `reference`, and reads its session back.
    pub async fn check(&self, reference: &Client) {
        let all = self.over.take().into_iter().chain(self.waiting.take());
        let check = async |conversation: Conversation| {
            let gateway = &self.doors[0].grpc[conversation.tenant];
            let tokens = conversation.check_tokens(reference).await;
            tokens.unwrap_or_else(|why| self.blame(&conversation, "wrong token", &why));
            let stored = conversation.check_stored(gateway).await;
            stored.unwrap_or_else(|why| self.blame(&conversation, "wrong session", &why));
            let kind = if conversation.is_grpc { "gRPC" } else { "HTTP" };
            self.tally.add(&format!("checked turns: {kind}"), conversation.finished as u64);
        };
        stream::iter(all).for_each_concurrent(4, check).await;
    }

    fn blame(&self, conversation: &Conversation, kind: &str, why: &str) {
        let Conversation { number, is_grpc, finished, .. } = conversation;
        let api = if *is_grpc { "gRPC" } else { "HTTP" };
        self.tally
            .violation(kind, &format!("{api} conversation {number}, {finished} turns in: {why}"));
    }
}
