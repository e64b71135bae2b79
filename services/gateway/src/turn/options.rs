//! How a reply is to be generated. An `Options` exists only once its values have been checked.

use hearth_proto::v1::Sampling;

use crate::error::Error;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Options {
    sampling: Sampling,
    max_tokens: Option<u32>,
    stop: Vec<String>,
}

impl Options {
    pub fn new(
        sampling: Sampling,
        max_tokens: Option<u32>,
        stop: Vec<String>,
    ) -> Result<Self, Error> {
        let invalid = |message: String| Err(Error::Invalid(message));
        sampling.check().map_err(Error::Invalid)?;
        if stop.len() > MAX_STOP_STRINGS {
            return invalid(format!("`stop` may have at most {MAX_STOP_STRINGS} strings"));
        }
        if stop.iter().any(|text| text.is_empty() || text.len() > MAX_STOP_BYTES) {
            return invalid(format!("each `stop` string must have 1 to {MAX_STOP_BYTES} bytes"));
        }
        Ok(Self { sampling, max_tokens, stop })
    }

    /// The seed is drawn here, so that prefill and decode workers sample from the same one.
    pub fn seeded_sampling(&self) -> Sampling {
        Sampling { seed: Some(self.sampling.seed.unwrap_or_else(rand::random)), ..self.sampling }
    }

    /// Lowers the limit rather than refusing it: agents ask for more than a small window holds.
    pub fn max_tokens_within(&self, room_tokens: u32) -> u32 {
        self.max_tokens.unwrap_or(room_tokens).min(room_tokens)
    }

    pub fn into_stop(self) -> Vec<String> {
        self.stop
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_value_is_refused_by_name() {
        let greedy = Sampling::default();
        let cases = [
            ("temperature", Sampling { temperature: -0.1, ..greedy }, vec![]),
            ("temperature", Sampling { temperature: f32::NAN, ..greedy }, vec![]),
            ("top_p", Sampling { top_p: Some(1.5), ..greedy }, vec![]),
            ("top_p", Sampling { top_p: Some(f32::NAN), ..greedy }, vec![]),
            ("top_logprobs", Sampling { top_logprobs: Some(21), ..greedy }, vec![]),
            ("stop", greedy, vec![String::new()]),
            ("stop", greedy, vec!["x".to_owned(); MAX_STOP_STRINGS + 1]),
        ];
        for (name, sampling, stop) in cases {
            let error = Options::new(sampling, None, stop).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn the_token_limit_is_lowered_to_the_room_left() {
        for (asked, granted) in [(None, 100), (Some(32_000), 100), (Some(7), 7), (Some(0), 0)] {
            let options = Options::new(Sampling::default(), asked, vec![]).unwrap();
            assert_eq!(options.max_tokens_within(100), granted);
        }
    }
}
