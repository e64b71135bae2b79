//! One attempt at a conversation's next turn, as a careful client makes it, and how it ended.

use std::{cell::Cell, error::Error};

use hearth_proto::v1::{self, send_turn_response::Event};
use rand::{Rng, seq::IteratorRandom};
use serde_json::{Value, json};
use tonic::{Code, Status, Streaming};

use super::{conversation::Conversation, fleet::API_KEYS};
use crate::{grpc::Client, server::Server};

#[derive(Debug)]
pub enum Ending {
    Finished,
    HungUp,
    /// Refused for load, with a time to wait.
    Overloaded,
    /// Failed in a way that tells the client to try again. Only a fault excuses these three.
    DiskFull,
    Unavailable(String),
    ConnectionLost(String),
    Wrong(String),
}

/// A gateway, as a load balancer sees it.
pub struct Door {
    pub is_open: Cell<bool>,
    /// One for each tenant.
    pub grpc: Vec<Client>,
    url: String,
    http: reqwest::Client,
}

impl Door {
    pub fn new(gateway: &Server) -> Self {
        Self {
            is_open: Cell::new(true),
            grpc: API_KEYS.iter().map(|key| Client::with_key(gateway, key)).collect(),
            url: format!("http://{}/v1/chat/completions", gateway.http),
            http: reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap(),
        }
    }
}

impl Conversation {
    pub async fn attempt(&mut self, doors: &[Door]) -> Ending {
        // One client in ten hangs up after a few pieces of the reply.
        let hangs_up = self.random.random_ratio(1, 10);
        let pieces = if hangs_up { self.random.random_range(0..10) } else { usize::MAX };
        let ending = if self.is_grpc {
            self.over_grpc(doors, pieces).await.unwrap_or_else(|status| classify(&status))
        } else {
            let ending = self.over_http(doors, pieces).await;
            ending.unwrap_or_else(|error| Ending::ConnectionLost(format!("{error:?}")))
        };
        self.finished += usize::from(matches!(ending, Ending::Finished));
        ending
    }

    /// Each call goes to any gateway.
    fn door<'a>(&mut self, doors: &'a [Door]) -> &'a Door {
        doors.iter().filter(|door| door.is_open.get()).choose(&mut self.random).unwrap()
    }

    async fn over_grpc(&mut self, doors: &[Door], pieces: usize) -> Result<Ending, Status> {
        let session_id = match self.session_id.clone() {
            Some(session_id) => session_id,
            None => self.create(doors).await?,
        };
        self.session_id = Some(session_id.clone());
        let mut events = self.open_stream(doors, &session_id).await?;
        let turn = &mut self.turns[self.finished];
        for _ in 0..pieces {
            let Some(message) = events.message().await? else {
                return Ok(Ending::Wrong("a stream ended with no result".into()));
            };
            if message.number != turn.last_event + 1 {
                return Ok(Ending::Wrong(format!("{message:?} came after {}", turn.last_event)));
            }
            match message.event {
                Some(Event::Delta(delta)) => *turn.streams.last_mut().unwrap() += &delta.text,
                Some(Event::Result(result)) if result.output_tokens == turn.max_tokens => {
                    return Ok(match events.message().await {
                        Ok(Some(more)) => Ending::Wrong(format!("{more:?} came after the result")),
                        _ => Ending::Finished,
                    });
                }
                other => return Ok(Ending::Wrong(format!("a stream had {other:?}"))),
            }
            turn.last_event += 1;
        }
        Ok(Ending::HungUp)
    }

    /// One session in four has an id of the client's, which all gateways must agree is free.
    async fn create(&mut self, doors: &[Door]) -> Result<String, Status> {
        let id =
            if self.number.is_multiple_of(4) { self.number.to_string() } else { String::new() };
        let may_exist = std::mem::replace(&mut self.may_exist, true);
        match self.door(doors).grpc[self.tenant].create(&id, &self.system_prompt).await {
            Err(status) if status.code() == Code::AlreadyExists && may_exist => Ok(id),
            created => created,
        }
    }

    /// Resumes the turn's last stream if it can, and otherwise sends the turn.
    async fn open_stream(
        &mut self,
        doors: &[Door],
        session_id: &str,
    ) -> Result<Streaming<v1::SendTurnResponse>, Status> {
        let request = self.request(session_id, self.finished);
        let after_event = self.turns[self.finished].last_event;
        if after_event > 0 {
            let (session_id, turn_id) = (session_id.to_owned(), request.turn_id.clone());
            let client = &self.door(doors).grpc[self.tenant];
            let resume = client.signed(v1::ResumeTurnRequest { session_id, turn_id, after_event });
            match client.service().resume_turn(resume).await {
                Err(status) if status.code() == Code::NotFound => {}
                resumed => return Ok(resumed?.into_inner()),
            }
        }
        let turn = &mut self.turns[self.finished];
        turn.streams.push(String::new());
        turn.last_event = 0;
        self.door(doors).grpc[self.tenant].start(request).await
    }

    async fn over_http(&mut self, doors: &[Door], mut pieces: usize) -> reqwest::Result<Ending> {
        let door = self.door(doors);
        let request = door.http.post(&door.url).bearer_auth(API_KEYS[self.tenant]);
        let mut response = request.json(&self.completion()).send().await?;
        if !response.status().is_success() {
            let has_wait = response.headers().contains_key("retry-after");
            return Ok(classify_http(&response.json().await?, has_wait));
        }
        let streams = &mut self.turns[self.finished].streams;
        streams.push(String::new());
        let (mut pending, mut finishes, mut is_done) = (String::new(), 0, false);
        while let Some(bytes) = response.chunk().await? {
            pending += str::from_utf8(&bytes).unwrap();
            let whole = pending.drain(..pending.rfind('\n').map_or(0, |end| end + 1));
            for data in whole.as_str().lines().filter_map(|line| line.strip_prefix("data: ")) {
                if is_done {
                    return Ok(Ending::Wrong(format!("{data} came after the end")));
                } else if pieces == 0 {
                    return Ok(Ending::HungUp);
                }
                (is_done, pieces) = (data == "[DONE]", pieces - 1);
                let chunk: Value = if is_done { Value::Null } else { data.parse().unwrap() };
                if chunk["error"].is_object() {
                    return Ok(classify_http(&chunk, true));
                }
                let choice = &chunk["choices"][0];
                *streams.last_mut().unwrap() += choice["delta"]["content"].as_str().unwrap_or("");
                finishes += usize::from(choice["finish_reason"].is_string());
            }
        }
        Ok(match (is_done, finishes) {
            (true, 1) => Ending::Finished,
            _ => Ending::Wrong(format!("a stream had {finishes} finishes; [DONE]: {is_done}")),
        })
    }

    fn completion(&self) -> Value {
        let mut messages = vec![json!({ "role": "system", "content": self.system_prompt })];
        for turn in &self.turns[..self.finished] {
            messages.push(json!({ "role": "user", "content": turn.text }));
            messages.push(json!({ "role": "assistant", "content": turn.reply() }));
        }
        let turn = &self.turns[self.finished];
        messages.push(json!({ "role": "user", "content": turn.text }));
        json!({
            "messages": messages,
            "stream": true,
            "temperature": 1,
            "seed": turn.seed,
            "max_tokens": turn.max_tokens,
        })
    }
}

fn classify(status: &Status) -> Ending {
    let (has_wait, message) = (status.metadata().contains_key("retry-after-ms"), status.message());
    match status.code() {
        // A status that a gateway sent has no source.
        _ if status.source().is_some() => Ending::ConnectionLost(format!("{status:?}")),
        Code::ResourceExhausted if has_wait && message.contains("No space") => Ending::DiskFull,
        Code::ResourceExhausted if has_wait => Ending::Overloaded,
        Code::Unavailable if has_wait => Ending::Unavailable(message.to_owned()),
        _ => Ending::Wrong(format!("it failed with {status:?}")),
    }
}

fn classify_http(body: &Value, has_wait: bool) -> Ending {
    match body["error"]["code"].as_str() {
        Some("overloaded") if has_wait => Ending::Overloaded,
        Some("unavailable") if has_wait => Ending::Unavailable(body.to_string()),
        _ => Ending::Wrong(format!("it failed with {body}")),
    }
}
