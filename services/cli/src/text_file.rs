//! Reads the text files that users hand us: UTF-8, with or without a byte order mark.

use std::path::Path;

use anyhow::Context;

pub fn read(path: &Path) -> anyhow::Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(without_mark(&text).to_owned())
}

pub fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{FEFF}')
}
