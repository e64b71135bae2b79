//! Mutants of a protobuf message, field by field and with no schema. Their lengths stay right.

use prost::{
    Message,
    encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint},
};
use rand::{Rng, rngs::StdRng};

use crate::{Input, bytes::EDGES, json::mutate_string, pick};

/// An encoded message.
#[derive(Clone)]
pub struct Protobuf(pub Vec<u8>);

#[derive(Clone)]
struct Field {
    tag: u32,
    kind: WireType,
    /// Without its length.
    bytes: Vec<u8>,
}

impl Protobuf {
    /// Encodes a sample.
    pub fn of(message: &impl Message) -> Self {
        Self(message.encode_to_vec())
    }

    /// Decodes a mutant.
    pub fn read<M: Message + Default>(&self) -> Result<M, String> {
        M::decode(&self.0[..]).map_err(|error| error.to_string())
    }
}

impl Input for Protobuf {
    fn mutate(&mut self, donor: &Self, random: &mut StdRng) {
        mutate_payload(&mut self.0, &donor.0, random);
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.clone()
    }
}

/// Takes it for a message if it reads as one, or else for text, or else for bytes.
fn mutate_payload(bytes: &mut Vec<u8>, donor: &[u8], random: &mut StdRng) {
    if let Some(mut fields) = split(bytes).filter(|fields| !fields.is_empty()) {
        mutate_fields(&mut fields, &split(donor).unwrap_or_default(), random);
        *bytes = join(&fields);
    } else if let Ok(mut text) = String::from_utf8(bytes.clone()) {
        mutate_string(&mut text, str::from_utf8(donor).unwrap_or_default(), random);
        *bytes = text.into_bytes();
    } else {
        bytes.mutate(&donor.to_vec(), random);
    }
}

fn mutate_fields(fields: &mut Vec<Field>, spare: &[Field], random: &mut StdRng) {
    let at = random.random_range(0..fields.len());
    let Field { tag, kind, bytes } = &mut fields[at];
    match (random.random_range(0..10), kind) {
        (0, _) => drop(fields.remove(at)),
        (1, _) => fields.insert(at, fields[at].clone()),
        (2, _) if !spare.is_empty() => fields.insert(at, pick(spare, random).clone()),
        (_, WireType::LengthDelimited) => {
            let twin = spare.iter().find(|other| other.tag == *tag);
            mutate_payload(bytes, twin.map_or(&[], |twin| &twin.bytes), random);
        }
        (_, WireType::Varint) => {
            bytes.clear();
            encode_varint(*pick(&EDGES, random), bytes);
        }
        _ => bytes.fill_with(|| *pick(&[0, 0x7f, 0x80, 0xff], random)),
    }
}

fn split(mut rest: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (tag, kind) = decode_key(&mut rest).ok()?;
        let length = match kind {
            WireType::Varint => 1 + rest.iter().position(|&byte| byte < 0x80)?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(&mut rest).ok()? as usize,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        fields.push(Field { tag, kind, bytes: rest.split_off(..length)?.to_vec() });
    }
    Some(fields)
}

fn join(fields: &[Field]) -> Vec<u8> {
    let mut message = Vec::new();
    for Field { tag, kind, bytes } in fields {
        encode_key(*tag, *kind, &mut message);
        if *kind == WireType::LengthDelimited {
            encode_varint(bytes.len() as u64, &mut message);
        }
        message.extend(bytes);
    }
    message
}
