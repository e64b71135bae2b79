//! What etcd holds for one member: under its address, a line of JSON and a line that signs it.
//!
//! Members send prompts and credentials to the addresses in these records. So a record counts only
//! if the cluster's secret signed it, and being able to write to etcd does not make one a member.

use hearth_kvstore::KeyRoot;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{ClusterSecret, Member, Role, ServedModel};

pub const PREFIX: &str = "/hearth/members/";

/// Raised by any change that an older build would misread. Unknown fields are ignored.
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Worker(Member),
    Scheduler { address: String, draining: bool },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unusable {
    #[error("it was not written with this process's cluster secret")]
    Signature,
    #[error("it has version {0}, and this build reads version {VERSION}")]
    Version(u32),
    #[error("it is malformed")]
    Malformed,
}

#[derive(Deserialize, Serialize)]
struct Versioned<Fields> {
    version: u32,
    #[serde(flatten)]
    fields: Fields,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    address: String,
    draining: bool,
    /// A scheduler has none.
    worker: Option<StoredWorker>,
}

#[derive(Deserialize, Serialize)]
struct StoredWorker {
    role: Role,
    transfer_address: Option<String>,
    model: Option<StoredModel>,
}

#[derive(Deserialize, Serialize)]
struct StoredModel {
    name: String,
    key_root: String,
    window_tokens: u32,
    room_tokens: Option<usize>,
}

impl Record {
    pub fn address(&self) -> &str {
        match self {
            Self::Worker(Member { address, .. }) | Self::Scheduler { address, .. } => address,
        }
    }

    pub fn key(&self) -> String {
        format!("{PREFIX}{}", self.address())
    }

    pub fn is_draining(&self) -> bool {
        match self {
            Self::Worker(Member { draining, .. }) | Self::Scheduler { draining, .. } => *draining,
        }
    }

    pub fn mark_draining(&mut self) {
        let (Self::Worker(Member { draining, .. }) | Self::Scheduler { draining, .. }) = self;
        *draining = true;
    }

    pub fn encode(&self, secret: &ClusterSecret) -> String {
        let worker = match self {
            Self::Scheduler { .. } => None,
            Self::Worker(member) => Some(StoredWorker {
                role: member.role,
                transfer_address: member.transfer_address.clone(),
                model: member.model.as_ref().map(StoredModel::new),
            }),
        };
        let (address, draining) = (self.address().to_owned(), self.is_draining());
        sign(&Stored { address, draining, worker }, secret)
    }

    pub fn decode(key: &[u8], value: &[u8], secret: &ClusterSecret) -> Result<Self, Unusable> {
        let Stored { address, draining, worker } = open_signed(value, secret)?;
        let record = match worker {
            None => Self::Scheduler { address, draining },
            Some(StoredWorker { role, transfer_address, model }) => {
                let model = model.map(StoredModel::read).transpose()?;
                Self::Worker(Member { address, role, transfer_address, model, draining })
            }
        };
        if record.key().as_bytes() == key { Ok(record) } else { Err(Unusable::Malformed) }
    }
}

/// A line of JSON with `fields` and the version, and a line that signs it.
pub fn sign(fields: &impl Serialize, secret: &ClusterSecret) -> String {
    let json = serde_json::to_string(&Versioned { version: VERSION, fields })
        .expect("a record has only strings and numbers");
    format!("{json}\n{}", secret.sign(&json))
}

pub fn open_signed<Fields: DeserializeOwned>(
    value: &[u8],
    secret: &ClusterSecret,
) -> Result<Fields, Unusable> {
    let lines = str::from_utf8(value).ok().and_then(|text| text.split_once('\n'));
    let (json, signature) = lines.ok_or(Unusable::Malformed)?;
    if blake3::Hash::from_hex(signature).ok() != Some(secret.sign(json)) {
        return Err(Unusable::Signature);
    }
    let Versioned { version, fields } =
        serde_json::from_str(json).map_err(|_| Unusable::Malformed)?;
    if version != VERSION {
        return Err(Unusable::Version(version));
    }
    serde_json::from_value(fields).map_err(|_| Unusable::Malformed)
}

impl StoredModel {
    fn new(model: &ServedModel) -> Self {
        Self {
            name: model.name.clone(),
            key_root: blake3::Hash::from_bytes(*model.key_root.as_bytes()).to_string(),
            window_tokens: model.window_tokens.try_into().unwrap_or(u32::MAX),
            room_tokens: model.room_tokens,
        }
    }

    fn read(self) -> Result<ServedModel, Unusable> {
        let root = blake3::Hash::from_hex(self.key_root).map_err(|_| Unusable::Malformed)?;
        Ok(ServedModel {
            name: self.name,
            key_root: KeyRoot::from_bytes(root.into()),
            window_tokens: self.window_tokens as usize,
            room_tokens: self.room_tokens,
        })
    }
}

#[cfg(test)]
mod tests {
    use hearth_fuzz::Fuzz;
    use serde_json::json;

    use super::*;
    use crate::Purge;

    /// Members write their records afresh at each start, but a purge stays in etcd for good.
    #[test]
    fn a_purge_that_version_1_stored_is_read() {
        let stored = concat!(
            r#"{"version":1,"unix_ms":1700000000000,"tenant":"red","session":"s"}"#,
            "\nba4bfc735ae0f2a3989e89863f777998366a530cd224fb96107ee61a70831dad",
        );
        let secret = ClusterSecret::new("the secret of this cluster").unwrap();
        let (tenant, session) = ("red".into(), Some("s".into()));
        let purge = crate::Purge { unix_ms: 1_700_000_000_000, tenant, session };
        assert_eq!(open_signed(stored.as_bytes(), &secret), Ok(purge.clone()));
        assert_eq!(sign(&purge, &secret), stored);
    }

    #[test]
    fn a_record_is_read_back_only_as_it_was_signed() {
        let secret = ClusterSecret::random();
        let key_root = KeyRoot::from_bytes([7; 32]);
        let worker = Record::Worker(Member {
            address: "a:1".into(),
            role: Role::Both,
            transfer_address: Some("a:2".into()),
            model: Some(ServedModel {
                name: "two\nlines".into(),
                key_root,
                window_tokens: 9,
                room_tokens: Some(8),
            }),
            draining: true,
        });
        for record in [worker, Record::Scheduler { address: "a:1".into(), draining: false }] {
            let (key, value) = (record.key(), record.encode(&secret));
            let decode = |key: &str, value: &str, secret| {
                Record::decode(key.as_bytes(), value.as_bytes(), secret)
            };
            let other = ClusterSecret::none();
            assert_eq!(decode(&key, &value, &secret), Ok(record));
            assert_eq!(decode(&key, &value, &other), Err(Unusable::Signature));
            let moved = value.replace("a:1", "b:1");
            assert_eq!(decode(&key, &moved, &secret), Err(Unusable::Signature));
            assert_eq!(decode("/hearth/members/b:1", &value, &secret), Err(Unusable::Malformed));
        }
    }

    #[test]
    fn another_version_is_named_and_new_fields_are_ignored() {
        let secret = ClusterSecret::random();
        let decode = |json: &str| {
            let value = format!("{json}\n{}", secret.sign(json));
            Record::decode(b"/hearth/members/a:1", value.as_bytes(), &secret)
        };
        assert_eq!(decode(r#"{"version":2}"#), Err(Unusable::Version(2)));
        assert!(decode(r#"{"version":1,"address":"a:1","draining":false,"rack":4}"#).is_ok());
    }

    /// Signed, so that the mutations reach the fields.
    #[test]
    fn a_fuzzed_record_is_refused_or_written_back_the_same() {
        let secret = ClusterSecret::random();
        let root = "07".repeat(32);
        let model = json!({ "name": "m", "key_root": root, "window_tokens": 9, "room_tokens": 8 });
        let worker = json!({ "role": Role::Both, "transfer_address": "a:2", "model": model });
        let samples = [
            json!({ "version": 1, "address": "a:1", "draining": false, "worker": worker }),
            json!({ "version": 1, "address": "a:1", "draining": true }),
            json!({ "version": 1, "unix_ms": 5, "tenant": "red", "session": "one" }),
        ];
        Fuzz::new(2000).run(&samples, |json| {
            let value = format!("{json}\n{}", secret.sign(&json.to_string()));
            if let Ok(purge) = open_signed::<Purge>(value.as_bytes(), &secret) {
                assert_eq!(open_signed(sign(&purge, &secret).as_bytes(), &secret), Ok(purge));
                return Ok(());
            }
            let decode =
                |value: &str| Record::decode(b"/hearth/members/a:1", value.as_bytes(), &secret);
            decode(&value).map(|record| assert_eq!(decode(&record.encode(&secret)), Ok(record)))
        });
    }
}
