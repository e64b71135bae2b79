//! Why a call failed, split by what the client should do next. No message quotes a prompt.

use tonic::{Code, Status};

use crate::store::StoreError;

/// A failed call. Each protocol gives every variant a status of its own.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    // Rejected: the same call will fail again.
    #[error("a valid API key is required, as `authorization: Bearer KEY` or `x-api-key: KEY`")]
    Unauthenticated,
    #[error("{0}")]
    Invalid(String),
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
    #[error("{0}")]
    Exhausted(String),
    #[error("{0}")]
    Unavailable(String),

    // For the operator.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// Keeps the meaning of a failed call to `peer`, a worker or the scheduler.
    pub fn from_peer(peer: &str, status: &Status) -> Self {
        let message = status.message();
        match status.code() {
            Code::InvalidArgument => Self::Invalid(message.to_owned()),
            Code::OutOfRange => Self::TooLong(message.to_owned()),
            Code::ResourceExhausted => Self::Exhausted(message.to_owned()),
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
            StoreError::Unwritable(_) => Self::Exhausted(error.to_string()),
            StoreError::Unreadable(_) => Self::Unavailable(error.to_string()),
            StoreError::Damaged(_) | StoreError::Version(_) => Self::Damaged(error.to_string()),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Unauthenticated => Code::Unauthenticated,
            Error::Invalid(_) => Code::InvalidArgument,
            Error::TooLong(_) => Code::OutOfRange,
            Error::NotFound(_) => Code::NotFound,
            Error::AlreadyExists(_) => Code::AlreadyExists,
            Error::Closed => Code::FailedPrecondition,
            Error::Busy(_) => Code::Aborted,
            Error::Exhausted(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Damaged(_) => Code::DataLoss,
            Error::Internal(_) => Code::Internal,
        };
        Status::new(code, error.to_string())
    }
}
