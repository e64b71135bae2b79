//! `hearth pin`: a lease on a prompt, on the worker that holds the most of it.

use std::time::Duration;

use bytesize::ByteSize;
use hearth_kvstore::{BLOCK_TOKENS, BlockId, LONGEST_LEASE, TenantId};
use hearth_proto::{encode_ids, v1};
use tonic::Status;

use super::{Client, Nodes};
use crate::auth::TenantName;

const PATIENCE: Duration = Duration::from_secs(2);

impl Nodes {
    /// With 0 `seconds`, the chain's leases end on every worker.
    pub async fn pin(
        &self,
        tenant: &TenantName,
        chain: &[BlockId],
        seconds: u32,
    ) -> Result<v1::PinSessionResponse, Status> {
        if u64::from(seconds) > LONGEST_LEASE.as_secs() {
            return Err(Status::invalid_argument("a pin lasts 24 hours at most"));
        }
        let lease = |mut client: Client, is_trial| {
            let request = v1::LeaseChainRequest { block_ids: encode_ids(chain), seconds, is_trial };
            async move { client.lease_chain(request).await }
        };
        let answers = self.call_all(PATIENCE, |client| lease(client, seconds > 0)).await;
        let given =
            || answers.iter().filter_map(|(worker, answer)| Some((worker, answer.as_ref().ok()?)));
        // A store does not know the size of a block, and a worker of another model has another.
        let sized = given().filter(|(_, found)| found.block_bytes > 0);
        let block_bytes = sized.max_by_key(|(_, found)| found.held_blocks);
        let block_bytes = block_bytes.map_or(0, |(_, found)| found.block_bytes);
        let holders = given().filter(|(worker, found)| found.held_blocks > 0 && !worker.draining);
        let best = holders.max_by_key(|(worker, found)| {
            (found.held_blocks, found.leased_blocks, worker.role.decodes())
        });
        let Some((worker, found)) = best else {
            let refusal = answers.iter().find_map(|(_, answer)| answer.as_ref().err());
            let gone = Status::not_found("no worker holds a whole block of the session's prompt");
            return Err(refusal.filter(|_| given().next().is_none()).cloned().unwrap_or(gone));
        };
        if seconds > 0 {
            let new_blocks = found.held_blocks.saturating_sub(found.leased_blocks);
            self.check_quota(tenant, u64::from(new_blocks) * block_bytes).await?;
            self.call(worker, PATIENCE, |client| lease(client, false)).await?;
        }
        Ok(v1::PinSessionResponse {
            address: worker.address.clone(),
            tokens: u64::from(found.held_blocks) * BLOCK_TOKENS as u64,
            bytes: u64::from(found.held_blocks) * block_bytes,
        })
    }

    async fn check_quota(&self, tenant: &TenantName, more_bytes: u64) -> Result<(), Status> {
        let Some(quota) = self.tenants.quota(tenant.as_str()).pin_bytes else { return Ok(()) };
        let (tenants, id) =
            (self.pool(Some(PATIENCE)).await.tenants, TenantId::of(tenant.as_str()));
        let usage = tenants.iter().find(|usage| usage.id == id.0);
        let leased_bytes = usage.map_or(0, v1::TenantUsage::leased_bytes);
        if leased_bytes + more_bytes > quota {
            let [more, leased, quota] = [more_bytes, leased_bytes, quota].map(ByteSize);
            return Err(Status::resource_exhausted(format!(
                "the pin needs {more} more, and the tenant has {leased} of its \
                 pin_bytes of {quota} in use"
            )));
        }
        Ok(())
    }
}
