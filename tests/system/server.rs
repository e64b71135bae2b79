//! `hearth` processes on loopback, each with a throw-away folder. None outlives its test.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::{Mutex, MutexGuard},
    task::JoinHandle,
    time::timeout,
};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Turns a hang into a failure. The first start may have to download the model.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// A server uses every core, so tests take turns.
static MACHINE: Mutex<()> = Mutex::const_new(());

/// One test's use of the machine, and a folder that lasts across restarts.
pub struct Site {
    dir: TempDir,
    _machine: MutexGuard<'static, ()>,
}

/// A running `hearth up`.
pub struct Server {
    pub http: String,
    pub grpc: String,
    process: Child,
    log: JoinHandle<String>,
}

impl Site {
    pub async fn new() -> Self {
        let machine = MACHINE.lock().await;
        Self { dir: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), _machine: machine }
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
    async fn start(mut command: Command) -> Self {
        let mut process = command.spawn().unwrap();
        let mut stderr = process.stderr.take().unwrap();
        let log = tokio::spawn(async move {
            let mut log = String::new();
            stderr.read_to_string(&mut log).await.unwrap();
            log
        });
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let Some(ready) = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap() else {
            panic!("hearth up did not start: {}", log.await.unwrap());
        };
        let field = |name| ready.split(' ').find_map(|word| word.strip_prefix(name)).unwrap();
        Self { http: field("http=").to_owned(), grpc: field("grpc=").to_owned(), process, log }
    }

    /// `kill -9`. Returns the log.
    pub async fn kill(mut self) -> String {
        assert_eq!(self.process.try_wait().unwrap(), None, "{}", self.log.await.unwrap());
        self.process.kill().await.unwrap();
        self.checked_log().await
    }

    /// Stops it as an operator would, which puts every block on disk. Returns the log.
    pub async fn stop(mut self) -> String {
        let kill = format!("kill -TERM {}", self.process_id());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
        let status = timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap();
        let log = self.checked_log().await;
        assert!(status.success(), "{status}: {log}");
        log
    }

    /// A limit of no bytes stands for a full disk, as it needs no privileges.
    pub async fn limit_files_to(&self, bytes: &str) {
        let arguments = [format!("--pid={}", self.process_id()), format!("--fsize={bytes}:")];
        assert!(Command::new("prlimit").args(arguments).status().await.unwrap().success());
    }

    fn process_id(&self) -> u32 {
        self.process.id().unwrap()
    }

    async fn checked_log(self) -> String {
        let log = self.log.await.unwrap();
        assert!(!log.contains("panicked"), "{log}");
        log
    }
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
