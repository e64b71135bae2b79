//! A source file cut at its syntax: imports and signatures first, then whole units while they fit.
//!
//! It only leaves lines out. Those that stay are the tool's own, with any numbers that it put there.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::syntax::{self, Definition};

const MAX_SOURCE_BYTES: usize = 2 << 20;
/// Stands for each run of lines that is left out.
const GAP: &str = "...\n";
/// Before the signatures, imports may take one part in this many of the room.
const IMPORT_PARTS: usize = 8;

/// As `cat -n`, `grep -n`, `nl` and agents' readers write it.
static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^ *L?[0-9]+(?:\t|→| ?[:|│]|\r?\n?$)").expect("a valid pattern"));

/// `None` unless `text` is code in the language of `path`, and a definition of it can be shown.
pub fn outline(
    text: &str,
    path: &str,
    most_characters: usize,
    most_lines: usize,
) -> Option<String> {
    let language = syntax::language(path).filter(|_| text.len() <= MAX_SOURCE_BYTES)?;
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let mut units = syntax::units(&language, &without_numbers(&lines))?;
    units.definitions.sort_by_key(|definition| (definition.is_local, definition.depth));
    let (shared, local): (Vec<&Definition>, Vec<_>) =
        units.definitions.iter().partition(|definition| !definition.is_local);
    let first_line = |it: &&Definition| it.signature.start..it.signature.start + 1;

    let mut page = Page::new(&lines, most_lines);
    page.fill(units.imports.iter().cloned(), most_characters / IMPORT_PARTS);
    let with_imports = page.kept_lines;
    page.fill(shared.iter().map(first_line), most_characters);
    if page.kept_lines == with_imports {
        return None;
    }
    page.fill(shared.iter().map(|definition| definition.signature.clone()), most_characters);
    page.fill(units.imports.iter().cloned(), most_characters);
    page.fill(units.headings.into_iter(), most_characters);
    page.fill(local.iter().map(first_line), most_characters);
    let mut wholes: Vec<_> = shared.iter().map(|definition| definition.whole.clone()).collect();
    wholes.sort_by_key(Range::len);
    page.fill(wholes.into_iter(), most_characters);
    page.fill(units.statements.into_iter(), most_characters);
    page.fill(
        (0..lines.len()).filter(|&row| lines[row].trim().is_empty()).map(|row| row..row + 1),
        0,
    );
    Some(page.write())
}

/// The code alone, line for line. Beside numbered lines, any other is the tool's own remark.
fn without_numbers(lines: &[&str]) -> String {
    let codes: Vec<_> = lines.iter().map(|line| Some(&line[NUMBER.find(line)?.end()..])).collect();
    if 2 * codes.iter().flatten().count() <= lines.len() {
        return lines.concat();
    }
    let is_padded =
        codes.iter().flatten().all(|code| code.starts_with(' ') || code.trim().is_empty());
    let mut source = String::new();
    for code in codes.into_iter().map(Option::unwrap_or_default) {
        let code = code.strip_prefix(' ').filter(|_| is_padded).unwrap_or(code);
        source.extend([code.trim_start_matches('\u{feff}').trim_end_matches('\n'), "\n"]);
    }
    source
}

/// The lines chosen so far, and what they take with their gaps.
struct Page<'a> {
    lines: &'a [&'a str],
    widths: Vec<usize>,
    is_kept: Vec<bool>,
    kept_lines: usize,
    most_lines: usize,
    characters: usize,
}

impl<'a> Page<'a> {
    fn new(lines: &'a [&'a str], most_lines: usize) -> Self {
        let widths = lines.iter().map(|line| line.chars().count()).collect();
        let is_kept = vec![false; lines.len()];
        Self { lines, widths, is_kept, kept_lines: 0, most_lines, characters: GAP.len() }
    }

    /// Takes each unit whole or not at all, if it fits or makes the page no longer.
    fn fill(&mut self, units: impl Iterator<Item = Range<usize>>, most_characters: usize) {
        for unit in units {
            let unit = unit.start..unit.end.min(self.lines.len());
            let new_rows = || unit.clone().filter(|&row| !self.is_kept[row]);
            let new_characters: usize = new_rows().map(|row| self.widths[row]).sum();
            let kept_lines = self.kept_lines + new_rows().count();
            // Gaps change only where they touch the unit.
            let around = unit.start.saturating_sub(1)..(unit.end + 1).min(self.lines.len());
            let starts_gap =
                |&row: &usize| !self.is_kept[row] && (row == around.start || self.is_kept[row - 1]);
            let gaps_before = around.clone().filter(starts_gap).count();
            let edges = [around.start..unit.start, unit.end..around.end].into_iter().flatten();
            let gaps_after = edges.filter(|&row| !self.is_kept[row]).count();
            let characters =
                self.characters + new_characters + GAP.len() * gaps_after - GAP.len() * gaps_before;
            let fits =
                characters <= most_characters.max(self.characters) && kept_lines <= self.most_lines;
            if fits && !unit.is_empty() {
                self.is_kept[unit].fill(true);
                self.characters = characters;
                self.kept_lines = kept_lines;
            }
        }
    }

    fn write(&self) -> String {
        let mut text = String::new();
        for (row, line) in self.lines.iter().enumerate() {
            if self.is_kept[row] {
                text += line;
            } else if row == 0 || self.is_kept[row - 1] {
                text += GAP;
            }
        }
        text
    }
}
