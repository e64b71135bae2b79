//! Request fields that Hearth does not implement, and that would change the reply if it did.
//!
//! Each is refused by name, unless it has the value that changes nothing, which many clients send.

use std::collections::HashMap;

use serde::{Deserialize, de::IgnoredAny};

use crate::error::Error;

#[derive(Deserialize)]
pub struct Unsupported {
    n: Option<i64>,
    tools: Option<Vec<IgnoredAny>>,
    functions: Option<Vec<IgnoredAny>>,
    response_format: Option<ResponseFormat>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    logit_bias: Option<HashMap<String, f64>>,
    audio: Option<IgnoredAny>,
    web_search_options: Option<IgnoredAny>,
    // Other servers' additions to the API.
    repetition_penalty: Option<f64>,
    min_p: Option<f64>,
    min_tokens: Option<i64>,
    ignore_eos: Option<bool>,
    stop_token_ids: Option<Vec<IgnoredAny>>,
    continue_final_message: Option<bool>,
    chat_template_kwargs: Option<HashMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
struct ResponseFormat {
    r#type: String,
}

impl Unsupported {
    pub fn refuse(self) -> Result<(), Error> {
        let in_use = [
            ("n", self.n.is_some_and(|count| count != 1)),
            ("tools", self.tools.is_some_and(|tools| !tools.is_empty())),
            ("functions", self.functions.is_some_and(|functions| !functions.is_empty())),
            ("response_format", self.response_format.is_some_and(|format| format.r#type != "text")),
            ("frequency_penalty", self.frequency_penalty.is_some_and(|penalty| penalty != 0.0)),
            ("presence_penalty", self.presence_penalty.is_some_and(|penalty| penalty != 0.0)),
            ("logit_bias", self.logit_bias.is_some_and(|biases| !biases.is_empty())),
            ("audio", self.audio.is_some()),
            ("web_search_options", self.web_search_options.is_some()),
            ("repetition_penalty", self.repetition_penalty.is_some_and(|penalty| penalty != 1.0)),
            ("min_p", self.min_p.is_some_and(|min_p| min_p != 0.0)),
            ("min_tokens", self.min_tokens.is_some_and(|count| count != 0)),
            ("ignore_eos", self.ignore_eos == Some(true)),
            ("stop_token_ids", self.stop_token_ids.is_some_and(|ids| !ids.is_empty())),
            ("continue_final_message", self.continue_final_message == Some(true)),
            ("chat_template_kwargs", self.chat_template_kwargs.is_some_and(|map| !map.is_empty())),
        ];
        match in_use.into_iter().find(|&(_, used)| used) {
            Some((name, _)) => Err(Error::Invalid(format!(
                "`{name}` is not supported: leave it out, or at its default"
            ))),
            None => Ok(()),
        }
    }
}
