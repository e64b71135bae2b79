//! The ranges of [`Sampling`]'s fields, which gateways and workers both enforce.

use crate::v1::Sampling;

const MAX_TOP_LOGPROBS: u32 = 20;

impl Sampling {
    /// Names the first field that is out of range.
    pub fn check(&self) -> Result<(), String> {
        let temperature = self.temperature;
        if !temperature.is_finite() || temperature < 0.0 {
            return Err(format!("`temperature` must be 0 or more, not {temperature}"));
        }
        if let Some(top_p) = self.top_p.filter(|top_p| !(0.0..=1.0).contains(top_p)) {
            return Err(format!("`top_p` must be from 0 to 1, not {top_p}"));
        }
        if let Some(count) = self.top_logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            return Err(format!("`top_logprobs` must be at most {MAX_TOP_LOGPROBS}, not {count}"));
        }
        Ok(())
    }
}
