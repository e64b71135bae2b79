//! A calendar date, which is as much of the time as a prompt may depend on.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A date in the gateway's time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Day {
    /// The full year, such as 2027.
    pub year: i16,
    /// The month, from 1 to 12.
    pub month: i8,
    /// The day of the month, from 1 to 31.
    pub day: i8,
}

impl Day {
    /// Reads the clock.
    pub fn today() -> Self {
        let now = jiff::ZonedDateTime::now();
        Self { year: now.year(), month: now.month(), day: now.day() }
    }

    /// Python's `strftime`, for the midnight that begins this day.
    pub(crate) fn format(self, format: &str) -> Result<String, jiff::Error> {
        let date = jiff::civil::Date::new(self.year, self.month, self.day)?;
        jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0))
    }
}

impl fmt::Display for Day {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:04}-{:02}-{:02}", self.year, self.month, self.day)
    }
}
