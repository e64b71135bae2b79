//! Picks the cheapest plan: one worker for the whole turn, or one for each phase.
//!
//! One pass keeps the best worker for a whole turn and the best two for each phase, so the time
//! grows with the number of workers and not with the number of pairs.

use super::{
    Disaggregate, Request,
    forecast::{Candidate, Decode, Prefill, TakeOver},
};
use crate::{Held, Incarnation};

/// A decoder computes this many tokens sooner than it could have them handed over.
const SHORT_SUFFIX_TOKENS: u64 = 256;
/// Measured rates are noisy. A session moves only for a gain of this share of its computing.
const MOVING_MARGIN: f64 = 0.25;

/// Why a worker is used only if no other will do. Later ones are worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Good,
    /// The reply would miss the inter-token target.
    Crowded,
    Unreachable,
    /// It will say that the prompt is too long.
    TooSmall,
}

/// What one worker offers one request.
#[derive(Clone, Copy)]
pub struct Offer {
    /// The worker's index in the view.
    pub position: usize,
    pub pool: Option<Incarnation>,
    pub standing: Standing,
    pub candidate: Candidate,
    pub prefill: Prefill,
    pub decode: Decode,
    /// Multiplies its costs, to keep work from a worker for a reason other than time.
    pub handicap: f64,
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub decoder: Offer,
    /// `None` if the decoder prefills.
    pub prefiller: Option<Offer>,
    pub ttft: f64,
    pub ttft_alone: f64,
    /// Whether running requests must end before this one has room.
    pub lacks_room: bool,
    cost: f64,
}

impl Plan {
    /// The worker that prefills.
    pub fn first(&self) -> &Offer {
        self.prefiller.as_ref().unwrap_or(&self.decoder)
    }
}

/// Lowest is best. Among equals, the worker that was chosen longest ago wins.
type Rank = (Standing, f64, Option<u64>);

#[derive(Default)]
struct BestTwo([Option<(Rank, Offer)>; 2]);

impl BestTwo {
    fn consider(&mut self, rank: Rank, offer: &Offer) {
        let beats = |kept: &Option<(Rank, Offer)>| kept.as_ref().is_none_or(|kept| rank < kept.0);
        if beats(&self.0[0]) {
            self.0[1] = self.0[0].replace((rank, *offer));
        } else if beats(&self.0[1]) {
            self.0[1] = Some((rank, *offer));
        }
    }

    fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.0.iter().flatten().map(|(_, offer)| offer)
    }
}

pub struct Choice<'a> {
    request: &'a Request<'a>,
    best_copy: Held,
    whole: BestTwo,
    prefillers: BestTwo,
    decoders: BestTwo,
}

impl<'a> Choice<'a> {
    pub fn new(request: &'a Request<'a>, best_copy: Held) -> Self {
        let [whole, prefillers, decoders] = Default::default();
        Self { request, best_copy, whole, prefillers, decoders }
    }

    pub fn consider(&mut self, offer: &Offer, last_chosen: Option<u64>) {
        let role = offer.candidate.role;
        if role.decodes() {
            self.whole.consider((offer.standing, self.whole_cost(offer), last_chosen), offer);
            let TakeOver { room, pull, restore, charge } = offer.candidate.take_over(self.request);
            let cost = (room.max(pull) + restore + charge + offer.decode.charge) * offer.handicap;
            self.decoders.consider((offer.standing, cost, last_chosen), offer);
        }
        // Every decoder can prefill, so a doubtful prefiller is never needed.
        if role.prefills() && offer.standing <= Standing::Crowded {
            let cost = self.prefill_cost(offer) * offer.handicap;
            self.prefillers.consider((Standing::Good, cost, last_chosen), offer);
        }
    }

    /// `None` if no worker decodes.
    pub fn best(&self, mode: Disaggregate) -> Option<Plan> {
        let decoder = *self.whole.offers().next()?;
        let mut best = Plan {
            decoder,
            prefiller: None,
            ttft: decoder.prefill.ttft,
            ttft_alone: decoder.prefill.ttft_alone,
            lacks_room: decoder.prefill.room > 0.0,
            cost: self.whole_cost(&decoder),
        };
        let rank = |plan: &Plan| {
            let disobeys = mode == Disaggregate::Always && plan.prefiller.is_none();
            (plan.decoder.standing, disobeys, plan.cost)
        };
        for decoder in self.decoders.offers().filter(|decoder| self.may_split(decoder, mode)) {
            for prefiller in self.prefillers.offers() {
                let plan = self.split(prefiller, decoder);
                if prefiller.position != decoder.position && rank(&plan) < rank(&best) {
                    best = plan;
                }
            }
        }
        Some(best)
    }

    fn may_split(&self, decoder: &Offer, mode: Disaggregate) -> bool {
        let reused = self.request.tokens(decoder.prefill.reused_blocks);
        match mode {
            Disaggregate::Auto => self.request.prompt_tokens > reused + SHORT_SUFFIX_TOKENS,
            Disaggregate::Always => true,
            Disaggregate::Never => false,
        }
    }

    fn prefill_cost(&self, offer: &Offer) -> f64 {
        let moves = self.request.continuing && offer.candidate.held.blocks < self.best_copy.blocks;
        let margin = if moves { MOVING_MARGIN * offer.prefill.compute } else { 0.0 };
        offer.prefill.ttft + offer.prefill.charge + margin
    }

    fn whole_cost(&self, offer: &Offer) -> f64 {
        (self.prefill_cost(offer) + offer.decode.charge) * offer.handicap
    }

    fn split(&self, prefiller: &Offer, decoder: &Offer) -> Plan {
        let mut take_over = decoder.candidate.take_over(self.request);
        if decoder.pool.is_some() && decoder.pool == prefiller.pool {
            take_over = TakeOver::default();
        }
        let TakeOver { room, pull, restore, charge } = take_over;
        let prefill = prefiller.prefill;
        let ttft = prefill.ttft.max(prefill.restored + pull).max(room) + restore;
        let decode_cost = ttft - prefill.ttft + charge + decoder.decode.charge;
        Plan {
            decoder: *decoder,
            prefiller: Some(*prefiller),
            ttft,
            ttft_alone: prefill.ttft_alone.max(pull) + restore,
            lacks_room: prefill.room.max(room) > 0.0,
            cost: self.prefill_cost(prefiller) * prefiller.handicap
                + decode_cost * decoder.handicap,
        }
    }
}
