//! The tenants and operators in a config file, which a gateway follows for as long as it runs.
//!
//! No error quotes a key.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hearth_cluster::{Access, Quota, Rate, Reloader, Tenant, Tenants};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::config_file::{self, Credentials};
use crate::size::Size;
use crate::text_file;

#[derive(clap::Args)]
pub struct AccessOptions {
    /// Holds the [[tenant]] tables and the operator_keys, in place of --config
    #[arg(long, env = "HEARTH_TENANTS_FILE", value_name = "FILE")]
    tenants_file: Option<PathBuf>,
}

/// The keys of a file that say who may call.
#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct AccessTables {
    tenant: Vec<TenantTable>,
    #[serde(alias = "operator-keys", deserialize_with = "keys")]
    operator_keys: Vec<String>,
    #[serde(alias = "operator-keys-file")]
    operator_keys_file: Option<PathBuf>,
}

pub const KEYS: [&str; 3] = ["tenant", "operator-keys", "operator-keys-file"];

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct TenantTable {
    name: String,
    #[serde(default, deserialize_with = "keys")]
    api_keys: Vec<String>,
    api_keys_file: Option<PathBuf>,
    pool_bytes: Option<Size>,
    pin_bytes: Option<Size>,
    requests_per_minute: Option<NonZeroU32>,
    request_burst: Option<NonZeroU32>,
}

/// serde's own error would quote a key that stands outside a list.
fn keys<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Vec::deserialize(deserializer).map_err(|_| Error::custom("it takes a list of strings"))
}

impl AccessOptions {
    /// The tenants stay current until the reloader is dropped.
    pub fn watch(&self, config: &Credentials) -> anyhow::Result<(Tenants, Option<Reloader>)> {
        type Read = fn(&Path) -> anyhow::Result<AccessTables>;
        let (path, read, access): (_, Read, _) = match (&self.tenants_file, &config.path) {
            (Some(path), _) => {
                ensure!(
                    config.access == AccessTables::default(),
                    "with `tenants_file`, the [[tenant]] tables and `operator_keys` belong in that file"
                );
                (path, config_file::read_tenants, config_file::read_tenants(path)?.resolve())
            }
            (None, Some(path)) => (path, config_file::read_again, config.access.resolve()),
            (None, None) => return Ok((Tenants::default(), None)),
        };
        let access = access.with_context(|| path.display().to_string())?;
        let tenants = Tenants::new(&access).with_context(|| path.display().to_string())?;
        // A pipe can be read only once.
        let reloader = path.is_file().then(|| {
            let (path, tenants) = (path.clone(), tenants.clone());
            let apply = move |access: &Access| Ok(tenants.replace(access)?);
            Reloader::start("tenants", access, move || read(&path)?.resolve(), apply)
        });
        Ok((tenants, reloader))
    }
}

impl AccessTables {
    /// Reads the files of keys.
    fn resolve(&self) -> anyhow::Result<Access> {
        let tenants = self.tenant.iter().map(TenantTable::resolve).collect::<Result<_, _>>()?;
        let operator_keys = all_keys(&self.operator_keys, self.operator_keys_file.as_deref());
        Ok(Access { tenants, operator_keys: operator_keys.context("`operator_keys_file`")? })
    }
}

impl TenantTable {
    fn resolve(&self) -> anyhow::Result<Tenant> {
        let name = self.name.clone();
        ensure!(
            self.request_burst.is_none() || self.requests_per_minute.is_some(),
            "tenant {name:?} has a `request_burst` and no `requests_per_minute`"
        );
        let rate =
            |per_minute| Rate { per_minute, burst: self.request_burst.unwrap_or(per_minute) };
        let bytes = |size: Option<Size>| size.map(|Size(bytes)| bytes);
        Ok(Tenant {
            api_keys: all_keys(&self.api_keys, self.api_keys_file.as_deref())
                .with_context(|| format!("the `api_keys_file` of tenant {name:?}"))?,
            quota: Quota { pool_bytes: bytes(self.pool_bytes), pin_bytes: bytes(self.pin_bytes) },
            rate: self.requests_per_minute.map(rate),
            name,
        })
    }
}

/// `listed`, and the lines of `file` that are not blank.
fn all_keys(listed: &[String], file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    let mut keys = listed.to_vec();
    if let Some(path) = file {
        let text = text_file::read(path)?;
        keys.extend(text.lines().map(str::trim).filter(|key| !key.is_empty()).map(str::to_owned));
        ensure!(!keys.is_empty(), "{} holds no key", path.display());
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> anyhow::Result<Access> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        config_file::read_tenants(file.path())?.resolve()
    }

    #[test]
    fn keys_come_from_lists_and_files_and_quotas_are_sizes() {
        let keys = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&keys, "\u{FEFF}r2\r\n\r\n r3 ").unwrap();
        let Access { tenants, operator_keys } = read(&format!(
            "operator_keys = ['o1']\n[[tenant]]\nname = 'red'\napi_keys = ['r1']\n\
             api_keys_file = {:?}\npool_bytes = '2Gi'\npin_bytes = 7\nrequests_per_minute = 9",
            keys.path()
        ))
        .unwrap();
        assert_eq!(operator_keys, ["o1"]);
        assert_eq!(tenants[0].api_keys, ["r1", "r2", "r3"]);
        assert_eq!(tenants[0].quota, Quota { pool_bytes: Some(2 << 30), pin_bytes: Some(7) });
        assert_eq!(tenants[0].rate.unwrap().burst.get(), 9);
    }

    #[test]
    fn a_mistake_names_its_key_and_quotes_no_secret() {
        let cases = [
            ("api_keys = 'hunter2'", "line 3: `tenant[0].api_keys`: it takes a list"),
            ("api_keys = [hunter2]", "line 3"),
            ("pool_bytes = '2 gigs'", "`tenant[0].pool_bytes`: \"2 gigs\" is not a size"),
            ("pin_bytes = -1", "`tenant[0].pin_bytes`: \"-1\" is not a size"),
            ("requests_per_minute = 0", "`tenant[0].requests_per_minute`"),
            ("request_burst = 5", "`request_burst` and no `requests_per_minute`"),
            (
                "api_keys_file = '/dev/null'",
                "`api_keys_file` of tenant \"red\": /dev/null holds no",
            ),
            ("[[tenants]]", "line 3: unknown field `tenants`; did you mean `tenant`?"),
        ];
        for (line, expected) in cases {
            let error = read(&format!("[[tenant]]\nname = 'red'\n{line}")).err().unwrap();
            let error = format!("{error:#}");
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
