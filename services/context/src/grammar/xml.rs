//! The grammar of a tool's parameters in Qwen3-Coder's format.
//!
//! A string has no quotes there, so its limits become a regular expression. Any other value is JSON.

use serde_json::Value;

use super::lark::{Rules, literal};
use super::schema;
use crate::Tool;
use crate::reply::PARAMETER_CLOSES;
use crate::reply::kinds::{Kinds, branches, is_annotation, listed_values};

/// The rules that every tool may use.
pub fn basics() -> String {
    let closes = literal(PARAMETER_CLOSES);
    format!(
        "any_arguments: (\"<parameter=\" /[^<>\\n]{{1,128}}/ \">\\n\" any_value \"\\n\")*\n\
         any_value[lazy]: ANY {closes}\n\
         CLOSES: \"\\n\" {closes}\n\
         CLOSES_EARLY: ANY {closes} /(?s:.+)/"
    )
}

/// Adds the rule `name`, of the tool's parameters in its schema's order, and the rules that it needs.
pub fn add_arguments(rules: &mut Rules, name: &str, tool: &Tool) -> Result<(), String> {
    let root = schema::of_arguments(&tool.schema)?;
    let object = match branches(&root, &root)[..] {
        [referred] if referred["type"] == "object" => referred,
        _ => &root,
    };
    only_keywords(object, tool, &["type", "properties", "required", "additionalProperties"])?;
    let required = object["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_listed =
        |key: &Value| key.as_str().is_some_and(|key| object["properties"].get(key).is_some());
    let Some(properties) =
        object["properties"].as_object().filter(|_| required.iter().all(is_listed))
    else {
        return match required {
            [] if object["additionalProperties"] == false => rules.add(&format!("{name}: \"\"")),
            [] if !object["additionalProperties"].is_object() => {
                rules.add(&format!("{name}: any_arguments"))
            }
            _ => Err("this model's tool format needs every key in `properties`".to_owned()),
        };
    };

    let mut parameters = Vec::new();
    for (index, (key, property)) in properties.iter().enumerate() {
        if key.contains(['<', '>', '\n']) {
            return Err(format!("this model's tool format cannot spell the key {key:?}"));
        }
        let mut values = Vec::new();
        for branch in branches(property, &root) {
            let label = format!("{name}_{index}_{}", values.len());
            rules.add(&value(&label, branch, &root, tool)?)?;
            values.push(label);
        }
        let opens = literal(&format!("<parameter={key}>\n"));
        let optional = if required.iter().any(|needed| needed == key) { "" } else { "?" };
        parameters.push(format!("({opens} ({}) \"\\n\"){optional}", values.join(" | ")));
    }
    rules.add(&format!("{name}: \"\" {}", parameters.join(" ")))
}

/// The rule `label`, of one kind of value and its closing tag.
fn value(label: &str, branch: &Value, root: &Value, tool: &Tool) -> Result<String, String> {
    if *branch == false || listed_values(branch).is_some_and(<[Value]>::is_empty) {
        return Err("a parameter has no valid value".to_owned());
    }
    let kinds = Kinds::of(branch, root);
    if !kinds.has_string() {
        let document = standing_alone(branch, root)?;
        // Templates print earlier calls' booleans as Python does, and models copy them.
        let is_boolean = kinds.has("boolean") && listed_values(branch).is_none();
        let python = if is_boolean { "\"True\" | \"False\" | " } else { "" };
        return Ok(format!("{label}: ({python}{}) CLOSES", schema::rule(&document, tool.strict)));
    }

    let mut known = vec!["type", "enum", "const", "minLength", "maxLength"];
    known.extend(schema::is_any_string(&branch["format"]).then_some("format"));
    only_keywords(branch, tool, &known)?;
    if let Some(values) = listed_values(branch) {
        let spell = |value: &Value| match value {
            Value::String(text) => literal(&format!("{text}\n{PARAMETER_CLOSES}")),
            other => literal(&format!("{other}\n{PARAMETER_CLOSES}")),
        };
        return Ok(format!(
            "{label}: {}",
            values.iter().map(spell).collect::<Vec<_>>().join(" | ")
        ));
    }
    let (least, most) = (branch["minLength"].as_u64(), branch["maxLength"].as_u64());
    if least.is_none() && most.is_none() {
        return Ok(format!("{label}: any_value"));
    }
    let (least, most) = (least.unwrap_or(0), most.map(|most| most.to_string()).unwrap_or_default());
    let lexeme = label.to_uppercase();
    Ok(format!("{label}: {lexeme}\n{lexeme}: (/(?s:.{{{least},{most}}})/ CLOSES) & ~CLOSES_EARLY"))
}

/// A part of `root` as a document of its own, with the definitions that it may refer to.
fn standing_alone(part: &Value, root: &Value) -> Result<Value, String> {
    const REFERENCE: &str = r#""$ref":""#;
    let mut document = part.clone();
    let refers = part.to_string().contains(REFERENCE);
    for keyword in ["$defs", "definitions"].into_iter().filter(|_| refers) {
        if let Some((document, shared)) = document.as_object_mut().zip(root.get(keyword)) {
            document.insert(keyword.to_owned(), shared.clone());
        }
    }
    let is_definition =
        |target: &str| target.starts_with("#/$defs/") || target.starts_with("#/definitions/");
    if !document.to_string().split(REFERENCE).skip(1).all(is_definition) {
        return Err("this model's tool format can follow references only into `$defs`".to_owned());
    }
    Ok(document)
}

fn only_keywords(schema: &Value, tool: &Tool, known: &[&str]) -> Result<(), String> {
    let mut keywords = schema.as_object().into_iter().flat_map(|schema| schema.keys());
    match keywords.find(|keyword| !is_annotation(keyword) && !known.contains(&keyword.as_str())) {
        Some(keyword) if tool.strict => {
            Err(format!("this model's tool format cannot express {keyword:?} there"))
        }
        _ => Ok(()),
    }
}
