//! Drives that earlier builds wrote must still hit.
//!
//! `tests/formats/` has an archive for each format that is read. None is ever rewritten: a new
//! format gets a new one, from `make fixtures`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use hearth_kvstore::{BLOCK_TOKENS, Chain, KeyRoot, Pool, Scope, TenantId, Tier, Token, Writer};

use crate::fixture::*;

/// Of the blocks that an outside client named.
const NAMED_LENGTHS: [usize; 2] = [1, 4097];

fn archives() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

fn open(dir: &Path) -> Pool {
    on_disk(dir, 32, 32)
}

/// Two that branch inside their second block and end in partial ones, and another tenant's.
fn chains() -> [(Chain, Vec<Token>); 3] {
    let chain = |tenant, session| {
        let writer = Writer { session, purge_stamp: 0 };
        Chain::new(KeyRoot::new(&model()), Scope { writer, ..scope(tenant) })
    };
    let trunk = sequence(1, 2 * BLOCK_TOKENS + 5);
    let branch = [&trunk[..BLOCK_TOKENS + 3], &sequence(2, 9)].concat();
    let other = sequence(3, BLOCK_TOKENS);
    [(chain("acme", 1), trunk), (chain("acme", 2), branch), (chain("bolt", 1), other)]
}

/// Returns the name of the folder that this build keeps its blocks in.
fn fill(dir: &Path) -> String {
    let pool = open(dir);
    for (chain, tokens) in chains() {
        store_in(&pool, &chain, &tokens);
    }
    for (name, length) in (0..).zip(NAMED_LENGTHS) {
        put(&pool, named(name), length).unwrap();
    }
    pool.flush();
    fs::read_dir(dir).unwrap().next().unwrap().unwrap().file_name().into_string().unwrap()
}

fn tar(dir: &Path, action: &str, archive: &Path, members: &[&str]) {
    let mut command = Command::new("tar");
    command.current_dir(dir).args(["--owner=0", "--group=0", action]).arg(archive).args(members);
    assert!(command.status().unwrap().success());
}

#[test]
fn every_block_of_every_stored_format_hits() {
    for archive in fs::read_dir(archives()).unwrap().map(|entry| entry.unwrap().path()) {
        let dir = tempfile::tempdir().unwrap();
        tar(dir.path(), "-xzf", &archive, &[]);
        // The second start finds what the first one made of it.
        for _ in 0..2 {
            let pool = open(dir.path());
            for (chain, tokens) in chains() {
                let prefix = pool.lookup(&chain, &tokens);
                check(&prefix, &tokens);
                assert_eq!(prefix.tokens(), tokens.len(), "{archive:?}");
            }
            assert_eq!(lengths(&pool.get(&ids(0..2))), NAMED_LENGTHS.map(Some), "{archive:?}");
        }
    }
}

#[test]
fn stored_blocks_keep_their_tenants() {
    let dir = tempfile::tempdir().unwrap();
    tar(dir.path(), "-xzf", &archives().join("blocks-v3.tar.gz"), &[]);
    let reports = open(dir.path()).report();
    let nvme = reports.iter().find(|report| report.usage.tier == Tier::Nvme).unwrap();
    let used_pages = |tenant| {
        let found = nvme.tenants.iter().find(|(id, _)| *id == TenantId::of(tenant));
        found.unwrap().1.used_bytes / 4096
    };
    assert_eq!([used_pages("acme"), used_pages("bolt")], [11, 2]);
}

#[test]
fn the_current_format_has_a_fixture() {
    let name = fill(tempfile::tempdir().unwrap().path());
    assert!(archives().join(name + ".tar.gz").exists(), "run `make fixtures`");
}

#[test]
#[ignore = "`make fixtures` runs it"]
fn write_a_missing_fixture() {
    let dir = tempfile::tempdir().unwrap();
    let name = fill(dir.path());
    let archive = archives().join(format!("{name}.tar.gz"));
    if !archive.exists() {
        tar(dir.path(), "-czf", &archive, &["--exclude=LOG*", &name]);
    }
}
