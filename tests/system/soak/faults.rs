//! Deals out faults from a shuffled deck, so that each strikes each role before any comes again.
//!
//! Workers have one deck and the other roles another. The two are played at once, so faults overlap.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rand::{
    Rng,
    rngs::StdRng,
    seq::{IteratorRandom, SliceRandom},
};
use tokio::{
    sync::{Mutex, RwLock},
    time::sleep,
};

use super::{
    fleet::{Launcher, Member, hosts},
    tally::Tally,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Pause,
    /// Its host reaches nobody.
    Cut,
    /// Its host and about half of the others cannot reach each other.
    Split,
    FullDisk,
    RestartOnFullDisk,
    /// While it runs.
    DamagedSlab,
    /// Between a kill and a start.
    DamagedIndex,
}

pub struct Dealer<'a, 'site> {
    pub launcher: &'a RwLock<Launcher<'site>>,
    /// One partition at a time, since the bridge has one set of isolated ports.
    pub bridge: &'a Mutex<()>,
    pub tally: &'a Tally,
    pub random: StdRng,
}

fn faults_of(role: &str) -> &'static [Fault] {
    use Fault::*;
    const ALL: &[Fault] =
        &[Kill, Pause, Cut, Split, FullDisk, RestartOnFullDisk, DamagedSlab, DamagedIndex];
    match role {
        "etcd" => &ALL[..2],
        "scheduler" => &ALL[..4],
        "gateway" => &ALL[..6],
        _ => ALL,
    }
}

impl Dealer<'_, '_> {
    /// Strikes `roles`, which are etcd or those of `members`. All is mended when it returns.
    pub async fn play(mut self, roles: &[&'static str], members: &mut [Member], end: Instant) {
        let mut deck = Vec::new();
        while Instant::now() < end {
            let Some((role, fault)) = deck.pop() else {
                for &role in roles {
                    deck.extend(faults_of(role).iter().map(|&fault| (role, fault)));
                }
                deck.shuffle(&mut self.random);
                continue;
            };
            // From less than a ping's timeout to more than a member's lease and grace.
            let length = Duration::from_secs_f64(self.random.random_range(1.0..18.0));
            let kills =
                matches!(fault, Fault::Kill | Fault::RestartOnFullDisk | Fault::DamagedIndex);
            let exposed =
                |member: &&mut Member| member.role == role && (member.is_mortal || !kills);
            let member = members.iter_mut().filter(exposed).choose(&mut self.random);
            let name = member.as_ref().map_or(role, |member| &member.name);
            self.tally.say(&format!("{fault:?} of {name}, for {length:.1?}"));
            self.tally.count(&format!("faults: {fault:?}"));
            match member {
                Some(member) => self.strike(member, fault, length).await,
                None => self.strike_etcd(fault, length).await,
            }
            sleep(Duration::from_secs_f64(self.random.random_range(1.0..10.0))).await;
        }
    }

    async fn strike(&mut self, member: &mut Member, fault: Fault, length: Duration) {
        let launcher = self.launcher;
        let start = async |member: &mut Member| launcher.read().await.start(member).await;
        match fault {
            Fault::Kill => {
                member.kill().await;
                sleep(length).await;
                start(member).await;
            }
            Fault::Pause => {
                member.server().pause();
                sleep(length).await;
                member.server().resume();
            }
            Fault::Cut => {
                let _alone = self.bridge.lock().await;
                member.host.set_connected(false).await;
                sleep(length).await;
                member.host.set_connected(true).await;
            }
            Fault::Split => {
                let _alone = self.bridge.lock().await;
                for host in hosts() {
                    host.set_isolated(self.random.random() || host == member.host).await;
                }
                sleep(length).await;
                for host in hosts() {
                    host.set_isolated(false).await;
                }
            }
            Fault::FullDisk => with_full(&member.disk, sleep(length)).await,
            Fault::RestartOnFullDisk => {
                let disk = member.disk.clone();
                let restart = async {
                    member.kill().await;
                    start(member).await;
                    sleep(length).await;
                };
                with_full(&disk, restart).await;
            }
            Fault::DamagedSlab => {
                self.damage(&blocks_folder(member).join("blocks.slab"), 400);
                sleep(length).await;
            }
            Fault::DamagedIndex => {
                member.kill().await;
                let index = fs::read_dir(blocks_folder(member).join("index")).unwrap();
                let mut files: Vec<PathBuf> = index.map(|file| file.unwrap().path()).collect();
                files.shuffle(&mut self.random);
                files[..files.len() / 2].iter().for_each(|file| self.damage(file, 3));
                sleep(length).await;
                start(member).await;
            }
        }
    }

    /// A killed one comes back with no data.
    async fn strike_etcd(&self, fault: Fault, length: Duration) {
        let etcd = &mut self.launcher.write().await.cluster.etcd;
        if fault == Fault::Kill {
            etcd.kill().await;
            sleep(length).await;
            etcd.start_empty().await;
        } else {
            etcd.pause();
            sleep(length).await;
            etcd.resume();
        }
    }

    /// Overwrites single bytes, and sometimes cuts the end off.
    fn damage(&mut self, path: &Path, bytes: usize) {
        let file = File::options().write(true).open(path).unwrap();
        let length = file.metadata().unwrap().len().max(1);
        for _ in 0..bytes {
            file.write_all_at(&[self.random.random()], self.random.random_range(0..length))
                .unwrap();
        }
        if self.random.random_ratio(1, 3) {
            file.set_len(self.random.random_range(length / 2..length)).unwrap();
        }
    }
}

fn blocks_folder(member: &Member) -> PathBuf {
    member.disk.join("pool/blocks-v3")
}

/// Takes every free byte of `disk` until `meanwhile` ends, and those that are freed too.
async fn with_full(disk: &Path, meanwhile: impl Future<Output = ()>) {
    let path = disk.join("ballast");
    let mut ballast = File::create(&path).unwrap();
    let filling = async {
        loop {
            let error = io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        biased;
        _ = filling => {}
        () = meanwhile => {}
    }
    fs::remove_file(path).unwrap();
}
