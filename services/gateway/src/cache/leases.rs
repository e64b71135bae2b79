//! Works out how far into a prompt each TTL reaches, and splits the turn's written tokens by TTL.

use hearth_context::{Prompt, Renderer};
use hearth_proto::v1;

use super::{Breakpoint, CacheScope, Caching, Ttl};

/// Each is the length of a prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leases {
    hour_tokens: u32,
    five_minutes_tokens: u32,
}

impl Leases {
    pub fn asked(caching: &Caching, prompt: &Prompt, renderer: &Renderer) -> Self {
        let explicit = caching.breakpoints.iter();
        let ends = explicit.filter_map(|mark| Some((offset(mark, prompt, renderer)?, mark.ttl)));
        let ends = ends.chain(caching.automatic.map(|ttl| (prompt.tokens.len(), ttl)));
        let mut leases = Self::default();
        for (end, ttl) in ends.filter(|_| caching.scope != CacheScope::None) {
            leases.extend(ttl, end as u32);
        }
        leases
    }

    /// Splits the tokens that were computed by the longest lease that covers each.
    pub fn split_writes(self, usage: &mut v1::PromptUsage) {
        let hour_end = self.hour_tokens.min(usage.prompt_tokens).max(usage.cached_tokens);
        let five_minutes_end = self.five_minutes_tokens.min(usage.prompt_tokens).max(hour_end);
        usage.written_1h_tokens = hour_end - usage.cached_tokens;
        usage.written_5m_tokens = five_minutes_end - hour_end;
    }

    /// Takes over an earlier turn's leases as far as this turn has read its tokens.
    pub fn renew(&mut self, earlier: Self, read_tokens: u32) {
        for (ttl, tokens) in earlier.prefixes() {
            self.extend(ttl, tokens.min(read_tokens));
        }
    }

    /// The longest lease on the token at `offset`.
    pub fn covering(self, offset: u32) -> Option<Ttl> {
        self.prefixes().find(|&(_, tokens)| offset < tokens).map(|(ttl, _)| ttl)
    }

    /// The longest lease first.
    pub fn prefixes(self) -> impl Iterator<Item = (Ttl, u32)> {
        let all = [(Ttl::OneHour, self.hour_tokens), (Ttl::FiveMinutes, self.five_minutes_tokens)];
        all.into_iter().filter(|&(_, tokens)| tokens > 0)
    }

    fn extend(&mut self, ttl: Ttl, tokens: u32) {
        let end = match ttl {
            Ttl::OneHour => &mut self.hour_tokens,
            Ttl::FiveMinutes => &mut self.five_minutes_tokens,
        };
        *end = tokens.max(*end);
    }
}

/// Where a breakpoint is. Within a message it comes out late by what the template writes around the
/// blocks after it, which is a few tokens for each.
fn offset(mark: &Breakpoint, prompt: &Prompt, renderer: &Renderer) -> Option<usize> {
    let end = prompt.end_of(mark.after)?;
    let mut bytes = 0;
    let later_tokens = prompt.tokens[..end].iter().rev().take_while(|&&token| {
        bytes += renderer.token_bytes(token).len().max(1);
        bytes <= mark.before_bytes
    });
    Some(end - later_tokens.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASES: Leases = Leases { hour_tokens: 40, five_minutes_tokens: 90 };

    #[test]
    fn reads_writes_and_plain_tokens_add_up_to_the_prompt() {
        for (cached_tokens, split) in [(0, [40, 50, 10]), (60, [0, 30, 10]), (95, [0, 0, 5])] {
            let mut usage =
                v1::PromptUsage { prompt_tokens: 100, cached_tokens, ..Default::default() };
            LEASES.split_writes(&mut usage);
            let v1::PromptUsage { written_1h_tokens, written_5m_tokens, .. } = usage;
            assert_eq!([written_1h_tokens, written_5m_tokens, usage.plain_tokens()], split);
        }
    }

    #[test]
    fn a_hit_renews_only_what_it_read() {
        let mut leases = Leases::default();
        leases.renew(LEASES, 60);
        let ttls = [39, 40, 60].map(|offset| leases.covering(offset));
        assert_eq!(ttls, [Some(Ttl::OneHour), Some(Ttl::FiveMinutes), None]);
    }
}
