//! Prepares a JSON Schema for llguidance.
//!
//! A schema is only ever narrowed, so what the model writes is valid under the original. It is
//! narrowed where a weak model would go on for ever: by keys that nobody asked for, and by digits.

use serde_json::{Map, Value, json};

/// Integers that every JSON reader holds exactly.
const SAFE_INTEGER: i64 = (1 << 53) - 1;
/// One space, or a new line and its indentation.
const WHITE_SPACE: &str = r" |\n[ \t]{0,40}";
/// llguidance recurses once for each key of an object and each link of a chain of references.
const MAX_KEYS: usize = 5000;
/// Its time grows with the square of an object's optional properties.
const MAX_PROPERTIES: usize = 500;
const ANY_STRING_FORMATS: [&str; 5] = ["binary", "directory-path", "file-path", "password", "path"];
const COMBINATORS: [&str; 3] = ["anyOf", "oneOf", "$ref"];

/// A Lark expression for the schema's values. Unless it is strict, unknown keywords are ignored.
pub fn rule(schema: &Value, is_strict: bool) -> String {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        other => json!({ "allOf": [other] }),
    };
    if !is_intersected(&schema) {
        narrow(&mut schema);
    }
    schema["x-guidance"] = json!({
        "key_separator": ": ?",
        "whitespace_pattern": WHITE_SPACE,
        "json_allow_general_unicode_escapes": true,
        "lenient": !is_strict,
    });
    format!("%json {schema}")
}

pub fn check_size(schema: &Value) -> Result<(), String> {
    let (mut pending, mut keys) = (vec![schema], 0);
    while let Some(value) = pending.pop() {
        match value {
            Value::Object(members) => {
                keys += members.len() + value["required"].as_array().map_or(0, Vec::len);
                pending.extend(members.values());
            }
            Value::Array(items) => {
                keys += items.iter().filter(|item| item.is_object()).count();
                pending.extend(items);
            }
            _ => continue,
        }
        if keys > MAX_KEYS {
            return Err(format!("it has more than {MAX_KEYS} keywords and keys"));
        }
        if value["properties"].as_object().is_some_and(|listed| listed.len() > MAX_PROPERTIES) {
            return Err(format!("it has an object of more than {MAX_PROPERTIES} properties"));
        }
    }
    Ok(())
}

/// A tool's schema, held to objects. A tool that lists no parameters takes none.
pub fn of_arguments(schema: &Value) -> Result<Value, String> {
    check_size(schema)?;
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        Value::Null | Value::Bool(true) => Map::new(),
        _ => return Err("it is not a JSON object".to_owned()),
    };
    if schema.insert("type".to_owned(), "object".into()).is_some_and(|kind| kind != "object") {
        return Err("its `type` is not \"object\"".to_owned());
    }
    if !is_combined(&schema) && !schema.contains_key("allOf") {
        close(&mut schema);
    }
    Ok(schema.into())
}

/// Whether a `format` only says what a string is for.
pub fn is_any_string(format: &Value) -> bool {
    ANY_STRING_FORMATS.iter().any(|name| format == name)
}

fn is_combined(schema: &Map<String, Value>) -> bool {
    COMBINATORS.iter().any(|&keyword| schema.contains_key(keyword))
}

/// Whether one value has to satisfy several parts, so that closing one would shut out another's
/// keys.
fn is_intersected(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => {
            let names_keys = members.contains_key("properties") || members.contains_key("required");
            members.contains_key("allOf")
                || (names_keys && is_combined(members))
                || members.values().any(is_intersected)
        }
        Value::Array(items) => items.iter().any(is_intersected),
        _ => false,
    }
}

fn narrow(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    // Most of a tool's bytes, and nothing to a grammar.
    schema.shift_remove("description");
    // Zod and Pydantic write these, which every value meets and llguidance does not know.
    schema.retain(|keyword, value| match keyword.as_str() {
        "propertyNames" => *value != json!({ "type": "string" }),
        "format" => !is_any_string(value),
        _ => true,
    });
    if schema.get("properties").and_then(Value::as_object).is_some_and(|keys| !keys.is_empty()) {
        close(schema);
    }
    let limits = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "enum", "const"];
    if schema.get("type").is_some_and(|kind| kind == "integer")
        && !limits.iter().any(|&limit| schema.contains_key(limit))
    {
        schema.insert("minimum".to_owned(), (-SAFE_INTEGER).into());
        schema.insert("maximum".to_owned(), SAFE_INTEGER.into());
    }
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(narrow);
            }
            ("anyOf" | "prefixItems", Value::Array(listed)) => listed.iter_mut().for_each(narrow),
            ("items" | "additionalProperties", inner) => narrow(inner),
            _ => {}
        }
    }
}

/// Admits only the listed keys, unless the schema asks for others.
fn close(schema: &mut Map<String, Value>) {
    let Some(Value::Object(listed)) = schema.get("properties") else { return };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let is_open = ["additionalProperties", "patternProperties", "minProperties"]
        .iter()
        .any(|&keyword| schema.contains_key(keyword));
    if !is_open && required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key))) {
        schema.insert("additionalProperties".to_owned(), false.into());
    }
}
