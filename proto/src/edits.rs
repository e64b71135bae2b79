//! Cache edits on the wire.

use hearth_kvstore::{Edit, Splice, Stretch};
use tonic::Status;

use crate::{decode_ids, encode_ids, v1};

impl From<&Edit> for v1::EditRecord {
    fn from(edit: &Edit) -> Self {
        Self { depth: edit.depth, digest: edit.digest.to_vec() }
    }
}

/// A digest of another length gives other ids than the sender's, for which its job is refused.
impl From<&v1::EditRecord> for Edit {
    fn from(record: &v1::EditRecord) -> Self {
        Self { depth: record.depth, digest: record.digest[..].try_into().unwrap_or_default() }
    }
}

impl From<&Splice> for v1::Splice {
    fn from(splice: &Splice) -> Self {
        let stretches = splice.stretches().iter().map(|&Stretch { from, to, tokens }| {
            v1::Stretch { from: from as u32, to: to as u32, tokens: tokens as u32 }
        });
        Self { source_ids: encode_ids(splice.source()), stretches: stretches.collect() }
    }
}

impl v1::Splice {
    /// Refuses one that carries nothing, or whose stretches overlap.
    pub fn read(&self) -> Result<Splice, Status> {
        let stretches = self.stretches.iter().map(|&v1::Stretch { from, to, tokens }| Stretch {
            from: from as usize,
            to: to as usize,
            tokens: tokens as usize,
        });
        Splice::new(decode_ids(&self.source_ids)?.into(), stretches.collect())
            .ok_or_else(|| Status::invalid_argument("the splice is empty or out of order"))
    }
}
