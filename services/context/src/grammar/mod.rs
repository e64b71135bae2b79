//! Grammars that hold a reply to its rules, so that no rule has to edit the prompt.
//!
//! A gateway writes the grammar, in llguidance's dialect of Lark, and sends that text with the job.
//! It has compiled the same text itself, so whatever cannot be enforced is refused before a worker
//! hears of it. Only a strict tool or an output schema can be refused: any other tool whose schema
//! is too odd takes any JSON object.

mod compiler;
mod lark;
mod recent;
mod schema;
mod xml;

use std::sync::Arc;

pub use llguidance::Matcher;

pub(crate) use self::compiler::Compiler;
use self::lark::{Call, Shape, Thinking};
use crate::{OutputFormat, Renderer, ReplyRules, Token, ToolChoice, ToolFormat};

/// Past this many tools, only the strict ones follow their schemas. It bounds the search for the
/// odd one among them too.
const MAX_GUIDED_TOOLS: usize = 128;

/// Why a reply cannot be held to its rules. Sending the request again will not help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrammarError {
    /// A call is required, and nothing may be called.
    #[error("`tool_choice` asks for {0}, and no such tool is available")]
    NoTool(String),
    /// A strict tool's schema uses something that no grammar here can express.
    #[error("the schema of the strict tool {name:?} cannot be enforced: {cause}")]
    StrictTool {
        /// The tool's.
        name: String,
        /// What is wrong with its schema.
        cause: String,
    },
    /// The output's schema cannot be enforced, for this cause.
    #[error("the output schema cannot be enforced: {0}")]
    Output(String),
    /// The parts are too large together, or the grammar did not come from a gateway.
    #[error("the reply's grammar cannot be enforced: {0}")]
    Whole(String),
}

impl Renderer {
    /// The grammar of the replies that keep `rules`, unless every reply does. This takes
    /// milliseconds unless the same rules were seen recently.
    pub fn grammar(&self, rules: &ReplyRules) -> Result<Option<Arc<str>>, GrammarError> {
        let Some(shape) = self.shape(rules)? else { return Ok(None) };
        let (compiler, name) = (&self.compiler, shape.name());
        if let Some(settled) = compiler.settled(&name) {
            return Ok(Some(settled));
        }
        let settled: Arc<str> = match shape.write() {
            Ok(draft) if compiler.check(&draft).is_ok() => draft.into(),
            _ => loosen(shape, compiler)?.into(),
        };
        compiler.settle(&name, &settled);
        Ok(Some(settled))
    }

    /// Where a reply that began with `generated` stands in `grammar`. It blocks like
    /// [`Self::grammar`].
    pub fn matcher(&self, grammar: &str, generated: &[Token]) -> Result<Matcher, GrammarError> {
        let mut matcher = self.compiler.compile(grammar).map_err(GrammarError::Whole)?;
        let strays = |_| GrammarError::Whole("the reply so far does not follow it".to_owned());
        if !generated.is_empty() {
            matcher.consume_tokens(generated).map_err(strays)?;
        }
        Ok(matcher)
    }

    fn shape<'a>(&self, rules: &ReplyRules<'a>) -> Result<Option<Shape<'a>>, GrammarError> {
        let required = match rules.choice {
            ToolChoice::Auto | ToolChoice::None => None,
            ToolChoice::Required => Some("a tool call".to_owned()),
            ToolChoice::Named(name) => Some(format!("the tool {name:?}")),
            ToolChoice::Prefixed(prefix) => {
                Some(format!("a tool whose name starts with {prefix:?}"))
            }
        };
        let (format, must_call) = (self.tool_format(), required.is_some());
        // A schema also fixes the order of the keys, which can cost a capable model an optional
        // one. So a model that was trained for tools is left free where it was not told otherwise.
        let needs_schema = (must_call || format == ToolFormat::Plain)
            && rules.callable().count() <= MAX_GUIDED_TOOLS;
        let calls: Vec<Call> = (rules.callable())
            .map(|tool| Call { tool, follows_schema: tool.strict || needs_schema })
            .collect();
        if let Some(required) = required.filter(|_| calls.is_empty()) {
            return Err(GrammarError::NoTool(required));
        }
        if rules.tools.is_empty() && rules.masked.is_empty() && *rules.output == OutputFormat::Text
        {
            return Ok(None);
        }
        let thinking = match (rules.in_thinking, self.thinks()) {
            (true, _) => Thinking::Open,
            (false, true) => Thinking::Optional,
            (false, false) => Thinking::Never,
        };
        Ok(Some(Shape {
            format,
            thinking,
            answer: (!must_call).then_some(rules.output),
            calls,
            // A model that was not trained for tools repeats its calls for as long as it may.
            one_call_only: rules.one_call_only
                || format == ToolFormat::Plain
                || matches!(rules.choice, ToolChoice::Named(_)),
            call_token: self.compiler.llama_call_token(),
        }))
    }
}

/// Finds what is wrong with a shape that does not compile, and gives up the schemas that it may.
fn loosen(mut shape: Shape, compiler: &Compiler) -> Result<String, GrammarError> {
    let try_part = |part: Shape| compiler.try_out(&part.write()?);
    if shape.answer.is_some() {
        try_part(Shape { calls: Vec::new(), ..shape }).map_err(GrammarError::Output)?;
    }
    let mut calls = std::mem::take(&mut shape.calls);
    for call in calls.iter_mut().filter(|call| call.follows_schema).take(MAX_GUIDED_TOOLS) {
        match try_part(Shape { answer: None, calls: vec![*call], ..shape }) {
            Err(cause) if call.tool.strict => {
                return Err(GrammarError::StrictTool { name: call.tool.name.clone(), cause });
            }
            tried => call.follows_schema = tried.is_ok(),
        }
    }
    let whole = |calls: Vec<Call>| {
        let grammar = Shape { calls, ..shape }.write()?;
        compiler.check(&grammar).map(|()| grammar)
    };
    let only_strict = calls.iter().map(|&call| Call { follows_schema: call.tool.strict, ..call });
    whole(calls.clone()).or_else(|_| whole(only_strict.collect())).map_err(GrammarError::Whole)
}
