//! Prompts and replies, on small vocabularies whose tokens collide and split characters.

mod calls;
mod compaction;
mod faults;
mod formats;
mod fuzz;
mod grammar;
mod model;
mod render;
mod reply;
mod shapes;
mod templates;
mod topology;
mod turns;

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}
