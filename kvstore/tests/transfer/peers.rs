//! From pool to pool.

use std::{num::NonZeroUsize, sync::Barrier, thread};

use crate::{fixture::*, proxy::*};

fn received(peers: &Peers, address: &str) -> u64 {
    let traffic = peers.traffic().into_iter().filter(|traffic| traffic.peer == address);
    traffic.map(|traffic| traffic.received_blocks).sum()
}

#[test]
fn a_fetch_moves_only_what_the_pool_lacks_and_its_tail_can_be_looked_up() {
    let root = KeyRoot::new(&ModelIdentity {
        weights_digest: [7; 32],
        adapter: None,
        rope: String::new(),
        kv_dtype: String::new(),
        layout: String::new(),
    });
    let chain = Chain::new(root, Scope::new("acme"));
    let tokens: Vec<Token> = (0..5 * 32 + 9).collect();
    let keys = chain.keys(&tokens);
    let node = Node::holding(&keys);
    for transport in TRANSPORTS {
        let pool = pool(8);
        store(&pool, &keys[..2]);
        let peers = Peers::new(pool.clone(), options(transport));
        let fetched = peers.fetch(&keys, &[holder(&node.address, 6)], &Cancel::new());
        assert_fetched(&fetched, &keys);
        assert_eq!(fetched.moved_blocks, 4);
        assert_eq!(received(&peers, &node.address), 4);
        assert_eq!(pool.lookup(&chain, &tokens).tokens(), tokens.len());
    }
}

#[test]
fn a_fetch_stops_where_holders_or_room_end() {
    let keys = keys(0..10);
    let node = Node::holding(&[&keys[..6], &keys[7..]].concat());
    for (slots, claimed, expected) in [(16, 10, 6), (16, 3, 3), (4, 10, 4), (16, 0, 0), (16, 99, 6)]
    {
        let pool = pool(slots);
        let peers = Peers::new(pool.clone(), options(Transport::Shm));
        let holders = [holder(&node.address, claimed)];
        assert_fetched(&peers.fetch(&keys, &holders, &Cancel::new()), &keys[..expected]);
        assert_settles(&pool);
    }
}

#[test]
fn a_long_prefix_comes_from_several_holders_at_once() {
    let keys = keys(0..40);
    let node = Node::holding(&keys);
    let proxies = [(); 2].map(|()| Proxy::start(&node.address, Toward::Client, 5000, Harm::Stall));
    let holders = proxies.each_ref().map(|proxy| holder(&proxy.address, 40));
    let peers =
        Peers::new(pool(44), ClientOptions { lanes: NonZeroUsize::MIN, ..options(Transport::Tcp) });
    thread::scope(|scope| {
        let fetch = scope.spawn(|| peers.fetch(&keys, &holders, &Cancel::new()));
        eventually(|| proxies.iter().all(|proxy| proxy.harmed() == 1));
        proxies.iter().for_each(Proxy::heal);
        assert_fetched(&fetch.join().unwrap(), &keys);
    });
    let shares = holders.map(|holder| received(&peers, &holder.address));
    assert!(shares.iter().sum::<u64>() == 40 && !shares.contains(&0), "{shares:?}");
}

#[test]
fn a_fetch_falls_over_to_a_holder_that_is_well() {
    let keys = keys(0..20);
    let (well, empty) = (Node::holding(&keys), Node::start(4));
    let fetch_beside = |address: &str| {
        let pool = pool(24);
        let peers = Peers::new(
            pool.clone(),
            ClientOptions { timeout: 2 * BRIEF, ..options(Transport::Tcp) },
        );
        let holders = [holder(address, 20), holder(&well.address, 20)];
        assert_fetched(&peers.fetch(&keys, &holders, &Cancel::new()), &keys);
        assert_settles(&pool);
    };
    fetch_beside(&empty.address);
    fetch_beside("no port");
    for harm in [Harm::Cut, Harm::Flip, Harm::Stall] {
        let proxy = Proxy::start(&well.address, Toward::Client, 5000, harm);
        // The good holder may take every round before the bad one is asked.
        let is_harmed = (0..20).any(|_| {
            fetch_beside(&proxy.address);
            proxy.harmed() > 0
        });
        assert!(is_harmed);
    }
}

#[test]
fn concurrent_fetches_move_each_block_once() {
    let keys = keys(0..40);
    let node = Node::holding(&keys);
    for transport in TRANSPORTS {
        let (peers, barrier) = (Peers::new(pool(44), options(transport)), Barrier::new(6));
        thread::scope(|scope| {
            for length in [40, 40, 40, 33, 17, 1] {
                let (peers, barrier, keys) = (&peers, &barrier, &keys[..length]);
                let holders = [holder(&node.address, 40)];
                scope.spawn(move || {
                    barrier.wait();
                    assert_fetched(&peers.fetch(keys, &holders, &Cancel::new()), keys);
                });
            }
        });
        assert_eq!(received(&peers, &node.address), 40);
    }
}

#[test]
fn a_fetch_takes_over_from_one_that_is_cancelled() {
    let keys = keys(0..3);
    let node = Node::holding(&keys);
    let proxy = Proxy::start(&node.address, Toward::Client, 5000, Harm::Stall);
    let (peers, cancel) = (Peers::new(pool(4), options(Transport::Tcp)), Cancel::new());
    thread::scope(|scope| {
        scope.spawn(|| peers.fetch(&keys, &[holder(&proxy.address, 3)], &cancel));
        eventually(|| proxy.harmed() == 1);
        let holders = [holder(&node.address, 3)];
        assert_fetched(&peers.fetch(&keys, &holders, &Cancel::after(BRIEF / 20)), &[]);
        cancel.cancel();
        assert_fetched(&peers.fetch(&keys, &holders, &Cancel::new()), &keys);
    });
}

#[test]
fn a_push_sends_only_what_the_peer_lacks() {
    let keys = keys(0..4);
    for transport in TRANSPORTS {
        let (pool, node) = (pool(4), Node::holding(&keys[1..3]));
        let (blocks, peers) = (store(&pool, &keys), Peers::new(pool, options(transport)));
        let held = peers.exists(&node.address, &ids(&keys), &Cancel::new()).unwrap();
        assert_eq!(held, [false, true, true, false]);
        let stored = peers.push(&node.address, &blocks, &Cancel::new()).unwrap();
        assert_eq!(stored, [Stored::Written, Stored::Present, Stored::Present, Stored::Written]);
        assert_eq!(peers.traffic()[0].sent_bytes, 2 * BLOCK_BYTES as u64);
        assert_eq!(get(&node.client(transport), &keys, BLOCK_BYTES).unwrap(), [true; 4]);
    }
}
