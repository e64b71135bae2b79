//! Compaction, driven the way that a gateway drives it. Here a token is about a byte.

mod declared;
mod fuzz;
mod previews;
mod properties;
mod stages;
mod summaries;

use std::sync::LazyLock;

use hearth_context::compaction::{
    Compactor, Entry, Occasion, Policy, Prepared, Situation, Stage, SummaryRequest, Unfit, View,
};
use hearth_context::{
    Conversation, Message, OutputFormat, Part, Renderer, Role, Token, ToolCall, ToolResult,
};
use serde_json::{Map, Value, json};

use crate::model::{Family, VERBATIM, renderer};
use crate::templates::{ids, section, spell, tool, user};

const WINDOW_TOKENS: usize = 16_384;
static RENDERER: LazyLock<Renderer> = LazyLock::new(|| renderer(Family::ByteLevel, VERBATIM));

/// Plays the model.
type Summarizer = fn(&SummaryRequest) -> Message;

struct Session {
    policy: Policy,
    view: View,
    history: Vec<Message>,
    log: Vec<Entry>,
    prepared: Option<Prepared>,
    summarizer: Summarizer,
}

impl Session {
    fn new(policy: Policy) -> Self {
        let (view, summarizer) = (View::new(opening()), good_summary);
        Self { policy, view, history: Vec::new(), log: Vec::new(), prepared: None, summarizer }
    }

    /// After a first request and `count` rounds with results of `bytes`, all sent whole.
    fn with_rounds(policy: Policy, count: usize, bytes: usize) -> Self {
        let mut session = Self::new(policy);
        session.push(user("Fix the build."));
        for index in 0..count {
            session.push(calls(&[("read", json!({ "path": format!("f{index}.rs") }))]));
            session.push(results(&[&lines(bytes)]));
        }
        session.push(Message::new(Role::Assistant, "Done."));
        session
    }

    fn compactor(&self) -> Compactor<'_> {
        Compactor::new(&RENDERER, &self.policy, WINDOW_TOKENS)
    }

    fn push(&mut self, message: Message) {
        self.history.push(message.clone());
        self.view.push(message);
    }

    fn send(&mut self, message: Message) -> Vec<Stage> {
        let entries = self.try_send(vec![message], Situation::default()).expect("room");
        entries.iter().map(|entry| entry.stage).collect()
    }

    fn try_send(&mut self, new: Vec<Message>, situation: Situation) -> Result<Vec<Entry>, Unfit> {
        let (compactor, mut view) = (self.compactor(), self.view.clone());
        new.iter().for_each(|message| view.push(message.clone()));
        let situation = Situation { prepared: self.prepared.as_ref(), ..situation };
        let mut entries = compactor.trim(&mut view, &situation)?;
        if let Some(request) = compactor.summary_request(&view, Occasion::Auto) {
            let attempt = compactor.read_summary(&request, &(self.summarizer)(&request));
            entries.push(compactor.conclude(&mut view, attempt));
        }
        entries.extend(compactor.fit(&mut view)?);
        self.view = view;
        self.history.extend(new);
        self.log.extend(entries.clone());
        Ok(entries)
    }

    fn idle(&mut self) {
        let compactor = self.compactor();
        if let Some(request) = compactor.summary_request(&self.view, Occasion::Ahead) {
            self.prepared = compactor.read_summary(&request, &(self.summarizer)(&request)).ok();
        }
    }

    fn compact(&mut self) -> Option<Entry> {
        let (compactor, mut view) = (self.compactor(), self.view.clone());
        let request = compactor.summary_request(&view, Occasion::Manual { instructions: None })?;
        let attempt = compactor.read_summary(&request, &(self.summarizer)(&request));
        let entry = compactor.conclude(&mut view, attempt);
        self.view = view;
        self.log.push(entry.clone());
        Some(entry)
    }

    fn prompt(&self) -> Vec<Token> {
        ids(&RENDERER, &self.view.conversation())
    }

    fn shown(&self) -> String {
        spell(&RENDERER, &self.prompt())
    }
}

fn opening() -> Conversation {
    let (system, tools) = (vec![section("Be brief.", true)], vec![tool("read")]);
    Conversation { system, tools, ..Conversation::default() }
}

fn summary(request: &SummaryRequest, note: &str) -> Message {
    let OutputFormat::Schema(schema) = &request.output else { panic!("a schema") };
    let keys = schema["properties"].as_object().expect("properties").keys();
    let notes: Map<_, _> = keys.map(|key| (key.clone(), json!(format!("{note} {key}")))).collect();
    Message::new(Role::Assistant, Value::from(notes).to_string())
}

fn good_summary(request: &SummaryRequest) -> Message {
    summary(request, "noted")
}

fn lines(bytes: usize) -> String {
    "some output\n".repeat(bytes.div_ceil(12))[..bytes].to_owned()
}

fn calls(calls: &[(&str, Value)]) -> Message {
    let call = |(index, (name, arguments)): (usize, &(&str, Value))| {
        let (id, name) = (index.to_string(), name.to_string());
        Part::Call(ToolCall { id, name, arguments: arguments.clone() })
    };
    Message::with_parts(Role::Assistant, calls.iter().enumerate().map(call).collect())
}

/// A text that starts with `!` is a failure.
fn results(texts: &[&str]) -> Message {
    let result = |(index, text): (usize, &&str)| {
        let (call_id, is_error) = (index.to_string(), text.starts_with('!'));
        Part::Result(ToolResult { call_id, text: text.to_string(), is_error })
    };
    Message::with_parts(Role::Tool, texts.iter().enumerate().map(result).collect())
}
