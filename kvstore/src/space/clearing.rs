//! Chooses what to evict for a block that fits in no free span.
//!
//! Evicting in plain order would empty most of a tier of small blocks before a large gap appeared.
//! So a victim is evicted together with as many neighbours as the new block needs. Such a run of
//! blocks is a *window*. Among the windows around the first few victims, the one whose most
//! valuable block is worth least is chosen. If all blocks have one size, that is just the first
//! victim.

use std::{collections::BTreeSet, ops::Range, ptr};

use super::{Content, Extent, Pages, Shape, Space};
use crate::{
    catalog::{Footprint, Rank, Standing, Tree},
    slab::Handle,
};

const VICTIMS_COMPARED: usize = 8;

/// Pages that hold nothing but evictable blocks. It is void once the tier changes.
pub(crate) struct Window {
    pub(super) pages: Range<Pages>,
    /// The span that the first page is in.
    pub(super) first: Handle,
}

/// What clearing a window costs: the standing, and then the worth, of its most valuable block.
type Cost = (Standing, u64);

/// A window that evicts no standing above `limit`, and the victim that it was found by. On a grid,
/// it finds one if any of `victims` lies in one.
pub(crate) fn cheapest_window<'a, V: Footprint>(
    tree: &'a Tree<V>,
    victims: impl Iterator<Item = Rank>,
    home: impl Fn(&'a V) -> (&'a Space, Extent),
    shape: Shape,
    limit: Standing,
) -> Option<(Handle, Window)> {
    let mut best: Option<(Cost, Handle, Window)> = None;
    // Thousands of victims may lie around one pinned block, which is looked for only once.
    let mut blocked = BTreeSet::new();
    let mut compared = 0;
    for victim in victims {
        let (space, extent) = home(tree.value(victim.handle));
        let stretch = |start: Pages| (ptr::from_ref(space), start / shape.pages);
        let is_open = |start: &Pages| !blocked.contains(&stretch(*start));
        let starts = space.starts_around(extent, shape).map(|start| start.filter(is_open));
        let mut viable = false;
        for start in starts.into_iter().flatten() {
            let window = space.window(extent, start..start + shape.pages);
            let Some((cost, blocks)) = space.cost(&window, tree, limit) else {
                blocked.insert(stretch(start));
                continue;
            };
            viable = true;
            if best.as_ref().is_none_or(|(least, ..)| cost < *least) {
                best = Some((cost, victim.handle, window));
            }
            if blocks == 1 {
                return best.map(|(_, victim, window)| (victim, window));
            }
        }
        compared += usize::from(viable);
        if compared == VICTIMS_COMPARED {
            break;
        }
    }
    best.map(|(_, victim, window)| (victim, window))
}

impl Space {
    /// Where a window that overlaps `extent` is best begun: reaching right from it, and left.
    fn starts_around(&self, extent: Extent, shape: Shape) -> [Option<Pages>; 2] {
        let span = &self.spans[extent.0];
        let Some(last_start) = self.pages().checked_sub(shape.pages) else { return [None; 2] };
        if shape.on_grid {
            let cell = span.start - span.start % shape.pages;
            let starts = [cell, cell.saturating_add(shape.pages)];
            return starts.map(|start| (start < span.end && start <= last_start).then_some(start));
        }
        let start = self.if_free(span.before).map_or(span.start, |free| self.spans[free].start);
        let end = self.if_free(span.after).map_or(span.end, |free| self.spans[free].end);
        [Some(start.min(last_start)), Some(end.saturating_sub(shape.pages))]
    }

    fn window(&self, near: Extent, pages: Range<Pages>) -> Window {
        let mut first = near.0;
        while let Some(before) = self.spans[first].before
            && self.spans[first].start > pages.start
        {
            first = before;
        }
        Window { pages, first }
    }

    /// The cost, and the number of blocks. `None` if something in the window must stay.
    fn cost<V: Footprint>(
        &self,
        window: &Window,
        tree: &Tree<V>,
        limit: Standing,
    ) -> Option<(Cost, usize)> {
        let (mut cost, mut blocks) = ((Standing::Spare, 0), 0);
        for span in self.spans_from(window.first).take_while(|span| span.start < window.pages.end) {
            let rank = match span.content {
                Content::Free => continue,
                Content::Reserved => return None,
                Content::Block(block) => {
                    tree.victim(block).filter(|rank| rank.standing <= limit)?
                }
            };
            cost = cost.max((rank.standing, rank.worth.max(tree.used_at(rank.handle))));
            blocks += 1;
        }
        Some((cost, blocks))
    }
}
