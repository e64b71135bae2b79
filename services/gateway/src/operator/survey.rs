//! Asks every worker for its report at once, and sums the answers. A worker that is late is named,
//! and delays nobody.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use hearth_cluster::Member;
use hearth_kvstore::TenantId;
use hearth_proto::{sum_rows, v1};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::{Client, Nodes, unanswered};

/// Leaves a command 50 ms of its 200.
const USUAL_WAIT: Duration = Duration::from_millis(150);
/// While most workers are slow, the gateway or its network is at fault, and it waits this long.
const SLOW_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The workers' answers, in the order of their addresses.
pub struct Survey {
    /// Workers that share a pool have one report.
    pub pools: Vec<(Vec<Member>, v1::GetReportResponse)>,
    pub silent: Vec<v1::Unanswered>,
}

impl Nodes {
    /// `None` waits a short time, or three times as long as half of the workers took.
    pub async fn survey(&self, wait: Option<Duration>) -> Survey {
        let (workers, started) = (self.workers(), Instant::now());
        let patience = wait.map_or(SLOW_WAIT, |wait| wait.min(LONGEST_WAIT));
        let get =
            |mut client: Client| async move { client.get_report(v1::GetReportRequest {}).await };
        let mut calls = FuturesUnordered::new();
        for (index, worker) in workers.iter().enumerate() {
            calls.push(async move { (index, self.call(worker, patience, get).await) });
        }
        let (mut answers, mut deadline) = (HashMap::new(), started + patience);
        while let Ok(Some((index, answer))) = timeout_at(deadline, calls.next()).await {
            answers.insert(index, answer);
            if wait.is_none() && answers.len() == workers.len().div_ceil(2) {
                deadline = deadline.min(started + USUAL_WAIT.max(3 * started.elapsed()));
            }
        }
        let late = format!("no answer within {} ms", (deadline - started).as_millis());
        let answers = workers.iter().enumerate().map(|(index, worker)| {
            (
                worker,
                answers.remove(&index).unwrap_or_else(|| Err(Status::deadline_exceeded(&late))),
            )
        });
        Survey::new(answers)
    }

    pub async fn pool(&self, wait: Option<Duration>) -> v1::GetPoolResponse {
        let mut pool = self.survey(wait).await.sum();
        let configured = self.quotas().into_iter().map(|(name, quota)| v1::TenantUsage {
            id: TenantId::of(&name).0,
            name,
            pool_bytes: quota.pool_bytes,
            pin_bytes: quota.pin_bytes,
            ..Default::default()
        });
        pool.tenants = sum_rows(configured.chain(pool.tenants));
        for tenant in pool.tenants.iter_mut().filter(|tenant| tenant.name.is_empty()) {
            tenant.name = TenantId(tenant.id).to_string();
        }
        pool.tenants.sort_by(|one, other| one.name.cmp(&other.name));
        pool
    }
}

impl Survey {
    fn new<'a>(
        answers: impl Iterator<Item = (&'a Member, Result<v1::GetReportResponse, Status>)>,
    ) -> Self {
        let mut survey = Self { pools: Vec::new(), silent: Vec::new() };
        let mut places = HashMap::new();
        for (worker, answer) in answers {
            match answer {
                Ok(report) => {
                    let place = *places.entry(report.incarnation).or_insert(survey.pools.len());
                    survey.add(place, worker.clone(), report);
                }
                Err(status) => {
                    survey.silent.push(unanswered(&worker.address, worker.role.name(), &status));
                }
            }
        }
        survey
    }

    /// A later worker of a pool adds only its hits.
    fn add(&mut self, place: usize, worker: Member, report: v1::GetReportResponse) {
        let Some((workers, first)) = self.pools.get_mut(place) else {
            return self.pools.push((vec![worker], report));
        };
        workers.push(worker);
        let hits = report.tenants.into_iter();
        let hits = hits.map(|tenant| v1::TenantUsage { tiers: Vec::new(), ..tenant });
        first.tenants = sum_rows(first.tenants.drain(..).chain(hits));
    }

    fn sum(self) -> v1::GetPoolResponse {
        let mut pool = v1::GetPoolResponse { silent: self.silent, ..Default::default() };
        for (workers, report) in self.pools {
            let mut roles: Vec<_> =
                workers.iter().map(|worker| worker.role.name().into()).collect();
            roles.dedup();
            let Member { address, model, draining, .. } = workers[0].clone();
            pool.tiers.extend(&report.tiers);
            pool.evictions.extend(report.evictions);
            pool.nodes.push(v1::NodeUsage {
                address,
                roles,
                model: model.map(|model| model.name).unwrap_or_default(),
                is_draining: draining,
                tiers: report.tiers,
                hits: Some(v1::Hits::of(&report.tenants)),
                load: report.load,
                uptime_ms: report.uptime_ms,
                version: report.version,
            });
            pool.tenants.extend(report.tenants);
        }
        pool.tiers = sum_rows(pool.tiers);
        pool.evictions = sum_rows(pool.evictions);
        pool
    }
}
