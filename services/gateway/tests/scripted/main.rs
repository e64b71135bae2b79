//! A real gateway over workers that the test plays, event by event. This reaches the orders of
//! events and the failures that a real worker gives only by chance.

#![cfg(test)]

mod breaks;
mod campaign;
mod compaction;
mod failover;
mod formats;
mod fuzz;
mod http;
mod lifetime;
mod limits;
mod memory;
mod messages;
mod mixed;
mod rig;
#[path = "../../../../tests/seeds.rs"]
mod seeds;
mod sessions;
mod topology;
mod worker;
