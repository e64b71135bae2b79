//! Forks and deletion. A fork reads its ancestors' logs where they are, and copies no turn: only
//! the decisions that its view is made from.
//!
//! A log that has been forked lists its readers, and how far each reads. It keeps exactly the turns
//! that one of them does.

use rocksdb::WriteBatch;

use super::{
    Changes, Store, StoreError, Stored, TurnIndex, begin, decode, index,
    keys::{Key, Log},
    put,
    records::Stretch,
};

/// How far a log's own session reads it.
const ALL_TURNS: u32 = u32::MAX;

impl Store {
    /// Makes `child`, whose head has a log of its own, inherit all that `parent` has now.
    pub fn fork(&self, parent: &Stored, child: &mut Stored) -> Result<(), StoreError> {
        let newest = Stretch { log: parent.head.log.clone(), end: parent.turn_count };
        child.head.inherited = parent.head.inherited.iter().cloned().chain([newest]).collect();
        child.turn_count = parent.turn_count;

        let changes = Changes {
            offer: self.offer(parent)?,
            sections: self.sections(parent)?,
            reopening: self.get(&Key::Reopening(parent.log()))?,
            decided: self.decisions_in_view(parent)?,
        };
        let view = &mut child.head.view;
        view.inherited_from = view.decision_count - changes.decided.len() as u32;
        view.pending_count = 0;
        let mut batch = begin(child, &changes);
        put(&mut batch, &Key::TurnCount(child.log()), &child.turn_count);
        put(&mut batch, &Key::Reader(parent.log(), &parent.head.log), &ALL_TURNS);
        for Stretch { log, end } in &child.head.inherited {
            put(&mut batch, &Key::Reader(Log(&child.key.tenant, log), &child.head.log), end);
        }
        index::remind(&mut batch, &child.key, child.head.expiry_unix_ms());
        // The parent's writer is the caller, and the parent reads all that the child will. So no
        // deletion can take any of it meanwhile.
        self.database.write(batch)
    }

    pub fn delete(&self, session: &Stored) -> Result<(), StoreError> {
        let _readers = self.readers.lock();
        let mut batch = WriteBatch::default();
        batch.delete(Key::Head(&session.key).encode());
        for range in session.log().private() {
            self.database.visit(range, usize::MAX, |key, _| batch.delete(key))?;
        }
        let inherited = session.head.inherited.iter().map(|stretch| &stretch.log);
        for name in inherited.chain([&session.head.log]) {
            self.stop_reading(&mut batch, session, Log(&session.key.tenant, name))?;
        }
        self.database.write(batch)
    }

    fn stop_reading(
        &self,
        batch: &mut WriteBatch,
        session: &Stored,
        log: Log,
    ) -> Result<(), StoreError> {
        let own = Key::Reader(log, &session.head.log).encode();
        let mut others = Vec::new();
        self.database.visit(log.readers(), usize::MAX, |key, end| {
            others.extend((key != own).then(|| decode::<u32>(end)));
        })?;
        let furthest = others.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().max();
        batch.delete(own);
        match furthest {
            Some(ALL_TURNS) => return Ok(()),
            Some(_) => {}
            None => batch.delete(Key::Opening(log).encode()),
        }
        let unread = log.turns_from(TurnIndex(furthest.unwrap_or(0)));
        self.database.visit(unread, usize::MAX, |key, _| batch.delete(key))
    }
}
