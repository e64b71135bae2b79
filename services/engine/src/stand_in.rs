//! Runs host kernels over the HBM tier's stand-in, so that the whole path of a GPU worker can be
//! checked on any machine. Each step copies its context out of the slots, so it suits small models.

use std::collections::HashMap;

use hearth_kvstore::{
    BLOCK_TOKENS, Namespace, OpenError, Part, Pinned, Pool, PoolConfig, PoolFull, Writing,
    hbm::StandIn,
};

use crate::{
    batch::{Carry, Span},
    load::StepCost,
    runner::{Draw, Runner, Spec, StepError},
    sampler::Sampled,
};

pub struct Staged<R> {
    runner: R,
    device: StandIn,
    /// Host kernels read only a pool's blocks.
    scratch: Pool,
    /// Names the copies, so that none is mistaken for an earlier one.
    copies: u64,
}

impl<R: Runner> Staged<R> {
    pub fn new(runner: R, device: StandIn, hbm_bytes: u64) -> Result<Self, OpenError> {
        let scratch = Pool::open(PoolConfig::new(runner.spec().block_bytes, hbm_bytes))?;
        Ok(Self { runner, device, scratch, copies: 0 })
    }

    /// Runs `work` on copies of the spans' blocks, and copies back what it wrote.
    fn on_host<Output>(
        &mut self,
        spans: &[&Span],
        work: impl FnOnce(&mut R, Vec<Span>) -> Result<Output, StepError>,
    ) -> Result<Output, StepError> {
        let mut shared = HashMap::new();
        let staged: Result<Vec<_>, _> =
            spans.iter().map(|span| self.stage(span, &mut shared)).collect();
        let mut staged = staged.map_err(|PoolFull| StepError::OutOfMemory)?;
        let mut on_host = Vec::new();
        for (&&Span { tokens, start, wants_logits, .. }, (sealed, open)) in
            spans.iter().zip(&mut staged)
        {
            on_host.push(Span { tokens, start, sealed, open, addresses: Vec::new(), wants_logits });
        }
        let output = work(&mut self.runner, on_host)?;
        for (span, (sealed, open)) in spans.iter().zip(&staged) {
            for (&address, block) in span.addresses[sealed.len()..].iter().zip(open) {
                self.device.write(address, block);
            }
        }
        Ok(output)
    }

    /// A span's sealed and open blocks. `shared` has the sealed ones of earlier spans.
    fn stage(
        &mut self,
        span: &Span,
        shared: &mut HashMap<u64, Pinned>,
    ) -> Result<(Vec<Pinned>, Vec<Writing>), PoolFull> {
        let (mut sealed, mut open) = (Vec::new(), Vec::new());
        for (index, address) in span.addresses.iter().enumerate() {
            if let Some(block) = shared.get(address) {
                sealed.push(block.clone());
                continue;
            }
            let mut block = self.scratch.allocate()?;
            if index * BLOCK_TOKENS < span.start {
                self.device.read(*address, &mut block);
            } else {
                block.fill(0);
            }
            if index < span.start / BLOCK_TOKENS {
                self.copies += 1;
                let names = Namespace::new("staged", "", "");
                let block = block.publish(names.key(&self.copies.to_le_bytes(), Part::default()));
                shared.insert(*address, block.clone());
                sealed.push(block);
            } else {
                open.push(block);
            }
        }
        Ok((sealed, open))
    }
}

impl<R: Runner> Runner for Staged<R> {
    fn spec(&self) -> Spec {
        self.runner.spec()
    }

    fn expected_cost(&self) -> StepCost {
        self.runner.expected_cost()
    }

    fn step(&mut self, spans: &mut [Span], draws: &[Draw]) -> Result<Vec<Sampled>, StepError> {
        let spans: Vec<_> = spans.iter().collect();
        self.on_host(&spans, |runner, mut spans| runner.step(&mut spans, draws))
    }

    fn carry(&mut self, carry: &mut Carry) -> Result<(), StepError> {
        let &mut Carry { from, distance, .. } = carry;
        self.on_host(&[&carry.source, &carry.target], |runner, mut spans| {
            let (target, source) = (spans.remove(1), spans.remove(0));
            runner.carry(&mut Carry { source, from, distance, target })
        })
    }
}
