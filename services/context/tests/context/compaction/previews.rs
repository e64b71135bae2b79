//! Previews of source code.

use hearth_context::compaction::preview;
use proptest::prelude::*;

use super::*;

/// A file's name, its import, and how it opens, fills and closes a function called NAME.
pub const LANGUAGES: [(&str, &str, [&str; 3]); 6] = [
    ("a.rs", "use std::fmt;", ["pub fn NAME(\n    size: u8,\n) {", "    step(size);", "}"]),
    ("a.py", "import os", ["def NAME(\n    size,\n):", "    step(size)", ""]),
    ("a.js", "import os from 'os';", ["const NAME = (\n  size,\n) => {", "  step(size);", "};"]),
    (
        "a.ts",
        "import os from 'os';",
        ["function NAME(\n  size: number,\n) {", "  step(size);", "}"],
    ),
    ("a.go", "package main", ["func NAME(\n\tsize int,\n) {", "\tstep(size)", "}"]),
    (
        "A.JAVA",
        "import a.B;",
        ["class C {\n  void NAME(\n    int size\n  ) {", "    step(size);", "}}"],
    ),
];

/// Of its twelve functions, only number 6 is short.
pub fn source(import: &str, [opening, step, closing]: [&str; 3]) -> String {
    let function = |index| {
        let body = match index {
            6 => step.replace("step", "short") + "\n",
            _ => format!("{step}\n").repeat(200),
        };
        format!("\n{}\n{body}{closing}\n", opening.replace("NAME", &format!("task_{index}")))
    };
    format!("{import}\n{}", (0..12).map(function).collect::<String>())
}

#[test]
fn source_keeps_its_imports_signatures_and_small_units_however_a_tool_shows_it() {
    let forms: [fn(usize, &str) -> String; 6] = [
        |_, line| format!("{line}\n"),
        |number, line| format!("{}{line}\r\n", if number == 1 { "\u{feff}" } else { "" }),
        |number, line| format!("{number:>6}\t{line}\n"),
        |number, line| format!("{number:>5}→{line}\n"),
        |number, line| format!("{number:05}| {line}\n"),
        |number, line| format!("{}{number}:{line}\n", if number == 1 { "<file>\n" } else { "" }),
    ];
    for (path, import, function) in LANGUAGES {
        for form in forms {
            let source = source(import, function);
            let text: String = source.lines().zip(1..).map(|(line, row)| form(row, line)).collect();
            let shown = preview(&text, path, 1800, usize::MAX);
            assert!(shown.chars().count() <= 1800);
            assert!(shown.contains(import) && shown.contains("short(size)"), "{shown}");
            assert_eq!(shown.matches("task_").count(), 12, "{shown}");
            assert_eq!(
                shown.matches(" size").count() + shown.matches("\tsize").count(),
                12,
                "{shown}"
            );
            assert!(preview(&text, "a.txt", 1800, usize::MAX).matches("task_").count() < 3);
        }
    }
}

#[test]
fn what_is_not_code_or_is_too_hard_to_parse_is_cut_by_lines() {
    let log =
        "FAILED test_a.py::test_b - assert 1 == 2\n".repeat(300) + "def helper():\n    pass\n";
    let garbled = "fn a() {}\n".to_owned() + &"fn ({ <[ 'x\" ]} => ;;\n".repeat(50_000);
    let deep = format!("fn a() {{ {} }}", "(".repeat(100_000));
    for (path, text) in [("test_a.py", log), ("a.rs", garbled), ("a.rs", deep)] {
        assert_eq!(preview(&text, path, 500, usize::MAX), preview(&text, "", 500, usize::MAX));
    }
}

#[test]
fn the_budget_finds_the_file_in_a_shell_command() {
    let (_, import, function) = LANGUAGES[1];
    let mut session = Session::with_rounds(Policy::default(), 0, 0);
    session.push(calls(&[(
        "shell",
        json!({ "command": ["sh", "-c", "cat 'src/a.py' | head -9999"] }),
    )]));
    session.send(results(&[&source(import, function)]));
    assert_eq!(session.shown().matches("def task_").count(), 12);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn a_preview_of_damaged_source_keeps_to_its_size(
        language in 0..LANGUAGES.len(),
        (start, length) in (0..4000_usize, 0..8000_usize),
        (characters, most_lines) in (0..3000_usize, 2..200_usize),
    ) {
        let (path, import, function) = LANGUAGES[language];
        let text = source(import, function)[start..start + length].replace("size", "größe");
        let shown = preview(&text, path, characters, most_lines);
        prop_assert!(shown.chars().count() <= characters);
        let is_ours = |line: &&str| ["...", "[...]"].contains(line) || line.starts_with("[Preview");
        prop_assert!(shown.lines().filter(|line| !is_ours(line)).count() <= most_lines);
    }
}
