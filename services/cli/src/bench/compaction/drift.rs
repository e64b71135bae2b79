//! How far the next token's distribution moves when a recorded session loses its older results.
//!
//! It runs the engine with no server, since it needs the probability of every token.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use hearth_context::{Conversation, Message, Prompt, Renderer, Role};
use hearth_engine::{Engine, Event, Model, Request, Stage};
use hearth_kvstore::{Chain, Pool, PoolConfig, Splice, Token};

use crate::bench::{
    replay::transcript::{self, Transcript},
    report::{Row, row},
    stopwatch,
};
use crate::{model, output::round, text_file};

const SESSIONS: usize = 60;
const MOST_CHARACTERS: usize = 14_000;
const POOL_BYTES: u64 = 1 << 30;
const PLACEHOLDER: &str = "[Result cleared.]";

/// The log-probability of each token.
type Distribution = Vec<f32>;

pub fn run(folder: &Path, transcripts: &Path) -> anyhow::Result<Vec<Row>> {
    let (renderer, model) = (model::load_renderer(folder)?, Model::load(folder)?);
    let pool = Pool::open(PoolConfig::new(model.block_bytes(), POOL_BYTES))?;
    let engine = Engine::start(model, pool)?;
    let (mut samples, mut deleted_tokens) = (Vec::new(), 0);
    let text = text_file::read(transcripts)?;
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let transcript = Transcript::parse(line, MOST_CHARACTERS)?;
        let Some(last) = transcript.turns().checked_sub(1) else { continue };
        let (whole, short) = render_both(&renderer, transcript.prompt(last))?;
        let deleted = whole.tokens.len().saturating_sub(short.tokens.len());
        if deleted > 0 && !short.kept_from(&whole, &[]).is_empty() && samples.len() < SESSIONS {
            samples.push(sample(&engine, &whole, &short)?);
            deleted_tokens += deleted;
        }
    }
    ensure!(!samples.is_empty(), "no session in {} has results to delete", transcripts.display());

    let names = ["whole", "recomputed", "edited", "truncated"];
    let compare = |(reference, other): (usize, usize)| {
        let pairs = samples.iter().map(|sample| (&sample[reference], &sample[other]));
        let mut gaps: Vec<_> = pairs.clone().map(|(p, q)| divergence(p, q)).collect();
        gaps.sort_by(f64::total_cmp);
        row([
            ("prompt", names[other].into()),
            ("against", names[reference].into()),
            ("sessions", gaps.len().into()),
            ("mean_deleted_tokens", (deleted_tokens / gaps.len()).into()),
            ("mean_kl", round(gaps.iter().sum::<f64>() / gaps.len() as f64, 4).into()),
            ("median_kl", round(gaps[gaps.len() / 2], 4).into()),
            ("same_top_token", pairs.filter(|(p, q)| likeliest(p) == likeliest(q)).count().into()),
        ])
    };
    Ok([(1, 2), (0, 1), (0, 2), (0, 3)].map(compare).into())
}

/// The prompt, and the same without the results before its last exchange. If it has none there, it
/// loses the replies.
fn render_both(
    renderer: &Renderer,
    recorded: &[transcript::Message],
) -> anyhow::Result<(Prompt, Prompt)> {
    let older = recorded.len().saturating_sub(2);
    let has_results = recorded[..older].iter().any(|message| message.is_result);
    let render = |kept_from: usize| {
        let messages = recorded.iter().enumerate().map(|(index, message)| {
            let role = match message.role {
                transcript::Role::System => Role::System,
                transcript::Role::User => Role::User,
                transcript::Role::Assistant => Role::Assistant,
            };
            let is_stale = if has_results { message.is_result } else { role == Role::Assistant };
            let is_deleted = is_stale && index < kept_from;
            Message::new(role, if is_deleted { PLACEHOLDER } else { &message.content })
        });
        renderer.render(&Conversation::from(messages.collect::<Vec<_>>()))
    };
    Ok((render(0)?, render(older)?))
}

/// Truncation keeps the first message, and deletes as many of the oldest tokens after it.
fn sample(engine: &Engine, whole: &Prompt, short: &Prompt) -> anyhow::Result<[Distribution; 4]> {
    let request = |tokens: &[Token]| {
        let mut request = Request { prompt: tokens.to_vec(), ..stopwatch::request(engine, 0, 0) };
        request.sampling.top_logprobs = Some(engine.spec().vocabulary);
        request
    };
    let mut edited = request(&short.tokens);
    let source = Chain::new(engine.key_root(), edited.scope.clone()).block_ids(&whole.tokens);
    edited.splice = Splice::new(source.into(), short.kept_from(whole, &[]));
    edited.scope.record(edited.splice.as_ref().context("nothing follows the cut")?.edit());
    let (mut truncated, start) = (whole.tokens.clone(), whole.spans[0].end);
    truncated.drain(start..start + whole.tokens.len() - short.tokens.len());
    Ok([
        next_token(engine, request(&whole.tokens))?,
        next_token(engine, request(&short.tokens))?,
        next_token(engine, edited)?,
        next_token(engine, request(&truncated))?,
    ])
}

fn next_token(engine: &Engine, request: Request) -> anyhow::Result<Distribution> {
    let is_edit = request.splice.is_some();
    let mut events = engine.submit(request, Stage::Whole)?;
    loop {
        match events.blocking_recv() {
            Some(Event::Prompt(usage)) => {
                ensure!(!is_edit || usage.carried_tokens > 0, "an edit was not made");
            }
            Some(Event::Token(mut sampled)) => {
                sampled.top.sort_unstable_by_key(|&(token, _)| token);
                return Ok(sampled.top.into_iter().map(|(_, logprob)| logprob).collect());
            }
            _ => bail!("the engine gave no token"),
        }
    }
}

/// Kullback-Leibler's, in nats.
fn divergence(reference: &[f32], other: &[f32]) -> f64 {
    reference.iter().zip(other).map(|(&p, &q)| f64::from(p).exp() * f64::from(p - q)).sum()
}

fn likeliest(distribution: &[f32]) -> Option<usize> {
    (0..distribution.len()).max_by(|&one, &other| distribution[one].total_cmp(&distribution[other]))
}
