//! Seeded mutation fuzzing. A test gives valid samples and a reader, and the reader gets their mutants.
//!
//! Nothing measures coverage. In its place, a mutant breeds if it is accepted, or refused in new
//! words. `FUZZ_SCALE` multiplies the number of cases, and `FUZZ_SEED` picks other ones.

mod bytes;
mod json;
mod memory;
mod protobuf;
mod text;

use std::{
    collections::{BTreeMap, HashSet},
    env,
    fmt::Display,
    panic::{self, AssertUnwindSafe},
    thread,
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

pub use self::protobuf::Protobuf;

/// Room for a tree with a node for every byte or two, and for copies of it.
const MEMORY_PER_INPUT_BYTE: usize = 512;
/// A refusal may quote its input, but not at any length.
const LONGEST_REFUSAL_BYTES: usize = 2560;
const LARGEST_PARENT_BYTES: usize = 8 << 10;
const MOST_PARENTS: usize = 512;

/// What a parser reads.
pub trait Input: Clone {
    /// Makes one change, perhaps with a piece of `donor`.
    fn mutate(&mut self, donor: &Self, random: &mut StdRng);

    /// As the parser gets it.
    fn to_bytes(&self) -> Vec<u8>;
}

/// One run.
pub struct Fuzz {
    cases: u64,
    base_memory_bytes: usize,
}

impl Fuzz {
    /// With as many cases as `make test` has time for.
    pub fn new(cases: u64) -> Self {
        Self { cases: cases * setting("FUZZ_SCALE"), base_memory_bytes: 256 << 10 }
    }

    /// For a reader that needs this much memory, whatever its input.
    pub fn with_memory(self, base_memory_bytes: usize) -> Self {
        Self { base_memory_bytes, ..self }
    }

    /// `read` asserts what must hold of an input that it accepts, and returns its refusal of any other.
    ///
    /// # Panics
    ///
    /// If `read` refuses a sample, panics, gives no cause or a huge one, or allocates out of proportion
    /// on this thread. Each kind of failure is shown once, with its shortest input.
    pub fn run<I: Input, Refusal: Display>(
        self,
        samples: &[I],
        mut read: impl FnMut(&I) -> Result<(), Refusal>,
    ) {
        let mut read = |input: &I| read(input).map_err(|refusal| format!("{refusal:#}"));
        for sample in samples {
            assert_eq!(read(sample), Ok(()), "the sample {}", show(&sample.to_bytes()));
        }

        let mut random = StdRng::seed_from_u64(setting("FUZZ_SEED"));
        let (mut parents, mut accepted) = (samples.to_vec(), 0);
        let (mut refusals, mut failures) = (HashSet::new(), BTreeMap::new());
        for _ in 0..self.cases {
            let mutant = breed(samples, &parents, &mut random);
            let bytes = mutant.to_bytes();
            let may_breed = bytes.len() <= LARGEST_PARENT_BYTES;
            let is_fit = match self.judge(bytes.len(), || read(&mutant)) {
                Ok(Ok(())) => {
                    accepted += 1;
                    true
                }
                Ok(Err(refusal)) => refusals.insert(gist(&refusal)),
                Err(failure) => {
                    let found = (bytes.len(), failure.clone(), bytes);
                    let shortest = failures.entry(gist(&failure)).or_insert_with(|| found.clone());
                    *shortest = found.min(shortest.clone());
                    false
                }
            };
            if is_fit && may_breed {
                if parents.len() == MOST_PARENTS {
                    parents.swap_remove(random.random_range(0..MOST_PARENTS));
                }
                parents.push(mutant);
            }
        }

        let test = thread::current().name().unwrap_or_default().to_owned();
        let (cases, kinds) = (self.cases, refusals.len());
        println!("{test}: {cases} cases, {accepted} accepted, {kinds} wordings of refusal");
        let describe = |(_, failure, input): &(_, String, Vec<u8>)| {
            format!("\n{failure:.500}\n  for {}", show(input))
        };
        assert!(failures.is_empty(), "{}", failures.values().map(describe).collect::<String>());
        assert!(accepted > cases / 50, "too few mutants get past the first checks");
    }

    /// What `read` said, or how it failed.
    fn judge(
        &self,
        input_bytes: usize,
        read: impl FnOnce() -> Result<(), String>,
    ) -> Result<Result<(), String>, String> {
        let (outcome, peak_bytes) = memory::peak_of(|| panic::catch_unwind(AssertUnwindSafe(read)));
        let verdict = outcome.map_err(|payload| match payload.downcast::<String>() {
            Ok(message) => *message,
            Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
        })?;
        if peak_bytes > self.base_memory_bytes + MEMORY_PER_INPUT_BYTE * input_bytes {
            return Err(format!("{input_bytes} bytes of input took {peak_bytes} of memory"));
        }
        match verdict {
            Err(cause) if !(1..=LONGEST_REFUSAL_BYTES).contains(&cause.trim().len()) => {
                Err(format!("a refusal of {} bytes: {cause}", cause.len()))
            }
            verdict => Ok(verdict),
        }
    }
}

/// Half of all mutants are a few changes from a sample, so that the run does not drift away.
fn breed<I: Input>(samples: &[I], parents: &[I], random: &mut StdRng) -> I {
    let stock = if random.random() { samples } else { parents };
    let mut mutant = pick(stock, random).clone();
    for _ in 0..*pick(&[1, 1, 1, 2, 2, 4], random) {
        mutant.mutate(pick(samples, random), random);
    }
    mutant
}

fn pick<'a, T>(items: &'a [T], random: &mut StdRng) -> &'a T {
    items.choose(random).expect("there is something to pick")
}

fn setting(name: &str) -> u64 {
    env::var(name).map_or(1, |text| text.parse().expect("the setting is a whole number"))
}

/// The first words of a message, without the numbers and quotations that vary with the input.
fn gist(message: &str) -> String {
    let words = message.split(' ').filter(|word| word.chars().all(|it| it.is_ascii_lowercase()));
    words.take(8).collect::<Vec<_>>().join(" ")
}

fn show(input: &[u8]) -> String {
    match str::from_utf8(input) {
        Ok(text) => format!("{:.4000}", format!("{text:?}")),
        Err(_) => format!("b\"{:.4000}\"", input.escape_ascii().to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(read: fn(&String) -> Result<(), String>) -> String {
        let run = || Fuzz { cases: 2000, base_memory_bytes: 0 }.run(&["size=12".to_owned()], read);
        *panic::catch_unwind(run).unwrap_err().downcast().unwrap()
    }

    fn size(text: &str) -> Result<u32, String> {
        text.trim_start_matches("size=").parse().map_err(|_| "it is no size".to_owned())
    }

    #[test]
    fn each_kind_of_planted_fault_is_found() {
        let divides = failure(|text| size(text).map(|size| _ = std::hint::black_box(100 / size)));
        assert!(divides.contains("divide by zero"), "{divides}");
        let trusts = failure(|text| size(text).map(|size| drop(vec![0_u8; size as usize >> 4])));
        assert!(trusts.contains("of memory"), "{trusts}");
        let is_mute = failure(|text| size(text).map(drop).map_err(|_| String::new()));
        assert!(is_mute.contains("a refusal of 0 bytes"), "{is_mute}");
    }
}
