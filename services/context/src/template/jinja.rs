//! Where transformers' Jinja differs from minijinja, in ways that chat templates depend on.

use minijinja::value::{Kwargs, StringInput, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;

use crate::escape::is_space;
use crate::json::python_float;
use crate::python_json;

/// The limit on output comes too late for one string of spaces.
const MAX_INDENT: usize = 64;

/// `source` as minijinja must be given it.
pub(super) fn portable(source: &str) -> String {
    // These tags mark a reply for training, and write what they enclose.
    let generation =
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern");
    // Jinja reads every line ending as a line feed.
    generation.replace_all(&source.replace("\r\n", "\n"), "${1}with${2}").into_owned()
}

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", raise_exception);
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", trim);
    environment.add_filter("string", string);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
}

pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn raise_exception(message: &str) -> Result<Value, Error> {
    Err(invalid(message))
}

fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn string(value: &Value) -> String {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    match f64::try_from(value.clone()) {
        Ok(number) if is_float => python_float(number),
        _ => value.to_string(),
    }
}

/// Python's `strip`.
fn trim(text: StringInput<'_>, characters: Option<&str>) -> String {
    let stripped = |character: char| match characters {
        Some(characters) => characters.contains(character),
        None => is_space(character),
    };
    text.as_str().trim_matches(stripped).to_owned()
}

/// Replaces the built-in filter, which escapes HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson does not support ensure_ascii"));
    }
    if indent > Some(MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    options.assert_all_used()?;
    python_json(value, indent).map_err(invalid)
}
