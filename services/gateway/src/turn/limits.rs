//! Bounds on the shape of a request, the same on every interface. Each is checked before any
//! template, tokenizer or grammar sees the request, in time that follows its size.

use std::collections::HashSet;

use hearth_context::{Message, Part, Tool};
use serde_json::Value;

use super::Input;
use crate::error::Error;

pub const MAX_MESSAGES: usize = 100_000;
pub const MAX_TOOLS: usize = 1024;
pub const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// How deep arrays and objects may nest, in a schema or in a call's arguments.
pub const MAX_DEPTH: usize = 64;
pub const MAX_NAME_BYTES: usize = 256;
/// Two bytes of JSON can be a value, which takes some forty times that in memory.
pub const MAX_VALUES: usize = 2_000_000;

pub fn check(input: &Input) -> Result<(), Error> {
    if let Input::Whole(conversation) = input {
        check_tools(&conversation.tools)?;
        check_count("system sections", conversation.system.len(), MAX_MESSAGES)?;
    }
    check_messages(input.messages())
}

pub fn check_messages(messages: &[Message]) -> Result<(), Error> {
    check_count("messages", messages.len(), MAX_MESSAGES)?;
    messages.iter().enumerate().try_for_each(check_calls)
}

pub fn check_tools(tools: &[Tool]) -> Result<(), Error> {
    check_count("tools", tools.len(), MAX_TOOLS)?;
    let mut names = HashSet::new();
    for Tool { name, schema, .. } in tools {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            let message = format!("a tool's name must have 1 to {MAX_NAME_BYTES} bytes");
            return Err(Error::Invalid(message));
        }
        if !names.insert(name) {
            return Err(Error::Invalid(format!("two tools are named {name:?}")));
        }
        check_schema(format_args!("tool {name:?}"), schema)?;
    }
    Ok(())
}

pub fn check_schema(owner: impl std::fmt::Display, schema: &Value) -> Result<(), Error> {
    let fault = match measure(schema, MAX_DEPTH) {
        None => format!("is nested more than {MAX_DEPTH} deep"),
        Some(bytes) if bytes > MAX_SCHEMA_BYTES => {
            format!("is over {} KiB", MAX_SCHEMA_BYTES >> 10)
        }
        Some(_) => return Ok(()),
    };
    Err(Error::Invalid(format!("the schema of {owner} {fault}")))
}

fn check_calls((index, message): (usize, &Message)) -> Result<(), Error> {
    let is_too_deep = |part: &Part| match part {
        Part::Call(call) => measure(&call.arguments, MAX_DEPTH).is_none(),
        _ => false,
    };
    if message.parts.iter().any(is_too_deep) {
        return Err(Error::Invalid(format!(
            "the arguments of a call in message {index} are nested more than {MAX_DEPTH} deep"
        )));
    }
    Ok(())
}

pub fn check_count(things: &str, count: usize, most: usize) -> Result<(), Error> {
    if count > most {
        let message = format!("a request may have at most {most} {things}, and this has {count}");
        return Err(Error::Invalid(message));
    }
    Ok(())
}

/// At least the number of values within the outermost.
pub fn count_values(json: &[u8]) -> usize {
    let (mut bytes, mut in_string, mut count) = (json.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// About the length of `value` as compact JSON. `None` if it is more than `depth` deep.
pub fn measure(value: &Value, depth: usize) -> Option<usize> {
    match value {
        Value::Array(items) => {
            let depth = depth.checked_sub(1)?;
            items.iter().try_fold(2, |bytes, item| Some(bytes + 1 + measure(item, depth)?))
        }
        Value::Object(fields) => {
            let depth = depth.checked_sub(1)?;
            fields.iter().try_fold(2, |bytes, (name, field)| {
                Some(bytes + name.len() + 4 + measure(field, depth)?)
            })
        }
        Value::String(text) => Some(text.len() + 2),
        _ => Some(4),
    }
}

#[cfg(test)]
mod tests {
    use hearth_context::{Conversation, Role, ToolCall};
    use serde_json::json;

    use super::*;

    fn nested(depth: usize) -> Value {
        (0..depth).fold(Value::Null, |inner, _| json!({ "a": inner }))
    }

    fn tool(name: impl ToString, schema: Value) -> Tool {
        Tool { name: name.to_string(), schema, ..Tool::default() }
    }

    fn refusal(tools: Vec<Tool>, messages: Vec<Message>) -> Option<String> {
        let conversation = Conversation { tools, messages, ..Conversation::default() };
        check(&conversation.into()).err().map(|error| error.to_string())
    }

    #[test]
    fn each_limit_admits_its_value_and_names_the_excess() {
        let many = |count| (0..count).map(|name| tool(name, json!({}))).collect();
        let deep = |depth| vec![tool("f", nested(depth))];
        let large = |bytes: usize| vec![tool("f", json!("x".repeat(bytes - 2)))];
        let cases: [(&dyn Fn(usize) -> Vec<Tool>, _, _); 3] = [
            (&many, MAX_TOOLS, "at most 1024 tools"),
            (&deep, MAX_DEPTH, "tool \"f\" is nested more than 64"),
            (&large, MAX_SCHEMA_BYTES, "tool \"f\" is over 256 KiB"),
        ];
        for (tools, limit, words) in cases {
            assert_eq!(refusal(tools(limit), vec![]), None);
            assert!(refusal(tools(limit + 1), vec![]).unwrap().contains(words));
        }
        let twins = vec![tool("f", json!({})); 2];
        assert!(refusal(twins, vec![]).unwrap().contains("two tools are named \"f\""));

        let call = ToolCall { id: "1".into(), name: "f".into(), arguments: nested(MAX_DEPTH + 1) };
        let message = Message::with_parts(Role::Assistant, vec![Part::Call(call)]);
        assert!(refusal(vec![], vec![message]).unwrap().contains("message 0"));
    }
}
