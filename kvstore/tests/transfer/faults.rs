//! Bytes that are short, late or corrupt cost a bounded wait. They are never believed.

use std::thread;

use crate::{fixture::*, proxy::*};

/// Past the handshake and the first frames, inside the first block.
const IN_A_BLOCK: u64 = 5000;

fn brief_client(address: &str) -> Client {
    Client::new(address, ClientOptions { timeout: BRIEF, ..options(Transport::Tcp) })
}

/// Every byte of the handshake and the frames of a round of two small blocks, and their contents.
#[test]
fn a_cut_or_a_flipped_bit_at_any_byte_is_never_believed() {
    const SMALL: usize = 16;
    let node = Node::start(16);
    let known = keys(0..2);
    put(&node.client(Transport::Tcp), &known, SMALL).unwrap();
    let sweep = |(number, (toward, harm)): (u64, (Toward, Harm))| {
        let harmed_bytes = (0..2000).take_while(|&at_byte| {
            let proxy = Proxy::start(&node.address, toward, at_byte, harm);
            // A flipped length leaves both sides waiting, and any outcome is fine but a wrong one.
            let client = brief_client(&proxy.address).with_cancel(&Cancel::after(BRIEF / 10));
            let is_spoilt = if toward == Toward::Client {
                !get(&client, &known, SMALL).is_ok_and(|hits| hits == [true; 2])
            } else {
                let first = 10 + number * 10_000 + at_byte * 2;
                let fresh = keys(first..first + 2);
                let stored = put(&client, &fresh, SMALL);
                get(&node.client(Transport::Tcp), &fresh, SMALL).unwrap();
                !stored.is_ok_and(|stored| stored == [Stored::Written; 2])
            };
            assert!(is_spoilt || proxy.harmed() == 0, "{harm:?} at {at_byte} toward {toward:?}");
            is_spoilt
        });
        // The shorter way has 188 bytes.
        assert!((188..2000).contains(&harmed_bytes.count()));
    };
    let cases = [Toward::Client, Toward::Server].map(|way| [(way, Harm::Cut), (way, Harm::Flip)]);
    (0..).zip(cases.concat()).for_each(sweep);
    assert_settles(&node.pool);
}

#[test]
fn a_damaged_block_spoils_only_itself() {
    let keys = keys(0..4);
    let node = Node::holding(&keys[..2]);
    let proxy = Proxy::start(&node.address, Toward::Client, IN_A_BLOCK, Harm::Flip);
    let client = Client::new(&proxy.address, options(Transport::Tcp));
    assert_eq!(get(&client, &keys[..2], BLOCK_BYTES).unwrap(), [false, true]);
    assert_eq!(client.traffic()[0].damaged_blocks, 1);

    let proxy = Proxy::start(&node.address, Toward::Server, IN_A_BLOCK, Harm::Flip);
    let client = Client::new(&proxy.address, options(Transport::Tcp));
    assert_eq!(put(&client, &keys[2..], BLOCK_BYTES).unwrap(), [Stored::Damaged, Stored::Written]);
    assert_eq!(client.exists(&ids(&keys[2..])).unwrap(), [false, true]);
}

#[test]
fn a_second_try_that_misses_leaves_no_bytes_of_the_first() {
    let keys = keys(0..2);
    let (before, after) = (Node::holding(&keys), Node::start(4));
    let in_the_second_block = BLOCK_BYTES as u64 + IN_A_BLOCK;
    let servers = [before.address.as_str(), &after.address];
    let proxy = Proxy::in_turn(&servers, Toward::Client, in_the_second_block, Harm::Cut);
    let client = Client::new(&proxy.address, options(Transport::Tcp));
    // Only a connection that has been used before earns a second try.
    assert_eq!(client.exists(&ids(&keys)).unwrap(), [true; 2]);
    assert_eq!(get(&client, &keys, BLOCK_BYTES).unwrap(), [false; 2]);
    assert_eq!(proxy.harmed(), 1);
}

#[test]
fn a_server_that_stalls_or_trickles_is_waited_for_once() {
    let keys = keys(0..4);
    let node = Node::holding(&keys);
    let try_out = |harm| {
        let proxy = Proxy::start(&node.address, Toward::Client, IN_A_BLOCK, harm);
        let client = brief_client(&proxy.address);
        assert!(matches!(get(&client, &keys[..2], BLOCK_BYTES), Err(TransferError::TimedOut)));
        assert!(matches!(client.exists(&ids(&keys)), Err(TransferError::BackingOff)));
        // The late bytes of the first two blocks must not pass for the others.
        proxy.heal();
        eventually(|| get(&client, &keys[2..], BLOCK_BYTES).is_ok_and(|hits| hits == [true; 2]));
    };
    thread::scope(|scope| {
        scope.spawn(|| try_out(Harm::Stall));
        try_out(Harm::Trickle);
    });
    assert_settles(&node.pool);
}

#[test]
fn a_client_that_stalls_or_trickles_loses_its_slots() {
    for harm in [Harm::Stall, Harm::Trickle] {
        let options = ServerOptions { timeout: BRIEF, ..Default::default() };
        let node = Node::serve(pool(4), "127.0.0.1:0", options);
        let proxy = Proxy::start(&node.address, Toward::Server, IN_A_BLOCK, harm);
        let client = Client::new(&proxy.address, crate::fixture::options(Transport::Tcp));
        assert!(matches!(put(&client, &keys(0..2), BLOCK_BYTES), Err(TransferError::Io(_))));
        assert_settles(&node.pool);
        assert_eq!(node.pool.locate(&ids(&keys(0..2))), [None; 2]);
    }
}

#[test]
fn a_cancellation_ends_a_wait() {
    let keys = keys(0..2);
    let node = Node::holding(&keys);
    let proxy = Proxy::start(&node.address, Toward::Client, IN_A_BLOCK, Harm::Stall);
    let cancel = Cancel::new();
    let client = Client::new(&proxy.address, options(Transport::Tcp)).with_cancel(&cancel);
    let call = thread::spawn(move || get(&client, &keys, BLOCK_BYTES));
    eventually(|| proxy.harmed() == 1);
    cancel.cancel();
    assert!(matches!(call.join().unwrap(), Err(TransferError::Cancelled)));
}

#[test]
fn a_restart_of_the_server_goes_unnoticed() {
    for transport in TRANSPORTS {
        let keys = keys(0..2);
        let node = Node::holding(&keys[..1]);
        let client = node.client(transport);
        assert_eq!(get(&client, &keys, BLOCK_BYTES).unwrap(), [true, false]);
        drop(node.server);
        let node = Node::serve(pool(4), &node.address, ServerOptions::default());
        store(&node.pool, &keys[1..]);
        assert_eq!(get(&client, &keys, BLOCK_BYTES).unwrap(), [false, true]);
    }
}
