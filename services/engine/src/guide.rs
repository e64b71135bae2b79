//! Holds a reply to a grammar.
//!
//! Its state follows from the reply's tokens alone, so any worker can take a reply over. The model's
//! own choice is tried first, since checking one token costs far less than masking them all, and a
//! capable model is nearly always right. Only a refused choice is drawn again, from the tokens that
//! are allowed. Without top-k or top-p, that is the same distribution as masking first.

use hearth_kvstore::Token;
use llguidance::Matcher;
use parking_lot::{Mutex, MutexGuard};

use crate::sampler::Sampling;

/// Where a reply stands in its grammar.
///
/// The lock is never contended. It lets a step's draws be made on several threads.
pub struct Guide(Box<Mutex<Matcher>>);

impl Guide {
    /// Goes on from where `matcher` is.
    pub fn new(matcher: Matcher) -> Self {
        Self(Box::new(Mutex::new(matcher)))
    }

    pub(crate) fn matcher(&self) -> MutexGuard<'_, Matcher> {
        self.0.lock()
    }

    /// Chooses the token at `position`. If the grammar has failed, [`Self::accept`] will say so.
    pub(crate) fn pick(&self, sampling: &Sampling, logits: &[f32], position: usize) -> Token {
        let mut matcher = self.matcher();
        let free = sampling.pick(logits, position);
        if valid_prefix(&mut matcher, &[free]) == 1 {
            return free;
        }
        let Ok(allowed) = matcher.compute_mask_or_eos() else { return free };
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        allowed.iter_set_entries(|token| {
            if let Some(&logit) = logits.get(token) {
                masked[token] = logit;
            }
        });
        // The second draw must be independent of the first.
        Sampling { seed: !sampling.seed, ..*sampling }.pick(&masked, position)
    }

    /// Moves past the reply's next token.
    pub fn accept(&self, token: Token, is_stop: bool) -> Result<(), String> {
        let mut matcher = self.matcher();
        // A matcher at the end of its grammar takes nothing, not even a stop token.
        if is_stop && matcher.is_stopped() && !matcher.is_error() {
            return Ok(());
        }
        // The later lines of a message may quote the reply.
        let first_line = |message: String| message.lines().next().unwrap_or_default().to_owned();
        matcher.consume_token(token).map_err(|error| first_line(error.to_string()))
    }
}

/// How many of `tokens` could come next.
pub fn valid_prefix(matcher: &mut Matcher, tokens: &[Token]) -> usize {
    // An output layer is often padded past the vocabulary, and such an id would break the matcher.
    let known = matcher.tok_env().map_or(0, |tokens| tokens.tok_trie().vocab_size());
    let known = tokens.iter().take_while(|&&token| (token as usize) < known).count();
    matcher.validate_tokens(&tokens[..known]).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use llguidance::{ParserFactory, api::TopLevelGrammar, toktrie::ApproximateTokEnv};

    use super::*;

    #[test]
    fn draws_follow_the_model_among_the_allowed_tokens() {
        const DRAWS: usize = 4000;
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        let guide =
            Guide::new(Matcher::new(factory.create_parser(TopLevelGrammar::from_regex("[ab]"))));
        // The last id is padding, past the vocabulary.
        let mut logits = vec![f32::NEG_INFINITY; 300];
        for (token, share) in
            [(b'a'.into(), 0.1), (b'b'.into(), 0.3), (b'c'.into(), 0.4), (299, 0.2)]
        {
            logits[token] = f32::ln(share);
        }
        let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        let mut counts = [0_usize; 300];
        (0..DRAWS)
            .for_each(|position| counts[guide.pick(&sampling, &logits, position) as usize] += 1);
        let (a, b) = (counts[usize::from(b'a')], counts[usize::from(b'b')]);
        assert!(a + b == DRAWS && a.abs_diff(DRAWS / 4) < 100, "{a} and {b}");
        assert!(guide.accept(b'c'.into(), false).is_err());
    }
}
