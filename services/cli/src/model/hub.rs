//! Fetches models into the standard Hugging Face cache.
//!
//! All files come from one commit. The tokenizer comes after the optional files, and the weights
//! come last. So a bad name or architecture fails at once, and a snapshot that has the required
//! files also has every optional one that exists.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use hearth_engine::{Model, WEIGHTS_INDEX, weight_files};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use super::{CHAT_TEMPLATE, CONFIG, Files, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};

const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

pub struct Repository {
    name: String,
    files: HFRepository<RepoTypeModel>,
    /// Where the cache keeps this model's locks.
    locks: PathBuf,
}

impl Repository {
    pub fn new(name: &str) -> anyhow::Result<Self> {
        let (owner, model) = name
            .split_once('/')
            .filter(|(owner, model)| is_name_part(owner) && is_name_part(model))
            .with_context(|| {
                format!("the model {name:?} is neither a folder nor a Hugging Face OWNER/NAME")
            })?;
        let client = HFClient::new().context("cannot set up the Hugging Face client")?;
        let locks = client.cache_dir().join(format!(".locks/models--{owner}--{model}"));
        Ok(Self { name: name.to_owned(), files: client.model(owner, model), locks })
    }

    /// The right to download, unless another process has it. Workers share a cache, and the hub
    /// client gives up on a file that another has been fetching for ten seconds.
    pub fn try_lock(&self) -> anyhow::Result<Option<File>> {
        let path = self.locks.join("hearth.lock");
        let failed = || format!("cannot download {}: cannot lock {}", self.name, path.display());
        fs::create_dir_all(&self.locks).with_context(failed)?;
        let file = File::create(&path).with_context(failed)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(failed),
        }
    }

    /// The cached snapshot of the main branch, which may lack files.
    pub async fn cached(&self) -> Option<PathBuf> {
        self.files.snapshot_download().local_files_only(true).send().await.ok()
    }

    pub(super) async fn download(&self, files: Files) -> anyhow::Result<PathBuf> {
        let mut folder = self.fetch(CONFIG, "main").await.map_err(|error| self.unknown(error))?;
        folder.pop();
        if files == Files::All {
            Model::check_config(&folder).with_context(|| format!("cannot load {}", self.name))?;
        }
        let commit = folder.file_name().context("the cache has no snapshot folder")?;
        let commit = commit.to_string_lossy();
        tracing::info!(model = self.name, folder = %folder.display(), "downloading");

        let failed = |file: &str| format!("cannot download {file} of {}", self.name);
        for file in [GENERATION_CONFIG, CHAT_TEMPLATE, WEIGHTS_INDEX] {
            match self.fetch(file, &commit).await {
                Ok(_) | Err(HFError::EntryNotFound { .. }) => {}
                Err(error) => return Err(error).context(failed(file)),
            }
        }
        for file in [TOKENIZER_CONFIG, TOKENIZER] {
            self.fetch(file, &commit).await.with_context(|| failed(file))?;
        }
        if files == Files::All {
            for file in weight_files(&folder)? {
                self.fetch(&file, &commit).await.with_context(|| failed(&file))?;
            }
        }
        Ok(folder)
    }

    async fn fetch(&self, file: &str, revision: &str) -> Result<PathBuf, HFError> {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        let download = self.files.download_file().filename(file).revision(revision);
        let result = download.progress(Progress::new(Bar(bar.clone()))).send().await;
        bar.finish_and_clear();
        result
    }

    /// The hub answers alike for a model that does not exist and one that the caller may not see.
    fn unknown(&self, error: HFError) -> anyhow::Error {
        let name = &self.name;
        match error {
            HFError::RepoNotFound { .. }
            | HFError::EntryNotFound { .. }
            | HFError::AuthRequired { .. }
            | HFError::Forbidden { .. } => anyhow!(
                "unknown model {name:?}: it is not a folder, and Hugging Face serves no {CONFIG} \
                 for it. Check the name; a private or gated model also needs HF_TOKEN."
            ),
            error => anyhow!(
                "the model {name:?} is not on disk, and Hugging Face cannot be reached: {}",
                anyhow::Error::new(error).root_cause(),
            ),
        }
    }
}

fn is_name_part(part: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

/// Shows one file's download, if standard error is a terminal.
struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => {}
        }
    }
}
