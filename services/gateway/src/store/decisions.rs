//! A session's decision log, which says what the model sees of its history.
//!
//! Entries are numbered from 0, and the head says how many count. Any after those were decided for a
//! turn that has not been stored, and are overwritten unless that same turn is sent again.

use std::ops::Range;

use super::{Decided, Store, StoreError, Stored, keys::Key};

impl Store {
    /// The decisions among `numbers` that were made once the history had `least_messages`, oldest
    /// first. It reads none before them.
    pub fn decisions(
        &self,
        session: &Stored,
        numbers: Range<u32>,
        least_messages: u64,
    ) -> Result<Vec<Decided>, StoreError> {
        let mut found = Vec::new();
        for number in numbers.rev() {
            let decided: Option<Decided> = self.get(&Key::Decision(session.log(), number))?;
            match decided {
                Some(decided) if decided.at >= least_messages => found.push(decided),
                Some(_) => break,
                // A fork has only those that its first view needed.
                None if number < session.head.view.inherited_from => break,
                None => {
                    let message = format!("decision {number} of the session is missing");
                    return Err(StoreError::Damaged(message));
                }
            }
        }
        found.reverse();
        Ok(found)
    }

    /// All that the view is made from.
    pub fn decisions_in_view(&self, session: &Stored) -> Result<Vec<Decided>, StoreError> {
        let view = &session.head.view;
        self.decisions(session, 0..view.decision_count, view.start)
    }
}
