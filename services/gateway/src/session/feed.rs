//! One turn's events, written once and read by any number of clients.
//!
//! Readers keep a position in one shared list, whose length the model's window bounds. So a slow
//! reader neither holds up the turn nor costs memory, and a late one sees everything.

use futures::{Stream, stream};
use hearth_proto::v1::{self, send_turn_response::Event};
use tokio::sync::watch;

use crate::error::Error;

#[derive(Default)]
struct Progress {
    deltas: Vec<v1::TextDelta>,
    ending: Option<Result<v1::TurnResult, Error>>,
}

pub struct FeedWriter(watch::Sender<Progress>);

#[derive(Clone)]
pub struct Feed(watch::Receiver<Progress>);

impl FeedWriter {
    pub fn push(&self, delta: v1::TextDelta) {
        self.0.send_modify(|progress| progress.deltas.push(delta));
    }

    pub fn deltas(&self) -> Vec<v1::TextDelta> {
        self.0.borrow().deltas.clone()
    }

    pub fn end(self, ending: Result<v1::TurnResult, Error>) {
        self.0.send_modify(|progress| progress.ending = Some(ending));
    }
}

impl Feed {
    /// The feed of a turn that is about to run.
    pub fn live() -> (FeedWriter, Self) {
        let (sender, receiver) = watch::channel(Progress::default());
        (FeedWriter(sender), Self(receiver))
    }

    /// The feed of a turn that has finished.
    pub fn replay(deltas: Vec<v1::TextDelta>, result: v1::TurnResult) -> Self {
        Self(watch::channel(Progress { deltas, ending: Some(Ok(result)) }).1)
    }

    /// Every delta from the first, then the result or an error.
    pub fn events(self) -> impl Stream<Item = Result<Event, Error>> {
        stream::unfold(Some((self, 0)), |reader| async move {
            let (mut feed, position) = reader?;
            let event = feed.event_at(position).await;
            let goes_on = matches!(event, Ok(Event::Delta(_)));
            Some((event, goes_on.then_some((feed, position + 1))))
        })
    }

    /// Waits for the turn to end.
    pub async fn result(mut self) -> Result<v1::TurnResult, Error> {
        self.wait_for(|progress| progress.ending.clone()).await?
    }

    async fn event_at(&mut self, position: usize) -> Result<Event, Error> {
        self.wait_for(|progress| match progress.deltas.get(position) {
            Some(delta) => Some(Ok(Event::Delta(delta.clone()))),
            None => Some(progress.ending.clone()?.map(Event::Result)),
        })
        .await?
    }

    async fn wait_for<T>(&mut self, look: impl Fn(&Progress) -> Option<T>) -> Result<T, Error> {
        loop {
            if let Some(found) = look(&self.0.borrow_and_update()) {
                return Ok(found);
            }
            if self.0.changed().await.is_err() {
                return Err(Error::Unavailable("the gateway stopped during the turn".to_owned()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    fn delta(text: &str) -> v1::TextDelta {
        v1::TextDelta { text: text.to_owned(), logprobs: Vec::new() }
    }

    #[tokio::test]
    async fn early_and_late_readers_see_the_same_events() {
        let (writer, feed) = Feed::live();
        let mut early = Box::pin(feed.clone().events());
        writer.push(delta("a"));
        assert_eq!(early.next().await, Some(Ok(Event::Delta(delta("a")))));
        writer.push(delta("b"));
        writer.end(Ok(v1::TurnResult::default()));

        let late: Vec<_> = feed.events().collect().await;
        assert_eq!(late.len(), 3);
        assert_eq!(late[2], Ok(Event::Result(v1::TurnResult::default())));
        assert_eq!(early.collect::<Vec<_>>().await, late[1..]);
    }

    #[tokio::test]
    async fn a_feed_whose_writer_vanished_ends_with_an_error() {
        let (writer, feed) = Feed::live();
        writer.push(delta("a"));
        drop(writer);
        let events: Vec<_> = feed.events().collect().await;
        assert!(matches!(events[..], [Ok(Event::Delta(_)), Err(Error::Unavailable(_))]));
    }
}
