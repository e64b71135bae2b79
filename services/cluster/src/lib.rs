//! What every Hearth process needs.
