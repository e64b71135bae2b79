//! Which of JSON's types a schema admits, for a format that writes values without quotes.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value;

const TYPES: [&str; 7] = ["string", "null", "boolean", "integer", "number", "array", "object"];

/// Ends a cycle of references, and keeps many parameters that share a long list cheap.
const MOST_ALTERNATIVES: usize = 256;

/// A set of [`TYPES`], one bit each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kinds(u8);

/// The kinds of a tool's parameters.
#[derive(Default)]
pub struct Parameters(HashMap<String, Kinds>);

impl Parameters {
    pub fn new(schema: &Value) -> Self {
        // Many references may lead to one large object.
        let mut seen = HashSet::new();
        let objects = branches(schema, schema).into_iter();
        let objects = objects.filter(|&object| seen.insert(ptr::from_ref(object)));
        let properties = objects.filter_map(|object| object["properties"].as_object()).flatten();
        Self(properties.map(|(key, value)| (key.clone(), Kinds::of(value, schema))).collect())
    }

    pub fn kinds(&self, key: &str) -> Kinds {
        self.0.get(key).copied().unwrap_or(Kinds::ALL)
    }
}

impl Kinds {
    const ALL: Self = Self(u8::MAX);

    /// `root` is the document that references in `schema` point into.
    pub fn of(schema: &Value, root: &Value) -> Self {
        Self::union(branches(schema, root).into_iter().map(Self::of_branch))
    }

    pub fn has_string(self) -> bool {
        self.has("string")
    }

    pub fn is_only_string(self) -> bool {
        self == Self::named("string")
    }

    pub fn has(self, name: &str) -> bool {
        self.0 & Self::named(name).0 != 0
    }

    /// The value that `text` spells. It is a string unless it reads as something else that fits.
    pub fn read(self, text: &str) -> Value {
        // Templates print earlier calls' values as Python does, and models copy them.
        let parsed = match text.trim() {
            "True" => Some(Value::Bool(true)),
            "False" => Some(Value::Bool(false)),
            "None" if !self.has_string() => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        };
        let fits = |value: &Value| !value.is_string() && self.0 & Self::of_value(value).0 != 0;
        parsed.filter(|value| fits(value) || !self.has_string()).unwrap_or_else(|| text.into())
    }

    fn of_branch(schema: &Value) -> Self {
        match (&schema["type"], listed_values(schema)) {
            (Value::String(name), _) => Self::named(name),
            (Value::Array(names), _) if names.len() <= MOST_ALTERNATIVES => {
                Self::union(names.iter().filter_map(Value::as_str).map(Self::named))
            }
            (_, Some(values)) if values.len() <= MOST_ALTERNATIVES => {
                Self::union(values.iter().map(Self::of_value))
            }
            _ => Self::ALL,
        }
    }

    fn of_value(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::named("string"),
            Value::Null => Self::named("null"),
            Value::Bool(_) => Self::named("boolean"),
            Value::Number(number) if number.is_f64() => Self::named("number"),
            Value::Number(_) => Self::union(["integer", "number"].map(Self::named)),
            Value::Array(_) => Self::named("array"),
            Value::Object(_) => Self::named("object"),
        }
    }

    fn named(name: &str) -> Self {
        TYPES.iter().position(|known| *known == name).map_or(Self::ALL, |bit| Self(1 << bit))
    }

    fn union(sets: impl IntoIterator<Item = Self>) -> Self {
        Self(sets.into_iter().fold(0, |all, Self(bits)| all | bits))
    }
}

/// The values of a schema's `const` or `enum`.
pub fn listed_values(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or_else(|| schema["enum"].as_array().map(Vec::as_slice))
}

/// The alternatives that a schema stands for, with `$ref`, `anyOf` and `oneOf` followed. One that
/// says more than these is its own alternative.
pub fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let (mut pending, mut branches, mut followed) = (vec![schema], Vec::new(), 0);
    while let Some(schema) = pending.pop() {
        let fits = |more: &&[Value]| (1..=MOST_ALTERNATIVES - followed).contains(&more.len());
        match alternatives(schema, root).filter(fits) {
            Some(alternatives) => {
                followed += alternatives.len();
                pending.extend(alternatives.iter().rev());
            }
            None => branches.push(schema),
        }
    }
    branches
}

fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Option<&'a [Value]> {
    // Arguments are an object, whether or not their schema says so.
    let is_implied = |keyword: &str| keyword == "type" && ptr::eq(schema, root);
    let rules = schema.as_object()?.iter();
    let mut rules = rules.filter(|(keyword, _)| !is_annotation(keyword) && !is_implied(keyword));
    let (keyword, value) = rules.next().filter(|_| rules.next().is_none())?;
    match (keyword.as_str(), value) {
        ("$ref", Value::String(target)) => {
            root.pointer(target.strip_prefix('#')?).map(std::slice::from_ref)
        }
        ("anyOf" | "oneOf", Value::Array(alternatives)) => Some(alternatives),
        ("allOf", Value::Array(only)) if only.len() == 1 => Some(only),
        _ => None,
    }
}

/// Whether a keyword leaves every value valid.
pub fn is_annotation(keyword: &str) -> bool {
    const ANNOTATIONS: [&str; 10] = [
        "$comment",
        "$defs",
        "$id",
        "$schema",
        "default",
        "definitions",
        "deprecated",
        "description",
        "examples",
        "title",
    ];
    ANNOTATIONS.contains(&keyword)
}
