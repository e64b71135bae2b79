//! The tools of recent sessions, parsed. Parsing many would be most of what a turn costs.
//!
//! A list is found by its stored text, so none is stale, and a tenant's sessions share one.

use std::sync::Arc;

use hearth_context::Tool;

use crate::{
    auth::TenantName,
    cache::{Key, Shelf},
    error::Error,
    store::{Offer, Store, Stored, from_json},
};

const OFFERS_BYTES: usize = 32 << 20;
/// How much larger a parsed list is than its text.
const GROWTH: usize = 6;

pub struct Offers(Shelf<Offered>);

/// An [`Offer`] whose clones share their tools.
#[derive(Clone, Default)]
pub struct Offered {
    pub tools: Arc<[Tool]>,
    pub removed: Vec<String>,
}

impl From<Offer> for Offered {
    fn from(Offer { tools, removed }: Offer) -> Self {
        Self { tools: tools.into(), removed }
    }
}

impl Offers {
    pub fn new() -> Self {
        Self(Shelf::new(OFFERS_BYTES))
    }

    /// It blocks.
    pub fn current(&self, store: &Store, session: &Stored) -> Result<Offered, Error> {
        let Some(text) = store.offer_json(session)? else { return Ok(Offered::default()) };
        let key = Key::root(&session.key.tenant).then_text(&text);
        if let Some(offered) = self.0.get(key) {
            return Ok(offered);
        }
        let offered = Offered::from(from_json::<Offer>(&text)?);
        self.0.put(key, offered.clone(), GROWTH * text.len());
        Ok(offered)
    }

    pub fn forget(&self, tenant: &TenantName) {
        self.0.retain(Key::root(tenant), |_, _| false);
    }
}
