//! Recent responses, for `previous_response_id` and `item_reference`. They are in this gateway's memory only.
//!
//! Each holds what it added to its conversation, so a chain costs its length once. A chain that has
//! lost a link is not found, rather than shortened.

use std::sync::Arc;

use hearth_cluster::Purges;
use hearth_context::{Message, Part, Role};
use hearth_kvstore::Owner;

use crate::{
    auth::TenantName,
    cache::{Key, Shelf},
    http::openai::tools::Declared,
    store::to_json,
    turn::{Outcome, ResponseId, limits},
};

/// For the exchanges, and again for the items.
const CAPACITY_BYTES: usize = 64 << 20;
/// How much larger parsed arguments are than their text.
const ARGUMENTS_GROWTH: usize = 6;

pub struct Store {
    exchanges: Shelf<(Arc<Exchange>, Owner)>,
    /// Apart, since a client that refers to items sends a whole conversation as each exchange.
    items: Shelf<(Items, Owner)>,
    purges: Purges,
}

/// Each output item's id and JSON, as its client got it.
pub type Items = Vec<(String, String)>;

/// A request's own input, and then its reply.
pub struct Exchange {
    pub previous: Option<ResponseId>,
    pub messages: Vec<Message>,
    /// The `additional_tools` of the whole conversation.
    pub tools: Vec<Declared>,
}

/// One tenant's responses.
#[derive(Clone)]
pub struct Stored {
    pub store: Arc<Store>,
    pub tenant: TenantName,
}

impl Exchange {
    pub fn with_reply(mut self, outcome: &Outcome) -> Self {
        let reply = || Message::with_parts(Role::Assistant, outcome.message.parts.clone());
        self.messages.extend((outcome.output_tokens > 0).then(reply));
        self
    }
}

impl Store {
    pub fn new(purges: Purges) -> Self {
        Self { exchanges: Shelf::new(CAPACITY_BYTES), items: Shelf::new(CAPACITY_BYTES), purges }
    }

    pub fn forget_purged(&self, tenant: &TenantName) {
        self.exchanges.retain(Key::root(tenant), |_, (_, owner)| !self.purges.covers(owner));
        self.items.retain(Key::root(tenant), |_, (_, owner)| !self.purges.covers(owner));
    }

    pub fn keep(
        &self,
        tenant: &TenantName,
        owner: Owner,
        id: ResponseId,
        exchange: Exchange,
        items: Items,
    ) {
        let parts = exchange.messages.iter().flat_map(|message| &message.parts);
        let bytes = exchange.messages.capacity() * size_of::<Message>()
            + parts.map(part_bytes).sum::<usize>()
            + ARGUMENTS_GROWTH * to_json(&exchange.tools).len();
        self.exchanges.put(key(tenant, id), (Arc::new(exchange), owner), bytes);
        let bytes = items.iter().map(|item| size_of_val(item) + item.0.len() + item.1.len()).sum();
        self.items.put(key(tenant, id), (items, owner), bytes);
        // Afterwards, so that a purge which comes meanwhile finds it.
        if self.purges.covers(&owner) {
            self.exchanges.remove(key(tenant, id));
            self.items.remove(key(tenant, id));
        }
    }
}

impl Stored {
    /// The conversation up to the end of response `id`.
    pub fn history(&self, id: ResponseId) -> Option<Vec<Message>> {
        let (mut chain, mut next) = (Vec::new(), Some(id));
        while let Some(id) = next {
            let exchange = self.exchange(id)?;
            next = exchange.previous;
            chain.push(exchange);
        }
        Some(chain.iter().rev().flat_map(|exchange| &exchange.messages).cloned().collect())
    }

    pub fn tools(&self, id: ResponseId) -> Option<Vec<Declared>> {
        Some(self.exchange(id)?.tools.clone())
    }

    /// The JSON of an output item, whose id starts with a prefix and its response's digits.
    pub fn item(&self, id: &str) -> Option<String> {
        let (_prefix, rest) = id.split_once('_')?;
        let response = ResponseId::parse(rest.get(..ResponseId::DIGITS)?);
        self.store.items.read(key(&self.tenant, response), |(items, _)| {
            items.iter().find(|(own, _)| own == id).map(|(_, json)| json.clone())
        })?
    }

    fn exchange(&self, id: ResponseId) -> Option<Arc<Exchange>> {
        Some(self.store.exchanges.get(key(&self.tenant, id))?.0)
    }
}

fn key(tenant: &TenantName, id: ResponseId) -> Key {
    Key::root(tenant).then(id.into())
}

fn part_bytes(part: &Part) -> usize {
    let held = match part {
        Part::Text(text) | Part::Thinking(text) => text.len(),
        Part::Result(result) => result.call_id.len() + result.text.len(),
        Part::Call(call) => {
            let arguments = limits::measure(&call.arguments, limits::MAX_DEPTH).unwrap_or(0);
            call.id.len() + call.name.len() + ARGUMENTS_GROWTH * arguments
        }
    };
    size_of::<Part>() + held
}
