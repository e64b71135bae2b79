//! Block keys and the tiered KV pool.
