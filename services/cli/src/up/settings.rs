//! Options with their defaults filled in, and checked against each other before anything starts.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use hearth_cluster::Tenants;

use super::options::{Disaggregate, EngineKind, Options};
use super::size::Size;
use crate::model;

pub const DEFAULT_HTTP: &str = "127.0.0.1:8080";
pub const DEFAULT_GRPC: &str = "127.0.0.1:50051";

/// Each worker takes a port and a few connections, and they all share one engine.
const MAX_WORKERS_PER_ROLE: usize = 64;

pub struct Settings {
    pub model: String,
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    pub data_dir: PathBuf,
    pub dram: Size,
    /// Its default depends on the data folder's disk, so it waits for that folder.
    pub nvme: Option<Size>,
    pub engine: EngineKind,
    pub prefill_workers: usize,
    pub decode_workers: usize,
    pub disaggregate: Disaggregate,
    pub tenants: Tenants,
}

impl Settings {
    pub fn resolve(options: Options) -> anyhow::Result<Self> {
        let tenants = Tenants::new(options.tenants)?;
        let http = address("--http", options.http.as_deref().unwrap_or(DEFAULT_HTTP), &tenants)?;
        let grpc = address("--grpc", options.grpc.as_deref().unwrap_or(DEFAULT_GRPC), &tenants)?;
        let data_dir = (options.data_dir)
            .or_else(|| Some(dirs::data_dir()?.join("hearth")))
            .context("there is no home folder to keep data in; name one with --data-dir")?;

        let prefill_workers = options.prefill.unwrap_or(1);
        let decode_workers = options.decode.unwrap_or(1);
        let disaggregate = options.disaggregate.unwrap_or_default();
        ensure!(
            prefill_workers <= MAX_WORKERS_PER_ROLE,
            "--prefill must be from 0 to {MAX_WORKERS_PER_ROLE}"
        );
        ensure!(
            (1..=MAX_WORKERS_PER_ROLE).contains(&decode_workers),
            "--decode must be from 1 to {MAX_WORKERS_PER_ROLE}"
        );
        ensure!(
            prefill_workers > 0 || disaggregate != Disaggregate::Always,
            "--disaggregate always needs a prefill worker, and --prefill is 0"
        );

        Ok(Self {
            model: options.model.unwrap_or_else(|| model::DEFAULT.to_owned()),
            http,
            grpc,
            data_dir,
            dram: options.dram.unwrap_or_else(Size::default_dram),
            nvme: options.nvme,
            engine: options.engine.unwrap_or_default(),
            prefill_workers,
            decode_workers,
            disaggregate,
            tenants,
        })
    }
}

fn address(flag: &str, text: &str, tenants: &Tenants) -> anyhow::Result<SocketAddr> {
    // `localhost` may name both families, and clients default to IPv4.
    let address = (text.to_socket_addrs().ok())
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6))
        .with_context(|| format!("{flag} {text:?} is not an address such as {DEFAULT_HTTP}"))?;
    ensure!(
        address.ip().to_canonical().is_loopback() || !tenants.is_empty(),
        "{flag} {text} would let other machines in without a key. Use a loopback address, or add \
         a [[tenant]] table with name and api_keys to a --config file."
    );
    Ok(address)
}

#[cfg(test)]
mod tests {
    use hearth_cluster::Tenant;

    use super::*;

    #[test]
    fn only_loopback_is_served_without_tenants() {
        let open = Tenants::default();
        let guarded =
            Tenants::new(vec![Tenant { name: "red".into(), api_keys: vec!["r1".into()] }]).unwrap();
        for text in ["127.0.0.1:0", "[::1]:80"] {
            assert_eq!(address("--http", text, &open).unwrap().to_string(), text);
        }
        for text in ["0.0.0.0:80", "[::]:80"] {
            assert!(address("--http", text, &open).unwrap_err().to_string().contains("[[tenant]]"));
            assert_eq!(address("--http", text, &guarded).unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_cluster_that_could_not_serve_is_refused() {
        let resolve = |prefill, decode, disaggregate| {
            Settings::resolve(Options {
                data_dir: Some("data".into()),
                prefill: Some(prefill),
                decode: Some(decode),
                disaggregate: Some(disaggregate),
                ..Options::default()
            })
        };
        assert!(resolve(0, 1, Disaggregate::Auto).is_ok());
        assert!(resolve(0, 1, Disaggregate::Always).is_err());
        assert!(resolve(1, 0, Disaggregate::Auto).is_err());
        assert!(resolve(usize::MAX, 1, Disaggregate::Auto).is_err());
    }
}
