//! The cache contract, and the memory that keeps each turn a token extension of the last.
//!
//! `recall` turns a request into a prompt with what `memory` holds. A `visit` follows the turn: it
//! splits the usage by `leases`, has `divergence` and `inquiry` find the cause of a miss, and writes
//! the turn into the memory and into the `ledger` that `hearth explain` reads.
//!
//! All of this is a cache. Without it a prompt is rendered from its request alone, and costs a miss.

mod blocks;
mod cause;
mod contract;
mod divergence;
mod edits;
mod forgetting;
mod inquiry;
mod leases;
mod ledger;
mod memory;
mod recall;
mod setup;
mod shelf;
mod tokens;
mod visit;

pub use self::{
    blocks::BlockIds,
    contract::{
        Breakpoint, CacheScope, Caching, Diagnosis, MAX_BREAKPOINTS, ResponseId, SessionName, Ttl,
        ViewFacts,
    },
    inquiry::{Inquirer, Route},
    leases::Leases,
    ledger::{Ledger, Prices},
    memory::Memory,
    recall::{Earlier, Recall},
    shelf::{Key, Shelf},
    tokens::Tokens,
    visit::Visit,
};
