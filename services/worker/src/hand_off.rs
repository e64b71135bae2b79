//! The decoder's side of a hand-off: it pulls the prompt's blocks while they are being computed.
//!
//! What arrives early waits as ordinary cache, since two workers that pinned blocks while waiting
//! for each other could both run out of room. The last pull fetches again whatever was evicted.

use std::sync::Arc;

use hearth_cluster::{MAX_PROMPT_BYTES, Peers};
use hearth_engine::{Engine, Lease};
use hearth_kvstore::{BLOCK_TOKENS, BlockId};
use hearth_proto::{
    abridged, decode_ids,
    v1::{
        self, PrefillRequest, PrefillResponse, prefill_response::Event,
        prefill_service_client::PrefillServiceClient,
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use crate::{
    exchange::{Arrived, Exchange},
    prompt::Prompt,
};

/// A prompt that another worker has finished.
pub struct HandOff {
    pub usage: v1::PromptUsage,
    pub first_token: Option<v1::SampledToken>,
    ids: Vec<BlockId>,
    pulling: Option<AbortOnDropHandle<Arrived>>,
    _lease: Streaming<PrefillResponse>,
}

impl HandOff {
    /// Has the worker at `address` compute the job in `message`, and waits until it has.
    pub async fn request(
        exchange: Option<Exchange>,
        peers: &Peers,
        address: &str,
        prompt: &Arc<Prompt>,
        mut message: v1::Job,
    ) -> Result<Self, Status> {
        let client = PrefillServiceClient::new(peers.channel(address)?)
            .max_decoding_message_size(MAX_PROMPT_BYTES);
        let Prompt { root, scope, tokens, ids } = &**prompt;
        // What this worker was spared, the prefill worker may have seen too.
        let sent_blocks = message.prompt.take().map_or(0, |sent| sent.tokens.len() / BLOCK_TOKENS);
        let prefill = abridged(ids.len() + 1 - sent_blocks, |skipped| {
            let rest = tokens[skipped * BLOCK_TOKENS..].to_vec();
            let prompt = Some(v1::Prompt::without(skipped, *root, scope, ids, rest));
            let (mut client, job) = (client.clone(), v1::Job { prompt, ..message.clone() });
            async move { client.prefill(PrefillRequest { job: Some(job) }).await }
        });
        let mut lease = prefill.await?.into_inner();
        let (offer, offers) = watch::channel(v1::Holder::default());
        let pulling = exchange.map(|exchange| {
            let pull = pull(exchange, Arc::clone(prompt), message.holders.clone(), offers);
            AbortOnDropHandle::new(tokio::spawn(pull))
        });
        while let Some(PrefillResponse { transfer_address, event }) = lease.message().await? {
            match event {
                Some(Event::ReadyBlocks(blocks)) => {
                    offer.send_replace(v1::Holder { transfer_address, blocks });
                }
                Some(Event::HandOff(hand_off)) if hand_off.attempt_id == message.attempt_id => {
                    let ids = decode_ids(&hand_off.block_ids)?;
                    offer.send_replace(v1::Holder { transfer_address, blocks: ids.len() as u32 });
                    let (usage, first_token) =
                        (hand_off.usage.unwrap_or_default(), hand_off.first_token);
                    return Ok(Self { usage, first_token, ids, pulling, _lease: lease });
                }
                _ => break,
            }
        }
        Err(Status::data_loss("the stream held no hand-off for this attempt"))
    }

    /// Waits for the last blocks.
    pub async fn arrival(&mut self) -> Option<Arrived> {
        self.pulling.take()?.await.ok()
    }

    /// Waits for the last blocks, and holds them here before the lease on them ends.
    pub async fn take(mut self, engine: &Engine) -> Lease {
        let _arrived = self.arrival().await;
        let held = engine.hold(&self.ids);
        tracing::debug!(leased = self.ids.len(), taken = held.ids().len(), "took a hand-off");
        held
    }
}

/// Pulls up to the latest offer, until there will be no more.
async fn pull(
    exchange: Exchange,
    prompt: Arc<Prompt>,
    holders: Vec<v1::Holder>,
    mut offers: watch::Receiver<v1::Holder>,
) -> Arrived {
    loop {
        // Asked first: an offer that is read after the sender has gone is its last.
        let is_last = offers.has_changed().is_err();
        let offer = offers.borrow_and_update().clone();
        let arrived = exchange.fetch(&prompt, [vec![offer], holders.clone()].concat()).await;
        if is_last {
            return arrived;
        }
        drop(arrived);
        let _ = offers.changed().await;
    }
}
