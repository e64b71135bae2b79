//! Placement by prefix affinity.
