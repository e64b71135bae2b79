//! Deletes a result from the middle of a session, and times the next turn with and without an edit.

use anyhow::Context;
use hearth_context::Renderer;
use hearth_proto::v1;

use super::{
    Args,
    agent::{self, Agent, Answer},
};
use crate::bench::{
    gateway::server::Server,
    report::{Row, percentile, row},
};
use crate::{client::explain, model};

/// Before the deleted result, in it, and after it, with the calls and the template's own.
const TOKENS: [usize; 3] = [1800, 2015, 1960];
const REPEATS: u64 = 3;

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let folder = model::locate_without_weights(&args.model.name).await?;
    let (renderer, server) = (model::load_renderer(&folder)?, args.server().await?);
    let mut rows = Vec::new();
    for (way, edit_cache) in [("recomputed", false), ("edited", true)] {
        let (mut waits, mut last) = (Vec::new(), None);
        for repeat in 0..REPEATS {
            let seed = 2 * repeat + u64::from(edit_cache);
            let (deleted, answer) = play(&server, &renderer, seed, edit_cache).await?;
            waits.push(answer.first_token_ms);
            last = Some((deleted, answer));
        }
        let (deleted, answer) = last.context("nothing was played")?;
        rows.push(row([
            ("way", way.into()),
            ("tokens_before", deleted.tokens_before.into()),
            ("tokens_after", deleted.tokens_after.into()),
            ("computed_tokens", answer.computed_tokens().into()),
            ("approximate", answer.usage.approximate.into()),
            ("ttft_ms", percentile(&mut waits, 50).into()),
        ]));
    }
    Ok(rows)
}

/// Sessions with different seeds share only their first result.
async fn play(
    server: &Server,
    renderer: &Renderer,
    seed: u64,
    edit_cache: bool,
) -> anyhow::Result<(v1::Compaction, Answer)> {
    let settings =
        v1::CompactionSettings { enabled: Some(false), prewarm: Some(false), ..Default::default() };
    let mut agent = Agent::start(server, settings).await?;
    let [before, deleted, after] = TOKENS;
    agent.step(vec![agent::user(text_of(renderer, 0, before)?)]).await?;
    let call_ids = Vec::from_iter(agent.call_id.clone());
    for (seed, tokens) in [(1, deleted), (2 + seed, after)] {
        agent.step(agent.messages(text_of(renderer, seed, tokens)?, None)).await?;
    }

    let request =
        v1::ClearResultsRequest { session_id: agent.session_id.clone(), call_ids, edit_cache };
    let cleared = agent.client.clear_results(request).await.map_err(explain)?.into_inner();
    let turn = v1::SendTurnRequest {
        session_id: agent.session_id.clone(),
        messages: agent.messages("Empty.".to_owned(), None),
        max_tokens: Some(1),
        ..Default::default()
    };
    Ok((cleared.compaction.context("nothing was cleared")?, agent.send(turn).await?))
}

fn text_of(renderer: &Renderer, seed: u64, tokens: usize) -> anyhow::Result<String> {
    let mut ids = Vec::new();
    renderer.append(&mut ids, &agent::file(seed, 16 * tokens))?;
    let bytes = ids.iter().take(tokens).flat_map(|&token| renderer.token_bytes(token));
    Ok(String::from_utf8(bytes.copied().collect())?)
}
