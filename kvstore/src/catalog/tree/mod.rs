//! Blocks by id, linked to their parents, and in eviction order. It holds no tokens, so a block
//! costs under 100 bytes.
//!
//! A parent that is not here keeps a node with no value for as long as it has children. The links
//! form no cycle, whatever parents clients claim, so every chain has an end to evict.

mod claims;
mod leases;
mod owners;
mod prefetch;
mod ranking;

use std::{iter, ops::Range, time::Duration};

use claims::Claim;
use leases::Leases;

use super::{
    accounts::{Accounts, Footprint},
    departures::Departures,
    order::{Order, Standing},
    table::Table,
};
use crate::{
    BlockId, Departure, Owner,
    retention::{Retention, Slot},
    slab::{Handle, Slab},
};

/// A block that fills a gap deeper than this is not linked to its parent, as ruling out a cycle
/// would take too long. The parent then counts as the end of a chain.
const MOST_ANCESTORS_CHECKED: usize = 4096;
/// Leaves room before it for the dates that claims are ranked by.
const FIRST_USE: u64 = 1 << 58;
const PRESENT: &str = "a handle is used only while its block is here";

struct Node<V> {
    id: BlockId,
    used_at: u64,
    parent: Option<Handle>,
    children: u32,
    account: Handle,
    standing: Standing,
    covered: bool,
    claim: Option<Slot>,
    is_contested: bool,
    value: Option<V>,
}

pub(crate) struct Tree<V> {
    nodes: Slab<Node<V>>,
    table: Table,
    /// The blocks that are not in `claimed`, by their last use.
    order: Order,
    /// Ends of chains, by the worth of the turns that claim them.
    claimed: Order,
    retention: Retention,
    /// Each node's claim, indexed by the node's slot.
    claims: Vec<Claim>,
    leases: Leases,
    pub accounts: Accounts,
    pub departures: Departures,
    len: usize,
    /// Counts nanoseconds, and one more for each use.
    clock: u64,
}

impl<V: Footprint> Tree<V> {
    pub fn new() -> Self {
        Self {
            nodes: Slab::default(),
            table: Table::new(),
            order: Order::default(),
            claimed: Order::default(),
            retention: Retention::new(),
            claims: Vec::new(),
            leases: Leases::default(),
            accounts: Accounts::default(),
            departures: Departures::default(),
            len: 0,
            clock: FIRST_USE,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn find(&self, id: &BlockId) -> Option<Handle> {
        self.node_of(id).filter(|&handle| self.nodes[handle].value.is_some())
    }

    pub fn get(&self, id: &BlockId) -> Option<&V> {
        self.nodes[self.node_of(id)?].value.as_ref()
    }

    /// Brings the nodes of `ids` into the CPU's cache, with many misses in flight at once.
    pub fn prefetch(&self, ids: &[BlockId]) {
        let guesses: Vec<_> = ids.iter().filter_map(|id| self.table.guess(id)).collect();
        for node in guesses.into_iter().map(|handle| &self.nodes[handle]) {
            std::hint::black_box((node.id, node.value.is_some()));
        }
    }

    pub fn id(&self, handle: Handle) -> BlockId {
        self.nodes[handle].id
    }

    pub fn value(&self, handle: Handle) -> &V {
        self.nodes[handle].value.as_ref().expect(PRESENT)
    }

    pub fn value_mut(&mut self, handle: Handle) -> &mut V {
        self.nodes[handle].value.as_mut().expect(PRESENT)
    }

    pub fn used_at(&self, handle: Handle) -> u64 {
        self.nodes[handle].used_at
    }

    /// The parent, which need not be here itself.
    pub fn parent(&self, handle: Handle) -> Option<BlockId> {
        self.nodes[handle].parent.map(|parent| self.id(parent))
    }

    pub fn parent_handle(&self, handle: Handle) -> Option<Handle> {
        self.nodes[handle].parent
    }

    pub fn has_children(&self, handle: Handle) -> bool {
        self.nodes[handle].children > 0
    }

    /// How many blocks here have this parent, which need not be here itself.
    pub fn children(&self, id: &BlockId) -> u32 {
        self.node_of(id).map_or(0, |handle| self.nodes[handle].children)
    }

    /// Adds a block that is not here yet, as just used.
    pub fn insert(
        &mut self,
        id: BlockId,
        parent: Option<BlockId>,
        owner: Owner,
        value: V,
        standing: Standing,
    ) -> Handle {
        let handle = self.node_or_gap(id);
        let parent = parent.filter(|parent| *parent != id && !self.may_descend(parent, handle));
        let parent = parent.map(|parent| self.node_or_gap(parent));
        self.clock += 1;
        self.len += 1;
        let node = &mut self.nodes[handle];
        debug_assert!(node.value.is_none());
        node.used_at = self.clock;
        node.parent = parent;
        node.standing = standing;
        node.account = self.accounts.charge(owner, value.bytes());
        node.covered = false;
        node.value = Some(value);
        self.meet_leases(handle);
        self.claim_arrival(handle);
        self.rerank(handle);
        if let Some(parent) = parent {
            self.nodes[parent].children += 1;
            self.rerank(parent);
        }
        handle
    }

    /// With no reason, the block is not counted as having left.
    pub fn remove(&mut self, handle: Handle, why: Option<Departure>) -> V {
        self.pass_lease(handle);
        let value = self.nodes[handle].value.take().expect(PRESENT);
        self.accounts.refund(self.nodes[handle].account, value.bytes());
        why.into_iter().for_each(|why| self.note_departure(handle, why, value.bytes()));
        self.len -= 1;
        self.rerank(handle);
        self.bequeath(handle);
        if let Some(parent) = self.nodes[handle].parent.take() {
            self.nodes[parent].children -= 1;
            self.rerank(parent);
            self.prune(parent);
        }
        self.prune(handle);
        value
    }

    pub fn set_standing(&mut self, handle: Handle, standing: Standing) {
        self.nodes[handle].standing = standing;
        self.rerank(handle);
    }

    /// Notes whether a longer sibling holds everything that this block does.
    pub fn set_covered(&mut self, handle: Handle, covered: bool) {
        self.nodes[handle].covered = covered;
        self.rerank(handle);
    }

    /// Counts a block as just used. An inner block keeps its rank until something else changes it:
    /// most uses are of inner blocks, and their order seldom matters.
    pub fn touch(&mut self, handle: Handle) {
        self.clock += 1;
        self.nodes[handle].used_at = self.clock;
        if self.nodes[handle].children == 0 {
            self.rerank(handle);
        }
    }

    /// Counts a block and its ancestors as just used.
    pub fn touch_chain(&mut self, end: Handle) {
        self.touch(end);
        let mut next = self.nodes[end].parent;
        while let Some(handle) = next {
            let node = &mut self.nodes[handle];
            (node.used_at, next) = (self.clock, node.parent);
        }
    }

    /// Sets the time of last use: to 0, or to what [`used_at`](Self::used_at) gave in an earlier run.
    pub fn date(&mut self, handle: Handle, used_at: u64) {
        self.nodes[handle].used_at = used_at;
        self.clock = self.clock.max(used_at);
        self.rerank(handle);
    }

    /// Bounds the ranges of [`scan`](Self::scan).
    pub fn places(&self) -> usize {
        self.nodes.places().len()
    }

    /// A slice of the blocks. A block keeps its place for as long as it is here.
    pub fn scan(&self, places: Range<usize>) -> impl Iterator<Item = (BlockId, &V)> {
        let nodes =
            (places.start..places.end.min(self.places())).map(|at| &self.nodes.places()[at]);
        nodes.filter_map(|node| Some((node.id, node.value.as_ref()?)))
    }

    fn note_departure(&mut self, handle: Handle, why: Departure, bytes: u64) {
        let node = &self.nodes[handle];
        let why = match why {
            Departure::Evicted if node.covered => Departure::Superseded,
            Departure::Evicted if node.standing == Standing::Unsaved => Departure::Unsaved,
            why => why,
        };
        // A block that counts as never used was only passing through.
        let age = if node.used_at == 0 { 0 } else { self.clock - node.used_at };
        self.departures.note(&node.id, why, bytes, Duration::from_nanos(age));
    }

    fn node_of(&self, id: &BlockId) -> Option<Handle> {
        self.table.find(id, |handle| &self.nodes[handle].id)
    }

    fn node_or_gap(&mut self, id: BlockId) -> Handle {
        self.node_of(&id).unwrap_or_else(|| {
            let handle = self.nodes.insert(Node {
                id,
                used_at: 0,
                parent: None,
                children: 0,
                account: Handle::MIN,
                standing: Standing::Held,
                covered: false,
                claim: None,
                is_contested: false,
                value: None,
            });
            self.table.insert(handle, |handle| &self.nodes[handle].id);
            handle
        })
    }

    fn prune(&mut self, handle: Handle) {
        let node = &self.nodes[handle];
        if node.value.is_none() && node.children == 0 {
            self.table.remove(&node.id, handle);
            self.nodes.vacate(handle);
        }
    }

    fn may_descend(&self, id: &BlockId, ancestor: Handle) -> bool {
        self.nodes[ancestor].children > 0
            && iter::successors(self.node_of(id), |&handle| self.nodes[handle].parent)
                .enumerate()
                .any(|(steps, handle)| handle == ancestor || steps == MOST_ANCESTORS_CHECKED)
    }
}
