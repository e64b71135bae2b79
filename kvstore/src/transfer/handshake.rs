//! Opens a connection. Each side proves that it knows the cluster secret, which never travels. The
//! client goes first, so a stranger learns nothing that depends on the secret.
//!
//! ```text
//! client ──Hello(version, nonce)──▶ server
//!        ◀─Challenge(nonce)────────
//!        ──Proof───────────────────▶
//!        ◀─Welcome(proof)──────────
//! ```

use std::fmt;

use super::{TransferError, Transport, message::Message, wire::Wire};

pub(super) const VERSION: u32 = 2;

/// What the members of a cluster share.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Use 16 or more random bytes: a listener on the network can test guesses at its leisure.
    /// White space around them does not count, so a file's last newline does no harm.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(blake3::derive_key("hearth.transfer secret", bytes.as_ref().trim_ascii()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Secret").finish_non_exhaustive()
    }
}

/// What a proof is bound to, so that it is worthless on any other connection.
struct Transcript<'a> {
    secret: Option<&'a Secret>,
    transport: Transport,
    nonces: [[u8; 32]; 2],
}

impl Transcript<'_> {
    /// Hashes compare in constant time.
    fn proof(&self, side: &str) -> blake3::Hash {
        let key = self.secret.map_or([0; 32], |secret| secret.0);
        let mut hasher = blake3::Hasher::new_keyed(&key);
        hasher.update(self.nonces.as_flattened());
        hasher.update(format!("{VERSION} {} {side}", self.transport).as_bytes()).finalize()
    }
}

/// The client's half. Returns the name of the server's Unix socket, if it has one.
pub(super) fn greet(
    wire: &mut Wire,
    secret: Option<&Secret>,
    transport: Transport,
) -> Result<Option<[u8; 16]>, TransferError> {
    let ours = rand::random();
    wire.queue(&Message::Hello { version: VERSION, nonce: ours });
    let theirs = match wire.receive()? {
        Message::Challenge(nonce) => nonce,
        Message::WrongVersion(theirs) => return Err(TransferError::Version { theirs }),
        _ => return Err(TransferError::OUT_OF_TURN),
    };
    let transcript = Transcript { secret, transport, nonces: [ours, theirs] };
    wire.queue(&Message::Proof(transcript.proof("client").into()));
    match wire.receive()? {
        Message::Welcome { proof, local_name } if transcript.proof("server") == proof => {
            wire.trust();
            Ok(local_name)
        }
        Message::Welcome { .. } | Message::Denied => Err(TransferError::Denied),
        Message::Busy => Err(TransferError::Busy),
        _ => Err(TransferError::OUT_OF_TURN),
    }
}

/// The server's half. `admit` is asked once the client has proved itself.
pub(super) fn answer(
    wire: &mut Wire,
    secret: Option<&Secret>,
    transport: Transport,
    local_name: Option<[u8; 16]>,
    admit: impl FnOnce() -> bool,
) -> Result<(), TransferError> {
    let Message::Hello { version, nonce: theirs } = wire.receive()? else {
        return Err(TransferError::OUT_OF_TURN);
    };
    if version != VERSION {
        let error = TransferError::Version { theirs: version };
        return refuse(wire, &Message::WrongVersion(VERSION), error);
    }
    let ours = rand::random();
    wire.queue(&Message::Challenge(ours));
    let transcript = Transcript { secret, transport, nonces: [theirs, ours] };
    if !matches!(wire.receive()?, Message::Proof(proof) if transcript.proof("client") == proof) {
        return refuse(wire, &Message::Denied, TransferError::Denied);
    }
    if !admit() {
        return refuse(wire, &Message::Busy, TransferError::Busy);
    }
    wire.trust();
    wire.queue(&Message::Welcome { proof: transcript.proof("server").into(), local_name });
    wire.flush()
}

fn refuse(wire: &mut Wire, refusal: &Message, error: TransferError) -> Result<(), TransferError> {
    wire.queue(refusal);
    wire.flush().and(Err(error))
}
