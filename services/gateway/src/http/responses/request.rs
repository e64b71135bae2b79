//! Reads a Responses request. `null` is the same as absent, and unknown fields are skipped.

use std::mem;

use hearth_context::{Conversation, Message, Place, Role, Tool};
use hearth_proto::v1::Sampling;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{
    compaction::{self, Management, Truncation},
    input::{Input, InputItem},
    store::{Exchange, Stored},
};
use crate::{
    error::Error,
    http::{
        body::read_json,
        context::{Asked, Summary},
        one_or_many::OneOrMany,
        openai::{
            self,
            caching::{CacheOptions, CacheRequest, Retention},
            history::History,
            settings::{self, Format},
            tools::{self, Declared, Origins},
        },
    },
    turn::{Options, ResponseId},
};

const INCLUDE_LOGPROBS: &str = "message.output_text.logprobs";

pub struct ResponsesRequest {
    pub model: Option<String>,
    pub previous: Option<ResponseId>,
    pub history: History,
    instructions: Option<String>,
    tools: Vec<Tool>,
    thinking: Option<bool>,
    pub options: Options,
    pub cache: CacheRequest,
    pub asked: Asked,
    pub stream: bool,
    pub origins: Origins,
    /// The types of the tools that the model is not shown.
    pub skipped: Vec<String>,
    pub echo: Echo,
    pub to_store: Option<Exchange>,
}

/// What a response repeats of its request.
#[derive(Serialize)]
pub struct Echo {
    instructions: Option<String>,
    /// The tools that the model is shown.
    tools: Box<RawValue>,
    tool_choice: Value,
    parallel_tool_calls: bool,
    temperature: f32,
    top_p: f32,
    max_output_tokens: Option<u64>,
    previous_response_id: Option<String>,
    prompt_cache_key: Option<String>,
    store: bool,
    metadata: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    model: Option<String>,
    instructions: Option<String>,
    input: Option<OneOrMany<InputItem>>,
    previous_response_id: Option<String>,
    store: Option<bool>,
    tools: Option<Vec<Declared>>,
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    text: Option<Text>,
    reasoning: Option<Reasoning>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_logprobs: Option<u32>,
    include: Option<Vec<String>>,
    max_output_tokens: Option<u64>,
    stream: Option<bool>,
    metadata: Option<Value>,
    prompt_cache_key: Option<String>,
    prompt_cache_options: Option<CacheOptions>,
    prompt_cache_retention: Option<Retention>,
    context_management: Option<Vec<Management>>,
    truncation: Option<Truncation>,

    // These need state that only OpenAI has.
    background: Option<bool>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Text {
    format: Option<Format>,
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

impl ResponsesRequest {
    pub fn parse(json: &[u8], stored: &Stored) -> Result<Self, Error> {
        let mut body: Body = read_json(json)?;
        openai::refuse_unsupported(&[
            ("background", body.background == Some(true)),
            ("conversation", body.conversation.is_some()),
            ("prompt", body.prompt.is_some()),
        ])?;
        let mut items = body.input.take().map(|input| input.0).unwrap_or_default();
        let mut asked = compaction::asked(body.context_management.take(), body.truncation.take());
        if items.pop_if(|last| last.is("compaction_trigger")).is_some() {
            asked.summary = Some(Summary::now(None));
        }
        let is_compacted = items.iter().any(InputItem::is_compaction);
        let previous = body.previous_response_id.as_deref().filter(|_| !is_compacted);
        let previous = previous.map(ResponseId::parse);
        let mut input = Input::default();
        input.additional_tools = previous.and_then(|id| stored.tools(id)).unwrap_or_default();
        for (index, item) in items.into_iter().enumerate() {
            let added = item.add_to(&mut input, stored);
            added.map_err(|cause| Error::Invalid(format!("`input[{index}]`: {cause}")))?;
        }
        let Input { history, additional_tools, .. } = input;
        let additional_tools = tools::merge(additional_tools);
        let mut declared = body.tools.take().unwrap_or_default();
        if !additional_tools.is_empty() {
            declared = tools::merge(declared.into_iter().chain(additional_tools.clone()));
        }
        let (callable, hosted): (Vec<_>, _) = declared.into_iter().partition(Declared::is_callable);
        let echo = body.echo(&callable)?;
        let mut origins = Origins::default();
        let tools = origins.flatten(callable)?;
        let options = body.options(&tools)?;

        let effort = body.reasoning.and_then(|reasoning| reasoning.effort);
        Ok(Self {
            model: body.model,
            previous,
            to_store: echo.store.then(|| Exchange {
                previous,
                messages: history.messages.clone(),
                tools: additional_tools,
            }),
            history,
            instructions: body.instructions.filter(|text| !text.is_empty()),
            tools,
            thinking: settings::thinking(effort.as_deref()),
            options,
            cache: CacheRequest {
                key: body.prompt_cache_key,
                options: body.prompt_cache_options,
                retention: body.prompt_cache_retention,
            },
            asked,
            stream: body.stream == Some(true),
            origins,
            skipped: hosted.into_iter().map(|tool| tool.r#type).collect(),
            echo,
        })
    }

    /// Returns the conversation and the places of its breakpoints.
    pub fn take_conversation(&mut self) -> Result<(Conversation, Vec<Place>), Error> {
        let mut history = mem::take(&mut self.history);
        if let Some(text) = self.instructions.take() {
            history.prepend(vec![Message::new(Role::System, text)]);
        }
        if history.messages.is_empty() {
            return Err(Error::Invalid("`input` is empty".to_owned()));
        }
        let (mut conversation, marked) = history.finish();
        conversation.tools = mem::take(&mut self.tools);
        conversation.latches.thinking = self.thinking;
        Ok((conversation, marked))
    }
}

impl Body {
    fn options(&mut self, tools: &[Tool]) -> Result<Options, Error> {
        let (tool_choice, masked_tools) = tools::choose(&self.tool_choice, tools)?;
        let wants_logprobs = self.include.iter().flatten().any(|name| name == INCLUDE_LOGPROBS);
        let limit = settings::token_limit("`max_output_tokens`", self.max_output_tokens)?;
        let prewarm = self.prompt_cache_options.as_ref().and_then(|options| options.prewarm);
        let options = Options {
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(1.0),
                top_p: self.top_p,
                top_logprobs: wants_logprobs.then(|| self.top_logprobs.unwrap_or(0)),
                ..Sampling::default()
            },
            max_tokens: if prewarm == Some(true) { Some(0) } else { limit },
            tool_choice,
            masked_tools,
            one_call_only: self.parallel_tool_calls == Some(false),
            output: settings::output_format(self.text.take().and_then(|text| text.format)),
            ..Options::default()
        };
        options.check().map(|()| options)
    }

    /// A stream holds this until it ends, so what may be large is kept as text.
    fn echo(&self, callable: &[Declared]) -> Result<Echo, Error> {
        let internal = |error: serde_json::Error| Error::Internal(error.to_string());
        Ok(Echo {
            instructions: self.instructions.clone(),
            tools: to_raw_value(callable).map_err(internal)?,
            tool_choice: match &self.tool_choice {
                Value::Null => "auto".into(),
                choice => choice.clone(),
            },
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            temperature: self.temperature.unwrap_or(1.0),
            top_p: self.top_p.unwrap_or(1.0),
            max_output_tokens: self.max_output_tokens,
            previous_response_id: self.previous_response_id.clone(),
            prompt_cache_key: self.prompt_cache_key.clone(),
            store: self.store != Some(false),
            metadata: self.metadata.as_ref().map(to_raw_value).transpose().map_err(internal)?,
        })
    }
}
