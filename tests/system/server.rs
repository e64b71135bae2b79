//! `hearth` processes on loopback, each with a throw-away folder. None outlives its test.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, watch},
    time::{sleep, timeout},
};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Turns a hang into a failure. The first start may have to download the model.
pub const PATIENCE: Duration = Duration::from_secs(600);
/// The same, for what needs no download.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(90);

/// A real engine uses every core, so its tests take turns. Simulated ones mostly sleep.
static MACHINE: RwLock<()> = RwLock::const_new(());

/// One test's use of the machine, and a folder that lasts across restarts.
pub struct Site {
    dir: TempDir,
    _alone: Option<RwLockWriteGuard<'static, ()>>,
    _shared: Option<RwLockReadGuard<'static, ()>>,
}

/// A `hearth` process that has printed its ready line.
pub struct Server {
    /// A gateway's HTTP port, or another role's `--metrics` one.
    pub http: String,
    /// Empty unless it is a gateway.
    pub grpc: String,
    ready_line: String,
    process: Child,
    log: watch::Receiver<String>,
}

impl Site {
    pub async fn new() -> Self {
        Self { _alone: Some(MACHINE.write().await), _shared: None, dir: folder() }
    }

    /// For a test that runs only the `sim` engine.
    pub async fn shared() -> Self {
        Self { _shared: Some(MACHINE.read().await), _alone: None, dir: folder() }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `hearth up`, with the tests' settings as variables so that `flags` override them.
    pub fn up_command(&self, flags: &[&str]) -> Command {
        let mut command = hearth(&["up"]);
        command.args(flags).env("HEARTH_DATA_DIR", self.path("data")).envs([
            ("HEARTH_MODEL", MODEL),
            ("HEARTH_HTTP", "127.0.0.1:0"),
            ("HEARTH_GRPC", "127.0.0.1:0"),
            ("HEARTH_DRAM", "64MiB"),
            ("HEARTH_NVME", "128MiB"),
            ("HEARTH_LOG", "info,hearth_worker=debug,hearth_gateway=debug"),
        ]);
        command
    }

    pub async fn up(&self, flags: &[&str]) -> Server {
        Server::start(self.up_command(flags)).await
    }

    /// As [`up`](Self::up), with a limit of no bytes on its files from the start.
    pub async fn up_on_a_full_disk(&self) -> Server {
        let mut command = self.up_command(&[]);
        command.env("FULL_DISK", "1");
        Server::start(command).await
    }
}

impl Server {
    pub async fn start(mut command: Command) -> Self {
        let mut process = command.spawn().unwrap();
        let mut stderr = BufReader::new(process.stderr.take().unwrap()).lines();
        let (writer, log) = watch::channel(String::new());
        let process_id = process.id().unwrap();
        tokio::spawn(async move {
            while let Some(line) = stderr.next_line().await.unwrap() {
                // The test runner shows this if the test fails.
                println!("[{process_id}] {line}");
                writer.send_modify(|log| *log += &format!("{line}\n"));
            }
        });
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let Some(ready_line) = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap() else {
            panic!("hearth did not start: {}", whole(log).await);
        };
        println!("[{process_id}] {ready_line}");
        let address = |name| field(&ready_line, name).unwrap_or_default().to_owned();
        Self {
            http: address(if field(&ready_line, "http").is_some() { "http" } else { "metrics" }),
            grpc: address("grpc"),
            ready_line,
            process,
            log,
        }
    }

    /// An address from its ready line, such as `listen` or `metrics`.
    pub fn address(&self, name: &str) -> &str {
        field(&self.ready_line, name).unwrap()
    }

    /// The log so far.
    pub fn log(&self) -> String {
        self.log.borrow().clone()
    }

    /// Waits for `text` to appear in the log.
    pub async fn logged(&self, text: &str) {
        eventually(text, async || self.log.borrow().contains(text)).await;
    }

    /// `kill -9`. Returns the log.
    pub async fn kill(mut self) -> String {
        assert_eq!(self.process.try_wait().unwrap(), None, "it had ended by itself");
        self.process.kill().await.unwrap();
        self.checked_log().await
    }

    /// Stops it as an operator would, which puts every block on disk. Returns the log.
    pub async fn stop(mut self) -> String {
        signal(&self.process, Signal::TERM);
        let status = timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap();
        let log = self.checked_log().await;
        assert!(status.success(), "{status}: {log}");
        log
    }

    /// Freezes it. Its connections stay open, and say nothing.
    pub fn pause(&self) {
        signal(&self.process, Signal::STOP);
    }

    pub fn resume(&self) {
        signal(&self.process, Signal::CONT);
    }

    /// A limit of no bytes stands for a full disk, as it needs no privileges.
    pub async fn limit_files_to(&self, bytes: &str) {
        let arguments = [format!("--pid={}", self.process_id()), format!("--fsize={bytes}:")];
        assert!(Command::new("prlimit").args(arguments).status().await.unwrap().success());
    }

    pub fn process_id(&self) -> u32 {
        self.process.id().unwrap()
    }

    async fn checked_log(self) -> String {
        let log = whole(self.log).await;
        assert!(!log.contains("panicked"), "{log}");
        log
    }
}

pub fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// The value of the word `name=value` in `line`.
pub fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.map(|value| value.trim_matches('"'))
}

/// The log of a process that has ended.
async fn whole(mut log: watch::Receiver<String>) -> String {
    while log.changed().await.is_ok() {}
    log.borrow().clone()
}

pub fn signal(process: &Child, signal: Signal) {
    kill_process(Pid::from_raw(process.id().unwrap() as i32).unwrap(), signal).unwrap();
}

/// Waits until `holds`. `what` names the condition if it never does.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(25)).await;
        }
    };
    timeout(SHORT_PATIENCE, wait).await.unwrap_or_else(|_| panic!("never happened: {what}"));
}

/// The binary, free of the developer's own settings.
///
/// It ignores SIGXFSZ, so that a limit on file size fails its writes as a full disk would.
pub fn hearth(arguments: &[&str]) -> Command {
    let mut command = Command::new("sh");
    let script = r#"trap "" XFSZ; [ -z "$FULL_DISK" ] || ulimit -S -f 0; exec "$0" "$@""#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_hearth")]);
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("HEARTH_"))
    {
        command.env_remove(name);
    }
    // On a busy machine a worker may take longer to report than an operator would wait.
    command.env("HEARTH_WAIT", "60s");
    command.args(arguments).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs a command that must succeed, and returns its standard output.
pub async fn output_of(command: Command, input: &str) -> String {
    let output = run(command, input).await;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command that must fail with an error rather than a crash, and returns the error.
pub async fn error_of(command: Command) -> String {
    let output = run(command, "").await;
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    let error = log.lines().find(|line| line.starts_with("error: "));
    error.unwrap_or_else(|| panic!("no error in: {log}")).to_owned()
}

async fn run(mut command: Command, input: &str) -> Output {
    let mut process = command.spawn().unwrap();
    process.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    timeout(PATIENCE, process.wait_with_output()).await.unwrap().unwrap()
}
