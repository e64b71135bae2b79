//! Converts a gateway's hints about a turn between their messages and the pool's types.

use std::time::Duration;

use hearth_kvstore::{BlockId, SessionId, Stop, Turn, TurnId, Waiting};

use crate::{encode_ids, v1};

impl v1::TurnHints {
    /// Says what is wrong, in words for the client.
    pub fn check(&self) -> Result<(), String> {
        match self.expected_gap_seconds {
            Some(seconds) if !(0.0..f32::INFINITY).contains(&seconds) => {
                Err(format!("`expected_gap_seconds` must be 0 or more, not {seconds}"))
            }
            _ => Ok(()),
        }
    }
}

impl From<&v1::BeginTurnRequest> for Turn {
    fn from(request: &v1::BeginTurnRequest) -> Self {
        let v1::TurnHints { expected_gap_seconds, subagent } = request.hints.unwrap_or_default();
        Self {
            session: request.session.map(SessionId),
            subagent,
            follows_tool: request.follows_tool,
            expected_gap: expected_gap_seconds
                .and_then(|gap| Duration::try_from_secs_f32(gap).ok()),
        }
    }
}

impl v1::AdoptTurnRequest {
    /// Describes the turn behind a chain that has been given to another pool.
    pub fn new(id: TurnId, chain: &[BlockId], waiting: Waiting) -> Self {
        let Turn { session, subagent, follows_tool, expected_gap } = waiting.turn;
        let expected_gap_seconds = expected_gap.map(|gap| gap.as_secs_f32());
        let turn = v1::BeginTurnRequest {
            turn: id.0,
            block_ids: encode_ids(chain),
            session: session.map(|session| session.0),
            follows_tool,
            hints: Some(v1::TurnHints { expected_gap_seconds, subagent }),
            ..Default::default()
        };
        let stop = match waiting.stop {
            Stop::Unknown => v1::TurnStop::Unspecified,
            Stop::ToolUse => v1::TurnStop::ToolUse,
            Stop::EndTurn => v1::TurnStop::EndTurn,
        };
        Self { turn: Some(turn), stop: stop.into(), age_seconds: waiting.age.as_secs_f32() }
    }
}

impl From<&v1::AdoptTurnRequest> for Waiting {
    fn from(request: &v1::AdoptTurnRequest) -> Self {
        Self {
            turn: request.turn.as_ref().map(Turn::from).unwrap_or_default(),
            stop: request.stop().into(),
            age: Duration::try_from_secs_f32(request.age_seconds).unwrap_or_default(),
        }
    }
}

impl From<v1::TurnStop> for Stop {
    fn from(stop: v1::TurnStop) -> Self {
        match stop {
            v1::TurnStop::Unspecified => Self::Unknown,
            v1::TurnStop::ToolUse => Self::ToolUse,
            v1::TurnStop::EndTurn => Self::EndTurn,
        }
    }
}
