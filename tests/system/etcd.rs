//! A real etcd on loopback, which a test can pause, kill and start again.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    sync::atomic::{AtomicU16, Ordering},
};

use etcd_client::{Client, GetOptions};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::server::{eventually, folder, signal};

pub const PREFIX: &str = "/hearth/members/";

pub struct EtcdServer {
    pub url: String,
    tls_flags: Vec<String>,
    process: Option<(Child, TempDir)>,
}

/// An address that stays free until its server starts, and while that is down. Its port is given
/// out once, and lies below those that the kernel gives out.
pub fn lasting_address_on(host: Ipv4Addr) -> SocketAddr {
    static GIVEN: AtomicU16 = AtomicU16::new(0);
    // Two runs of the tests at once start far apart.
    let first = 10_000 + (std::process::id() % 40) as u16 * 500;
    let next = || SocketAddr::from((host, first + GIVEN.fetch_add(1, Ordering::Relaxed)));
    std::iter::repeat_with(next)
        .take(100)
        .find(|address| TcpListener::bind(address).is_ok())
        .unwrap()
}

pub fn lasting_address() -> String {
    lasting_address_on(Ipv4Addr::new(127, 0, 0, 2)).to_string()
}

/// The copy that `deploy/setup.sh` unpacks, or else the system's.
fn program() -> PathBuf {
    let unpacked = dirs::cache_dir().map(|cache| cache.join("hearth/etcd"));
    unpacked.filter(|path| path.is_file()).unwrap_or_else(|| "etcd".into())
}

impl EtcdServer {
    pub async fn start() -> Self {
        Self::start_at(&lasting_address()).await
    }

    pub async fn start_at(address: &str) -> Self {
        Self::start_as(format!("http://{address}"), Vec::new()).await
    }

    /// With the files `cert`, `key` and `ca` in `folder`. Its clients need a certificate.
    pub async fn start_with_tls(folder: &Path) -> Self {
        let files = [("cert", "cert"), ("key", "key"), ("trusted-ca", "ca")];
        let flags =
            files.map(|(flag, file)| format!("--{flag}-file={}", folder.join(file).display()));
        let url = format!("https://{}", lasting_address());
        Self::start_as(url, [&flags[..], &["--client-cert-auth".to_owned()]].concat()).await
    }

    async fn start_as(url: String, tls_flags: Vec<String>) -> Self {
        let mut etcd = Self { url, tls_flags, process: None };
        etcd.start_empty().await;
        etcd
    }

    /// Starts it again at the same URL, with none of its data.
    pub async fn start_empty(&mut self) {
        let (data, peer_url) = (folder(), format!("http://{}", lasting_address()));
        let mut command = Command::new(program());
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.arg("--data-dir").arg(data.path()).args(&self.tls_flags);
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
        command.args(["--initial-cluster", &format!("default={peer_url}")]);
        command.args(["--heartbeat-interval", "20", "--election-timeout", "200"]);
        command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().expect("these tests need etcd; `make setup` installs it");
        self.process = Some((process, data));
        let (_, address) = self.url.split_once("://").unwrap();
        eventually("etcd listens", async || TcpStream::connect(address).await.is_ok()).await;
    }

    /// Waits until it holds the records of exactly this many members.
    pub async fn await_records(&self, count: i64) {
        let mut client = Client::connect([&self.url], None).await.unwrap();
        let all = || Some(GetOptions::new().with_prefix());
        let holds = async || client.get(PREFIX, all()).await.is_ok_and(|all| all.count() == count);
        eventually("etcd holds the records", holds).await;
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().0.kill().await.unwrap();
    }

    pub fn pause(&self) {
        signal(&self.process.as_ref().unwrap().0, Signal::STOP);
    }

    pub fn resume(&self) {
        signal(&self.process.as_ref().unwrap().0, Signal::CONT);
    }
}
