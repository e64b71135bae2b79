//! The cluster secret, without which a process may listen only on loopback.

use std::path::PathBuf;

use anyhow::Context;
use hearth_cluster::ClusterSecret;

use super::address::Guard;
use crate::text_file;

const SECRET_VARIABLE: &str = "HEARTH_CLUSTER_SECRET";

#[derive(clap::Args)]
pub struct SecretOptions {
    /// Holds the secret that all members share. HEARTH_CLUSTER_SECRET or the config key
    /// cluster_secret may hold it instead
    #[arg(long, env = "HEARTH_CLUSTER_SECRET_FILE", value_name = "FILE")]
    cluster_secret_file: Option<PathBuf>,
}

impl SecretOptions {
    /// `configured` is the config file's secret.
    pub fn read(&self, configured: Option<String>) -> anyhow::Result<(ClusterSecret, Guard)> {
        let given = match (&self.cluster_secret_file, std::env::var_os(SECRET_VARIABLE)) {
            (Some(path), _) => Some(text_file::read(path)?),
            (None, Some(value)) => {
                Some(value.into_string().ok().context("the cluster secret is not UTF-8")?)
            }
            (None, None) => configured,
        };
        Ok(match given {
            Some(text) => (ClusterSecret::new(&text)?, Guard::Present),
            None => (
                ClusterSecret::none(),
                Guard::Missing("give every member the same HEARTH_CLUSTER_SECRET"),
            ),
        })
    }
}
