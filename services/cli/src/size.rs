//! Parses sizes as operators write them, and picks defaults that suit this machine.

use std::str::FromStr;

use bytesize::{ByteSize, GIB};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use sysinfo::{MemoryRefreshKind, System};

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    /// A quarter of the memory that this process may use, up to 2 GiB.
    pub fn default_dram() -> Self {
        Self((Self::memory().0 / 4).min(2 * GIB))
    }

    /// The machine's memory, or its cgroup's limit.
    pub fn memory() -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let limit = sysinfo::get_current_pid().ok().and_then(|pid| {
            system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
            system.process(pid)?.cgroup_limits()
        });
        Self(limit.map_or(system.total_memory(), |limit| limit.total_memory))
    }

    /// Half of the disk space that the tier could have, up to 8 GiB. It is a power of two, so that it
    /// seldom changes between runs.
    pub fn default_nvme(room_bytes: u64) -> Self {
        let share = (room_bytes / 2).min(8 * GIB);
        Self(share.checked_ilog2().map_or(0, |power| 1 << power))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            // The parser saturates.
            Ok(ByteSize(u64::MAX)) => Err(format!("{text:?} is too large")),
            Ok(ByteSize(bytes)) => Ok(Self(bytes)),
            Err(_) => Err(format!("{text:?} is not a size such as 256MiB, 20GB or 20Gi")),
        }
    }
}

/// In a file, a number of bytes needs no quotes.
impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse().map_err(Error::custom),
            other => other.to_string().parse().map_err(Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_decimal_binary_and_kubernetes_units() {
        let cases = [("0", 0), ("256MiB", 256 << 20), ("20GB", 20_000_000_000), ("1.5Gi", 3 << 29)];
        for (text, bytes) in cases {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for text in ["", "-1", "GiB", "1,5GB", "2 gigs", "99999999999999999999GiB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_default_nvme_tier_leaves_half_of_a_small_disk() {
        assert_eq!(Size::default_nvme(500 * GIB), Size(8 * GIB));
        assert_eq!(Size::default_nvme(5 * GIB), Size(2 * GIB));
        assert_eq!(Size::default_nvme(0), Size(0));
    }
}
