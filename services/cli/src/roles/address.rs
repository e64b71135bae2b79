//! Listening addresses. Only loopback is served without credentials.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, anyhow, ensure};
use hearth_cluster::{Listener, Tls};
use tokio::net::TcpListener;
use tonic::codegen::http::uri::Authority;

/// A listener, and the port that it really got.
pub struct Port {
    pub listener: Listener,
    pub address: SocketAddr,
}

/// What keeps strangers out of a port.
#[derive(Clone, Copy)]
pub enum Guard {
    Present,
    /// Holds how to get one.
    Missing(&'static str),
}

impl Port {
    /// Listens on `text`, the value of `flag`.
    pub async fn open(flag: &str, text: &str, guard: Guard) -> anyhow::Result<Self> {
        let address = resolve(flag, text, guard)?;
        let listener = TcpListener::bind(address).await.map_err(|error| {
            anyhow!("cannot listen on {address}: {error}. Choose another with {flag}.")
        })?;
        Ok(Self { address: listener.local_addr()?, listener: listener.into() })
    }

    /// Has it speak only TLS, if that is given.
    pub fn with_tls(mut self, tls: Option<Tls>) -> Self {
        self.listener.tls = tls;
        self
    }

    /// A free one on loopback.
    pub async fn private() -> anyhow::Result<Self> {
        let bound = TcpListener::bind("127.0.0.1:0").await;
        let listener = bound.context("cannot listen on a loopback port")?;
        Ok(Self { address: listener.local_addr()?, listener: listener.into() })
    }
}

fn resolve(flag: &str, text: &str, guard: Guard) -> anyhow::Result<SocketAddr> {
    // `localhost` may name both families, and clients default to IPv4.
    let address = (text.to_socket_addrs().ok())
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6))
        .with_context(|| format!("{flag} {text:?} is not an address such as 127.0.0.1:8080"))?;
    if let Guard::Missing(remedy) = guard {
        ensure!(
            address.ip().to_canonical().is_loopback(),
            "{flag} {text} would let other machines in without a key. Use a loopback address, or \
             {remedy}."
        );
    }
    Ok(address)
}

/// Where other members reach a listener.
#[derive(Clone, Debug, PartialEq)]
pub struct Advertised {
    pub host: String,
    pub port: u16,
}

impl Advertised {
    /// `given` is the value of `--advertise`. What it leaves out is `bound`'s.
    pub fn new(given: Option<&str>, bound: SocketAddr) -> anyhow::Result<Self> {
        let given = given.map_or_else(|| bound.ip().to_string(), str::to_owned);
        let is_bare_ipv6 = matches!(given.parse(), Ok(IpAddr::V6(_)));
        let text = if is_bare_ipv6 { format!("[{given}]") } else { given.clone() };
        let authority = text.parse::<Authority>().ok().filter(|authority| {
            let port = authority.port().map_or(String::new(), |port| format!(":{port}"));
            !authority.host().is_empty() && text == format!("{}{port}", authority.host())
        });
        let authority =
            authority.with_context(|| format!("--advertise {given:?} is not HOST or HOST:PORT"))?;
        let host = authority.host();
        ensure!(
            !host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()),
            "other members cannot call {host}. Name this machine with --advertise."
        );
        let port = authority.port_u16().filter(|&port| port != 0).unwrap_or(bound.port());
        Ok(Self { host: host.to_owned(), port })
    }
}

impl std::fmt::Display for Advertised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_served_without_a_guard() {
        let missing = Guard::Missing("get one");
        for text in ["127.0.0.1:0", "[::1]:80"] {
            assert_eq!(resolve("--http", text, missing).unwrap().to_string(), text);
        }
        for text in ["0.0.0.0:80", "[::]:80"] {
            assert!(resolve("--http", text, missing).unwrap_err().to_string().contains("get one"));
            assert_eq!(resolve("--http", text, Guard::Present).unwrap().to_string(), text);
        }
    }

    #[test]
    fn an_advertised_address_can_be_called() {
        let advertised = |given, bound: &str| {
            Advertised::new(given, bound.parse().unwrap()).ok().map(|address| address.to_string())
        };
        assert_eq!(advertised(None, "[::1]:7").unwrap(), "[::1]:7");
        let cases = [("node", "node:7"), ("node:9", "node:9"), ("fd00::1", "[fd00::1]:7")];
        for (given, expected) in cases {
            assert_eq!(advertised(Some(given), "0.0.0.0:7").unwrap(), expected);
        }
        for given in [None, Some(""), Some("::"), Some("http://node"), Some("a@b"), Some("a:99999")]
        {
            assert_eq!(advertised(given, "0.0.0.0:7"), None, "{given:?}");
        }
    }
}
