//! Finds which stretches of a prompt's tokens survive, and where they then stand, once some of its
//! messages are shortened. A cache edit moves the KV of those stretches.

use std::ops::Range;

use hearth_kvstore::Stretch;

use crate::{Prompt, Token};

/// Fewer are quicker to compute with their neighbours, and may be alike by chance.
const LEAST_TOKENS: usize = 32;

impl Prompt {
    /// The stretches that this prompt has from `earlier` and its `reply`, after their common start.
    ///
    /// Each part is compared with its namesake from both ends, so text is never taken from a deleted
    /// copy of it.
    pub fn kept_from(&self, earlier: &Prompt, reply: &[Token]) -> Vec<Stretch> {
        let (old, new) = ([&earlier.tokens, reply].concat(), &self.tokens);
        let mut stretches = vec![Stretch { from: 0, to: 0, tokens: 0 }];
        let mut keep = |from, to, tokens| match stretches.last_mut() {
            Some(last) if (last.from + last.tokens, last.end()) == (from, to) => {
                last.tokens += tokens
            }
            _ => stretches.push(Stretch { from, to, tokens }),
        };
        let (mut from, mut to) = (0, 0);
        let pairs = earlier.spans.iter().zip(&self.spans);
        for (before, after) in pairs.take_while(|(before, after)| before.place == after.place) {
            let (head, tail) = alike_ends(&old, from..before.end, new, to..after.end);
            keep(from, to, head);
            from = before.end;
            to = after.end;
            keep(from - tail, to - tail, tail);
        }
        keep(from, to, alike_ends(&old, from..old.len(), new, to..new.len()).0);
        stretches.into_iter().skip(1).filter(|stretch| stretch.tokens >= LEAST_TOKENS).collect()
    }
}

/// How many tokens two parts share at their starts, and how many others at their ends.
fn alike_ends(old: &[Token], was: Range<usize>, new: &[Token], is: Range<usize>) -> (usize, usize) {
    let (old, new) = (&old[was], &new[is]);
    let head = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let from_the_ends = old[head..].iter().rev().zip(new[head..].iter().rev());
    (head, from_the_ends.take_while(|(old, new)| old == new).count())
}
