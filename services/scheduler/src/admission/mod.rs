//! Refuses a request that load would make late, before any work is spent on it.
//!
//! Only the part of a latency that other requests cause counts, so an idle cluster refuses nothing.
//! Priority is an earlier refusal: a tenant over its share, and a new session in a pool that
//! thrashes, stop adding to the queues while there is still room in them for the others.

mod shares;

use std::time::{Duration, Instant};

use self::shares::Shares;

const DEFAULT_TTFT: Duration = Duration::from_secs(30);
const DEFAULT_INTER_TOKEN: Duration = Duration::from_secs(1);
/// A default target knows nothing of the hardware, so it refuses nobody behind fewer requests.
const HANDFUL: u64 = 8;
/// A request may always lose this share of a target to others, however slow it is by itself.
const LEAST_SLACK: f64 = 0.5;
/// A tenant that uses an equal share leaves a fifth of its slack to those that use less.
const SHARE_WEIGHT: f64 = 0.25;
/// The tenant that is furthest over its share keeps this much of its slack.
const LEAST_TENANT_SLACK: f64 = 0.25;
/// A new session keeps this much of its slack while the pool thrashes.
const NEW_SESSION_SLACK: f64 = 0.5;
/// The pool thrashes if this share of the recent later turns found their prefix gone.
const THRASHING_LOSSES: f64 = 0.25;
/// About how many turns are recent.
const RECENT_TURNS: f64 = 32.0;
const RETRY_SECONDS: (f64, f64) = (0.25, 30.0);

/// The latencies that admitted requests should meet.
///
/// Without one, a lenient default holds: 30 s and 1 s, and only behind 8 or more requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Targets {
    /// The time to the first token.
    pub ttft: Option<Duration>,
    /// The time between two tokens.
    pub inter_token: Option<Duration>,
}

/// A refusal because of load.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "the cluster is overloaded: {latency} would be {predicted_seconds:.2} s, and this request is \
     allowed {allowed_seconds:.2} s; retry in {retry_after:.1?}"
)]
pub struct Overload {
    latency: &'static str,
    predicted_seconds: f64,
    allowed_seconds: f64,
    /// When the queues should have shrunk enough.
    pub retry_after: Duration,
}

/// A prediction, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    pub loaded: f64,
    /// The time that it would take with no other request there.
    pub alone: f64,
}

impl Latency {
    /// The most that it may be, for a request that keeps `priority` of the usual slack.
    fn allowed(self, target: Duration, priority: f64) -> f64 {
        let target = target.as_secs_f64();
        self.alone + (target - self.alone).max(LEAST_SLACK * target) * priority
    }
}

/// A request, and what its best placement predicts.
#[derive(Clone, Copy, Debug)]
pub struct Applicant<'a> {
    pub tenant: &'a str,
    pub continuing: bool,
    /// False for a reply that has begun, and for a prediction that rests on no measurement.
    pub refusable: bool,
    pub ttft: Latency,
    pub inter_token: Latency,
    /// The number of requests on the busier of its workers.
    pub requests_ahead: u64,
    pub lacks_room: bool,
    /// Whether most of its prompt must be computed.
    pub lost_its_prefix: bool,
    pub work_seconds: f64,
}

#[derive(Default)]
pub struct Admission {
    targets: Targets,
    shares: Shares,
    /// The share of recent later turns that lost their prefix.
    losses: f64,
}

impl Admission {
    pub fn new(targets: Targets) -> Self {
        Self { targets, ..Self::default() }
    }

    /// Whether a reply at this pace would miss its target.
    pub fn is_crowded(&self, inter_token: Latency) -> bool {
        let target = self.targets.inter_token.unwrap_or(DEFAULT_INTER_TOKEN);
        inter_token.loaded > inter_token.allowed(target, 1.0)
    }

    pub fn admit(&mut self, applicant: &Applicant, now: Instant) -> Result<(), Overload> {
        let used_shares = self.shares.ask(applicant.tenant, now);
        let mut priority = (1.0 + used_shares * SHARE_WEIGHT).recip().max(LEAST_TENANT_SLACK);
        if !applicant.continuing && (applicant.lacks_room || self.losses > THRASHING_LOSSES) {
            priority *= NEW_SESSION_SLACK;
        }
        if applicant.refusable && applicant.requests_ahead > 0 {
            self.check(applicant, priority)?;
        }
        self.shares.charge(applicant.tenant, applicant.work_seconds);
        if applicant.continuing {
            self.losses += (f64::from(applicant.lost_its_prefix) - self.losses) / RECENT_TURNS;
        }
        Ok(())
    }

    fn check(&self, applicant: &Applicant, priority: f64) -> Result<(), Overload> {
        let Targets { ttft, inter_token } = self.targets;
        let checks = [
            ("the time to the first token", applicant.ttft, ttft, DEFAULT_TTFT),
            ("the time between tokens", applicant.inter_token, inter_token, DEFAULT_INTER_TOKEN),
        ];
        for (latency, prediction, target, default) in checks {
            let default = (applicant.requests_ahead >= HANDFUL).then_some(default);
            let Some(target) = target.or(default) else { continue };
            let allowed_seconds = prediction.allowed(target, priority);
            let excess = prediction.loaded - allowed_seconds;
            if excess > 0.0 {
                let (soonest, latest) = RETRY_SECONDS;
                let retry_after = Duration::from_secs_f64(excess.clamp(soonest, latest));
                let predicted_seconds = prediction.loaded;
                return Err(Overload { latency, predicted_seconds, allowed_seconds, retry_after });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
