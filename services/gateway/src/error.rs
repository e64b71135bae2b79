//! Why a call failed, split by what the client should do next. No message quotes a prompt.

use std::time::Duration;

use hearth_cluster::OverRate;
use tonic::{Code, Status};

use crate::store::StoreError;

/// In a refusal for load, from a peer and to a client: how long to wait, in milliseconds.
pub const RETRY_AFTER_MS: &str = "retry-after-ms";
/// The same wait, under the name that gRPC's own retry policies read.
const RETRY_PUSHBACK_MS: &str = "grpc-retry-pushback-ms";
/// A message may quote a client's names. Over gRPC it is a header, whose size clients limit.
const MAX_MESSAGE_BYTES: usize = 2048;
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);

/// A failed call. Each protocol gives every variant a status of its own.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    // Rejected: the same call will fail again.
    #[error("a valid API key is required, as `authorization: Bearer KEY` or `x-api-key: KEY`")]
    Unauthenticated,
    #[error("this needs one of the gateway's `operator_keys`; a tenant's key is not enough")]
    NotOperator,
    #[error("{0}")]
    Invalid(String),
    /// Agents look for this wording to know that they must compact their history.
    #[error("prompt is too long: {prompt_tokens} tokens > {} maximum", .window_tokens - 1)]
    Overflow { prompt_tokens: usize, window_tokens: usize },
    /// The prompt is within the model's window, but no worker's pool can hold it.
    #[error("{0}")]
    TooLong(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    #[error("the session is closed")]
    Closed,

    // Worth a retry.
    #[error("turn {0:?} is still running in this session")]
    Busy(String),
    #[error("this tenant is over its rate of {} requests a minute", .0.rate.per_minute)]
    OverRate(OverRate),
    #[error("{}", .0.message)]
    Exhausted(Overload),
    #[error("{0}")]
    Unavailable(String),

    // For the operator.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Internal(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Overload {
    message: String,
    retry_after: Duration,
}

/// Whether the call failed on its way. A status that a peer sent has no source.
pub fn is_broken_connection(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}

impl Error {
    pub fn exhausted(message: impl Into<String>) -> Self {
        Self::Exhausted(Overload { message: message.into(), retry_after: DEFAULT_RETRY_AFTER })
    }

    /// What the client is told. A long one loses its middle, since the cause may follow a quotation.
    pub fn message(&self) -> String {
        let mut message = self.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            let kept = (MAX_MESSAGE_BYTES - '…'.len_utf8()) / 2;
            let end = message.ceil_char_boundary(message.len() - kept);
            message.replace_range(message.floor_char_boundary(kept)..end, "…");
        }
        message
    }

    /// How long to wait before sending the same call again, if waiting helps.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Exhausted(overload) => Some(overload.retry_after),
            // Headers count whole milliseconds, and a client that comes early is refused again.
            Self::OverRate(over) => Some(over.wait + Duration::from_millis(1)),
            Self::Unavailable(_) => Some(DEFAULT_RETRY_AFTER),
            _ => None,
        }
    }

    /// Keeps the meaning of a failed call to `peer`, a worker or the scheduler.
    pub fn from_peer(peer: &str, status: &Status) -> Self {
        let message = status.message();
        match status.code() {
            Code::InvalidArgument => Self::Invalid(message.to_owned()),
            Code::OutOfRange => Self::TooLong(message.to_owned()),
            Code::ResourceExhausted => {
                let advice = status.metadata().get(RETRY_AFTER_MS);
                let advice = advice.and_then(|value| value.to_str().ok()?.parse().ok());
                let retry_after = advice.map_or(DEFAULT_RETRY_AFTER, Duration::from_millis);
                Self::Exhausted(Overload { message: message.to_owned(), retry_after })
            }
            // The cluster is set up wrongly, which neither a retry nor another request will mend.
            Code::FailedPrecondition
            | Code::Unauthenticated
            | Code::PermissionDenied
            | Code::Unimplemented => Self::Internal(format!("the {peer} refused: {message}")),
            // A broken connection surfaces under several codes.
            _ => Self::Unavailable(format!("the {peer} failed: {message}")),
        }
    }

    /// Whether the request is at fault, rather than the cluster.
    pub fn is_rejection(&self) -> bool {
        !matches!(
            self,
            Self::Exhausted(_) | Self::Unavailable(_) | Self::Damaged(_) | Self::Internal(_)
        )
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unwritable(_) => Self::exhausted(error.to_string()),
            StoreError::Unreadable(_) => Self::Unavailable(error.to_string()),
            StoreError::Damaged(_) | StoreError::Version(_) => Self::Damaged(error.to_string()),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Unauthenticated => Code::Unauthenticated,
            Error::NotOperator => Code::PermissionDenied,
            Error::Invalid(_) => Code::InvalidArgument,
            Error::Overflow { .. } | Error::TooLong(_) => Code::OutOfRange,
            Error::NotFound(_) => Code::NotFound,
            Error::AlreadyExists(_) => Code::AlreadyExists,
            Error::Closed => Code::FailedPrecondition,
            Error::Busy(_) => Code::Aborted,
            Error::Exhausted(_) | Error::OverRate(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Damaged(_) => Code::DataLoss,
            Error::Internal(_) => Code::Internal,
        };
        let mut status = Status::new(code, error.message());
        if let Some(wait) = error.retry_after() {
            for name in [RETRY_AFTER_MS, RETRY_PUSHBACK_MS] {
                status.metadata_mut().insert(name, (wait.as_millis() as u64).into());
            }
        }
        status
    }
}
