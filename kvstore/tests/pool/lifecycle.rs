//! Hints about turns and sessions decide what leaves each tier first, and what is brought back.

use std::time::{Duration, Instant};

use hearth_kvstore::{
    BLOCK_TOKENS, BlockId, BlockKey, Departure, Eviction, Hint, Pool, PoolConfig, Prospect,
    SessionId, Stop, Tier, Token, Turn, TurnId,
};
use proptest::prelude::*;

use crate::fixture::{
    cached, chain, in_memory, memory_config, on_disk, save, seeded, sequence, store,
};

/// Three whole blocks and a tail.
const TOKENS: usize = 3 * BLOCK_TOKENS + 5;

struct Agents {
    pool: Pool,
    now: Instant,
}

impl Agents {
    fn new(pool: Pool) -> Self {
        Self { pool, now: Instant::now() }
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.pool.advance(self.now);
    }

    fn play(&mut self, tokens: &[Token], turn: Turn, stop: Stop) {
        self.wait(1);
        let id = TurnId(rand::random());
        self.pool.hint(Hint::Begin(id, &chain().block_ids(tokens), turn), self.now);
        // Held until they are saved, as an engine's are for the length of a reply.
        let blocks = store(&self.pool, tokens);
        self.pool.flush();
        drop(blocks);
        self.pool.hint(Hint::End(id, &ids(tokens), stop), self.now);
    }

    fn close(&self, session: u64) {
        self.pool.hint(Hint::Close(SessionId(session)), self.now);
    }

    /// How many blocks of each sequence are in `tier` or above.
    fn held<const N: usize>(&self, tier: Tier, sequences: [&[Token]; N]) -> [usize; N] {
        sequences.map(|tokens| {
            self.pool.locate(&ids(tokens)).iter().flatten().filter(|&&found| found <= tier).count()
        })
    }
}

fn ids(tokens: &[Token]) -> Vec<BlockId> {
    chain().keys(tokens).iter().map(BlockKey::id).collect()
}

fn session(number: u64) -> Turn {
    Turn { session: Some(SessionId(number)), ..Turn::default() }
}

fn sequences<const N: usize>() -> [Vec<Token>; N] {
    std::array::from_fn(|seed| sequence(seed as Token, TOKENS))
}

#[test]
fn a_tool_call_outlasts_a_later_end_of_turn_except_under_lru() {
    for (eviction, held) in [(Eviction::Default, [4, 0]), (Eviction::Lru, [0, 4])] {
        let pool = Pool::open(PoolConfig { eviction, ..memory_config(8) }).unwrap();
        let (mut agents, [tool, person, other]) = (Agents::new(pool), sequences());
        agents.play(&tool, Turn::default(), Stop::ToolUse);
        agents.play(&person, Turn::default(), Stop::EndTurn);
        store(&agents.pool, &other);
        assert_eq!(agents.held(Tier::Dram, [&tool, &person]), held);
    }
}

#[test]
fn a_closed_session_leaves_every_tier_first() {
    let dir = tempfile::tempdir().unwrap();
    let (mut agents, [open, closed, other]) = (Agents::new(on_disk(dir.path(), 8, 8)), sequences());
    agents.play(&open, session(1), Stop::EndTurn);
    agents.play(&closed, session(2), Stop::ToolUse);
    agents.close(2);
    assert_eq!(agents.held(Tier::Dram, [&closed]), [4], "a hint drops nothing");
    assert_eq!(agents.pool.coldest(1), [ids(&closed)]);
    save(&agents.pool, &other);
    assert_eq!(agents.held(Tier::Dram, [&open]), [4]);
    assert_eq!(agents.held(Tier::Nvme, [&closed]), [0]);
}

#[test]
fn closing_releases_nothing_that_another_session_shares() {
    let [idle, shared, other] = sequences();
    let (prefix, longer) = (&shared[..2 * BLOCK_TOKENS], &shared[..]);
    for (kept, closed) in [(prefix, longer), (longer, longer), (longer, prefix)] {
        let mut agents = Agents::new(in_memory(8));
        agents.play(&idle, session(0), Stop::EndTurn);
        agents.wait(600);
        agents.play(kept, session(1), Stop::EndTurn);
        agents.play(closed, session(2), Stop::ToolUse);
        agents.close(2);
        store(&agents.pool, &other);
        assert_eq!(cached(&agents.pool, kept), kept.len());
    }
}

#[test]
fn a_superseded_branch_goes_before_an_older_session() {
    let (mut agents, [idle, first, other]) = (Agents::new(in_memory(10)), sequences());
    let rewritten = [&first[..BLOCK_TOKENS], &sequence(9, 2 * BLOCK_TOKENS)].concat();
    agents.play(&idle, session(1), Stop::EndTurn);
    agents.play(&first, session(2), Stop::ToolUse);
    agents.play(&rewritten, session(2), Stop::ToolUse);
    store(&agents.pool, &other[..3 * BLOCK_TOKENS]);
    assert_eq!(agents.held(Tier::Dram, [&idle, &first, &rewritten]), [4, 1, 3]);
}

#[test]
fn a_session_that_has_moved_on_to_another_node_goes_first() {
    let (mut agents, [idle, moved]) = (Agents::new(in_memory(8)), sequences());
    agents.play(&idle, Turn::default(), Stop::EndTurn);
    agents.play(&moved, Turn::default(), Stop::ToolUse);
    assert_eq!(agents.pool.coldest(1), [ids(&idle)]);
    let next = chain().block_ids(&sequence(1, 2 * TOKENS));
    agents.pool.hint(Hint::Move(TurnId(0), &next, Turn::default()), agents.now);
    assert_eq!(agents.pool.coldest(1), [ids(&moved)]);
}

#[test]
fn a_chain_is_prefetched_shortly_before_its_return_and_only_over_cheaper_ones() {
    let dir = tempfile::tempdir().unwrap();
    let (mut agents, [slow, busy]) = (Agents::new(on_disk(dir.path(), 4, 16)), sequences());
    let announced =
        |seconds| Turn { expected_gap: Some(Duration::from_secs(seconds)), ..session(1) };
    agents.play(&slow, announced(300), Stop::ToolUse);
    agents.play(&sequence(7, TOKENS), session(2), Stop::EndTurn);
    agents.close(2);
    agents.wait(60);
    assert_eq!(agents.pool.worth_prefetching(Tier::Dram), None, "too early");

    agents.wait(220);
    agents.play(&busy, session(3), Stop::ToolUse);
    assert_eq!(agents.pool.worth_prefetching(Tier::Dram), None, "the other is worth more");

    agents.close(3);
    let due = agents.pool.worth_prefetching(Tier::Dram).unwrap();
    assert_eq!(due, ids(&slow));
    agents.pool.get(&due);
    assert_eq!(agents.held(Tier::Dram, [&slow]), [4]);
    assert_eq!(agents.pool.worth_prefetching(Tier::Dram), None);
}

#[test]
fn a_chain_keeps_its_standing_in_another_pool() {
    let [mut giver, mut heir] = [8, 8].map(|slots| Agents::new(in_memory(slots)));
    let [own, given] = sequences();
    giver.play(&given, session(1), Stop::EndTurn);
    giver.wait(500);
    heir.wait(1000);
    heir.play(&own, session(2), Stop::EndTurn);
    let chain = ids(&given);
    let Prospect::Waiting(waiting) = giver.pool.prospect(&chain[3]) else { panic!("unknown") };

    store(&heir.pool, &given);
    assert_eq!(heir.pool.coldest(1), [ids(&own)]);
    heir.pool.hint(Hint::Adopt(TurnId(0), &chain, waiting), heir.now);
    assert_eq!(heir.pool.coldest(1), [ids(&given)]);
    assert_eq!(heir.pool.prospect(&chain[3]), Prospect::Waiting(waiting));
    heir.close(1);
    assert_eq!(heir.pool.prospect(&chain[3]), Prospect::Released);
}

#[test]
fn a_leased_chain_leaves_last_until_its_lease_ends_and_pins_nothing() {
    for (waited_seconds, held) in [(200, [4, 0]), (400, [0, 4])] {
        let (mut agents, [leased, later, other]) = (Agents::new(in_memory(8)), sequences());
        agents.play(&leased, Turn::default(), Stop::EndTurn);
        agents.pool.lease(&ids(&leased), Duration::from_mins(5), agents.now);
        agents.wait(waited_seconds);
        agents.play(&later, Turn::default(), Stop::ToolUse);
        store(&agents.pool, &other);
        assert_eq!(agents.held(Tier::Dram, [&leased, &later]), held);

        let departures = [&leased, &later].map(|tokens| agents.pool.departure(&ids(tokens)[0]));
        let evicted = |blocks| (blocks == 0).then_some((Tier::Dram, Departure::Evicted));
        assert_eq!(departures, held.map(evicted));
        assert_eq!(store(&agents.pool, &sequence(5, 8 * BLOCK_TOKENS)).len(), 8);
    }
}

#[test]
fn a_lease_covers_only_its_prefix_and_the_shorter_lease_gives_way() {
    let (mut agents, [hour, minutes, other]) = (Agents::new(in_memory(8)), sequences());
    for (tokens, blocks, minutes) in [(&hour, 2, 60), (&minutes, 4, 5)] {
        agents.play(tokens, Turn::default(), Stop::EndTurn);
        agents.pool.lease(&ids(tokens)[..blocks], Duration::from_mins(minutes), agents.now);
    }
    store(&agents.pool, &other);
    assert_eq!(agents.held(Tier::Dram, [&hour, &minutes]), [2, 2]);
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Two kinds of block, so that chains share prefixes, and few ids, so that hints collide.
    #[test]
    fn any_hints_leave_whole_prefixes_and_pin_nothing(
        steps in prop::collection::vec(
            (0..6_u8, 0..4_u64, prop::collection::vec(0..2 as Token, 0..6), 0..40_u64),
            0..120,
        ),
    ) {
        let mut agents = Agents::new(in_memory(10));
        for (action, number, blocks, seconds) in steps {
            agents.wait(seconds * seconds / 8);
            let tokens: Vec<_> = blocks.iter().flat_map(|&kind| [kind; BLOCK_TOKENS]).collect();
            let (id, chain) = (TurnId(number), ids(&tokens));
            let turn = if number == 0 { Turn::default() } else { session(number) };
            match action {
                0 => agents.pool.hint(Hint::Begin(id, &chain, turn), agents.now),
                1 => agents.pool.hint(Hint::End(id, &chain, Stop::ToolUse), agents.now),
                2 => agents.pool.hint(Hint::Move(id, &chain, turn), agents.now),
                3 => agents.close(number),
                _ => agents.play(&tokens, turn, Stop::EndTurn),
            }
            let found = agents.pool.locate(&chain);
            prop_assert!(found.is_sorted_by_key(Option::is_none));
        }
        let flood = sequence(5, 10 * BLOCK_TOKENS);
        prop_assert_eq!(store(&agents.pool, &flood).len(), 10);
    }
}
