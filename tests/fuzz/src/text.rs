//! Mutants of text, word by word, so that tags, keys and numbers move whole.

use rand::{Rng, rngs::StdRng};

use crate::{
    Input,
    bytes::{EDGES, span},
    pick,
};

/// What delimits or escapes in some format, changes length with its case, or steers a terminal.
#[rustfmt::skip]
const AWKWARD: &[&str] = &[
    "", " ", "\n", "\n\n", "\r\n", "\t", "\0", "\x7f", "\x1b[2J", "\u{85}", "\u{a0}", "\u{feff}",
    "\u{fdd0}", "\u{202e}", "é", "İ", "ß", "😀", "\"", "'", "\\", "\\ud800", "{", "}", "[", "]", "<",
    ">", "</", "/", ",", ":", ";", "=", "#", "-", ".", "null", "%s", "{{", "<|end|>",
];
const ODD_NUMBERS: [&str; 8] = [
    "-1",
    "-0",
    "0.5",
    "1e-300",
    "1e300",
    "1e999",
    "NaN",
    "340282366920938463463374607431768211456",
];

impl Input for String {
    fn mutate(&mut self, donor: &Self, random: &mut StdRng) {
        let (mut words, spare) = (split(self), split(donor));
        let mut chosen = span(words.len(), random);
        let new = match random.random_range(0..8) {
            0 => String::new(),
            1 => {
                chosen.end = words.len();
                String::new()
            }
            2 => {
                let piece = words[chosen.clone()].concat();
                let times = *pick(&[2, 2, 3, 200, 3000], random);
                piece.repeat(times.min((8 << 10) / piece.len().max(1)))
            }
            3 | 4 => spare[span(spare.len(), random)].concat(),
            5 => {
                let is_number = |word: &&str| word.starts_with(|it: char| it.is_ascii_digit());
                let next = words[chosen.start..].iter().position(is_number);
                chosen = next.map_or(chosen.clone(), |at| chosen.start + at..chosen.start + at + 1);
                match random.random() {
                    true => pick(&EDGES, random).to_string(),
                    false => pick(&ODD_NUMBERS, random).to_string(),
                }
            }
            _ => {
                chosen.end = chosen.end.min(chosen.start + random.random_range(0..2));
                pick(AWKWARD, random).to_string()
            }
        };
        words.splice(chosen, [new.as_str()]);
        *self = words.concat();
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.as_bytes().to_vec()
    }
}

/// Runs of digits, runs of letters, and each other character by itself.
fn split(mut text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(first) = text.chars().next() {
        let continues = |next: char| {
            (first.is_ascii_digit() && next.is_ascii_digit())
                || (first.is_ascii_alphabetic() && next.is_ascii_alphabetic())
        };
        let rest = text[first.len_utf8()..].trim_start_matches(continues);
        words.push(&text[..text.len() - rest.len()]);
        text = rest;
    }
    words
}
