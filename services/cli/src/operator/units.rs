//! Numbers as people read them: three digits and a unit.

use std::time::Duration;

use jiff::SignedDuration;

use crate::output;

/// Stands where there is nothing to say.
pub const NONE: &str = "-";

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

pub fn count(count: u64) -> String {
    scaled(count as f64, 1000.0, &["", "k", "M", "G", "T"])
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(unit > 0 && value < 99.95);
    format!("{value:.decimals$}{}", units[unit])
}

/// `None` if there is no `whole`.
pub fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| output::round(part as f64 / whole as f64, 4))
}

pub fn percent(part: u64, whole: u64) -> String {
    share(part, whole).map_or(NONE.to_owned(), |share| format!("{:.1}%", 100.0 * share))
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} d", seconds / 86_400.0),
    }
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().filter(SignedDuration::is_positive);
    time.map(|time| time.unsigned_abs())
        .ok_or_else(|| format!("{text:?} is not a time above zero, such as 50ms, 2.5s or 1h"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_has_at_most_three_digits() {
        let sizes = [0, 999, 1023, 3 << 29, 200 << 30].map(bytes);
        assert_eq!(sizes, ["0 B", "999 B", "1.0 KiB", "1.5 GiB", "200 GiB"]);
        assert_eq!([12, 99_960, 999_999].map(count), ["12", "100k", "1.0M"]);
    }
}
