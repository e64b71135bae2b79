//! A disk with less room than the tier's capacity. A limit on file size stands for it, as that needs
//! no privileges. The limit binds a whole process, so [`limited`] runs in one of its own.

use std::{
    env,
    process::{self, Command},
};

use tempfile::tempdir;

use crate::fixture::*;

const ROOM_SLOTS: u64 = 16;

fn limit_files_to(bytes: &str) {
    let arguments = [format!("--pid={}", process::id()), format!("--fsize={bytes}:")];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
}

#[test]
#[ignore = "started by the other test"]
fn limited() {
    let Some(dir) = env::var_os("LIMITED_DIR") else { return };
    limit_files_to(&(ROOM_SLOTS * SLOT_BYTES).to_string());
    let pool = on_disk(dir.as_ref(), 4, 64);
    (0..20).for_each(|seed| save(&pool, &sequence(seed, 64)));
    assert_eq!(slab_slots(dir.as_ref()), ROOM_SLOTS);

    limit_files_to("unlimited");
    save(&pool, &sequence(20, 64));
}

#[test]
fn a_tier_that_cannot_grow_evicts_and_grows_again_once_it_can() {
    let dir = tempdir().unwrap();
    let output = Command::new("sh")
        .args(["-c", r#"trap "" XFSZ; exec "$0" --exact full_disk::limited --ignored"#])
        .arg(env::current_exe().unwrap())
        .env("LIMITED_DIR", dir.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));

    assert_eq!(slab_slots(dir.path()), ROOM_SLOTS + 2);
    let pool = on_disk(dir.path(), 4, 64);
    let kept: Vec<_> = (0..=20).filter(|&seed| cached(&pool, &sequence(seed, 64)) == 64).collect();
    assert_eq!(kept, (12..=20).collect::<Vec<_>>());
}
