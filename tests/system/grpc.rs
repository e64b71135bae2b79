//! A client of the session API.

use hearth_proto::v1::{
    self, send_turn_response::Event, session_service_client::SessionServiceClient,
};
use tonic::{
    Request, Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::server::{PATIENCE, Server};

/// A prompt with a system prompt of its own is shorter than one with the model's default.
pub const SYSTEM_PROMPT: &str = "Be helpful.";
/// The model's greedy answer to this has hundreds of tokens.
pub const STORY: &str = "Write a long story about a lighthouse keeper.";

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    api_key: Option<&'static str>,
}

/// All that one turn streamed.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub text: String,
    pub tokens: Vec<v1::TokenLogprobs>,
    pub result: v1::TurnResult,
}

pub fn channel(server: &Server) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{}", server.grpc)).unwrap();
    endpoint.timeout(PATIENCE).connect_lazy()
}

/// A greedy turn of one user message, with log-probabilities.
pub fn turn(session_id: &str, turn_id: &str, text: &str, max_tokens: u32) -> v1::SendTurnRequest {
    v1::SendTurnRequest {
        session_id: session_id.to_owned(),
        turn_id: turn_id.to_owned(),
        messages: vec![v1::ChatMessage {
            role: v1::Role::User.into(),
            text: text.to_owned(),
            parts: Vec::new(),
        }],
        sampling: Some(v1::Sampling { top_logprobs: Some(3), ..Default::default() }),
        max_tokens: Some(max_tokens),
        ..Default::default()
    }
}

/// The first turn of a new session, sampled with a fixed seed. It lasts a simulated worker two seconds.
pub async fn long_turn(client: &Client, text: &str) -> v1::SendTurnRequest {
    let session_id = client.create("", SYSTEM_PROMPT).await.unwrap();
    let sampling = v1::Sampling {
        temperature: 1.0,
        seed: Some(7),
        top_logprobs: Some(1),
        ..Default::default()
    };
    v1::SendTurnRequest { sampling: Some(sampling), ..turn(&session_id, "1", text, 100) }
}

impl Client {
    pub fn new(server: &Server) -> Self {
        Self { channel: channel(server), api_key: None }
    }

    pub fn with_key(server: &Server, api_key: &'static str) -> Self {
        Self { channel: channel(server), api_key: Some(api_key) }
    }

    /// Returns the session's id. It is never compacted unasked, however small a test's pool is.
    pub async fn create(&self, session_id: &str, system_prompt: &str) -> Result<String, Status> {
        let off = v1::CompactionSettings { enabled: Some(false), ..Default::default() };
        let request = self.signed(v1::CreateSessionRequest {
            session_id: session_id.to_owned(),
            system_prompt: system_prompt.to_owned(),
            settings: Some(v1::SessionSettings { compaction: Some(off), ..Default::default() }),
            ..Default::default()
        });
        Ok(self.service().create_session(request).await?.into_inner().session.unwrap().session_id)
    }

    pub async fn start(
        &self,
        request: v1::SendTurnRequest,
    ) -> Result<Streaming<v1::SendTurnResponse>, Status> {
        Ok(self.service().send_turn(self.signed(request)).await?.into_inner())
    }

    pub async fn send(&self, request: v1::SendTurnRequest) -> Result<Reply, Status> {
        let mut events = self.start(request).await?;
        let mut reply = Reply::default();
        loop {
            match events.message().await?.unwrap().event.unwrap() {
                Event::Delta(delta) => {
                    reply.text += &delta.text;
                    reply.tokens.extend(delta.logprobs);
                }
                Event::Result(result) => {
                    assert_eq!(events.message().await?, None);
                    return Ok(Reply { result, ..reply });
                }
                _ => {}
            }
        }
    }

    /// The first turn of a new session.
    pub async fn ask(&self, system_prompt: &str, text: &str, max_tokens: u32) -> Reply {
        let session_id = self.create("", system_prompt).await.unwrap();
        self.send(turn(&session_id, "1", text, max_tokens)).await.unwrap()
    }

    /// Reads a whole session, one turn a page.
    pub async fn read(&self, session_id: &str) -> Result<(v1::Session, Vec<v1::Turn>), Status> {
        let (mut turns, mut page_token) = (Vec::new(), String::new());
        loop {
            let session_id = session_id.to_owned();
            let request =
                self.signed(v1::GetSessionRequest { session_id, page_token, page_size: 1 });
            let page = self.service().get_session(request).await?.into_inner();
            assert!(page.turns.len() <= 1);
            turns.extend(page.turns);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok((page.session.unwrap(), turns));
            }
        }
    }

    pub async fn cancel(&self, session_id: &str, turn_id: &str) -> Result<v1::TurnResult, Status> {
        let request = self.signed(v1::CancelTurnRequest {
            session_id: session_id.to_owned(),
            turn_id: turn_id.to_owned(),
        });
        Ok(self.service().cancel_turn(request).await?.into_inner().result.unwrap())
    }

    pub async fn close(&self, session_id: &str) -> Result<v1::Session, Status> {
        let request = self.signed(v1::CloseSessionRequest { session_id: session_id.to_owned() });
        Ok(self.service().close_session(request).await?.into_inner().session.unwrap())
    }

    pub fn service(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel.clone())
    }

    pub fn signed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(key) = self.api_key {
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {key}").parse().unwrap());
        }
        request
    }
}

impl Reply {
    pub fn usage(&self) -> &v1::PromptUsage {
        self.result.usage.as_ref().unwrap()
    }

    pub fn cached_from(&self, tier: v1::Tier) -> u32 {
        let shares = self.usage().cached_by_tier.iter();
        shares.filter(|share| share.tier() == tier).map(|share| share.tokens).sum()
    }

    /// Every token id and log-probability, the alternatives' too.
    pub fn bits(&self) -> Vec<(u32, u32)> {
        assert!(!self.tokens.is_empty());
        let scored = self.tokens.iter().flat_map(|token| token.chosen.iter().chain(&token.top));
        scored.map(|token| (token.token, token.logprob.to_bits())).collect()
    }
}
