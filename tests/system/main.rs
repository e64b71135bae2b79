//! Whole-system tests: the `hearth` binary as a process, on a real model, through its public APIs.
//!
//! `server`, `grpc` and `http` drive it; every other module holds tests. This is a test target of
//! `services/cli`, which is how cargo hands it a freshly built binary.

#![cfg(test)]

mod commands;
mod completions;
mod faults;
mod grpc;
mod http;
mod invariance;
mod server;
mod sessions;
mod tenants;
