//! Bounds on a session's requests, beside those that every interface shares. They are checked before
//! a request is converted, since two bytes of it can stand for a hundred in memory.

use hearth_proto::v1::{self, part::Kind};
use prost::Message;

use crate::{
    error::Error,
    turn::limits::{MAX_MESSAGES, MAX_TOOLS, MAX_VALUES, check_count, count_values},
};

/// Responses repeat the next two, and gRPC clients accept 4 MiB.
const MAX_SYSTEM_PROMPT_BYTES: usize = 3 << 20;
/// Each turn also writes them.
const MAX_SETTINGS_BYTES: usize = 64 << 10;

pub fn check_opening(request: &v1::CreateSessionRequest) -> Result<(), Error> {
    let v1::CreateSessionRequest { system_prompt, sections, tools, settings, .. } = request;
    let things = "bytes in `system_prompt` (`sections` may have more)";
    check_count(things, system_prompt.len(), MAX_SYSTEM_PROMPT_BYTES)?;
    let settings_bytes = settings.as_ref().map_or(0, Message::encoded_len);
    check_count("bytes of `settings`", settings_bytes, MAX_SETTINGS_BYTES)?;
    check_sections(sections)?;
    check_count("tools", tools.len(), MAX_TOOLS)?;
    check_count("JSON values", schema_values(tools), MAX_VALUES)
}

pub fn check_sections(sections: &[v1::Section]) -> Result<(), Error> {
    check_count("`sections`", sections.len(), MAX_MESSAGES)
}

pub fn check_turn(request: &v1::SendTurnRequest) -> Result<(), Error> {
    check_sections(&request.sections)?;
    check_count("tools", request.add_tools.len(), MAX_TOOLS)?;
    let masked = request.tool_choice.as_ref().map_or(0, |choice| choice.masked.len());
    for (things, count) in [
        ("messages", request.messages.len()),
        ("`attachments`", request.attachments.len()),
        ("`restored_files`", request.restored_files.len()),
        ("`agents`", request.agents.len()),
        ("`skills`", request.skills.len()),
        ("`masked` tools", masked),
    ] {
        check_count(things, count, MAX_MESSAGES)?;
    }

    let parts = request.messages.iter().flat_map(|message| &message.parts);
    let parts = parts.map(|part| match &part.kind {
        Some(Kind::Call(call)) => 1 + count_values(call.arguments_json.as_bytes()),
        _ => 1,
    });
    let output = request.json_output.iter().map(|it| count_values(it.schema_json.as_bytes()));
    let values = parts.chain(output).sum::<usize>() + schema_values(&request.add_tools);
    check_count("parts and JSON values", values, MAX_VALUES)
}

fn schema_values(tools: &[v1::Tool]) -> usize {
    tools.iter().map(|tool| count_values(tool.schema_json.as_bytes())).sum()
}
