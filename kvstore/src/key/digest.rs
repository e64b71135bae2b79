//! The encoding under every key. Each field follows its length, so no two lists of fields hash
//! the same bytes.

use super::Token;

pub(super) struct Digest(blake3::Hasher);

impl Digest {
    /// `domain` keeps roots, anchors and ids apart.
    pub fn new(domain: &str) -> Self {
        let mut digest = Self(blake3::Hasher::new());
        digest.text(domain);
        digest
    }

    pub fn bytes(&mut self, field: &[u8]) -> &mut Self {
        self.0.update(&(field.len() as u64).to_le_bytes()).update(field);
        self
    }

    pub fn text(&mut self, field: &str) -> &mut Self {
        self.bytes(field.as_bytes())
    }

    pub fn number(&mut self, field: u64) -> &mut Self {
        self.bytes(&field.to_le_bytes())
    }

    /// Says whether the fields of an optional part follow.
    pub fn present(&mut self, present: bool) -> &mut Self {
        self.bytes(&[u8::from(present)])
    }

    pub fn tokens(&mut self, tokens: &[Token]) -> &mut Self {
        let bytes: Vec<_> = tokens.iter().map(|token| token.to_le_bytes()).collect();
        self.bytes(bytes.as_flattened())
    }

    pub fn finish(&self) -> [u8; 32] {
        self.0.finalize().into()
    }
}
