//! The flags that turn TLS on: for clients, between members, and to etcd.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use hearth_cluster::{ClientTls, Members, Tls, TlsFiles};

#[derive(clap::Args)]
pub struct PublicTlsOptions {
    /// Serve --http and --grpc over TLS, with this PEM certificate chain
    #[arg(long, env = "HEARTH_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "HEARTH_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ClusterTlsOptions {
    /// Use mutual TLS between members, with this PEM certificate chain
    #[arg(long, env = "HEARTH_CLUSTER_TLS_CERT", value_name = "FILE")]
    cluster_tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "HEARTH_CLUSTER_TLS_KEY", value_name = "FILE")]
    cluster_tls_key: Option<PathBuf>,
    /// The authorities that sign the members' certificates
    #[arg(long, env = "HEARTH_CLUSTER_TLS_CA", value_name = "FILE")]
    cluster_tls_ca: Option<PathBuf>,
    /// The DNS name in every member's certificate
    #[arg(long, env = "HEARTH_CLUSTER_TLS_NAME", value_name = "NAME", default_value = "hearth")]
    cluster_tls_name: String,
    /// The authorities for an https:// etcd [default: --cluster-tls-ca, or the system's]
    #[arg(long, env = "HEARTH_ETCD_CA", value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The certificate to show etcd [default: --cluster-tls-cert]
    #[arg(long, env = "HEARTH_ETCD_CERT", value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "HEARTH_ETCD_KEY", value_name = "FILE")]
    etcd_key: Option<PathBuf>,
}

impl PublicTlsOptions {
    pub fn watch(&self) -> anyhow::Result<Option<Tls>> {
        let Some((cert, key)) = pair("--tls", &self.tls_cert, &self.tls_key)? else {
            return Ok(None);
        };
        let tls = Tls::watch(TlsFiles { cert, key, members: None });
        tls.map(Some).context("cannot use --tls-cert and --tls-key")
    }
}

impl ClusterTlsOptions {
    pub fn watch(&self) -> anyhow::Result<Option<Tls>> {
        let files = match (self.identity()?, self.cluster_tls_ca.clone()) {
            (None, None) => return Ok(None),
            (Some((cert, key)), Some(ca)) => {
                let members = Some(Members { ca, name: self.cluster_tls_name.clone() });
                TlsFiles { cert, key, members }
            }
            _ => bail!("--cluster-tls-cert, --cluster-tls-key and --cluster-tls-ca go together"),
        };
        Tls::watch(files).map(Some).context("cannot use the --cluster-tls-* files")
    }

    /// What to use on `urls`, checked once.
    pub fn for_etcd(&self, urls: &[String]) -> anyhow::Result<ClientTls> {
        let own = pair("--etcd", &self.etcd_cert, &self.etcd_key)?;
        let is_secure = |url: &String| url.starts_with("https://");
        ensure!(
            urls.iter().all(is_secure) || own.is_none() && self.etcd_ca.is_none(),
            "--etcd-ca and --etcd-cert need every --etcd URL to begin with https://"
        );
        let ca = self.etcd_ca.clone().or_else(|| self.cluster_tls_ca.clone());
        let tls = ClientTls { ca, identity: own.or(self.identity()?) };
        if urls.iter().any(is_secure) {
            tls.load().context("cannot use the files for etcd")?;
        }
        Ok(tls)
    }

    fn identity(&self) -> anyhow::Result<Option<(PathBuf, PathBuf)>> {
        pair("--cluster-tls", &self.cluster_tls_cert, &self.cluster_tls_key)
    }
}

/// clap's own `requires` does not see the keys of a config file.
fn pair(
    prefix: &str,
    cert: &Option<PathBuf>,
    key: &Option<PathBuf>,
) -> anyhow::Result<Option<(PathBuf, PathBuf)>> {
    ensure!(cert.is_some() == key.is_some(), "{prefix}-cert and {prefix}-key go together");
    Ok(cert.clone().zip(key.clone()))
}
