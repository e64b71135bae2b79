//! Tells a hung engine from a slow one, by its load alone.
//!
//! An engine is hung if it has requests and computes no token for far longer than any of them should
//! take. Time is counted in looks, so a process that was frozen does not accuse itself when it wakes.

use std::time::Duration;

use super::Load;

const LOOKS_IN_PATIENCE: u32 = 20;
/// Predictions may be this far out, and a first step may have to read weights or compile kernels.
const MARGIN: f64 = 10.0;

struct Stall {
    patience: Duration,
    computed_tokens: u64,
    silence: Duration,
}

/// Returns, with the cause, once the engine has been silent for `patience` more than its work explains.
pub async fn until_hung(patience: Duration, load: impl Fn() -> Load) -> String {
    let mut stall = Stall { patience, computed_tokens: 0, silence: Duration::ZERO };
    let interval = patience / LOOKS_IN_PATIENCE;
    while !stall.is_hung(&load(), interval) {
        tokio::time::sleep(interval).await;
    }
    format!("it has requests, and has computed no token for {:.0?}", stall.silence)
}

impl Stall {
    fn is_hung(&mut self, load: &Load, elapsed: Duration) -> bool {
        let has_work = load.prefills + load.decodes > 0;
        if !has_work || load.computed_tokens != self.computed_tokens {
            (self.computed_tokens, self.silence) = (load.computed_tokens, Duration::ZERO);
            return false;
        }
        self.silence = self.silence.saturating_add(elapsed);
        let warming_up = if load.computed_tokens == 0 { MARGIN } else { 1.0 };
        let allowed = warming_up * self.patience.as_secs_f64() + MARGIN * load.longest_wait_seconds;
        self.silence.as_secs_f64() > allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds of these loads it is taken for hung, with a patience of a minute.
    fn verdict(load: impl Fn(u64) -> Load) -> Option<u64> {
        let patience = Duration::from_mins(1);
        let mut stall = Stall { patience, computed_tokens: 0, silence: Duration::ZERO };
        (0..10_000).find(|&second| stall.is_hung(&load(second), Duration::from_secs(1)))
    }

    #[test]
    fn only_an_engine_that_owes_a_token_for_too_long_is_hung() {
        let busy = Load { decodes: 1, computed_tokens: 1, ..Load::default() };
        assert_eq!(verdict(|_| busy), Some(61));
        assert_eq!(verdict(|_| Load { longest_wait_seconds: 30.0, ..busy }), Some(361));
        assert_eq!(verdict(|_| Load { computed_tokens: 0, ..busy }), Some(600));
        assert_eq!(verdict(|_| Load { decodes: 0, ..busy }), None);
        assert_eq!(verdict(|second| Load { computed_tokens: 1 + second / 59, ..busy }), None);
    }
}
