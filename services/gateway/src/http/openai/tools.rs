//! Declared tools as the plain functions that a model knows, and `tool_choice` over them.
//!
//! A tool in a namespace is shown as `namespace.name`, and a custom tool as a function of one
//! string. [`Origins`] undoes both for the calls that come back.

use std::collections::{HashMap, HashSet};

use hearth_context::Tool;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    error::Error,
    turn::{ToolChoice, limits},
};

/// The one argument of a custom tool.
pub const CUSTOM_INPUT: &str = "input";

#[derive(Clone, Deserialize, Serialize)]
#[serde(expecting = "a tool object")]
pub struct Declared {
    pub r#type: String,
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    strict: Option<bool>,
    /// The format of a custom tool's input.
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<Value>,
    /// The tools in a namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<Vec<Declared>>,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Origin {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// Where each tool came from, by the name that the model knows. Plain functions have no entry.
#[derive(Default)]
pub struct Origins(HashMap<String, Origin>);

impl Declared {
    /// Whether the client runs it. The others are run by OpenAI, or have a prompt that only it knows.
    pub fn is_callable(&self) -> bool {
        matches!(self.r#type.as_str(), "function" | "custom" | "namespace")
    }
}

/// The last of each name. Namespaces of one name are joined.
pub fn merge(declared: impl IntoIterator<Item = Declared>) -> Vec<Declared> {
    let (mut merged, mut places) = (Vec::<Declared>::new(), HashMap::new());
    for mut tool in declared {
        let name = tool.name.clone().unwrap_or_else(|| tool.r#type.clone());
        let place = *places.entry(name).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(earlier) => {
                if let Some((mut members, more)) = earlier.tools.take().zip(tool.tools.as_mut()) {
                    members.append(more);
                    *more = members;
                }
                *earlier = tool;
            }
            None => merged.push(tool),
        }
    }
    merged.iter_mut().for_each(|tool| tool.tools = tool.tools.take().map(merge));
    merged
}

impl Origins {
    pub fn flatten(&mut self, declared: Vec<Declared>) -> Result<Vec<Tool>, Error> {
        let members = |tool: &Declared| tool.tools.as_ref().map_or(0, Vec::len).max(1);
        limits::check_count("tools", declared.iter().map(members).sum(), limits::MAX_TOOLS)?;
        let mut tools = Vec::new();
        for mut tool in declared {
            if tool.r#type != "namespace" {
                tools.push(self.add(None, tool)?);
                continue;
            }
            let (namespace, start) = (name_of(&mut tool)?, tools.len());
            // It is copied into the name of each member.
            limits::check_count("bytes in a namespace", namespace.len(), limits::MAX_NAME_BYTES)?;
            for member in tool.tools.unwrap_or_default() {
                tools.push(self.add(Some(&namespace), member)?);
            }
            // Tools are rendered by name, so this is where the model meets the namespace.
            let first = tools[start..].iter_mut().min_by(|one, other| one.name.cmp(&other.name));
            if let (Some(first), Some(about)) = (first, tool.description) {
                first.description.insert_str(0, &format!("All `{namespace}` tools: {about}\n\n"));
            }
        }
        Ok(tools)
    }

    pub fn restore(&self, name: String) -> Origin {
        self.0.get(&name).cloned().unwrap_or(Origin { namespace: None, name, is_custom: false })
    }

    fn add(&mut self, namespace: Option<&str>, mut declared: Declared) -> Result<Tool, Error> {
        let (name, is_custom) = (name_of(&mut declared)?, declared.r#type == "custom");
        let Declared { description, parameters, strict, format, .. } = declared;
        let mut tool = function(flat_name(namespace, &name), description, parameters, strict);
        if is_custom {
            let mut input = json!({ "type": "string" });
            if let Some(grammar) = format.as_ref().and_then(|format| format["definition"].as_str())
            {
                input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
            }
            tool.strict = true;
            tool.schema = json!({
                "type": "object",
                "properties": { CUSTOM_INPUT: input },
                "required": [CUSTOM_INPUT],
                "additionalProperties": false,
            });
        }
        if is_custom || namespace.is_some() {
            let origin = Origin { namespace: namespace.map(str::to_owned), name, is_custom };
            self.0.insert(tool.name.clone(), origin);
        }
        Ok(tool)
    }
}

pub fn function(
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
) -> Tool {
    Tool {
        name,
        description: description.unwrap_or_default(),
        schema: parameters.unwrap_or_else(|| json!({ "type": "object", "properties": {} })),
        strict: strict == Some(true),
    }
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

/// Reads `tool_choice` in either dialect's shape. Also returns the tools that it does not allow.
pub fn choose(choice: &Value, tools: &[Tool]) -> Result<(ToolChoice, Vec<String>), Error> {
    let invalid = |cause: &str| Error::Invalid(format!("`tool_choice` {cause}"));
    let mode = |mode: &Value| match mode.as_str() {
        _ if mode.is_null() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        Some("none") => Ok(ToolChoice::None),
        _ => Err(invalid("must be `auto`, `required`, `none` or an object with a `type`")),
    };
    match choice["type"].as_str() {
        None => Ok((mode(choice)?, Vec::new())),
        Some("function" | "custom") => {
            let name = referred_name(choice).ok_or_else(|| invalid("names no tool"))?;
            Ok((ToolChoice::Named(name), Vec::new()))
        }
        Some("allowed_tools") => {
            let choice = choice.get("allowed_tools").unwrap_or(choice);
            let allowed = choice["tools"].as_array().ok_or_else(|| invalid("has no `tools`"))?;
            let allowed: HashSet<_> = allowed.iter().filter_map(referred_name).collect();
            let is_allowed = |name: &str| {
                allowed.contains(name)
                    || name.rsplit_once('.').is_some_and(|(outer, _)| allowed.contains(outer))
            };
            let masked = tools.iter().map(|tool| &tool.name).filter(|name| !is_allowed(name));
            Ok((mode(&choice["mode"])?, masked.cloned().collect()))
        }
        Some(other) => Err(invalid(&format!("of type `{other:.64}` is not supported"))),
    }
}

fn referred_name(reference: &Value) -> Option<String> {
    let name = reference.get("function").unwrap_or(reference)["name"].as_str()?;
    Some(flat_name(reference["namespace"].as_str(), name))
}

fn name_of(tool: &mut Declared) -> Result<String, Error> {
    let missing = || Error::Invalid(format!("a tool of type `{:.64}` has no `name`", tool.r#type));
    tool.name.take().ok_or_else(missing)
}
