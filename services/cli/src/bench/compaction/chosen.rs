//! One session whose results are cleared oldest first, and then as the model chooses.
//!
//! The user says which results will be needed. A fact is recalled if its result is still in view.

use std::collections::HashSet;

use hearth_proto::v1;

use super::{
    Args,
    agent::{self, Agent},
    wait::settle,
};
use crate::bench::report::{Row, row};

const TURNS: u32 = 24;
const FACT_EVERY: u32 = 4;
const TASK: &str = "Read the files one by one. A few start with an access code: you will be asked \
    for every code at the end. The other files do not matter once you have read them.";

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (way, is_chosen) in [("oldest first", false), ("model", true)] {
        let server = args.server().await?;
        // No other stage may take a fact out of view. With edits, no clearing waits to repay its cost.
        let settings = v1::CompactionSettings {
            enabled: Some(false),
            chosen: Some(is_chosen),
            warm: Some(!is_chosen),
            edit_cache: Some(!is_chosen),
            ..Default::default()
        };
        let mut agent = Agent::start(&server, settings).await?;
        agent.step(vec![agent::user(TASK.to_owned())]).await?;

        let (mut facts, mut cleared, mut peak_tokens) = (HashSet::new(), HashSet::new(), 0);
        let turns = args.turns.unwrap_or(TURNS);
        for turn in 0..turns {
            let mut text = agent::file(turn.into(), args.result_bytes as usize);
            if turn % FACT_EVERY == 1 {
                text.insert_str(0, &format!("Access code: {}.\n", 4127 + 1093 * turn));
                facts.extend(agent.call_id.clone());
            }
            let answer = agent.step(agent.messages(text, None)).await?;
            peak_tokens = peak_tokens.max(answer.usage.prompt_tokens);
            let results = answer.result.compactions.into_iter().flat_map(|step| step.results);
            cleared.extend(results.map(|result| result.call_id));
            settle(&server).await?;
        }
        rows.push(row([
            ("cleared_by", way.into()),
            ("peak_tokens", peak_tokens.into()),
            ("results", turns.into()),
            ("cleared", cleared.len().into()),
            ("facts", facts.len().into()),
            ("facts_in_view", facts.difference(&cleared).count().into()),
        ]));
    }
    Ok(rows)
}
