//! Finds a worker that accepts a turn: derives the block ids, asks for a placement and sends the job.
//!
//! Block ids depend on the worker's key root, so they are derived again if the root changes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hearth_kvstore::{BLOCK_TOKENS, KeyRoot};
use hearth_proto::{
    abridged,
    v1::{self, decode_service_client::DecodeServiceClient},
};
use tonic::{Code, Status, Streaming};

use super::{Attempt, Dispatch, Work};
use crate::{
    blocking,
    cache::BlockIds,
    error::Error,
    lifecycle::Placed,
    routing::{Abridgeable, Candidate, Needs},
    turn::{Urgency, retry::Reached},
};

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

impl Dispatch {
    /// Places the turn and calls workers until one accepts it, or the retries run out.
    pub(super) async fn find_worker(&mut self) -> Result<Attempt, Error> {
        let attempt = self.find_worker_or_stay(false).await?;
        attempt.ok_or_else(|| self.pipeline.router.no_worker())
    }

    /// `None` if the turn `may_stay` with its running attempt, and a worker prefers that.
    pub(super) async fn find_worker_or_stay(
        &mut self,
        may_stay: bool,
    ) -> Result<Option<Attempt>, Error> {
        loop {
            let Some(candidate) = self.pipeline.router.candidate(&self.needs()) else {
                self.retry.found_nobody(self.pipeline.router.no_worker(), Instant::now())?;
                tokio::time::sleep(LOOK_AGAIN_AFTER).await;
                continue;
            };
            let key_root = candidate.key_root;
            let blocks = self.derive_blocks(key_root).await?;
            let (address, request) = self.place(candidate, &blocks, may_stay).await?;
            let is_idle = request.job.as_ref().is_some_and(|job| job.idle);
            let placed = Placed::new(Arc::clone(&blocks), self.tokens.len(), &address, &request);
            self.trace.set_placement(&address, &request, Arc::clone(&blocks));
            match self.call(&address, &request, &blocks).await {
                Ok(events) => {
                    self.key_root.get_or_insert(key_root);
                    // The pool would take the gateway's own request for the session's next turn.
                    if self.work.aside.is_none() {
                        self.report = Some(self.pipeline.lifecycle.begin(placed, self.work.facts));
                    }
                    return Ok(Some(Attempt { address, events, is_idle }));
                }
                Err(status) if status.code() == Code::Unimplemented && self.is_edited() => {
                    self.work.scope.edits.clear();
                    self.work.splice = None;
                    self.edit_refusal = status.message().to_owned();
                }
                Err(status) if status.code() == Code::Unimplemented && may_stay => return Ok(None),
                Err(status) => self.fail(&address, Reached::Call, &status)?,
            }
        }
    }

    /// Asks where the turn would go, and runs nothing.
    pub async fn held_share(mut self) -> Result<Option<f64>, Error> {
        let router = Arc::clone(&self.pipeline.router);
        let candidate = router.candidate(&self.needs()).ok_or_else(|| router.no_worker())?;
        let blocks = self.derive_blocks(candidate.key_root).await?;
        let request = v1::PlaceRequest {
            prompt_tokens: self.tokens.len() as u32,
            key_root: candidate.key_root.as_bytes().to_vec(),
            continuing: true,
            idle: true,
            ..Default::default()
        };
        let chain = Abridgeable { ids: &blocks.ids, seen_blocks: 0 };
        let (placed, _) = router.place(request, chain, self.work.affinity, candidate).await?;
        let fetched = placed.holders.iter().map(|holder| holder.blocks);
        let held_blocks = fetched.fold(placed.matched_blocks, u32::max);
        let share = f64::from(held_blocks) / blocks.ids.len().max(1) as f64;
        Ok((placed.predicted_ttft_seconds > 0.0).then_some(share))
    }

    fn needs(&self) -> Needs<'_> {
        Needs {
            affinity: self.work.affinity,
            prompt_tokens: self.tokens.len(),
            key_root: self.key_root,
            avoid: self.retry.avoid(),
        }
    }

    fn is_edited(&self) -> bool {
        !self.work.scope.edits.is_empty()
    }

    /// Hashes only the blocks that are not known yet.
    async fn derive_blocks(&mut self, root: KeyRoot) -> Result<Arc<BlockIds>, Error> {
        let known = self.work.known_blocks.take();
        let known =
            known.filter(|known| known.root == root && known.scope.has_same_ids(&self.work.scope));
        let mut blocks = known
            .map_or_else(|| BlockIds::new(root, self.work.scope.clone()), Arc::unwrap_or_clone);
        blocks.scope.writer = self.work.scope.writer;
        self.seen_blocks = blocks.ids.len();
        let rest = self.tokens.copy_from(blocks.tokens());
        let blocks = blocking::run_if_large(size_of_val(rest.as_slice()), move || {
            blocks.extend(&rest);
            Ok(Arc::new(blocks))
        });
        Ok(Arc::clone(self.work.known_blocks.insert(blocks.await?)))
    }

    /// The decode worker's address, and what to send it with the prompt.
    async fn place(
        &mut self,
        candidate: Candidate,
        blocks: &BlockIds,
        may_stay: bool,
    ) -> Result<(String, v1::DecodeRequest), Error> {
        let Work { affinity, sampling, continuing, .. } = self.work;
        let (key_root, prompt_tokens) = (candidate.key_root, self.tokens.len() as u32);
        let max_tokens = self.work.max_tokens - self.generated;
        let idle = self.work.aside.as_ref().is_some_and(Urgency::is_idle);
        let attempt_id = uuid::Uuid::new_v4().to_string();

        let mut request = v1::PlaceRequest {
            prompt_tokens,
            key_root: key_root.as_bytes().to_vec(),
            tenant: blocks.scope.tenant.clone(),
            attempt_id: attempt_id.clone(),
            max_tokens,
            continuing,
            resuming: self.retry.is_resuming(),
            avoid: self.retry.avoid().to_vec(),
            idle,
            ..Default::default()
        };
        let mut chain = Abridgeable { ids: &blocks.ids, seen_blocks: self.seen_blocks };
        // Only a worker that holds the source can make an edit, so it is placed as a turn of that.
        if let Some(splice) = &self.work.splice {
            chain = Abridgeable { ids: splice.source(), seen_blocks: 0 };
            request.prompt_tokens = (chain.ids.len() * BLOCK_TOKENS + 1) as u32;
        }
        let (placed, seat) =
            self.pipeline.router.place(request, chain, affinity, candidate).await?;
        self.seat = seat;
        let v1::PlaceResponse { decode_address, mut prefill_address, holders, .. } = placed;
        if self.work.splice.is_some() {
            prefill_address.clear();
        }
        tracing::debug!(
            attempt_id,
            prompt_tokens,
            decode_address,
            prefill_address,
            "placed a turn"
        );
        let job = v1::Job {
            attempt_id,
            prompt: None,
            sampling: Some(sampling),
            max_tokens,
            stop_tokens: self.pipeline.renderer.stop_tokens().to_vec(),
            holders,
            continuing: continuing || self.retry.is_resuming(),
            grammar: self.work.grammar.as_deref().unwrap_or_default().to_owned(),
            generated_tokens: self.generated,
            idle,
            splice: self.work.splice.as_ref().map(v1::Splice::from),
            may_stay,
        };
        Ok((decode_address, v1::DecodeRequest { job: Some(job), prefill_address }))
    }

    async fn call(
        &self,
        address: &str,
        request: &v1::DecodeRequest,
        BlockIds { root, scope, ids }: &BlockIds,
    ) -> Result<Streaming<v1::DecodeResponse>, Status> {
        let worker = DecodeServiceClient::new(self.pipeline.peers.channel(address)?);
        let events = abridged(self.seen_blocks, |skipped| {
            let (mut worker, mut request) = (worker.clone(), request.clone());
            let rest = self.tokens.copy_from(skipped * BLOCK_TOKENS);
            request.job.get_or_insert_default().prompt =
                Some(v1::Prompt::without(skipped, *root, scope, ids, rest));
            async move { worker.decode(request).await }
        });
        Ok(events.await?.into_inner())
    }
}
