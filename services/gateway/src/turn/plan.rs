//! All that is computed for a turn before a worker is asked. A prompt leaves room for a reply or is
//! refused: it is never cut.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use hearth_context::{ReplyRules, Tool, topology::Sharing};
use hearth_kvstore::Scope;

use super::{
    CacheScope, Caching, Input, Options, OutputFormat, Pipeline, ResponseId, TurnRequest,
    dispatch::Work, limits, oversize, reply::Reply,
};
use crate::{
    auth::TenantName,
    cache::{Recall, Tokens, Visit},
    error::Error,
    lifecycle::Facts,
};

/// Vocabularies' longest tokens are runs of spaces or dashes, of about half this length.
const LONGEST_TOKEN_BYTES: usize = 256;

pub struct Plan {
    pub visit: Visit,
    pub work: Work,
    pub tokens: Tokens,
    pub reply: Reply,
}

/// The bytes of text that a plan may have to render, and whether it needs a grammar.
pub fn cost(TurnRequest { input, options, .. }: &TurnRequest) -> (usize, bool) {
    let has_tools = options.tools.as_ref().is_some_and(|tools| !tools.is_empty())
        || matches!(input, Input::Whole(conversation) if !conversation.tools.is_empty());
    (text_bytes(input, options), has_tools || options.output != OutputFormat::Text)
}

fn text_bytes(input: &Input, options: &Options) -> usize {
    input.text_bytes() + options.prefill.as_ref().map_or(0, String::len)
}

impl Plan {
    pub fn new(
        pipeline: &Pipeline,
        request: TurnRequest,
        window_tokens: usize,
    ) -> Result<Self, Error> {
        let TurnRequest { tenant, input, options, cache: mut caching, received } = request;
        let Pipeline { renderer, memory, .. } = pipeline;
        options.check()?;
        caching.check()?;
        limits::check(&input)?;
        let fit = |prompt_tokens| match prompt_tokens < window_tokens {
            true => Ok(()),
            false => Err(Error::Overflow { prompt_tokens, window_tokens }),
        };
        // Spares the template and the tokenizer an input that no tokenization could fit.
        fit(text_bytes(&input, &options) / LONGEST_TOKEN_BYTES)?;
        oversize::excess_tokens(renderer, &input, window_tokens).map_or(Ok(()), fit)?;

        let facts = Facts::new(&tenant, &caching, input.messages());
        let session = caching.session.as_ref();
        let recall = Recall::new(memory, renderer, &tenant, input, session, window_tokens)?;
        let (mut tokens, latches) = (recall.tokens(), recall.prompt().seam.latches());
        if let Some(text) = &options.prefill {
            renderer.prefill(&mut tokens.added, text, latches).map_err(invalid)?;
        }
        fit(tokens.len())?;

        let id = caching.id.unwrap_or_else(ResponseId::random);
        let tools = options.tools.as_ref().unwrap_or(&recall.tools);
        let masked = masked_tools(&options, tools, &recall);
        let rules = ReplyRules {
            tools,
            masked: &masked,
            choice: &options.tool_choice,
            one_call_only: options.one_call_only,
            output: &options.output,
            in_thinking: options.prefill.is_none() && renderer.starts_in_thinking(latches),
        };
        let mut scope = scope(pipeline, &tenant, &caching, &recall, id);
        let work = Work {
            splice: memory.edit(&tenant, &caching, &recall, &mut scope),
            scope,
            known_blocks: recall.known_blocks(),
            affinity: recall.affinity,
            sampling: options.seeded_sampling(),
            grammar: renderer.grammar(&rules).map_err(invalid)?,
            max_tokens: options.max_tokens_within((window_tokens - tokens.len()) as u32),
            continuing: recall.continuing || caching.view.epoch > 0,
            aside: caching.aside.clone(),
            facts,
        };
        let parser = renderer.parser(&rules, options.stop.clone(), format!("call_{id}_"));
        let reply = Reply::new(Arc::clone(renderer), parser, &options, work.max_tokens, received);
        if caching.view.window_tokens == 0 {
            caching.view.window_tokens = window_tokens as u32;
        }
        let visit = Visit {
            id,
            tenant,
            owner: work.scope.owner(),
            purges: pipeline.purges.clone(),
            memory: Arc::clone(memory),
            caching,
            recall,
            received,
            renderer: Arc::clone(renderer),
            begun: OnceLock::new(),
        };
        Ok(Self { visit, work, tokens, reply })
    }
}

/// The tools that the client asked to mask, and those that the prefix shows but are no longer
/// offered.
fn masked_tools(options: &Options, offered: &[Tool], recall: &Recall) -> Vec<String> {
    let shown = recall.prompt().tools.names();
    let offered: HashSet<&str> = offered.iter().map(|tool| tool.name.as_str()).collect();
    let removed = shown.filter(|name| !offered.contains(name));
    options.masked_tools.iter().cloned().chain(removed.map(str::to_owned)).collect()
}

/// Whose blocks the turn reads and writes.
fn scope(
    pipeline: &Pipeline,
    tenant: &TenantName,
    caching: &Caching,
    recall: &Recall,
    id: ResponseId,
) -> Scope {
    let asked = caching.scope;
    let global_blocks = match (asked, &recall.first_tools) {
        (CacheScope::Widest, Some(tools)) => {
            pipeline.global_prefixes.global_blocks(Sharing::Global, tools, recall.prompt())
        }
        (CacheScope::Widest, None) => {
            recall.known_blocks().map_or(0, |known| known.scope.global_blocks)
        }
        _ => 0,
    };
    let session = match &caching.session {
        Some(name) => name.as_str().into(),
        None => pipeline
            .memory
            .continued_session(tenant, recall)
            .unwrap_or_else(|| caching.session_or(id)),
    };
    let (epoch, writer) = pipeline.purges.epoch_and_writer(tenant.as_str(), &session);
    // No other turn draws the same epoch, so none reaches these blocks.
    let purge_epoch = if asked == CacheScope::None { rand::random::<u64>().max(1) } else { epoch };
    Scope { purge_epoch, global_blocks, writer, ..Scope::new(tenant.as_str()) }
}

fn invalid(error: impl ToString) -> Error {
    Error::Invalid(error.to_string())
}
