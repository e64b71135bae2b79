//! Translates a Messages request into a turn. What would change the reply and cannot be honoured is
//! refused by name.

use hearth_context::{Conversation, Latches};
use hearth_proto::v1::Sampling;

use super::{
    edits,
    history::History,
    response::Shape,
    tools::Toolbox,
    wire::{self, Body, ChoiceKind, Format, ThinkingKind},
};
use crate::{
    error::Error,
    http::{body::read_json, context::Asked},
    turn::{Caching, Options, OutputFormat, ResponseId, ToolChoice},
};

pub struct MessagesRequest {
    pub model: Option<String>,
    pub conversation: Conversation,
    pub options: Options,
    pub cache: Caching,
    pub asked: Asked,
    pub skipped_tools: Vec<String>,
    pub shape: Shape,
    /// It holds only what is new since an earlier response.
    pub continues_thread: bool,
    thinking: Option<ThinkingKind>,
}

impl MessagesRequest {
    /// `cache` holds what the headers said.
    pub fn parse(json: &[u8], cache: Caching) -> Result<Self, Error> {
        Self::translate(read_json(json)?, cache).map_err(Error::Invalid)
    }

    /// The rules of `max_tokens`, which a request for a count does not have.
    pub fn check_limit(&self) -> Result<(), Error> {
        let Options { max_tokens, tool_choice, output, .. } = &self.options;
        if wire::required(*max_tokens, "max_tokens").map_err(Error::Invalid)? > 0 {
            return Ok(());
        }
        let conflicts = [
            ("`stream`", self.shape.stream),
            ("enabled `thinking`", self.thinking == Some(ThinkingKind::Enabled)),
            ("`output_config.format`", *output != OutputFormat::Text),
            ("a forced `tool_choice`", !matches!(tool_choice, ToolChoice::Auto | ToolChoice::None)),
        ];
        match conflicts.iter().find(|(_, is_asked)| *is_asked) {
            Some((name, _)) => Err(Error::Invalid(format!(
                "`max_tokens: 0` only warms the cache, and cannot go with {name}"
            ))),
            None => Ok(()),
        }
    }

    fn translate(body: Body, cache: Caching) -> Result<Self, String> {
        let reports_edits = body.context_management.is_some();
        let is_summarized = body.compaction.is_some();
        let asked = edits::read(body.context_management, body.compaction)?;
        let tools = body.tools.unwrap_or_default();
        let system = body.system.map(|blocks| blocks.0).unwrap_or_default();
        let History { sections, messages, prefill, mut toolbox, marks, .. } =
            History::read(tools, system, body.messages, !is_summarized)?;
        toolbox.skipped.extend(body.mcp_servers.into_iter().flatten().map(|server| server.name));

        let cache = Caching {
            automatic: marks.automatic(body.cache_control)?,
            breakpoints: marks.breakpoints,
            diagnose: body.diagnostics.is_some(),
            compare_with: (body.diagnostics.and_then(|asked| asked.previous_message_id))
                .map(|id| ResponseId::parse(&id)),
            ..cache
        };
        let format = body.output_config.and_then(|config| config.format).or(body.output_format);
        if format.is_some() && prefill.is_some() {
            // The grammar would start anew after the prefill.
            return Err("a last message from the assistant cannot go with an output format".into());
        }
        let one_call_only =
            body.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use);
        let options = Options {
            sampling: Sampling {
                temperature: body.temperature.unwrap_or(1.0),
                top_p: body.top_p,
                top_k: body.top_k.unwrap_or(0),
                ..Sampling::default()
            },
            max_tokens: body.max_tokens.map(|limit| u32::try_from(limit).unwrap_or(u32::MAX)),
            stop: body.stop_sequences.unwrap_or_default(),
            tool_choice: tool_choice(body.tool_choice, &toolbox)?,
            one_call_only: one_call_only == Some(true),
            tools: toolbox.offered_if_changed(),
            masked_tools: toolbox.removed(),
            output: format.map_or(OutputFormat::Text, |Format::JsonSchema { schema }| {
                OutputFormat::Schema(schema)
            }),
            prefill,
        };
        let thinking = body.thinking.as_ref().map(|thinking| thinking.r#type);
        let display = body.thinking.and_then(|thinking| thinking.display);
        let shape = Shape {
            stream: body.stream == Some(true),
            omits_thinking: display.as_deref() == Some("omitted"),
            reports_edits,
        };
        let latches =
            Latches { thinking: thinking.map(|kind| kind != ThinkingKind::Disabled), day: None };
        let skipped_tools = std::mem::take(&mut toolbox.skipped);
        let conversation =
            Conversation { system: sections, tools: toolbox.into_first(), messages, latches };
        Ok(Self {
            model: body.model,
            conversation,
            options,
            cache,
            asked,
            skipped_tools,
            shape,
            continues_thread: body
                .thread
                .is_some_and(|thread| thread.previous_message_id.is_some()),
            thinking,
        })
    }
}

fn tool_choice(choice: Option<wire::ToolChoice>, toolbox: &Toolbox) -> Result<ToolChoice, String> {
    let Some(choice) = choice else { return Ok(ToolChoice::Auto) };
    Ok(match choice.r#type {
        ChoiceKind::Auto => ToolChoice::Auto,
        ChoiceKind::Any => ToolChoice::Required,
        ChoiceKind::None => ToolChoice::None,
        ChoiceKind::Tool => {
            let name = wire::required(choice.name, "tool_choice.name")?;
            if toolbox.skipped.contains(&name) {
                return Err(format!("`tool_choice` names `{name:.64}`, a hosted tool"));
            }
            ToolChoice::Named(name)
        }
    })
}
