//! Returns free heap memory to the system.
//!
//! glibc keeps what a burst of large prompts has freed, up to gigabytes, and a pod's limit counts it.

#![allow(unsafe_code)]

use std::{io, thread, time::Duration};

/// Seldom enough that the pages which a busy server takes back cost it little.
const INTERVAL: Duration = Duration::from_secs(10);

/// Does so from now until the process ends.
pub fn keep_trimmed() -> io::Result<()> {
    let trimming = thread::Builder::new().name("heap".to_owned()).spawn(|| {
        loop {
            thread::sleep(INTERVAL);
            #[cfg(target_env = "gnu")]
            // SAFETY: it takes no pointer, and locks each arena while it releases that one's pages.
            unsafe {
                libc::malloc_trim(0)
            };
        }
    });
    trimming.map(drop)
}
