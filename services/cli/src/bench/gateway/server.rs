//! A `hearth` process of the benchmark's own, on loopback, that ends with it.

use std::process::Stdio;

use anyhow::Context;
use reqwest::Url;
use sysinfo::{Pid, Process, ProcessesToUpdate, System};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::client::{self, Connection};

pub const PORTS: [&str; 2] = ["--http=127.0.0.1:0", "--grpc=127.0.0.1:0"];
pub const ENGINE: [&str; 3] = ["--engine=sim", "--dram=256MiB", "--nvme=0"];
pub const SIM: &str = "--sim=cost=0,token-bytes=8,chunk=65536,window=2000000";

pub struct Server {
    ready_line: String,
    process: Child,
    http: reqwest::Client,
    _data: TempDir,
}

impl Server {
    /// Every role in one process, with one worker.
    pub async fn up(model: &str) -> anyhow::Result<Self> {
        Self::start(model, &[&["up", "--prefill=0", SIM][..], &PORTS, &ENGINE].concat()).await
    }

    pub async fn start(model: &str, arguments: &[&str]) -> anyhow::Result<Self> {
        let data = tempfile::tempdir().context("cannot create a temporary data folder")?;
        let mut command = Command::new(std::env::current_exe()?);
        let variables = std::env::vars_os().map(|(name, _)| name);
        for name in variables.filter(|name| name.as_encoded_bytes().starts_with(b"HEARTH_")) {
            command.env_remove(name);
        }
        command.args(arguments).env("HEARTH_MODEL", model).env("HEARTH_DATA_DIR", data.path());
        command.env("HEARTH_LOG", "error").stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn()?;
        let stdout = process.stdout.take().context("the server has no output")?;
        let ready_line = BufReader::new(stdout).lines().next_line().await?;
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self {
            ready_line: ready_line.context("a server did not start")?,
            process,
            http,
            _data: data,
        })
    }

    pub fn url(&self) -> anyhow::Result<Url> {
        Ok(format!("http://{}", self.address("http=")?).parse()?)
    }

    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let endpoint = self.address("grpc=")?.to_owned();
        client::Server::open(endpoint).connect().await
    }

    pub async fn metrics(&self) -> anyhow::Result<String> {
        let response = self.http.get(self.url()?.join("metrics")?).send().await?;
        Ok(response.error_for_status()?.text().await?)
    }

    pub fn resident_bytes(&self) -> anyhow::Result<u64> {
        self.read(Process::memory)
    }

    /// The CPU time that all of the server's threads have used since it started.
    pub fn cpu_milliseconds(&self) -> anyhow::Result<u64> {
        self.read(Process::accumulated_cpu_time)
    }

    fn read(&self, figure: fn(&Process) -> u64) -> anyhow::Result<u64> {
        let pid = Pid::from_u32(self.process.id().context("the server has ended")?);
        let mut system = System::new();
        system.refresh_processes(ProcessesToUpdate::Some(&[pid]), true);
        Ok(figure(system.process(pid).context("the server has ended")?))
    }

    fn address(&self, label: &str) -> anyhow::Result<&str> {
        let address = self.ready_line.split(' ').find_map(|word| word.strip_prefix(label));
        address.with_context(|| format!("the server's ready line has no {label}"))
    }
}
