//! Writes the grammar of a reply: thinking, and then an answer or calls.
//!
//! It admits only what the parser reads back the same way. Every run of white space outside a
//! string or text is bounded, as is the number of calls, so a weak model cannot stall there.
//!
//! Names in capitals are lexemes. The lexer never goes back, so lexemes that can start alike each
//! include their leading white space.

use serde_json::{Value, json};

use super::compiler::check_length;
use super::{schema, xml};
use crate::reply::{CALL_CLOSES, CALL_OPENS, THINKING_CLOSES, THINKING_OPENS};
use crate::{OutputFormat, Token, Tool, ToolFormat};

const MAX_CALLS: usize = 32;
const BASICS: &str = "ANY: /(?s:.*)/\nGAP: /[ \\n]{1,4}/\n";

/// What a reply may be.
pub struct Shape<'a> {
    pub format: ToolFormat,
    pub thinking: Thinking,
    /// The form of a reply that calls nothing. `None` if it must call.
    pub answer: Option<&'a OutputFormat>,
    pub calls: Vec<Call<'a>>,
    pub one_call_only: bool,
    /// A control token that may precede a call which has no tags.
    pub call_token: Option<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thinking {
    Never,
    Optional,
    /// The prompt has opened the block.
    Open,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub tool: &'a Tool,
    /// Otherwise its arguments are any object.
    pub follows_schema: bool,
}

/// Rules, a line each. A short schema can make long ones, so they are refused as they grow.
#[derive(Default)]
pub struct Rules(String);

impl Rules {
    pub fn add(&mut self, rule: &str) -> Result<(), String> {
        self.0.extend([rule, "\n"]);
        check_length(&self.0)
    }
}

impl Shape<'_> {
    /// A digest of all that its grammar follows from. It is far cheaper than writing the grammar,
    /// and no tenant can find another shape that has it.
    pub fn name(&self) -> String {
        let Self { format, thinking, answer, calls, one_call_only, call_token } = self;
        let calls: Vec<_> = (calls.iter())
            .map(|Call { tool, follows_schema }| {
                (&tool.name, tool.strict, follows_schema.then_some([&tool.schema]))
            })
            .collect();
        let rest = format!("{format:?} {thinking:?} {answer:?} {one_call_only} {call_token:?}");
        let text = serde_json::to_vec(&(calls, rest)).expect("a schema has text for keys");
        blake3::hash(&text).to_string()
    }

    /// Fails for a schema that the tool format cannot express.
    pub fn write(&self) -> Result<String, String> {
        let (mut rules, mut bodies) = (vec![self.start()], Vec::new());
        if let Some(format) = self.answer {
            bodies.push("answer");
            rules.push(self.answer(format)?);
        }
        if !self.calls.is_empty() {
            bodies.push("calls");
            rules.extend([self.sequence_of_calls(), self.choice_of_call()?]);
        }
        Ok(format!("{}\nbody: {}\n{BASICS}", rules.join("\n"), bodies.join(" | ")))
    }

    fn has_prose(&self) -> bool {
        self.answer == Some(&OutputFormat::Text)
    }

    fn start(&self) -> String {
        let (thought, opening) = match self.thinking {
            Thinking::Never => return "start: body".to_owned(),
            Thinking::Optional => ("thought?", format!("GAP? {} ", literal(THINKING_OPENS))),
            Thinking::Open => ("thought", String::new()),
        };
        // Where any text would do, the model may also stop in the middle of a thought.
        let unfinished = if self.has_prose() { " | THINKING" } else { "" };
        format!(
            "start: {thought} body{unfinished}\nTHINKING: {opening}ANY\nthought[lazy]: THINKING {}",
            literal(THINKING_CLOSES)
        )
    }

    fn answer(&self, format: &OutputFormat) -> Result<String, String> {
        let json = |schema: &Value| format!("answer: GAP? {}", schema::rule(schema, true));
        Ok(match format {
            OutputFormat::Text => format!("answer: PROSE\nPROSE: ANY{}", self.not_prose()),
            OutputFormat::Json => json(&json!({ "type": "object" })),
            OutputFormat::Schema(schema) => schema::check_size(schema).map(|()| json(schema))?,
        })
    }

    /// Takes from any text what would be read as something else.
    fn not_prose(&self) -> String {
        let mut exceptions = String::new();
        if self.thinking == Thinking::Optional {
            exceptions += &format!(r" & ~(/\s*/ {} ANY)", literal(THINKING_OPENS));
        }
        if self.format == ToolFormat::Llama3 {
            exceptions += r#" & ~(/\s*\{\s*"(name"|parameters"|type": ?"function")/ ANY)"#;
        } else if self.calls.is_empty() {
            exceptions += &format!(" & ~(ANY {} ANY)", literal(CALL_OPENS));
        }
        exceptions
    }

    fn sequence_of_calls(&self) -> String {
        if self.format == ToolFormat::Llama3 {
            // Its template refuses a message with several calls.
            let tag = self.call_token.map(|token| format!("<[{token}]>? ")).unwrap_or_default();
            if !self.has_prose() {
                // These are JSON's own lexemes, so an answer in JSON may start the same way.
                return format!(r#"calls: {tag}GAP? "{{" "\"name\"" ": " call "}}""#);
            }
            let opens = r#"GAP? "{" "\"type\": \"function\", "? "\"name\": ""#;
            return format!("calls: {tag}OPENS call \"}}\"\nOPENS: {opens}");
        }
        let (opens, closes) = (literal(CALL_OPENS), literal(&format!("\n{CALL_CLOSES}")));
        let first = if self.has_prose() { format!("PROSE {opens}") } else { "OPENS".to_owned() };
        let more = if self.one_call_only { 0 } else { MAX_CALLS - 1 };
        let others = if more > 0 { format!("(OPENS tagged){{0,{more}}}") } else { String::new() };
        let envelope = match self.format {
            ToolFormat::Qwen3Coder => r#""\n<function=" call "</function>""#,
            _ => r#""\n{\"name\": " call "}""#,
        };
        format!(
            "calls: first tagged {others} GAP?\nfirst[lazy]: {first}\nOPENS: GAP? {opens}\n\
             tagged: {envelope} {closes}"
        )
    }

    /// A call from its name to the end of its arguments.
    fn choice_of_call(&self) -> Result<String, String> {
        let (mut choices, mut rules) = (Vec::new(), Rules::default());
        for (index, &Call { tool, follows_schema }) in self.calls.iter().enumerate() {
            let arguments = if follows_schema {
                format!("arguments_{index}")
            } else {
                "any_arguments".to_owned()
            };
            let name = match self.format {
                ToolFormat::Qwen3Coder => format!("{}>\n", tool.name),
                ToolFormat::Llama3 => format!("{}, \"parameters\": ", literal(&tool.name)),
                _ => format!("{}, \"arguments\": ", literal(&tool.name)),
            };
            choices.push(format!("{} {arguments}", literal(&name)));
            if follows_schema && self.format == ToolFormat::Qwen3Coder {
                xml::add_arguments(&mut rules, &arguments, tool)?;
            } else if follows_schema {
                let schema = schema::of_arguments(&tool.schema)?;
                rules.add(&format!("{arguments}: {}", schema::rule(&schema, tool.strict)))?;
            }
        }
        rules.add(&match self.format {
            ToolFormat::Qwen3Coder => xml::basics(),
            _ => format!("any_arguments: {}", schema::rule(&json!({ "type": "object" }), true)),
        })?;
        Ok(format!("call: {}\n{}", choices.join(" | "), rules.0))
    }
}

/// Lark's strings are JSON's. Its lexer takes no DEL, which JSON leaves unescaped.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
