//! The figures of a benchmark with several parts, as lines of `name=value` or as one JSON object.

use serde_json::{Map, Value};

use crate::output;

/// Named figures, in the order of their columns.
pub type Row = Map<String, Value>;

/// Prints each part as it ends, or with `--json` all of them at the end.
pub struct Report {
    json: Option<Map<String, Value>>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { json: is_json.then(Map::new) }
    }

    pub fn add(&mut self, part: &str, rows: Vec<Row>) -> anyhow::Result<()> {
        match &mut self.json {
            Some(parts) => drop(parts.insert(part.to_owned(), rows.into())),
            None => output::print(&rows.iter().map(|row| line(part, row)).collect::<String>())?,
        }
        Ok(())
    }

    pub fn finish(self) -> anyhow::Result<()> {
        if let Some(parts) = self.json {
            output::print_json(&parts.into())?;
        }
        Ok(())
    }
}

pub fn row<const COLUMNS: usize>(figures: [(&str, Value); COLUMNS]) -> Row {
    figures.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn line(part: &str, row: &Row) -> String {
    let figures: Vec<_> = row.iter().map(|(name, value)| format!("{name}={value}")).collect();
    format!("{part}: {}\n", figures.join(" "))
}

/// The value that `percent` of `samples` do not exceed.
pub fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    let index = (samples.len() * percent).div_ceil(100).saturating_sub(1);
    output::round(samples.get(index).copied().unwrap_or(f64::NAN), 2)
}
