//! How much of the cluster's time each tenant has had lately.
//!
//! Use fades by halves at fixed times, so that a request costs one look-up however many tenants
//! there are. A tenant counts while it asks, admitted or not.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const HALF_LIFE: Duration = Duration::from_secs(10);
/// A tenant that has not asked for this long no longer makes the others' shares smaller.
const ACTIVE_FOR: Duration = Duration::from_secs(30);
/// After this long without a request, no room is kept for a tenant.
const KNOWN_FOR: Duration = Duration::from_secs(600);
/// Tenants beyond these share one account.
const MOST_TENANTS: usize = 4096;

struct Account {
    seconds: f64,
    asked: Instant,
}

#[derive(Default)]
pub struct Shares {
    accounts: HashMap<String, Account>,
    total_seconds: f64,
    /// How many were active at the last halving, or are new since.
    active: usize,
    halved: Option<Instant>,
}

impl Shares {
    /// Notes that `tenant` asks. Returns its use as a multiple of an equal share, or 0 if there is
    /// nobody to share with.
    pub fn ask(&mut self, tenant: &str, now: Instant) -> f64 {
        self.fade(now);
        let name = self.account_name(tenant);
        let mut seconds = 0.0;
        if let Some(account) = self.accounts.get_mut(name) {
            (account.asked, seconds) = (now, account.seconds);
        } else {
            self.accounts.insert(name.to_owned(), Account { seconds, asked: now });
            self.active += 1;
        }
        if seconds == 0.0 || self.accounts.len() == 1 {
            return 0.0;
        }
        seconds / self.total_seconds * self.active.max(1) as f64
    }

    /// Charges a tenant that has just asked.
    pub fn charge(&mut self, tenant: &str, seconds: f64) {
        if let Some(account) = self.accounts.get_mut(self.account_name(tenant)) {
            account.seconds += seconds;
            self.total_seconds += seconds;
        }
    }

    fn account_name<'a>(&self, tenant: &'a str) -> &'a str {
        let has_room = self.accounts.len() < MOST_TENANTS;
        if has_room || self.accounts.contains_key(tenant) { tenant } else { "" }
    }

    fn fade(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(*self.halved.get_or_insert(now));
        if elapsed < HALF_LIFE {
            return;
        }
        let factor = (-elapsed.div_duration_f64(HALF_LIFE)).exp2();
        self.accounts.retain(|_, account| {
            account.seconds *= factor;
            now < account.asked + KNOWN_FOR
        });
        self.active =
            self.accounts.values().filter(|account| now < account.asked + ACTIVE_FOR).count();
        self.total_seconds = self.accounts.values().map(|account| account.seconds).sum();
        self.halved = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_are_bounded_and_idle_tenants_are_forgotten() {
        let (mut shares, now) = (Shares::default(), Instant::now());
        for tenant in 0..2 * MOST_TENANTS {
            shares.ask(&tenant.to_string(), now);
        }
        assert_eq!(shares.accounts.len(), MOST_TENANTS + 1);

        let later = now + KNOWN_FOR;
        shares.ask("busy", later);
        shares.charge("busy", 3.0);
        assert_eq!(shares.ask("busy", later), 0.0);
        assert_eq!(shares.ask("quiet", later), 0.0);
        assert_eq!(shares.ask("busy", later), 2.0);
    }
}
