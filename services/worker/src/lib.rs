//! The prefill and decode services.
