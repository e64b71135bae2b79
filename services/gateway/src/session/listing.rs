//! Pages of a tenant's sessions. A page's token is the last id that it covers.

use std::sync::Arc;

use hearth_proto::v1;
use prost::Message;

use super::{Sessions, summarize};
use crate::{auth::TenantName, blocking, error::Error, store::SessionKey};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
/// Sessions are listed with their settings, and gRPC clients accept 4 MiB.
const PAGE_BYTES: usize = 3 << 20;

impl Sessions {
    /// This gateway's page.
    pub async fn list(
        self: &Arc<Self>,
        tenant: TenantName,
        request: &v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse, Error> {
        let (this, size) = (Arc::clone(self), page_size(request));
        let cursor = SessionKey { tenant, session_id: request.page_token.clone() };
        let keys = blocking::run(move || Ok(this.store.sessions_after(&cursor, size + 1)?)).await?;
        let mut page = v1::ListSessionsResponse::default();
        if keys.len() > size {
            page.next_page_token = keys[size - 1].session_id.clone();
        }
        for key in keys.into_iter().take(size) {
            let summary = self.with_slot(key, |this, slot| {
                Ok(this.load(slot)?.map(|session| summarize(&session, slot)))
            });
            page.sessions.extend(summary.await?);
        }
        Ok(page)
    }
}

/// One page from each gateway's. It ends no later than any of them, since that one may have more.
pub fn merge_pages(
    pages: Vec<v1::ListSessionsResponse>,
    request: &v1::ListSessionsRequest,
) -> v1::ListSessionsResponse {
    let tokens = pages.iter().map(|page| &page.next_page_token).filter(|token| !token.is_empty());
    let mut end = tokens.min_by_key(|token| order(token)).cloned();
    let mut sessions: Vec<_> = pages.into_iter().flat_map(|page| page.sessions).collect();
    sessions
        .retain(|session| end.as_ref().is_none_or(|end| order(&session.session_id) <= order(end)));
    sessions.sort_by(|left, right| order(&left.session_id).cmp(&order(&right.session_id)));
    // One that is moving may be on two gateways.
    sessions.dedup_by(|left, right| left.session_id == right.session_id);
    let mut bytes = 0;
    let is_in_room = |session: &&v1::Session| {
        let before = bytes;
        bytes += session.encoded_len();
        before < PAGE_BYTES
    };
    let size = sessions.iter().take(page_size(request)).take_while(is_in_room).count();
    if sessions.len() > size {
        sessions.truncate(size);
        end = sessions.last().map(|last| last.session_id.clone());
    }
    v1::ListSessionsResponse { sessions, next_page_token: end.unwrap_or_default() }
}

/// Sorts session ids as the store's keys do.
fn order(session_id: &str) -> (usize, &str) {
    (session_id.len(), session_id)
}

fn page_size(request: &v1::ListSessionsRequest) -> usize {
    match request.page_size {
        0 => DEFAULT_PAGE_SIZE,
        size => MAX_PAGE_SIZE.min(size as usize),
    }
}
