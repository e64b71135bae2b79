//! `hearth doctor`: whether this machine suits a role with these settings, and what to do if not.
//!
//! It reads the roles' own flags and config file, leaves nothing behind, and calls only the etcd that
//! they name. What would stop a role is a failure, and what would only slow it is a warning.

mod disk;
mod gpu;
mod memory;
mod rdma;

use anyhow::ensure;
use futures::future::join_all;
use hearth_cluster::ClusterSecret;
use hearth_engine::Device;
use hearth_kvstore::transfer::Transport;
use serde::Serialize;
use serde_json::json;

use crate::output;
use crate::roles::{ClusterOptions, DataOptions, PoolOptions};
use crate::size::Size;

#[derive(clap::Args)]
#[command(mut_arg("etcd", |flag| flag.required(false)))]
pub struct Args {
    /// With cuda:N, the lack of that GPU is a failure
    #[arg(long, env = "HEARTH_DEVICE", value_name = "cpu|cuda:N")]
    device: Option<Device>,
    /// With rdma, the lack of RDMA is a failure
    #[arg(long, env = "HEARTH_TRANSPORT", value_name = "NAME")]
    transport: Option<Transport>,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    pool: PoolOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    fn skipped(check: &'static str, detail: &str) -> Self {
        Self { status: Status::Skipped, ..Self::ok(check, detail) }
    }

    fn warning(check: &'static str, detail: impl Into<String>, remedy: &str) -> Self {
        Self { status: Status::Warning, remedy: Some(remedy.to_owned()), ..Self::ok(check, detail) }
    }

    fn failed(check: &'static str, detail: impl Into<String>, remedy: &str) -> Self {
        Self::warning(check, detail, remedy).required(true)
    }

    /// A warning about something that the settings insist on is a failure.
    fn required(self, is_required: bool) -> Self {
        let is_fatal = is_required && self.status == Status::Warning;
        Self { status: if is_fatal { Status::Failed } else { self.status }, ..self }
    }

    fn lines(&self) -> String {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Skipped => "skipped",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        let mut lines = format!("{status:<8} {:<9} {}\n", self.check, self.detail);
        lines.extend(self.remedy.iter().map(|remedy| format!("{:<18} -> {remedy}\n", "")));
        lines
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Size(dram_bytes) = args.pool.dram.unwrap_or_else(Size::default_dram);
    let (ports, needs_rdma) = (rdma::ports("/".as_ref()), args.transport == Some(Transport::Rdma));
    let mut findings = vec![
        gpu::check(args.device).await,
        rdma::check(&ports, cfg!(feature = "rdma")).required(needs_rdma),
        memory::check_lock(dram_bytes, !ports.is_empty()).required(needs_rdma),
        memory::check_size(dram_bytes),
    ];
    findings.extend(disk::check(&args.data.root()?, &args.pool));
    findings.extend(check_etcd(&args.cluster).await);

    let failures = findings.iter().filter(|finding| finding.status == Status::Failed).count();
    if args.json {
        output::print_json(&json!({ "ok": failures == 0, "checks": findings }))?;
    } else {
        output::print(&findings.iter().map(Finding::lines).collect::<String>())?;
    }
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}

/// One endpoint that answers is enough to serve.
async fn check_etcd(cluster: &ClusterOptions) -> Vec<Finding> {
    const CHECK: &str = "etcd";
    const REMEDY: &str = "Start it, or check --etcd and the files for its TLS.";
    if !cluster.names_etcd() {
        return vec![Finding::skipped(CHECK, "no --etcd is given; `hearth up` needs none")];
    }
    let etcd = match cluster.etcd(ClusterSecret::none()) {
        Ok(etcd) => etcd,
        Err(error) => return vec![Finding::failed(CHECK, format!("{error:#}"), REMEDY)],
    };
    let answers = join_all(etcd.endpoints().iter().map(|url| etcd.probe(url))).await;
    let is_down = answers.iter().all(Result::is_err);
    let judge = |(url, answer): (&String, Result<String, String>)| match answer {
        Ok(version) if version.split('.').map_while(|part| part.parse::<u32>().ok()).lt([3, 4]) => {
            Finding::failed(CHECK, format!("{url} runs {version}"), "Upgrade to etcd 3.4 or later.")
        }
        Ok(version) => Finding::ok(CHECK, format!("{url} runs {version} and has a leader")),
        Err(cause) => Finding::warning(CHECK, format!("{url}: {cause}"), REMEDY).required(is_down),
    };
    etcd.endpoints().iter().zip(answers).map(judge).collect()
}
