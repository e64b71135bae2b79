//! How many of a source file's definitions a preview keeps, beside a cut by lines of the same size.
//!
//! ```sh
//! find DIR -name '*.py' | cargo run --release -p hearth-context --example preview_definitions -- 8000
//! ```
//!
//! It reads paths from standard input, and skips files that fit the size. A definition is what the
//! grammar's own tags query finds, which previews do not use. It is kept if the line of its name is.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::error::Error;
use std::time::{Duration, Instant};

use hearth_context::compaction::preview;
use tree_sitter::{Language, Parser, Query, QueryCursor, QueryError, StreamingIterator};

#[derive(Default)]
struct Count {
    files: usize,
    definitions: usize,
    by_syntax: usize,
    by_lines: usize,
    /// Files of which the cut by lines keeps more.
    losses: usize,
    /// Files that were cut by lines after all.
    fallbacks: usize,
    slowest: Duration,
}

fn main() -> Result<(), Box<dyn Error>> {
    let characters: usize = std::env::args().nth(1).ok_or("give a size in characters")?.parse()?;
    let grammars = grammars()?;
    let mut counts: BTreeMap<_, Count> = BTreeMap::new();
    for path in std::io::stdin().lines() {
        let path = path?;
        let grammar = path.rsplit('.').next().and_then(|ending| grammars.get_key_value(ending));
        let (Some((ending, (language, tags))), Ok(text)) =
            (grammar, std::fs::read_to_string(&path))
        else {
            continue;
        };
        let rows = definition_rows(language, tags, &text)?;
        if text.chars().count() <= characters || rows.is_empty() {
            continue;
        }
        let numbered = text.lines().zip(1..).map(|(line, number)| format!("{number:>6}\t{line}\n"));
        for (form, text) in [("numbered", numbered.collect()), ("plain", text.clone())] {
            counts.entry((form, *ending)).or_default().add(&text, &path, &rows, characters);
        }
    }
    println!(
        "form      ending  files  definitions  by syntax  by lines  losses  fallbacks  slowest"
    );
    for ((form, ending), count) in counts {
        let Count { files, definitions, losses, fallbacks, slowest, .. } = count;
        let [syntax, lines] =
            [count.by_syntax, count.by_lines].map(|kept| 100.0 * kept as f64 / definitions as f64);
        println!(
            "{form:<9} {ending:<6} {files:>6} {definitions:>12} {syntax:>9.1}% {lines:>8.1}% \
             {losses:>7} {fallbacks:>10}  {slowest:.0?}"
        );
    }
    Ok(())
}

impl Count {
    fn add(&mut self, text: &str, path: &str, rows: &BTreeSet<usize>, characters: usize) {
        let started = Instant::now();
        let by_syntax = preview(text, path, characters, usize::MAX);
        self.slowest = self.slowest.max(started.elapsed());
        let by_lines = preview(text, "", characters, usize::MAX);
        assert!(by_syntax.chars().count() <= characters, "{path}");
        self.fallbacks += usize::from(by_syntax == by_lines);
        let [by_syntax, by_lines] = [by_syntax, by_lines].map(|shown| kept(text, rows, &shown));
        self.files += 1;
        self.definitions += rows.len();
        self.by_syntax += by_syntax;
        self.by_lines += by_lines;
        self.losses += usize::from(by_lines > by_syntax);
    }
}

/// Each line that is shown counts for one definition, however many are spelled alike.
fn kept(text: &str, rows: &BTreeSet<usize>, shown: &str) -> usize {
    let mut wanted: HashMap<&str, usize> = HashMap::new();
    for (_, line) in text.lines().enumerate().filter(|(row, _)| rows.contains(row)) {
        *wanted.entry(line).or_default() += 1;
    }
    let is_wanted = |line: &&str| {
        wanted.get_mut(*line).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
    };
    shown.lines().filter(is_wanted).count()
}

fn definition_rows(
    language: &Language,
    tags: &Query,
    text: &str,
) -> Result<BTreeSet<usize>, Box<dyn Error>> {
    let mut parser = Parser::new();
    parser.set_language(language)?;
    let tree = parser.parse(text, None).ok_or("no tree")?;
    let (mut cursor, mut rows) = (QueryCursor::new(), BTreeSet::new());
    let mut matches = cursor.matches(tags, tree.root_node(), text.as_bytes());
    while let Some(found) = matches.next() {
        let named = |start: &str| {
            let mut captures = found.captures().iter();
            captures.find(|capture| tags.capture_names()[capture.index as usize].starts_with(start))
        };
        rows.extend(
            named("definition.").and(named("name")).map(|name| name.node.start_position().row),
        );
    }
    Ok(rows)
}

fn grammars() -> Result<HashMap<&'static str, (Language, Query)>, QueryError> {
    let typescript =
        [tree_sitter_javascript::TAGS_QUERY, tree_sitter_typescript::TAGS_QUERY].concat();
    let mut grammars = HashMap::new();
    for (ending, grammar, tags) in [
        ("rs", tree_sitter_rust::LANGUAGE, tree_sitter_rust::TAGS_QUERY),
        ("py", tree_sitter_python::LANGUAGE, tree_sitter_python::TAGS_QUERY),
        ("js", tree_sitter_javascript::LANGUAGE, tree_sitter_javascript::TAGS_QUERY),
        ("ts", tree_sitter_typescript::LANGUAGE_TYPESCRIPT, &typescript),
        ("go", tree_sitter_go::LANGUAGE, tree_sitter_go::TAGS_QUERY),
        ("java", tree_sitter_java::LANGUAGE, tree_sitter_java::TAGS_QUERY),
    ] {
        let language = Language::from(grammar);
        let query = Query::new(&language, tags)?;
        grammars.insert(ending, (language, query));
    }
    Ok(grammars)
}
