//! Lays out tables in aligned columns. Each cell is shown as one line of plain text, whatever
//! characters it holds.

use std::io::{self, IsTerminal};

use ratatui::crossterm::terminal;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: &str = "  ";
/// A name is not cut shorter than this, even if the line must then wrap.
const SHORTEST_NAME: usize = 12;

pub struct Table {
    /// This many leading columns hold names, and are aligned left. The others hold numbers.
    names: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(names: usize, header: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut table = Self { names, rows: Vec::new() };
        table.push(header);
        table
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows.push(row.into_iter().map(|cell| one_line(cell.as_ref())).collect());
    }

    /// Fitted to standard output, if that is a terminal.
    pub fn text(&self) -> String {
        let size = io::stdout().is_terminal().then(terminal::size).and_then(Result::ok);
        let columns = size.map(|(columns, _)| columns.into()).filter(|&columns| columns > 0);
        self.lines(columns.unwrap_or(usize::MAX)).iter().map(|line| format!("{line}\n")).collect()
    }

    /// The header first. The longest names lose their middles, so as to fit in `most_columns`.
    pub fn lines(&self, most_columns: usize) -> Vec<String> {
        let widths = self.widths(most_columns);
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                let cell = shorten(cell, width);
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if column < self.names { cell + &padding } else { padding + &cell }
            });
            cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }

    fn widths(&self, most_columns: usize) -> Vec<usize> {
        let cells = |column: usize| self.rows.iter().filter_map(move |row| row.get(column));
        let widest = |column| cells(column).map(|cell| cell.width()).max();
        let mut widths: Vec<_> = (0..).map_while(widest).collect();
        while widths.iter().map(|width| width + GAP.len()).sum::<usize>() - GAP.len() > most_columns
            && let Some(width) = widths.iter_mut().take(self.names).max()
            && *width > SHORTEST_NAME
        {
            *width -= 1;
        }
        widths
    }
}

/// `text` with all that could move the cursor or reorder a line written out.
pub fn one_line(text: &str) -> String {
    crate::output::escape(text, |character| character.is_control() || is_directional(character))
}

/// Whether it is one of Unicode's marks for the direction of text, or a line or paragraph separator.
fn is_directional(character: char) -> bool {
    matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Hosts differ at their starts, and ports and ids at their ends.
fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let within = |characters: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        let fits = |character: &char| {
            room.checked_sub(character.width().unwrap_or(0)).map(|left| room = left).is_some()
        };
        characters.take_while(fits).collect()
    };
    let end_width = width / 3;
    let start = within(&mut text.chars(), width - end_width - 1);
    let end = within(&mut text.chars().rev(), end_width);
    start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_takes_one_aligned_line_that_fits() {
        let mut table = Table::new(1, ["NAME", "USED"]);
        table.push(["日本", "1.5 GiB"]);
        table.push(["a\n\x1b[2J\u{202e}", "0 B"]);
        let whole = [
            "NAME                     USED",
            "日本                  1.5 GiB",
            r"a\n\u{1b}[2J\u{202e}      0 B",
        ];
        assert_eq!(table.lines(80), whole);
        assert_eq!(table.lines(22)[2], r"a\n\u{1b…02e}      0 B");
    }
}
