//! A key's bytes, on the wire and on disk. Numbers are little-endian.
//!
//! ```text
//! anchor[32]  parent[32]  depth:u64  tokens:u8  [tenant:u64  session:u64  purge stamp:u64]  token:u32...
//! ```
//!
//! The top bit of `tokens` says that the owner follows. Keys of format 2 have none.
//!
//! The id is not sent but derived again, so nobody can file bytes under an id that they merely saw.

use super::{BLOCK_TOKENS, BlockId, BlockKey, Link, Owner, TenantId, Token, Writer};

const HAS_OWNER: u8 = 0x80;

impl BlockKey {
    /// The most bytes that [`encode`](Self::encode) appends.
    pub const MAX_ENCODED_BYTES: usize = 97 + BLOCK_TOKENS * size_of::<Token>();

    /// Appends the key, in a form that tells its own length.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.link.anchor);
        bytes.extend(self.link.parent.0);
        bytes.extend(self.link.depth.to_le_bytes());
        if self.owner.tenant == TenantId::UNKNOWN {
            bytes.push(self.tokens.len() as u8);
        } else {
            let Owner { tenant, writer } = self.owner;
            bytes.push(self.tokens.len() as u8 | HAS_OWNER);
            let words = [tenant.0, writer.session, writer.purge_stamp].map(u64::to_le_bytes);
            bytes.extend(words.as_flattened());
        }
        bytes.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
    }

    /// Takes one key off the front of `bytes`. `None` if it is cut short or has too many tokens.
    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let (link, owner, count) = Link::decode(bytes)?;
        let mut tokens = [0; BLOCK_TOKENS];
        let tokens = tokens.get_mut(..count)?;
        for token in tokens.iter_mut() {
            *token = Token::from_le_bytes(take(bytes)?);
        }
        Some(Self::new(link, tokens).owned_by(owner))
    }
}

impl Link {
    /// The start of an encoded key, and the number of tokens that follow. It hashes nothing.
    pub fn decode(bytes: &mut &[u8]) -> Option<(Self, Owner, usize)> {
        let anchor = take(bytes)?;
        let parent = BlockId(take(bytes)?);
        let depth = u64::from_le_bytes(take(bytes)?);
        let [count] = take(bytes)?;
        let owner = if count & HAS_OWNER == 0 { Owner::default() } else { decode_owner(bytes)? };
        Some((Self { anchor, parent, depth }, owner, (count & !HAS_OWNER).into()))
    }
}

fn decode_owner(bytes: &mut &[u8]) -> Option<Owner> {
    let mut word = || take(bytes).map(u64::from_le_bytes);
    let tenant = Some(TenantId(word()?)).filter(|&tenant| tenant != TenantId::UNKNOWN)?;
    Some(Owner { tenant, writer: Writer { session: word()?, purge_stamp: word()? } })
}

/// Takes one field off the front of `bytes`.
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}
