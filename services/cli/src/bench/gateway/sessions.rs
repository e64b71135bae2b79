//! gRPC turns on histories of several lengths. The sessions take turns, so that none finds its
//! history in the CPU's caches for having just run.

use std::time::Instant;

use hearth_proto::v1::Role;

use super::Args;
use super::agent::{NEW_TOKENS, REPLY_TOKENS, prose};
use super::server::Server;
use crate::bench::report::{Row, percentile, row};
use crate::client::{ReplyOptions, Session, Turn};

const TIMED_TURNS: usize = 15;
const SESSIONS_PER_ROW: usize = 5;
const TOKENS_PER_OLD_TURN: u32 = 1000;

/// Sessions of one length, whose turns add as much each.
#[derive(Default)]
struct Group {
    new_tokens: u32,
    sessions: Vec<Session>,
    prompts: Vec<f64>,
    firsts: Vec<f64>,
    totals: Vec<f64>,
}

pub async fn run(args: &Args) -> anyhow::Result<Vec<Row>> {
    let server = Server::up(&args.model.name).await?;
    let (mut groups, mut random) = (Vec::new(), 0);
    let histories = [args.tokens / 100, args.tokens / 10, args.tokens];
    let short_turns = histories.map(|tokens| (tokens, NEW_TOKENS));
    for (tokens, new_tokens) in short_turns.into_iter().chain([(histories[0], 10 * NEW_TOKENS)]) {
        let mut group = Group { new_tokens, ..Group::default() };
        for _ in 0..SESSIONS_PER_ROW {
            let mut session = Session::open(server.connect().await?, None, None).await?;
            for _ in 0..tokens.div_ceil(TOKENS_PER_OLD_TURN) {
                send(&mut session, &prose(&mut random, TOKENS_PER_OLD_TURN)).await?;
            }
            group.sessions.push(session);
        }
        groups.push(group);
    }
    for round in 0..TIMED_TURNS * SESSIONS_PER_ROW {
        for group in &mut groups {
            let (text, started) = (prose(&mut random, group.new_tokens), Instant::now());
            let turn = send(&mut group.sessions[round % SESSIONS_PER_ROW], &text).await?;
            group.totals.push(started.elapsed().as_secs_f64() * 1e3);
            group.firsts.push(turn.ttft_ms);
            group.prompts.push(turn.usage.prompt_tokens.into());
        }
    }
    let rows = groups.into_iter().map(|mut group| {
        row([
            ("prompt_tokens", (percentile(&mut group.prompts, 50) as u64).into()),
            ("new_tokens", group.new_tokens.into()),
            ("first_token_ms", percentile(&mut group.firsts, 50).into()),
            ("stored_ms", percentile(&mut group.totals, 50).into()),
        ])
    });
    Ok(rows.collect())
}

pub async fn send(session: &mut Session, text: &str) -> anyhow::Result<Turn> {
    let options = ReplyOptions { max_tokens: Some(REPLY_TOKENS), ..ReplyOptions::default() };
    session.send(Role::User, text, &options, |_| Ok(())).await
}
