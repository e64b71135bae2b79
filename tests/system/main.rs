//! Whole-system tests: the `hearth` binary as one process or many, through its public APIs.
//!
//! `server`, `cluster`, `etcd`, `grpc` and `http` drive it; every other module holds tests. This is a
//! test target of `services/cli`, which is how cargo hands it a freshly built binary.

#![cfg(test)]

mod access;
mod bench_pool;
mod caching;
mod cluster;
mod commands;
mod compaction;
mod completions;
mod doctor;
mod edits;
mod etcd;
mod failover;
mod faults;
mod grammars;
mod grpc;
mod hand_off;
mod http;
mod invariance;
mod limits;
mod membership;
mod operator;
mod outages;
mod overload;
mod processes;
mod replicas;
mod retention;
mod retirement;
mod server;
mod sessions;
mod sharing;
mod simulate_cluster;
mod simulate_pool;
mod soak;
mod telemetry;
mod tenants;
mod tls;
mod usage;
mod vllm;
