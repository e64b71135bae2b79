//! What a request may ask of the cache, and what it is told.

use std::{fmt, sync::Arc, time::Duration};

use hearth_context::Place;
use hearth_proto::v1;

use crate::{error::Error, turn::Urgency};

pub const MAX_BREAKPOINTS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Caching {
    /// The breakpoints, in the order in which the request has them.
    pub breakpoints: Vec<Breakpoint>,
    /// A breakpoint at the end of the prompt.
    pub automatic: Option<Ttl>,
    pub scope: CacheScope,
    pub session: Option<SessionName>,
    /// The name of an unnamed conversation whose prompt, once compacted, continues no known one.
    pub earlier_session: Option<Arc<str>>,
    pub hints: v1::TurnHints,
    /// The turn to measure this one's reads against. By default it is the one that this continues.
    pub compare_with: Option<ResponseId>,
    /// Report a miss whatever its size.
    pub diagnose: bool,
    /// Set for a request that the gateway makes itself, which is no turn of its session.
    pub aside: Option<Urgency>,
    pub view: ViewFacts,
    /// The turn's own id, if its response may have begun before it.
    pub id: Option<ResponseId>,
}

/// What compaction has done to a turn's prompt.
#[derive(Clone, Debug, Default)]
pub struct ViewFacts {
    /// The steps taken since the last turn. They hold no text.
    pub compactions: Vec<v1::Compaction>,
    /// How often a stored session's prefix has been changed.
    pub epoch: u32,
    /// 0 if the gateway never summarises this conversation.
    pub compact_at_tokens: u32,
    /// What the conversation is kept within. 0 is the model's window.
    pub window_tokens: u32,
}

/// Asks that the prompt up to here be kept for a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breakpoint {
    pub after: Place,
    /// It stands within that message, before this much of its text.
    pub before_bytes: usize,
    pub ttl: Ttl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ttl {
    FiveMinutes,
    OneHour,
}

/// Who may read the blocks that a turn writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheScope {
    /// Every tenant, for a prefix that the operator registered, and otherwise the tenant.
    #[default]
    Widest,
    Tenant,
    /// Nobody. The turn reads nothing either.
    None,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SessionName {
    /// The value of a session header. Unrelated histories may share it.
    Hint(String),
    /// The id of a stored session, whose conversation is rendered just as it is given.
    Owned(String),
}

/// Names one turn. It is drawn at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResponseId(u128);

/// How a turn's cache reads compare with the prompt of the turn before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Diagnosis {
    /// There is no such turn, or there was no break and the client did not ask.
    #[default]
    None,
    /// The client named a turn that this gateway does not know.
    NotFound,
    Hit,
    Miss(v1::CacheMiss),
}

impl Caching {
    pub fn check(&self) -> Result<(), Error> {
        self.hints.check().map_err(Error::Invalid)?;
        let explicit = self.breakpoints.iter().map(|breakpoint| breakpoint.ttl);
        let ttls: Vec<Ttl> = explicit.chain(self.automatic).collect();
        if ttls.len() > MAX_BREAKPOINTS {
            return Err(Error::Invalid(format!(
                "a request may have at most {MAX_BREAKPOINTS} `cache_control` breakpoints, a \
                 top-level one included, and this one has {}",
                ttls.len()
            )));
        }
        if !ttls.iter().rev().is_sorted() {
            let message = "a `cache_control` breakpoint of 1h must not come after one of 5m";
            return Err(Error::Invalid(message.to_owned()));
        }
        Ok(())
    }

    /// The session of turn `id`, if its prompt continues no known one.
    pub fn session_or(&self, id: ResponseId) -> Arc<str> {
        match (&self.session, &self.earlier_session) {
            (Some(name), _) => name.as_str().into(),
            (None, Some(earlier)) => Arc::clone(earlier),
            (None, None) => id.to_string().into(),
        }
    }

    pub fn owned_session(&self) -> Option<&str> {
        match &self.session {
            Some(SessionName::Owned(id)) => Some(id),
            _ => None,
        }
    }
}

impl Breakpoint {
    pub fn new(after: Place, ttl: Ttl) -> Self {
        Self { after, before_bytes: 0, ttl }
    }
}

impl ViewFacts {
    pub fn window(&self, used_tokens: u32) -> v1::WindowUse {
        let Self { window_tokens, compact_at_tokens, .. } = *self;
        v1::WindowUse { used_tokens, window_tokens, compact_at_tokens }
    }

    /// Whether the prefix has changed, and only by steps that ask for a cache edit.
    pub fn edits_cache(&self) -> bool {
        let mut breaking = self.compactions.iter().filter(|step| step.breaks_prefix).peekable();
        breaking.peek().is_some() && breaking.all(|step| step.edits_cache)
    }

    /// The last stage that changed the prefix.
    pub fn breaking_stage(&self) -> Option<&str> {
        self.compactions.iter().rfind(|step| step.breaks_prefix).map(|step| step.stage.as_str())
    }
}

impl Ttl {
    pub fn duration(self) -> Duration {
        match self {
            Self::FiveMinutes => Duration::from_mins(5),
            Self::OneHour => Duration::from_hours(1),
        }
    }
}

impl SessionName {
    pub fn as_str(&self) -> &str {
        let (Self::Hint(name) | Self::Owned(name)) = self;
        name
    }
}

impl ResponseId {
    pub const DIGITS: usize = 32;

    pub fn random() -> Self {
        Self(rand::random::<u128>().max(1))
    }

    /// Reads the digits after any prefix. Other text gives an id that no turn has.
    pub fn parse(text: &str) -> Self {
        let digits = text.get(text.len().saturating_sub(Self::DIGITS)..).unwrap_or_default();
        Self(u128::from_str_radix(digits, 16).unwrap_or(0))
    }
}

impl From<ResponseId> for u128 {
    fn from(id: ResponseId) -> Self {
        id.0
    }
}

impl fmt::Display for ResponseId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:01$x}", self.0, Self::DIGITS)
    }
}

impl Diagnosis {
    pub fn miss(&self) -> Option<&v1::CacheMiss> {
        match self {
            Self::Miss(miss) => Some(miss),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Ttl::{FiveMinutes, OneHour},
        *,
    };

    #[test]
    fn breakpoints_are_few_and_the_longer_come_first() {
        let cases: [(&[Ttl], _, _); 5] = [
            (&[OneHour, OneHour, FiveMinutes], Some(FiveMinutes), None),
            (&[FiveMinutes; 5], None, Some("at most 4")),
            (&[FiveMinutes; 4], Some(FiveMinutes), Some("at most 4")),
            (&[FiveMinutes, OneHour], None, Some("must not come after")),
            (&[FiveMinutes], Some(OneHour), Some("must not come after")),
        ];
        for (ttls, automatic, refusal) in cases {
            let breakpoints = ttls.iter().map(|&ttl| Breakpoint::new(Place::Tools, ttl));
            let caching =
                Caching { breakpoints: breakpoints.collect(), automatic, ..Caching::default() };
            match (caching.check(), refusal) {
                (Ok(()), None) => {}
                (Err(error), Some(words)) => assert!(error.to_string().contains(words), "{error}"),
                (result, _) => panic!("{ttls:?} gave {result:?}"),
            }
        }
    }

    #[test]
    fn an_id_is_read_back_after_any_prefix() {
        let id = ResponseId::random();
        for prefix in ["", "msg_", "chatcmpl-", "é"] {
            assert_eq!(ResponseId::parse(&format!("{prefix}{id}")), id);
        }
        assert_eq!(ResponseId::parse(&format!("{}x", "é".repeat(20))), ResponseId::parse(""));
    }
}
