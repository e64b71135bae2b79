//! The paged forward pass, batching and sampling.
