//! Plants codes in a session's first turns, and looks for them in its view after each summary.
//!
//! Truncation gets a view of the same size, filled with the newest messages.

use anyhow::Context;
use hearth_context::Renderer;
use hearth_proto::v1;

use super::{
    Args,
    agent::{self, Agent},
};
use crate::bench::report::{Row, row};
use crate::{client::explain, model};

const REPORTED: [u32; 3] = [1, 3, 10];
const SUBJECTS: [&str; 5] =
    ["build server", "release branch", "test database", "backup disk", "pager"];
const FILLER_BYTES: usize = 3000;

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let folder = model::locate_without_weights(&args.model.name).await?;
    let (renderer, server) = (model::load_renderer(&folder)?, args.server().await?);
    let settings = v1::CompactionSettings { prewarm: Some(false), ..Default::default() };
    let mut agent = Agent::start(&server, settings).await?;
    let mut history = Vec::new();
    let mut step = async |agent: &mut Agent, result: String, said: Option<String>| {
        history
            .extend(agent.call_id.as_ref().map(|_| result.clone()).into_iter().chain(said.clone()));
        agent.step(agent.messages(result, said)).await.map(|_| history.clone())
    };
    step(&mut agent, String::new(), agent::user_text(0)).await?;
    for (index, subject) in SUBJECTS.into_iter().enumerate() {
        let found =
            format!("Important: the lock of the {subject} has the code {}.", code('T', index));
        let said = format!("Remember that the {subject} is called {}.", code('U', index));
        step(&mut agent, found, Some(said)).await?;
    }

    let (mut rows, mut summaries, mut failures) = (Vec::new(), 0, 0);
    while summaries < REPORTED[REPORTED.len() - 1] {
        let said = format!("That was part {summaries}. Now review the next part of the program.");
        let history =
            step(&mut agent, agent::file(summaries.into(), FILLER_BYTES), Some(said)).await?;
        let request = v1::CompactSessionRequest {
            session_id: agent.session_id.clone(),
            ..Default::default()
        };
        let done = agent.client.compact_session(request).await.map_err(explain)?.into_inner();
        let done = done.compaction.context("there was nothing to summarise")?;
        if !done.failure.is_empty() {
            failures += 1;
            anyhow::ensure!(done.failures_in_a_row < 3, "{}", done.failure);
            continue;
        }
        summaries += 1;
        if REPORTED.contains(&summaries) {
            let truncated = newest(&renderer, &history, &done.summary)?;
            rows.push(row([
                ("summaries", summaries.into()),
                ("failures", failures.into()),
                ("planted_of_each_kind", SUBJECTS.len().into()),
                ("user_facts", count('U', &done.summary).into()),
                ("tool_facts", count('T', &done.summary).into()),
                ("user_facts_truncated", count('U', &truncated).into()),
                ("tool_facts_truncated", count('T', &truncated).into()),
            ]));
        }
    }
    Ok(rows)
}

fn code(kind: char, index: usize) -> String {
    format!("{kind}X{}", 4127 + 1093 * index)
}

fn count(kind: char, view: &str) -> usize {
    (0..SUBJECTS.len()).filter(|&index| view.contains(&code(kind, index))).count()
}

/// The end of `history`, with as many tokens as `summary` has.
fn newest(renderer: &Renderer, history: &[String], summary: &str) -> anyhow::Result<String> {
    let (mut room, mut tokens) = (Vec::new(), Vec::new());
    renderer.append(&mut room, summary)?;
    renderer.append(&mut tokens, &history.join("\n"))?;
    let kept = tokens[tokens.len().saturating_sub(room.len())..].iter();
    let bytes: Vec<u8> = kept.flat_map(|&token| renderer.token_bytes(token)).copied().collect();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
