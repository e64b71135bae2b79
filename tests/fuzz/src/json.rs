//! Mutants of a JSON tree. They are JSON again, so they get past the syntax to the meaning.

use std::mem;

use rand::{Rng, rngs::StdRng};
use serde_json::{Value, json};

use crate::{Input, bytes::EDGES, pick};

/// Up to serde's own limit of 128, and on both sides of Hearth's 64.
const DEPTHS: [usize; 6] = [1, 1, 2, 60, 70, 130];
const MOST_NODES_TO_REPEAT: usize = 30;

impl Input for Value {
    fn mutate(&mut self, donor: &Self, random: &mut StdRng) {
        let spare = nodes(donor);
        let index = random.random_range(0..nodes(self).len());
        let node = find(self, &mut { index }).expect("the node was counted");
        let is_alike = |other: &&Value| mem::discriminant(*other) == mem::discriminant(node);
        let alike: Vec<_> = spare.iter().copied().filter(is_alike).collect();
        let like = if alike.is_empty() { donor } else { *pick(&alike, random) };

        match random.random_range(0..12) {
            0 => *node = (*pick(&spare, random)).clone(),
            1 | 2 => *node = like.clone(),
            3 => *node = pick(&[json!(null), json!([]), json!({}), json!("")], random).clone(),
            4 => (0..*pick(&DEPTHS, random)).for_each(|_| nest(node)),
            _ => vary(node, like, random),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.to_string().into_bytes()
    }
}

/// Changes `node`, and keeps its type.
fn vary(node: &mut Value, like: &Value, random: &mut StdRng) {
    match node {
        Value::Null => *node = like.clone(),
        Value::Bool(truth) => *truth = !*truth,
        Value::Number(_) if random.random_ratio(2, 3) => *node = json!(pick(&EDGES, random)),
        Value::Number(_) => {
            let odd = [json!(-1), json!(i64::MIN), json!(0.5), json!(1e-300), json!(1e300)];
            *node = pick(&odd, random).clone();
        }
        Value::String(text) => mutate_string(text, like.as_str().unwrap_or_default(), random),
        Value::Array(items) => {
            let at = random.random_range(0..=items.len());
            let spare = like.as_array().filter(|spare| !spare.is_empty());
            match (random.random_range(0..4), items.get(at).cloned(), spare) {
                (0, Some(_), _) => drop(items.remove(at)),
                (1, Some(item), _) => {
                    let is_small = nodes(&item).len() <= MOST_NODES_TO_REPEAT;
                    let times = if is_small { *pick(&[1, 1, 5, 40], random) } else { 1 };
                    items.splice(at..at, vec![item; times]);
                }
                (2, _, Some(spare)) => items.insert(at, pick(spare, random).clone()),
                _ => items.rotate_left(at),
            }
        }
        Value::Object(fields) => {
            let spare: Vec<_> = like.as_object().into_iter().flatten().collect();
            let at = random.random_range(0..=fields.len());
            match fields.keys().nth(at).cloned() {
                Some(mut key) if random.random() => {
                    let field = fields.shift_remove(&key).filter(|_| random.random_ratio(1, 3));
                    key.mutate(&String::new(), random);
                    fields.extend(field.map(|field| (key, field)));
                }
                _ if spare.is_empty() => fields.clear(),
                _ => {
                    let (key, field) = *pick(&spare, random);
                    fields.insert(key.clone(), field.clone());
                }
            }
        }
    }
}

/// A string that holds JSON is mostly changed as JSON.
pub fn mutate_string(text: &mut String, donor: &str, random: &mut StdRng) {
    match serde_json::from_str(text) {
        Ok(mut inner @ (Value::Object(_) | Value::Array(_))) if random.random_ratio(3, 4) => {
            inner.mutate(&serde_json::from_str(donor).unwrap_or_else(|_| inner.clone()), random);
            *text = inner.to_string();
        }
        _ => text.mutate(&donor.to_owned(), random),
    }
}

fn nest(node: &mut Value) {
    let inner = node.take();
    *node = match inner.as_object().and_then(|fields| fields.keys().next()).cloned() {
        Some(key) => Value::from_iter([(key, inner)]),
        None => Value::Array(vec![inner]),
    };
}

fn nodes(root: &Value) -> Vec<&Value> {
    let (mut pending, mut all) = (vec![root], Vec::new());
    while let Some(node) = pending.pop() {
        all.push(node);
        pending.extend(node.as_array().into_iter().flatten());
        pending.extend(node.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    all
}

/// The node that has `skipped` others before it.
fn find<'a>(node: &'a mut Value, skipped: &mut usize) -> Option<&'a mut Value> {
    let Some(fewer) = skipped.checked_sub(1) else { return Some(node) };
    *skipped = fewer;
    match node {
        Value::Array(items) => items.iter_mut().find_map(|item| find(item, skipped)),
        Value::Object(fields) => fields.values_mut().find_map(|field| find(field, skipped)),
        _ => None,
    }
}
