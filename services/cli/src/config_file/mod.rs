//! The `--config` file. Its keys become the defaults of the flags of the same name, so flags,
//! variables and keys cannot drift apart, and override each other in that order.
//!
//! One file may serve a whole cluster: each role skips the keys that only other roles have.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::builder::PossibleValue;
use clap::{Arg, ArgAction, Command, CommandFactory};
use hearth_gateway::CacheConfig;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};

use crate::roles::access::{self, AccessTables};
use crate::{Hearth, text_file};

const FLAG: &str = "config";

/// The keys that are no flags: tables, and what must stay out of the process list.
#[derive(Default, Deserialize)]
pub struct Credentials {
    /// The file that they come from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    #[serde(skip)]
    pub access: AccessTables,
    #[serde(default, alias = "cluster-secret", deserialize_with = "secret")]
    pub cluster_secret: Option<String>,
    #[serde(skip)]
    pub cache: CacheConfig,
}

const CREDENTIAL_KEYS: &[&str] = &["cluster-secret", "prices", "global-prefix", "compaction"];

/// How like a known key an unknown one must be, for that to be suggested.
const LIKENESS: f64 = 0.8;

/// serde's own error would quote a secret that is all digits and has no quotes.
fn secret<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Option::deserialize(deserializer).map_err(|_| serde::de::Error::custom("it takes a string"))
}

/// Makes a subcommand read a file.
pub fn flag() -> Arg {
    Arg::new(FLAG)
        .long(FLAG)
        .env("HEARTH_CONFIG")
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .help("A TOML file of credentials and of these settings; flags and variables override it")
}

/// `command` with the defaults of the file that `arguments` name, if they name one.
pub fn apply(command: Command, arguments: &[OsString]) -> anyhow::Result<(Command, Credentials)> {
    // The file may hold what is required. Any other mistake is reported by the real parse.
    let first_look = command.clone().ignore_errors(true).try_get_matches_from(arguments).ok();
    let named = first_look.as_ref().and_then(|matches| {
        let (role, matches) = matches.subcommand()?;
        Some((role, matches.try_get_one::<PathBuf>(FLAG).ok()??))
    });
    match named {
        Some((role, path)) => File::read(path)?.apply(command, role),
        None => Ok((command, Credentials::default())),
    }
}

/// Who may call, by the config file as it is now. All of it is checked again.
pub fn read_again(path: &Path) -> anyhow::Result<AccessTables> {
    Ok(File::read(path)?.apply(Hearth::command(), "gateway")?.1.access)
}

/// Who may call, by a file that says nothing else.
pub fn read_tenants(path: &Path) -> anyhow::Result<AccessTables> {
    let file = File::read(path)?;
    file.entries(access::KEYS.to_vec())?;
    file.parse()
}

struct File<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> File<'a> {
    fn read(path: &'a Path) -> anyhow::Result<Self> {
        Ok(Self { path, text: text_file::read(path)? })
    }

    fn apply(&self, mut command: Command, role: &str) -> anyhow::Result<(Command, Credentials)> {
        let flags = command.get_subcommands().flat_map(settings).filter_map(Arg::get_long);
        let known = flags.chain(access::KEYS).chain(CREDENTIAL_KEYS.iter().copied());
        for (key, value) in self.entries(known.collect())? {
            let name = flag_name(&key);
            let find = |role| settings(role).find(|flag| flag.get_long() == Some(&name)).cloned();
            let Some(flag) = command.find_subcommand(role).and_then(find) else { continue };
            let values = values(&flag, value)
                .map_err(|cause| self.mistake(key.span().start, &format!("`{key}`: {cause}")))?;
            let with_default = |flag: Arg| flag.default_values(values).required(false);
            command =
                command.mut_subcommand(role, |role| role.mut_arg(flag.get_id(), with_default));
        }
        let (path, access) = (Some(self.path.to_owned()), self.parse()?);
        Ok((command, Credentials { path, access, cache: self.parse()?, ..self.parse()? }))
    }

    /// The keys at the top, in their order. Each is one of the `known` flag names.
    fn entries(&self, known: Vec<&str>) -> anyhow::Result<Vec<(Spanned<String>, Value)>> {
        let table: BTreeMap<Spanned<String>, Value> =
            toml::from_str(&self.text).map_err(|error| self.refusal("", &error))?;
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut seen = HashSet::new();
        for (key, _) in &entries {
            let name = flag_name(key);
            if !known.contains(&name.as_str()) {
                let cause = format!("unknown field `{key}`{}", suggestion(&name, &known));
                return Err(self.mistake(key.span().start, &cause));
            }
            if !seen.insert(name) {
                return Err(self.mistake(key.span().start, &format!("`{key}` is set twice")));
            }
        }
        Ok(entries)
    }

    fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        let document =
            toml::Deserializer::parse(&self.text).map_err(|error| self.refusal("", &error))?;
        serde_path_to_error::deserialize(document).map_err(|error| {
            let names_itself = error.inner().message().starts_with("unknown field");
            let key = if names_itself { String::new() } else { format!("`{}`: ", error.path()) };
            self.refusal(&key, error.inner())
        })
    }

    /// The parser's own report quotes the line, which may hold a secret.
    fn refusal(&self, key: &str, error: &toml::de::Error) -> anyhow::Error {
        self.mistake(
            error.span().map_or(0, |span| span.start),
            &format!("{key}{}", error.message()),
        )
    }

    fn mistake(&self, offset: usize, cause: &str) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {cause}", self.path.display())
    }
}

fn flag_name(key: &Spanned<String>) -> String {
    key.get_ref().replace('_', "-")
}

fn suggestion(name: &str, known: &[&str]) -> String {
    let likeness = known.iter().map(|known| (strsim::jaro_winkler(name, known), known));
    match likeness.max_by(|left, right| left.0.total_cmp(&right.0)) {
        Some((LIKENESS.., known)) => format!("; did you mean `{}`?", known.replace('-', "_")),
        _ => String::new(),
    }
}

/// The flags of `role` that a file may set, if it reads one.
fn settings(role: &Command) -> impl Iterator<Item = &Arg> {
    let reads_file = role.get_arguments().any(|flag| flag.get_id() == FLAG);
    let is_setting = |flag: &Arg| flag.get_id() != FLAG && flag.get_id() != "json";
    role.get_arguments().filter(move |flag| reads_file && is_setting(flag))
}

/// `value` as it would be typed after `flag`, once the flag's own parser has accepted it.
fn values(flag: &Arg, value: Value) -> anyhow::Result<Vec<String>> {
    let items = match (value, flag.get_action()) {
        (Value::Array(items), ArgAction::Append) => items,
        (single, _) => vec![single],
    };
    let alone = Arg::new("value").long("value");
    let alone = alone.value_parser(flag.get_value_parser().clone());
    let mut checker = Command::new("").no_binary_name(true).arg(alone);
    let choices = flag.get_possible_values();
    let choices: Vec<_> = choices.iter().map(PossibleValue::get_name).collect();
    let mut texts = Vec::new();
    for item in items {
        let text = match item {
            Value::String(text) => text,
            Value::Array(_) | Value::Table(_) => bail!("it takes a string or a number"),
            number => number.to_string(),
        };
        if let Err(error) = checker.try_get_matches_from_mut([format!("--value={text}")]) {
            match error.source() {
                Some(cause) => bail!("{cause}"),
                None if choices.is_empty() => bail!("{text:?} is not a value for it"),
                None => bail!("{text:?} is not one of {}", choices.join(", ")),
            }
        }
        texts.push(text);
    }
    Ok(texts)
}
