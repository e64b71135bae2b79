//! Hosts that can be cut off, and disks that can fill, in namespaces that end with the test.
//!
//! Each host is a network namespace on one bridge. The clients and etcd are on the bridge itself.
//! A partition drops frames, so neither side is told of it.

use std::{env, fs, path::Path, process::Stdio};

use tokio::process::Command;

use crate::server::Site;

const BRIDGE: &str = "bridge0";
/// The last byte of the bridge's own address.
pub const HUB: Host = Host(254);
/// Marks the run of the test that is inside the namespaces.
const INSIDE: &str = "HEARTH_SOAK_INSIDE";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Host(pub u8);

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Runs the test `name` again, with a network, mounts and processes of its own.
pub async fn run_inside(name: &str) {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]);
    command.arg(env::current_exe().unwrap()).args([name, "--exact", "--ignored"]).env(INSIDE, "1");
    assert!(command.kill_on_drop(true).status().await.unwrap().success());
}

pub async fn build_bridge() {
    ip("link set lo up").await;
    ip(&format!("link add name {BRIDGE} type bridge")).await;
    ip(&format!("address add {}/24 dev {BRIDGE}", HUB.address())).await;
    // Otherwise it takes the lowest address of its ports, and changes it as they come and go.
    ip(&format!("link set {BRIDGE} address 02:00:00:00:00:01 up")).await;
}

pub async fn mount_disk(folder: &Path, size: &str) {
    fs::create_dir(folder).unwrap();
    let options = format!("size={size},mode=0700");
    succeed(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "disk"]).arg(folder)).await;
}

impl Host {
    pub fn address(self) -> String {
        format!("10.77.0.{}", self.0)
    }

    pub async fn build(self, site: &Site) {
        let namespace = site.path(self.port());
        fs::write(&namespace, "").unwrap();
        succeed(Command::new("unshare").args([&self.flag(site), "true"])).await;
        let pair = ["link", "add", "name", &self.port(), "type", "veth", "peer", "name", "eth0"];
        succeed(Command::new("ip").args(pair).arg("netns").arg(namespace)).await;
        let address = format!("address add {}/24 dev eth0", self.address());
        for words in ["link set lo up", "link set eth0 up", &address] {
            succeed(&mut self.running(site, Command::new("ip").args(words.split(' ')))).await;
        }
        self.set_connected(true).await;
    }

    /// `command`, as a process of this host.
    pub fn running(self, site: &Site, command: &Command) -> Command {
        let (inner, mut outer) = (command.as_std(), Command::new("nsenter"));
        outer.arg(self.flag(site)).arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => outer.env(name, value),
                None => outer.env_remove(name),
            };
        }
        outer.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        outer
    }

    pub async fn set_connected(self, is_connected: bool) {
        let master = if is_connected { format!("master {BRIDGE}") } else { "nomaster".to_owned() };
        ip(&format!("link set {} {master} up", self.port())).await;
    }

    /// Isolated hosts cannot reach each other, and reach all others.
    pub async fn set_isolated(self, is_isolated: bool) {
        let state = if is_isolated { "on" } else { "off" };
        ip(&format!("link set {} type bridge_slave isolated {state}", self.port())).await;
    }

    fn port(self) -> String {
        format!("host{}", self.0)
    }

    fn flag(self, site: &Site) -> String {
        format!("--net={}", site.path(self.port()).display())
    }
}

async fn ip(words: &str) {
    succeed(Command::new("ip").args(words.split(' '))).await;
}

async fn succeed(command: &mut Command) {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
