//! Runs a model's Jinja chat template. For the same messages it writes the same text as transformers.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, StringInput};
use minijinja::{Environment, Error, ErrorKind, Value, context};

use crate::{Role, python_json};

/// With no file extension, so that nothing is escaped as HTML.
const NAME: &str = "chat template";

pub(crate) struct Template {
    environment: Environment<'static>,
}

impl Template {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax);
        // Debug mode copies variables, and so users' text, into errors.
        environment.set_debug(false);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", to_json);
        environment.add_filter("trim", trim);
        for (name, spelling) in named_tokens {
            environment.add_global(name.clone(), spelling.clone());
        }
        // Jinja reads every line ending as a line feed.
        environment.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        Ok(Self { environment })
    }

    /// The prompt for the reply that follows `messages`.
    pub fn render(&self, messages: &[(Role, String)]) -> Result<String, Error> {
        let messages: Vec<Value> = messages
            .iter()
            .map(|(role, text)| context! { role => role.name(), content => text.as_str() })
            .collect();
        self.environment.get_template(NAME)?.render(context! {
            messages => Value::from(messages),
            add_generation_prompt => true,
            tools => Value::from(()),
            documents => Value::from(()),
        })
    }
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn raise_exception(message: &str) -> Result<Value, Error> {
    Err(invalid(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}

/// Python's `strip`, which counts the four ASCII separators as white space too.
fn trim(text: StringInput<'_>, characters: Option<&str>) -> String {
    let stripped = |character: char| match characters {
        Some(characters) => characters.contains(character),
        None => character.is_whitespace() || matches!(character, '\x1c'..='\x1f'),
    };
    text.as_str().trim_matches(stripped).to_owned()
}

/// Replaces the built-in filter, which escapes HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson does not support ensure_ascii"));
    }
    options.assert_all_used()?;
    python_json(value, indent).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, text: &str) -> Result<String, Error> {
        let named_tokens = BTreeMap::from([("bos_token".to_owned(), "<s>".to_owned())]);
        Template::new(source, &named_tokens)?.render(&[(Role::User, text.to_owned())])
    }

    #[test]
    fn writes_what_jinja_writes_for_transformers() {
        let cases = [
            ("  {% if true %}\r\n{{ bos_token }}{{ eos_token }}\r\n  {% endif %}\r\n", "<s>\n"),
            ("{{ messages[0].content | trim }}", "<é>"),
            ("{{ messages[0].content.split('é')[-1].rstrip('\x1c ') }}", ">"),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": "\n<é> \u001c"}]"#),
            ("{{ {'b': [1, 2], 'a': {}} | tojson }}", r#"{"b": [1, 2], "a": {}}"#),
            ("{{ {'b': [1]} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ]\n}"),
            ("{{ strftime_now('%d %b %Y') | length }}", "11"),
            ("{% if tools is none and add_generation_prompt %}yes{% endif %}", "yes"),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source, "\n<é> \x1c").unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_refusal_keeps_the_templates_reason() {
        let error = render("{{ raise_exception('roles must alternate') }}", "").unwrap_err();
        assert!(error.to_string().contains("roles must alternate"), "{error}");
    }
}
