//! The jobs in progress, and the end of them when the worker drains.

use std::time::Duration;

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::Status;

#[derive(Clone, Default)]
pub struct Intake {
    jobs: TaskTracker,
    cut_off: CancellationToken,
}

impl Intake {
    /// Counts a job for as long as its stream of replies lives.
    pub fn accept<Reply: Send + 'static>(
        &self,
        replies: impl Stream<Item = Result<Reply, Status>> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<Reply, Status>>, Status> {
        // Taken before the check, so that `close` either waits for this job or has refused it.
        let token = self.jobs.token();
        if self.jobs.is_closed() {
            return Err(draining());
        }
        let job = (replies.boxed(), self.cut_off.clone(), token);
        let replies = stream::unfold(Some(job), |job| async {
            let (mut replies, cut_off, token) = job?;
            match cut_off.run_until_cancelled(replies.next()).await {
                Some(reply) => Some((reply?, Some((replies, cut_off, token)))),
                None => Some((Err(draining()), None)),
            }
        });
        Ok(replies.boxed())
    }

    /// Refuses new jobs and waits for the others. Those that outlast `grace` fail retryably.
    pub async fn close(&self, grace: Duration) {
        self.jobs.close();
        if tokio::time::timeout(grace, self.jobs.wait()).await.is_err() {
            self.abandon();
            self.jobs.wait().await;
        }
    }

    /// Refuses new jobs, and fails the others retryably.
    pub fn abandon(&self) {
        self.jobs.close();
        self.cut_off.cancel();
    }
}

fn draining() -> Status {
    Status::unavailable("the worker is draining")
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn closing_refuses_new_jobs_and_cuts_off_those_that_outlast_it() {
        let intake = Intake::default();
        let endless = intake.accept(stream::iter([Ok(1)]).chain(stream::pending())).unwrap();
        let short = intake.accept(stream::iter([Ok(1), Ok(2)])).unwrap();
        let codes = |replies: BoxStream<'static, Result<u8, Status>>| {
            replies.map(|reply| reply.map_err(|status| status.code())).collect::<Vec<_>>()
        };
        let (endless, short, ()) =
            tokio::join!(codes(endless), codes(short), intake.close(Duration::from_millis(1)));
        assert_eq!(endless, [Ok(1), Err(Code::Unavailable)]);
        assert_eq!(short, [Ok(1), Ok(2)]);
        let late = intake.accept(stream::iter([Ok(1)]));
        assert_eq!(late.err().map(|status| status.code()), Some(Code::Unavailable));
    }
}
