//! Makes the preview that stands in for a text that is too long. A preview never exceeds the length
//! that was asked for.

mod outline;
mod syntax;

use serde_json::Value;

use super::wording;
use crate::ToolCall;

/// A result's preview, which opens by saying how large the whole is. If `path` names source code and
/// `text` is that, it is cut at its syntax, and otherwise by lines.
pub fn preview(text: &str, path: &str, most_characters: usize, most_lines: usize) -> String {
    let heading = wording::preview_heading(text.chars().count(), text.lines().count());
    let Some(room) = most_characters.checked_sub(heading.chars().count()) else {
        return head_and_tail(text, most_characters, most_lines);
    };
    let outline = outline::outline(text, path, room, most_lines);
    heading + &outline.unwrap_or_else(|| head_and_tail(text, room, most_lines))
}

/// The first source file that `call` names, as an argument or as a word of a command.
pub(super) fn source_path(call: &ToolCall) -> Option<&str> {
    let values = call.arguments.as_object()?.values();
    let values = values
        .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    let is_separator = |letter: char| letter.is_whitespace() || "'\"`;|&()<>".contains(letter);
    let mut words = values.filter_map(Value::as_str).flat_map(|text| text.split(is_separator));
    words.find(|word| syntax::language(word).is_some())
}

/// The two ends of `text`, in whole lines unless that would waste half of the room.
pub(super) fn head_and_tail(text: &str, most_characters: usize, most_lines: usize) -> String {
    if text.chars().nth(most_characters).is_none() && text.lines().nth(most_lines).is_none() {
        return text.to_owned();
    }
    let Some(room) = most_characters.checked_sub(wording::GAP.chars().count() + 2) else {
        return String::new();
    };
    let head = head(text, room.div_ceil(2), most_lines.div_ceil(2));
    let tail = tail(&text[head.len()..], room / 2, most_lines / 2);
    format!("{}\n{}\n{tail}", head.strip_suffix('\n').unwrap_or(head), wording::GAP)
}

fn head(text: &str, characters: usize, lines: usize) -> &str {
    let end = text.char_indices().nth(characters).map_or(text.len(), |(offset, _)| offset);
    let end = text[..end].split_inclusive('\n').take(lines).map(str::len).sum();
    match text[..end].rfind('\n') {
        Some(newline) if newline >= end / 2 => &text[..=newline],
        _ => &text[..end],
    }
}

fn tail(text: &str, characters: usize, lines: usize) -> &str {
    let bytes: usize = text.chars().rev().take(characters).map(char::len_utf8).sum();
    let tail = &text[text.len() - bytes..];
    let bytes: usize = tail.split_inclusive('\n').rev().take(lines).map(str::len).sum();
    let (before, tail) = text.split_at(text.len() - bytes);
    match tail.find('\n') {
        Some(newline) if !before.ends_with('\n') && newline < bytes / 2 => &tail[newline + 1..],
        _ => tail,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_are_whole_lines_and_keep_to_both_limits() {
        let text: String = (1..=100).map(|line| format!("line {line}\n")).collect();
        assert_eq!(head_and_tail(&text, 45, 100), "line 1\nline 2\n[...]\nline 99\nline 100\n");
        assert_eq!(head_and_tail(&text, 9999, 3), "line 1\nline 2\n[...]\nline 100\n");
        assert_eq!(head_and_tail(&text, 9999, 100), text);
        for text in [text, "é".repeat(300), "\n".repeat(300), "字\r\n".repeat(300)] {
            for most in 0..200 {
                assert!(preview(&text, "", most, usize::MAX).chars().count() <= most);
            }
        }
    }
}
