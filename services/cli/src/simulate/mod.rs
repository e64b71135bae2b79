//! `hearth simulate`: recorded traffic through the production code, in virtual time.

mod cluster;
mod pool;

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::Context;
use hearth_simulator::{
    plot::Plot,
    trace::{DEFAULT_SPREAD, Trace},
};

const UNITS: [(char, u64); 4] =
    [('T', 1_000_000_000_000), ('G', 1_000_000_000), ('M', 1_000_000), ('k', 1_000)];

#[derive(clap::Subcommand)]
pub enum Simulation {
    /// Count the tokens that one pool of a given size would have to recompute
    Pool(pool::Args),
    /// Find the latency and capacity of clusters of given sizes, under Hearth and under baselines
    Cluster(Box<cluster::Args>),
}

pub async fn run(simulation: Simulation) -> anyhow::Result<()> {
    let run = move || match simulation {
        Simulation::Pool(args) => pool::run(&args),
        Simulation::Cluster(args) => cluster::run(&args),
    };
    tokio::task::spawn_blocking(run).await?
}

/// The trace that a simulation replays.
#[derive(clap::Args)]
struct TraceOptions {
    /// A Mooncake trace, a file of sessions, or a folder of them
    trace: PathBuf,
    /// Sessions with no recorded start begin at even steps over this time
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SPREAD.as_secs() as u32)]
    spread_seconds: u32,
}

impl TraceOptions {
    fn read(&self) -> anyhow::Result<Trace> {
        Ok(Trace::read_spread(&self.trace, Duration::from_secs(self.spread_seconds.into()))?)
    }
}

/// A number of tokens, written `4000000`, `4M` or `unlimited`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tokens(pub u64);

impl Tokens {
    const UNLIMITED: Self = Self(u64::MAX);
}

impl FromStr for Tokens {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().replace('_', "");
        if text == "unlimited" {
            return Ok(Self::UNLIMITED);
        }
        if let Ok(tokens) = text.parse() {
            return Ok(Self(tokens));
        }
        let with_unit = |&(suffix, unit): &(char, u64)| {
            Some((text.strip_suffix([suffix, suffix.to_ascii_uppercase()])?, unit))
        };
        let (digits, unit) = UNITS.iter().find_map(with_unit).unwrap_or((&text, 1));
        let number = digits.parse::<f64>().ok().filter(|number| (0.0..f64::MAX).contains(number));
        let number = number.ok_or("expected a number of tokens, such as 500k, 4M or unlimited")?;
        Ok(Self((number * unit as f64).round() as u64))
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, unit)| self.0 >= *unit && self.0.is_multiple_of(*unit)) {
            _ if *self == Self::UNLIMITED => formatter.write_str("unlimited"),
            Some((suffix, unit)) => write!(formatter, "{}{suffix}", self.0 / unit),
            None => write!(formatter, "{}", self.0),
        }
    }
}

pub fn write_plot(path: &Path, plot: &Plot) -> anyhow::Result<()> {
    std::fs::write(path, plot.svg()?).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_read_as_people_write_them() {
        for (text, shown) in
            [("4000000", "4M"), ("1.5M", "1500k"), ("64K", "64k"), ("2e6", "2M"), ("1_024", "1024")]
        {
            assert_eq!(text.parse::<Tokens>().unwrap().to_string(), shown);
        }
        assert_eq!("unlimited".parse(), Ok(Tokens::UNLIMITED));
        for text in ["", "M", "-1", "4MiB", "nan", "inf"] {
            assert!(text.parse::<Tokens>().is_err(), "{text}");
        }
    }
}
