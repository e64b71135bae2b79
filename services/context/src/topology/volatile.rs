//! Finds the dates and per-user paths that keep a text from being shared between days or users.
//!
//! They are only reported and never rewritten, since an HTTP client has not said that the model can
//! do without them.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

const USER_PATH: &str = concat!(
    r"(?:/home/|/Users/|/root/|/tmp/|/var/folders/|/run/user/|[A-Za-z]:\\+Users\\+)",
    r#"[^\s"'`<>(),;]*[^\s"'`<>(),;.:]"#,
);
const MONTH: &str = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*";

static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let dates = [
        "20[0-9]{2}[-/][01][0-9][-/][0-3][0-9]".to_owned(),
        "[0-3]?[0-9]/[0-3]?[0-9]/20[0-9]{2}".to_owned(),
        format!("{MONTH} [0-3]?[0-9],? 20[0-9]{{2}}"),
        format!("[0-3]?[0-9] {MONTH},? 20[0-9]{{2}}"),
    ];
    let pattern = format!(r"(?-u:\b)(?:{})|{USER_PATH}", dates.join("|"));
    Regex::new(&pattern).expect("a valid pattern")
});

/// A stretch of text that is likely to differ for the next user, or tomorrow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What it looks like.
    pub kind: FindingKind,
    /// Its bytes.
    pub range: Range<usize>,
}

/// What a [`Finding`] looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    /// A path in a home or temporary folder.
    UserPath,
    /// A date that names a day.
    Date,
}

/// The per-user paths and the dates of `text`, in order.
pub fn find_volatile(text: &str) -> Vec<Finding> {
    let finding = |found: regex::Match<'_>| {
        let is_path = found.as_str().starts_with('/') || found.as_str().contains('\\');
        let kind = if is_path { FindingKind::UserPath } else { FindingKind::Date };
        Finding { kind, range: found.range() }
    };
    PATTERN.find_iter(text).map(finding).collect()
}
