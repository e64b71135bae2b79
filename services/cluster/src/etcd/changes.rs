//! Reads all keys under a prefix, and then follows their changes.
//!
//! The watch starts at the revision after the read, so no change is missed. Whatever ends it, be it
//! compaction, a restart or silence, is an error, which the caller mends by starting over.

use std::time::Duration;

use etcd_client::{
    Client, Error, GetOptions, GetResponse, WatchOptions, WatchResponse, WatchStream,
};

use super::in_time;

/// A watch that is silent for this long is asked for a sign of life. etcd hangs up on clients that
/// send HTTP/2 pings this often.
const PROBE_AFTER: Duration = Duration::from_secs(1);
/// Room for every purge that is remembered, with the longest names.
const MOST_ANSWER_BYTES: usize = 64 << 20;

/// What etcd held under a prefix at one revision.
pub struct Snapshot {
    prefix: &'static str,
    pub stored: GetResponse,
}

impl Snapshot {
    pub async fn read(client: &Client, prefix: &'static str) -> Result<Self, Error> {
        let mut reader = client.kv_client().max_decoding_message_size(MOST_ANSWER_BYTES);
        let stored = in_time(reader.get(prefix, Some(GetOptions::new().with_prefix()))).await?;
        Ok(Self { prefix, stored })
    }

    /// Watches all later changes. The event of a deletion has the value that was deleted.
    pub async fn watch(self, client: &mut Client) -> Result<WatchStream, Error> {
        let revision = self.stored.header().map_or(0, |header| header.revision());
        let options = WatchOptions::new().with_prefix().with_prev_key();
        in_time(client.watch(self.prefix, Some(options.with_start_revision(revision + 1)))).await
    }
}

/// Waits for the watch's next answer, which has no events if it is only a sign of life.
pub async fn next_answer(changes: &mut WatchStream) -> Result<WatchResponse, Error> {
    let answer = match tokio::time::timeout(PROBE_AFTER, changes.message()).await {
        Ok(answer) => answer?,
        Err(_) => {
            changes.request_progress().await?;
            in_time(changes.message()).await?
        }
    };
    let answer = answer.filter(|answer| !answer.canceled());
    answer.ok_or_else(|| Error::WatchError("etcd ended or compacted the watch".to_owned()))
}
