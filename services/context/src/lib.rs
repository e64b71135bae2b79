//! Conversations, chat templates and tokens.
