//! The RDMA ports that the kernel shows, and whether this process may open their devices.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Finding;

const CHECK: &str = "rdma";

pub struct Port {
    name: String,
    is_active: bool,
    /// A container may see the host's ports and have no device file for them.
    is_open: bool,
}

/// `root` holds `sys` and `dev`.
pub fn ports(root: &Path) -> Vec<Port> {
    let text = |path: PathBuf| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let can_open = |verbs: &String| {
        File::options().read(true).write(true).open(root.join("dev/infiniband").join(verbs)).is_ok()
    };
    let devices = root.join("sys/class/infiniband");
    let verbs = root.join("sys/class/infiniband_verbs");
    let usable = names(&verbs).into_iter().filter(can_open);
    let usable: Vec<_> = usable.map(|name| text(verbs.join(name).join("ibdev"))).collect();
    let mut ports = Vec::new();
    for device in names(&devices) {
        let folder = devices.join(&device).join("ports");
        ports.extend(names(&folder).into_iter().map(|port| Port {
            is_active: text(folder.join(&port).join("state")).ends_with(": ACTIVE"),
            is_open: usable.contains(&device),
            name: format!("{device}/{port}"),
        }));
    }
    ports
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub fn check(ports: &[Port], is_rdma_build: bool) -> Finding {
    let list = |is_meant: fn(&Port) -> bool| {
        let names = ports.iter().filter(|port| is_meant(port)).map(|port| port.name.as_str());
        names.collect::<Vec<_>>().join(", ")
    };
    let active = list(|port| port.is_active);
    let usable = list(|port| port.is_active && port.is_open);
    let (detail, remedy) = if ports.is_empty() {
        ("no device; blocks cross machines over TCP".to_owned(), "For RDMA, load the NIC's driver.")
    } else if active.is_empty() {
        (format!("down: {}", list(|_| true)), "Check the link, and InfiniBand's subnet manager.")
    } else if usable.is_empty() {
        (format!("cannot open {active}"), "Give this process /dev/infiniband/uverbs*.")
    } else if !is_rdma_build {
        (format!("this build cannot use {usable}"), "Build with --features rdma.")
    } else {
        return Finding::ok(CHECK, format!("active: {usable}"));
    };
    Finding::warning(CHECK, detail, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_toward_a_usable_port_changes_the_remedy() {
        let root = tempfile::tempdir().unwrap();
        let remedy = |is_rdma_build| check(&ports(root.path()), is_rdma_build).remedy;
        let steps = [
            ("driver", "sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n"),
            ("link", "sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
            ("uverbs", "sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0\n"),
            ("uverbs", "dev/infiniband/uverbs0", ""),
        ];
        for (expected, path, text) in steps {
            assert!(remedy(true).unwrap().contains(expected), "{expected}");
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert!(remedy(false).unwrap().contains("--features"));
        assert_eq!(remedy(true), None);
    }
}
