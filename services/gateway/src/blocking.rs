//! Keeps disk waits and long computations off the threads that stream tokens.

use tokio::sync::Semaphore;

use crate::error::Error;

/// Tokenizing this much takes under a millisecond, which no stream notices.
const INLINE_BYTES: usize = 32 << 10;

/// Rendering takes some forty bytes for each of a prompt's. After a restart every agent's prompt is
/// new, and hundreds that shared the cores would all have that memory at once.
static COMPUTING: Semaphore = Semaphore::const_new(16);

/// Runs `work` on a blocking thread. It runs to its end even if the future is dropped.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let span = tracing::Span::current();
    let work = tokio::task::spawn_blocking(move || span.in_scope(work));
    work.await.map_err(|error| Error::Internal(error.to_string()))?
}

/// As [`run`], for work that never waits. Only a few run at once, in their order of arrival.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let its_turn = COMPUTING.acquire().await;
    run(move || {
        let _its_turn = its_turn;
        work()
    })
    .await
}

/// Runs `work`, whose cost follows `input_bytes`, on a blocking thread if that is worth it.
pub async fn run_if_large<T: Send + 'static>(
    input_bytes: usize,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    if input_bytes <= INLINE_BYTES { work() } else { run(work).await }
}

/// As [`run_if_large`], for work whose memory is many times its input. `is_slow` keeps small work off
/// this thread too, but out of the queue behind large work.
pub async fn compute_if_large<T: Send + 'static>(
    input_bytes: usize,
    is_slow: bool,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    match input_bytes > INLINE_BYTES {
        true => compute(work).await,
        false if is_slow => run(work).await,
        false => work(),
    }
}
