//! Seeded fuzzing of the decoder.

use hearth_fuzz::Fuzz;

use super::*;
use crate::{Chain, KeyRoot, ModelIdentity, Namespace, Part, Scope};

const LIMIT_BYTES: usize = 1 << 18;

fn samples() -> Vec<Message> {
    let named = Namespace::new("model", "layout", "tenant").key(b"name", Part::default());
    let root = KeyRoot::new(&ModelIdentity {
        weights_digest: [7; 32],
        adapter: None,
        rope: String::new(),
        kv_dtype: String::new(),
        layout: String::new(),
    });
    let scope = Scope::new("tenant");
    let chained = Chain::new(root, scope).key(&[1, 2, 3]);
    let (id, checksum) = (named.id(), Checksum::from_bits(9));
    vec![
        Message::Hello { version: 1, nonce: [1; 32] },
        Message::WrongVersion(2),
        Message::Busy,
        Message::Challenge([2; 32]),
        Message::Proof([3; 32]),
        Message::Denied,
        Message::Welcome { proof: [4; 32], local_name: None },
        Message::Welcome { proof: [4; 32], local_name: Some([5; 16]) },
        Message::Exists(vec![id; 3]),
        Message::Found(vec![true, false]),
        Message::Get(vec![(id, 4096); 2]),
        Message::Lengths(vec![0, 4096]),
        Message::Offer { eager: true, blocks: vec![(named, 1), (chained, 2)] },
        Message::Wanted(vec![false, true]),
        Message::Outcome(vec![Stored::Written, Stored::Present, Stored::NoRoom, Stored::Damaged]),
        Message::Checksums(vec![checksum; 2]),
        Message::Handles { lease: 6, handles: vec![Handle { offset: 8, checksum }] },
        Message::Release(6),
        Message::Rails(vec![RailAddress {
            gid: [1; 16],
            lid: 2,
            queue: 3,
            first_packet: 4,
            mtu: 5,
            reads: 6,
        }]),
        Message::Keys(vec![7, 8]),
    ]
}

fn encode(message: &Message) -> Vec<u8> {
    let mut frame = Vec::new();
    message.encode(&mut frame);
    frame
}

fn decode(frame: &[u8]) -> Option<Message> {
    let (header, body) = frame.split_first_chunk()?;
    let header = Header::decode(*header, LIMIT_BYTES).ok()?;
    Message::decode(&header, body.get(..header.body_bytes)?).ok()
}

#[test]
fn a_message_survives_its_frame_and_no_flipped_bit_does() {
    for message in samples() {
        let frame = encode(&message);
        for bit in 0..frame.len() * 8 {
            let mut damaged = frame.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&damaged), None, "bit {bit} of {message:?}");
        }
        assert_eq!(decode(&frame), Some(message));
    }
}

/// The checksum is made to fit, so that the mutations reach the fields.
#[test]
fn a_fuzzed_body_is_refused_or_is_a_message() {
    let bare = |frame: Vec<u8>| [&frame[..1], &frame[HEADER_BYTES..]].concat();
    let samples: Vec<_> = samples().iter().map(encode).map(bare).collect();
    Fuzz::new(100_000).with_memory(1024).run(&samples, |bytes| {
        let (&kind, body) = bytes.split_first().ok_or(TransferError::Protocol("no frame"))?;
        let checksum = XxHash3_64::oneshot_with_seed(kind.into(), body);
        let message = Message::decode(&Header { kind, body_bytes: body.len(), checksum }, body)?;
        assert_eq!(bare(encode(&message)), *bytes, "{message:?}");
        Ok::<_, TransferError>(())
    });
}

#[test]
fn lengths_and_counts_past_their_limits_are_refused() {
    let exists = |count| encode(&Message::Exists(vec![BlockId::from_bytes([0; 32]); count]));
    assert!(decode(&exists(ROUND_IDS)).is_some());
    assert!(decode(&exists(ROUND_IDS + 1)).is_none());
    assert!(decode(&encode(&Message::Lengths(vec![0; ROUND_BLOCKS + 1]))).is_none());
    assert!(Header::decode(*exists(3).first_chunk().unwrap(), 64).is_err());
}
