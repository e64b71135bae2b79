//! Sections, tool sets, listings, scopes and volatile text.

use std::sync::Arc;

use hearth_context::topology::*;
use hearth_context::{Conversation, Day, Latches};
use serde_json::json;

use crate::templates::*;

const TODAY: Day = Day { year: 2027, month: 1, day: 3 };

fn declared(name: &str, lifetime: Lifetime, source: Source) -> DeclaredSection {
    DeclaredSection { name: name.into(), text: name.into(), lifetime, source, ..Default::default() }
}

fn volatile() -> Lifetime {
    Lifetime::Volatile { reason: "it follows the work tree".into() }
}

fn system(sections: &Sections) -> Vec<hearth_context::Section> {
    sections.clone().split().0
}

fn texts(sections: &Sections) -> Vec<String> {
    system(sections).into_iter().map(|section| section.text).collect()
}

#[test]
fn the_strongest_source_wins_and_the_append_section_follows_it() {
    use Source::*;
    let mut all = vec![declared("append", Lifetime::Static, Append)];
    for source in [Default, Custom, Agent, Coordinator, Override] {
        all.insert(all.len() / 2, declared(&format!("{source:?}"), Lifetime::Session, source));
        let sections = Sections::fix(&all, TODAY).unwrap();
        assert_eq!(texts(&sections), [format!("{source:?}"), "append".into()]);
        // Or the renderer would move it before the boundary.
        assert!(!system(&sections)[1].is_static);
    }
}

#[test]
fn sections_are_ordered_by_volatility_and_only_volatile_ones_change() {
    let lifetimes =
        [("git", volatile()), ("memory", Lifetime::Session), ("rules", Lifetime::Static)];
    let mut all = lifetimes.map(|(name, lifetime)| declared(name, lifetime, Source::Default));
    let mut sections = Sections::fix(&all, TODAY).unwrap();
    assert_eq!(sections.update(&all, TODAY), Ok(Vec::new()));

    all.iter_mut().for_each(|section| section.text = "new".into());
    let notice = Notice::Section { name: "git".into(), text: "new".into() };
    assert_eq!(sections.update(&all, TODAY), Ok(vec![notice]));
    assert_eq!(sections.update(&all, TODAY), Ok(Vec::new()));
    assert_eq!(texts(&sections), ["rules", "memory", "git"]);
}

#[test]
fn bad_sections_are_refused_by_name() {
    let refusal = |all: &[DeclaredSection]| Sections::fix(all, TODAY).unwrap_err();
    let plain = declared("a", Lifetime::Session, Source::Default);
    let lifetime = Lifetime::Volatile { reason: " ".into() };
    let placeholders = vec![Placeholder { name: "$HOME".into(), value: String::new() }];
    assert_eq!(
        refusal(&[DeclaredSection { lifetime, ..plain.clone() }]),
        SectionError::NoReason("a".into())
    );
    assert_eq!(refusal(&[plain.clone(), plain.clone()]), SectionError::Duplicate("a".into()));
    assert_eq!(
        refusal(&[DeclaredSection { placeholders, ..plain }]),
        SectionError::Placeholder("a".into())
    );
}

#[test]
fn placeholders_and_a_coarse_date_make_two_users_sections_equal() {
    for (folder, day) in [("/tmp/agent-1001", 3), ("/var/tmp/b", 28)] {
        let section = DeclaredSection {
            text: format!("Write to {folder}/out. It is $DATE."),
            placeholders: vec![Placeholder { name: "$TMPDIR".into(), value: folder.into() }],
            date: Some(DateStyle::Month),
            ..declared("a", Lifetime::Static, Source::Default)
        };
        let sections = Sections::fix(&[section], Day { day, ..TODAY }).unwrap();
        assert_eq!(texts(&sections), ["Write to $TMPDIR/out. It is 2027-01."]);
    }
}

#[test]
fn a_tool_is_known_by_its_name_and_its_schema() {
    let mut changed = tool("read");
    changed.schema["required"] = json!(["path"]);
    let before = ToolSet::new(&[tool("read"), tool("edit"), tool("write")]);
    let now = [tool("edit"), changed.clone(), tool("search")];
    let mut after = before.clone();
    let (added, removed) = (vec![tool("search")], vec!["write".to_owned()]);
    let notice = Notice::Tools { added, changed: vec![changed], removed, are_first: false };
    assert_eq!(after.update(&now), Some(notice));
    assert_eq!(after.update(&now), None);
    assert_eq!(before.first_difference(&after), Some("read"));
}

#[test]
fn a_skill_list_degrades_from_full_to_shortened_to_names() {
    let skill = |index| Entry { name: format!("s{index}"), description: "é ".repeat(200) };
    let skills: Vec<Entry> = (0..10).rev().map(skill).collect();
    let first_line = |window_tokens| {
        let Some(Notice::Attachment { text, .. }) = skill_listing(&skills, window_tokens) else {
            panic!("no listing");
        };
        assert!(text.chars().count() <= window_tokens * 4 / 100 && text.lines().count() == 10);
        text.lines().next().unwrap().trim_start_matches("- s0").chars().count()
    };
    assert_eq!([200_000, 20_000, 4_000].map(first_line), [2 + 250, 2 + 73, 0]);
    assert_eq!(agent_listing(&[]), None);
    let Some(Notice::Attachment { text, .. }) = agent_listing(&skills[..1]) else {
        panic!("no listing")
    };
    assert!(text.ends_with(skills[0].description.trim()));
}

#[test]
fn only_registered_tokens_are_global_and_a_claim_only_narrows() {
    let public = "Public rules. ".repeat(20);
    let table = json!({ "system": public, "tools": [{ "name": "read", "schema": "{\"b\": 1, \"a\": 2}" }] });
    let prefix: GlobalPrefix = serde_json::from_value(table).unwrap();
    for name in SUPPORTED {
        let renderer = Arc::new(real(name));
        let prefixes = GlobalPrefixes::new(Arc::clone(&renderer), vec![prefix.clone()]).unwrap();
        let shared = |claim, system: &str, tools: &[_]| {
            let latches = Latches { day: Some(Day { year: 2025, ..TODAY }), thinking: None };
            let (system, messages) =
                (vec![section(system, true)], vec![user(&"SECRET ".repeat(40))]);
            let prompt = renderer
                .render(&Conversation { system, tools: tools.to_vec(), messages, latches })
                .unwrap();
            spell(&renderer, &prompt.tokens[..32 * prefixes.global_blocks(claim, tools, &prompt)])
        };
        let whole = shared(Sharing::Global, &public, &prefix.tools);
        assert!(whole.contains("\"read\"") || whole.contains(">read<"), "{name}: {whole}");
        let start =
            shared(Sharing::Global, &(public.clone() + &"SECRET ".repeat(40)), &prefix.tools);
        assert!(start.contains("Public") && !(start + &whole).contains("SECRET"), "{name}");
        assert!(!shared(Sharing::Global, &"SECRET ".repeat(40), &[]).contains("SECRET"));
        assert_eq!(shared(Sharing::Tenant, &public, &prefix.tools), "");
        let (system, messages) = (vec![section(&public, false)], vec![user("SECRET")]);
        let tools = prefix.tools.clone();
        let unmarked = renderer.render(&Conversation { system, tools, ..messages.into() }).unwrap();
        let blocks = prefixes.global_blocks(Sharing::Global, &prefix.tools, &unmarked);
        assert!(spell(&renderer, &unmarked.tokens[..32 * blocks]).contains("Public"), "{name}");
        assert_eq!(shared(Sharing::Global, &public, &[tool("mcp__mail__send")]), "");
    }
}

#[test]
fn paths_and_dates_are_found_in_text() {
    let text = r"In /home/ada/src. Use (/tmp/x-1) or C:\Users\Ada, not /usr/bin or v1.2027.
        It is 2027-01-03T10:00, Sun Jan 03 2027, 3 January 2027, 1/3/2027. Knowledge ends in May 2025.";
    let found = |kind| -> Vec<&str> {
        let findings = find_volatile(text).into_iter().filter(|finding| finding.kind == kind);
        findings.map(|finding| &text[finding.range]).collect()
    };
    assert_eq!(found(FindingKind::UserPath), ["/home/ada/src", "/tmp/x-1", r"C:\Users\Ada"]);
    assert_eq!(
        found(FindingKind::Date),
        ["2027-01-03", "Jan 03 2027", "3 January 2027", "1/3/2027"]
    );
}
