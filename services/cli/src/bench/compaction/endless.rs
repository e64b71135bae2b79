//! One long session, with no time between its turns. It fails if the session overflows, if a prefix
//! changes unreported, or if anything that was sent cannot be read back.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use hearth_proto::v1::{self, part::Kind, read_result_request::Result as Wanted};
use serde_json::Value;

use super::{
    Args,
    agent::{self, Agent},
};
use crate::bench::report::{Row, percentile, row};
use crate::{client::explain, output::round};

const TURNS: u32 = 200;
/// The session is reported in this many stretches, each with results of the same sizes.
const STRETCHES: u32 = 5;
const LARGE_BYTES: [usize; 3] = [50_000, 500_000, 5_000_000];
const SMALL_BYTES: [usize; 8] = [100, 1600, 400, 3200, 200, 800, 12_800, 6400];

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let (server, turns) = (args.server().await?, args.turns.unwrap_or(TURNS));
    let mut agent = Agent::start(&server, v1::CompactionSettings::default()).await?;
    let (mut rows, mut last_prompt_tokens, stretch) = (Vec::new(), 0, turns.div_ceil(STRETCHES));
    for first in (0..turns).step_by(stretch as usize) {
        let (mut times, mut stages, mut most_tokens) = (Vec::new(), BTreeMap::new(), 0);
        let (end, cpu_before) = ((first + stretch).min(turns), server.cpu_milliseconds()?);
        for turn in first..end {
            let messages = agent.messages(result(turn, stretch), agent::user_text(turn));
            let answer = agent.step(messages).await.with_context(|| format!("turn {turn}"))?;
            let is_prefix = answer.usage.cached_tokens >= last_prompt_tokens;
            ensure!(is_prefix || answer.breaks().count() > 0, "turn {turn} changed the prefix");
            last_prompt_tokens = answer.usage.prompt_tokens;
            most_tokens = most_tokens.max(answer.result.window.unwrap_or_default().used_tokens);
            times.push(answer.total_ms);
            for v1::Compaction { stage, failure, .. } in answer.result.compactions {
                let name = if failure.is_empty() { stage } else { "failed".to_owned() };
                *stages.entry(name).or_insert(0) += 1;
            }
        }
        let cpu_ms = (server.cpu_milliseconds()? - cpu_before) as f64 / f64::from(end - first);
        rows.push(row([
            ("turns", end.into()),
            ("median_turn_ms", percentile(&mut times, 50).into()),
            ("cpu_ms_a_turn", round(cpu_ms, 1).into()),
            ("resident_mb", (server.resident_bytes()? / 1_000_000).into()),
            ("most_tokens", most_tokens.into()),
            ("stages", stages.into_iter().collect::<Value>()),
        ]));
    }
    read_back(&mut agent, turns, stretch).await?;
    Ok(rows)
}

fn result(turn: u32, stretch: u32) -> String {
    let large = LARGE_BYTES.get((stretch - 1 - turn % stretch) as usize);
    agent::file(turn.into(), *large.unwrap_or(&SMALL_BYTES[turn as usize % SMALL_BYTES.len()]))
}

async fn read_back(agent: &mut Agent, turns: u32, stretch: u32) -> anyhow::Result<()> {
    let session_id = agent.session_id.clone();
    let mut request = v1::GetSessionRequest { session_id, ..Default::default() };
    let mut index = 0;
    agent.call_id = None;
    while index < turns {
        let page = agent.client.get_session(request.clone()).await.map_err(explain)?.into_inner();
        for mut turn in page.turns {
            for place in turn.omitted {
                let message = turn.messages.get_mut(place.message_index as usize);
                let part =
                    message.and_then(|message| message.parts.get_mut(place.part_index as usize));
                if let Some(Kind::Result(result)) = part.and_then(|part| part.kind.as_mut()) {
                    result.text = read_result(agent, place).await?;
                }
            }
            let sent = agent.messages(result(index, stretch), agent::user_text(index));
            ensure!(turn.messages == sent, "turn {index} is not stored as it was sent");
            agent.call_id = agent::call_id(&turn.result.unwrap_or_default());
            index += 1;
        }
        ensure!(page.next_page_token.is_empty() == (index == turns), "{index} turns are stored");
        request.page_token = page.next_page_token;
    }
    Ok(())
}

async fn read_result(agent: &mut Agent, place: v1::PartRef) -> anyhow::Result<String> {
    let (session_id, result) = (agent.session_id.clone(), Some(Wanted::Part(place)));
    let mut request = v1::ReadResultRequest { session_id, result, offset: 0 };
    let mut text = String::new();
    loop {
        let piece = agent.client.read_result(request.clone()).await.map_err(explain)?.into_inner();
        text += &piece.text;
        request.offset = piece.next_offset;
        if request.offset == 0 {
            return Ok(text);
        }
    }
}
