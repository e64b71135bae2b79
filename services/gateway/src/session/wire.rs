//! The session API's messages, to and from the conversation model. An unknown value is refused.

use hearth_context::{
    Message, Part, Role, Tool, ToolCall, ToolResult,
    topology::{DateStyle, DeclaredSection, Entry, Lifetime, Placeholder, Source},
};
use hearth_proto::v1::{self, part::Kind, section, session_settings, tool_choice};
use serde_json::{Value, json};

use crate::{
    error::Error,
    turn::{CacheScope, Options, OutputFormat, ToolChoice, Ttl},
};

pub fn messages(sent: &[v1::ChatMessage]) -> Result<Vec<Message>, Error> {
    let convert = |(index, sent)| {
        message(sent).map_err(|error| Error::Invalid(format!("`messages[{index}]`: {error}")))
    };
    sent.iter().enumerate().map(convert).collect()
}

fn message(sent: &v1::ChatMessage) -> Result<Message, Error> {
    let role = match sent.role() {
        v1::Role::System => Role::System,
        v1::Role::User => Role::User,
        v1::Role::Assistant => Role::Assistant,
        v1::Role::Tool => Role::Tool,
        v1::Role::Unspecified => return Err(unknown("role")),
    };
    let mut parts = parts(&sent.parts)?;
    let is_misplaced = |part: &Part| match part {
        Part::Text(_) => false,
        Part::Thinking(_) | Part::Call(_) => role != Role::Assistant,
        Part::Result(_) => !matches!(role, Role::User | Role::Tool),
    };
    if parts.iter().any(is_misplaced) {
        let rule = "thinking and calls are the assistant's, and results a tool's or the user's";
        return Err(Error::Invalid(rule.to_owned()));
    }
    if parts.is_empty() && role == Role::Tool {
        // It is rendered alike, and this way compaction knows it for a result.
        parts.push(Part::Result(ToolResult { text: sent.text.clone(), ..ToolResult::default() }));
    } else if parts.is_empty() || !sent.text.is_empty() {
        parts.push(Part::Text(sent.text.clone()));
    }
    Ok(Message::with_parts(role, parts))
}

pub fn parts(sent: &[v1::Part]) -> Result<Vec<Part>, Error> {
    let convert = |part: &v1::Part| {
        Ok(match part.kind.clone().ok_or_else(|| unknown("parts"))? {
            Kind::Text(text) => Part::Text(text),
            Kind::Thinking(text) => Part::Thinking(text),
            Kind::Call(v1::ToolCall { id, name, arguments_json }) => {
                let arguments = parse("`arguments_json`", &arguments_json)?.unwrap_or(json!({}));
                Part::Call(ToolCall { id, name, arguments })
            }
            Kind::Result(v1::ToolResult { call_id, text, is_error }) => {
                Part::Result(ToolResult { call_id, text, is_error })
            }
        })
    };
    sent.iter().map(convert).collect()
}

pub fn write_part(part: Part) -> v1::Part {
    let kind = match part {
        Part::Text(text) => Kind::Text(text),
        Part::Thinking(text) => Kind::Thinking(text),
        Part::Call(ToolCall { id, name, arguments }) => {
            Kind::Call(v1::ToolCall { id, name, arguments_json: arguments.to_string() })
        }
        Part::Result(ToolResult { call_id, text, is_error }) => {
            Kind::Result(v1::ToolResult { call_id, text, is_error })
        }
    };
    v1::Part { kind: Some(kind) }
}

pub fn tools(sent: &[v1::Tool]) -> Result<Vec<Tool>, Error> {
    let convert = |tool: &v1::Tool| {
        let v1::Tool { name, description, schema_json, strict } = tool.clone();
        let schema = parse(&format!("the `schema_json` of tool {name:?}"), &schema_json)?;
        let schema = schema.unwrap_or(json!({ "type": "object", "properties": {} }));
        Ok(Tool { name, description, schema, strict })
    };
    let tools = sent.iter().map(convert).collect::<Result<Vec<_>, Error>>()?;
    crate::turn::limits::check_tools(&tools)?;
    Ok(tools)
}

pub fn section(sent: &v1::Section) -> Result<DeclaredSection, Error> {
    let placeholder =
        |v1::Placeholder { name, value }: v1::Placeholder| Placeholder { name, value };
    Ok(DeclaredSection {
        name: sent.name.clone(),
        text: sent.text.clone(),
        lifetime: match known("lifetime", sent.lifetime)? {
            section::Lifetime::Unspecified => Lifetime::Session,
            section::Lifetime::Static => Lifetime::Static,
            section::Lifetime::Volatile => {
                Lifetime::Volatile { reason: sent.volatile_reason.clone() }
            }
        },
        source: match known("source", sent.source)? {
            section::Source::Unspecified => Source::Default,
            section::Source::Custom => Source::Custom,
            section::Source::Agent => Source::Agent,
            section::Source::Coordinator => Source::Coordinator,
            section::Source::Override => Source::Override,
            section::Source::Append => Source::Append,
        },
        placeholders: sent.placeholders.iter().cloned().map(placeholder).collect(),
        date: match known("date", sent.date)? {
            section::Date::Unspecified => None,
            section::Date::Day => Some(DateStyle::Day),
            section::Date::Month => Some(DateStyle::Month),
            section::Date::Year => Some(DateStyle::Year),
        },
    })
}

pub fn entries(sent: &[v1::ListingEntry]) -> Vec<Entry> {
    let convert = |v1::ListingEntry { name, description }| Entry { name, description };
    sent.iter().cloned().map(convert).collect()
}

pub fn caching(settings: &v1::SessionSettings) -> Result<(CacheScope, Option<Ttl>), Error> {
    let scope = match known("scope", settings.scope)? {
        session_settings::Scope::Unspecified => CacheScope::Widest,
        session_settings::Scope::Tenant => CacheScope::Tenant,
        session_settings::Scope::None => CacheScope::None,
    };
    let ttl = match known("retention", settings.retention)? {
        session_settings::Retention::Unspecified => None,
        session_settings::Retention::FiveMinutes => Some(Ttl::FiveMinutes),
        session_settings::Retention::OneHour => Some(Ttl::OneHour),
    };
    Ok((scope, ttl))
}

/// Reads the turn's options, but for the tools, which are the session's.
pub fn options(request: &v1::SendTurnRequest) -> Result<Options, Error> {
    let choice = request.tool_choice.clone().unwrap_or_default();
    let options = Options {
        sampling: request.sampling.unwrap_or_default(),
        max_tokens: request.max_tokens,
        stop: request.stop.clone(),
        tool_choice: match choice.kind {
            None => ToolChoice::Auto,
            Some(tool_choice::Kind::Name(name)) => ToolChoice::Named(name),
            Some(tool_choice::Kind::Prefix(prefix)) => ToolChoice::Prefixed(prefix),
            Some(tool_choice::Kind::Mode(mode)) => match known("mode", mode)? {
                tool_choice::Mode::Unspecified => ToolChoice::Auto,
                tool_choice::Mode::Required => ToolChoice::Required,
                tool_choice::Mode::None => ToolChoice::None,
            },
        },
        masked_tools: choice.masked,
        one_call_only: choice.one_call_only,
        output: match &request.json_output {
            None => OutputFormat::Text,
            Some(output) => parse("`json_output.schema_json`", &output.schema_json)?
                .map_or(OutputFormat::Json, OutputFormat::Schema),
        },
        ..Options::default()
    };
    options.check()?;
    Ok(options)
}

/// `None` if it is empty.
fn parse(what: &str, text: &str) -> Result<Option<Value>, Error> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let value = (!text.is_empty()).then(|| serde_json::from_str(text)).transpose();
    value.map_err(|error| Error::Invalid(format!("{what} is not JSON: {error}")))
}

fn known<Choice: TryFrom<i32>>(field: &str, number: i32) -> Result<Choice, Error> {
    Choice::try_from(number).map_err(|_| unknown(field))
}

fn unknown(field: &str) -> Error {
    Error::Invalid(format!("`{field}` has no known value"))
}
