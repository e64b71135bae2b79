//! The pool through its public API, on real files.

#![allow(clippy::unwrap_used)]

mod by_id;
mod churn;
mod crash;
mod damage;
mod dram;
mod drives;
mod file_systems;
mod fixture;
mod formats;
mod full_disk;
mod keys;
mod lifecycle;
mod nvme;
mod properties;
mod sizes;
mod tenancy;
mod watch;
