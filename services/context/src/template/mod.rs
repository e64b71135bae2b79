//! Runs a model's Jinja chat template. For the same input it writes the same text as transformers.
//!
//! A template is a program from a download, so its steps and its output are bounded, in proportion
//! to its input.

mod jinja;

use std::collections::BTreeMap;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::Value as Json;

use self::jinja::invalid;
use crate::{Day, Latches, Role};

/// With no file extension, so that nothing is escaped as HTML.
const NAME: &str = "chat template";

const BASE_STEPS: usize = 2_000_000;
/// For each message, and each value of a schema or of arguments.
const STEPS_PER_VALUE: usize = 2_000;
/// Copying a string costs steps too, about one for every 16 bytes.
const STEPS_PER_BYTE: usize = 1;
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_BYTES_PER_VALUE: usize = 1 << 10;
/// JSON spells a control character in six bytes.
const OUTPUT_BYTES_PER_BYTE: usize = 8;

pub(crate) struct Template {
    environment: Environment<'static>,
    pub thinks: bool,
    pub uses_date: bool,
}

/// The arguments of `apply_chat_template`.
pub(crate) struct Input {
    pub turns: Vec<Turn>,
    pub tools: Vec<Json>,
    /// The output ends in the cue for a reply.
    pub cued: bool,
}

/// A message, with the field names that templates know.
#[derive(Serialize)]
pub(crate) struct Turn {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Json>,
}

impl Input {
    pub fn new(turns: Vec<Turn>) -> Self {
        Self { turns, tools: Vec::new(), cued: true }
    }

    /// How many values it holds, and how many bytes of text.
    fn size(&self) -> (usize, usize) {
        let (mut values, mut bytes) = (self.turns.len(), 0);
        let mut pending: Vec<&Json> = self.tools.iter().collect();
        for turn in &self.turns {
            bytes += turn.content.len() + turn.reasoning_content.as_ref().map_or(0, String::len);
            pending.extend(&turn.tool_calls);
        }
        while let Some(value) = pending.pop() {
            values += 1;
            match value {
                Json::String(text) => bytes += text.len(),
                Json::Array(items) => pending.extend(items),
                Json::Object(fields) => {
                    bytes += fields.keys().map(String::len).sum::<usize>();
                    pending.extend(fields.values());
                }
                _ => {}
            }
        }
        (values, bytes)
    }
}

impl Turn {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning_content: None, tool_calls: Vec::new() }
    }

    pub fn append(&mut self, next: Turn, separator: &str) {
        self.content.extend([separator, &next.content]);
        self.tool_calls.extend(next.tool_calls);
    }
}

impl Template {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax);
        // Debug mode copies variables, and so users' text, into errors.
        environment.set_debug(false);
        jinja::install(&mut environment);
        for (name, spelling) in named_tokens {
            environment.add_global(name.clone(), spelling.clone());
        }
        environment.add_template_owned(NAME, jinja::portable(source))?;
        let (thinks, uses_date) = (source.contains("</think>"), source.contains("strftime_now"));
        Ok(Self { environment, thinks, uses_date })
    }

    pub fn render(&self, input: &Input, latches: Latches) -> Result<String, Error> {
        let (values, bytes) = input.size();
        let mut environment = self.environment.clone();
        let steps = BASE_STEPS + STEPS_PER_VALUE * values + STEPS_PER_BYTE * bytes;
        environment.set_fuel(Some(steps as u64));
        let limit =
            BASE_OUTPUT_BYTES + OUTPUT_BYTES_PER_VALUE * values + OUTPUT_BYTES_PER_BYTE * bytes;
        let mut output = BoundedOutput { bytes: Vec::with_capacity(bytes), limit };

        let strftime_now = move |format: &str| {
            latches.day.unwrap_or_else(Day::today).format(format).map_err(invalid)
        };
        let tools = Some(&input.tools).filter(|tools| !tools.is_empty());
        let variables = context! {
            messages => Value::from(Serde(&input.turns)),
            tools => Value::from(Serde(tools)),
            documents => Value::from(()),
            add_generation_prompt => input.cued,
            enable_thinking => latches.thinking.map_or(Value::UNDEFINED, Value::from),
            strftime_now => Value::from_function(strftime_now),
        };
        let outcome = environment.get_template(NAME)?.render_captured_to(variables, &mut output);
        match outcome {
            Ok(_) => String::from_utf8(output.bytes).map_err(invalid),
            Err(error) if error.kind() == ErrorKind::WriteFailure => {
                Err(invalid(format!("its output passed the limit of {limit} bytes")))
            }
            Err(error) => Err(error),
        }
    }
}

struct BoundedOutput {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, text: &str) -> Result<String, Error> {
        let named_tokens = BTreeMap::from([("bos_token".to_owned(), "<s>".to_owned())]);
        let latches = Latches { day: Some(Day { year: 2031, month: 2, day: 3 }), thinking: None };
        let input = Input::new(vec![Turn::new(Role::User, text)]);
        Template::new(source, &named_tokens)?.render(&input, latches)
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
            (
                "{{ [0.00001, 1e16, 5000.0] | tojson }} {{ 1e-7 | string }}",
                "[1e-05, 1e+16, 5000.0] 1e-07",
            ),
            ("{{ strftime_now('%d %b %Y') }}", "03 Feb 2031"),
            ("{% if tools is none and add_generation_prompt %}yes{% endif %}", "yes"),
            (
                "{{ none is iterable }} {{ '' is sequence }} {{ enable_thinking is defined }}",
                "False True False",
            ),
            ("a {%- generation %}\nb{%endgeneration -%} c", "abc"),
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

    #[test]
    fn a_runaway_template_is_stopped() {
        let endless =
            "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}";
        assert_eq!(
            render(&endless.replace("BODY", ""), "").unwrap_err().kind(),
            ErrorKind::OutOfFuel
        );
        let error = render(&endless.replace("BODY", &"x".repeat(1000)), "").unwrap_err();
        assert!(error.to_string().contains("output passed the limit"), "{error}");
    }
}
