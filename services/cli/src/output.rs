//! Text for people and for programs. Nothing that a model or a server wrote can steer a terminal.

use std::io::{self, Write};

use crate::table::Table;

/// `text` with its control characters written out, except line feeds and tabs.
pub fn printable(text: &str) -> String {
    escape(text, |character| character.is_control() && !matches!(character, '\n' | '\t'))
}

/// `text` with the `chosen` characters written out, as in a Rust literal.
pub fn escape(text: &str, chosen: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if chosen(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Writes to standard output at once. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(printable(text).as_bytes())?;
    stdout.flush()
}

/// Prints `value` as one line.
pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    // JSON itself lets DEL and the C1 controls through.
    print(&(escape_json(&value.to_string(), char::is_control) + "\n"))
}

/// One line of `json`, with the `chosen` characters of its strings as `\u` escapes.
pub fn escape_json(json: &str, chosen: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if chosen(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                escaped.push_str(&format!("\\u{unit:04x}"));
            }
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Drops digits that are only noise.
pub fn round(value: f64, decimals: i32) -> f64 {
    let scale = 10_f64.powi(decimals);
    (value * scale).round() / scale
}

/// Lines of columns: the first aligned left, for names, and the others right, for numbers.
pub fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> String {
    let Some((header, rows)) = rows.split_first() else { return String::new() };
    let mut table = Table::new(1, header);
    rows.iter().for_each(|row| table.push(row));
    table.text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_written_out() {
        assert_eq!(printable("é\t\x1b[2J\r\u{9b}\n"), "é\t\\u{1b}[2J\\r\\u{9b}\n");
    }

    #[test]
    fn escaped_json_means_the_same() {
        let value = serde_json::json!({ "text": "\u{9b}é😀" });
        let escaped = escape_json(&value.to_string(), |character| !character.is_ascii());
        assert!(escaped.is_ascii());
        assert_eq!(serde_json::from_str::<serde_json::Value>(&escaped).unwrap(), value);
    }

    #[test]
    fn columns_line_up() {
        let rows = [["TIER", "USED"], ["hbm", "1.5 GiB"]].map(|row| row.map(String::from));
        assert_eq!(table(&rows), "TIER     USED\nhbm   1.5 GiB\n");
    }
}
