//! Faults that take a hand on the protocol: a cancellation at every step, and peers that stop or
//! lie in the middle of a round.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hearth_fuzz::Fuzz;

use super::{
    carrier::Carrier,
    message::{Handle, Message},
    shm::{Shm, Windows},
    wire::{Patience, Wire},
    *,
};
use crate::{BlockKey, Chain, Checksum, KeyRoot, Namespace, Part, Pinned, Pool, PoolConfig, Scope};

/// Several steps of either carrier.
const BLOCK_BYTES: usize = 320 << 10;
const SLOTS: usize = 4;
const AMPLE: Duration = Duration::from_secs(60);

fn tiny_pool() -> Pool {
    let config = PoolConfig::new(BLOCK_BYTES, (SLOTS * BLOCK_BYTES) as u64);
    Pool::open(PoolConfig { shareable: true, poison: true, ..config }).unwrap()
}

fn serve(pool: &Pool, timeout: Duration) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    Server::start(pool.clone(), listener, ServerOptions { timeout, ..Default::default() }).unwrap()
}

fn key(name: u64) -> BlockKey {
    Namespace::new("model", "layout", "tenant").key(&name.to_le_bytes(), Part::default())
}

fn bytes(key: &BlockKey) -> Vec<u8> {
    key.id().as_bytes().repeat(BLOCK_BYTES / 32)
}

fn store(pool: &Pool, key: &BlockKey) -> Pinned {
    let mut slot = pool.allocate().unwrap();
    slot.copy_from_slice(&bytes(key));
    slot.publish(key.clone())
}

fn eventually(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < AMPLE / 2);
        thread::sleep(Duration::from_millis(1));
    }
}

/// Takes every slot as soon as it is free, and sees that nobody else writes to it.
fn assert_all_slots_come_back(pool: &Pool) {
    let mut slots = Vec::new();
    while slots.len() < SLOTS {
        eventually(|| pool.available_blocks() > 0);
        slots.extend(pool.allocate().map(|mut slot| {
            slot.fill(0x5a);
            slot
        }));
    }
    thread::yield_now();
    assert!(slots.iter().all(|slot| **slot == [0x5a; BLOCK_BYTES]));
}

/// Gives `transfer` one more step each time, until it has ended well. Every run connects anew.
fn at_every_step(transfer: impl Fn(&Peers, [&Pool; 2], &str, &[BlockKey], &Cancel) -> bool) {
    for transport in [Transport::Tcp, Transport::Shm] {
        let (ours, theirs) = (tiny_pool(), tiny_pool());
        let server = serve(&theirs, AMPLE);
        let options =
            ClientOptions { transport: Some(transport), timeout: AMPLE, ..Default::default() };
        let steps = (0..1000).position(|steps| {
            let keys = [0, 1, 2].map(|index| key(steps as u64 * 3 + index));
            let (peers, cancel) =
                (Peers::new(ours.clone(), options.clone()), Cancel::after_steps(steps));
            let done =
                transfer(&peers, [&ours, &theirs], &server.address().to_string(), &keys, &cancel);
            for pool in [&ours, &theirs] {
                for key in &keys {
                    assert!(pool.pin(&key.id()).is_none_or(|block| *block == bytes(key)));
                }
                assert_all_slots_come_back(pool);
            }
            done
        });
        assert!(steps.is_some_and(|steps| steps > 10), "{transport}: {steps:?}");
    }
}

#[test]
fn a_fetch_cancelled_at_any_step_spoils_and_leaks_nothing() {
    at_every_step(|peers, [_, theirs], address, keys, cancel| {
        keys.iter().for_each(|key| drop(store(theirs, key)));
        let holder = Holder { address: address.to_owned(), blocks: keys.len() };
        peers.fetch(keys, &[holder], cancel).blocks.len() == keys.len()
    });
}

#[test]
fn a_push_cancelled_at_any_step_spoils_and_leaks_nothing() {
    at_every_step(|peers, [ours, _], address, keys, cancel| {
        let blocks: Vec<_> = keys.iter().map(|key| store(ours, key)).collect();
        match peers.push(address, &blocks, cancel) {
            Ok(stored) => stored == [Stored::Written; 3],
            Err(TransferError::Cancelled) => false,
            Err(error) => panic!("{error}"),
        }
    });
}

fn shared_connection(server: &Server) -> (Wire, Shm) {
    let connect = |address| Wire::connect(&address, Patience::new(AMPLE, None)).unwrap();
    let name = handshake::greet(&mut connect(server.address().into()), None, Transport::Tcp);
    let mut wire = connect(shm::socket_address(name.unwrap().unwrap()).unwrap());
    handshake::greet(&mut wire, None, Transport::Shm).unwrap();
    let carrier = Shm::client(&mut wire, &Windows::default()).unwrap();
    (wire, carrier)
}

#[test]
fn a_reader_that_outlasts_its_lease_gets_no_reused_memory() {
    let pool = tiny_pool();
    let server = serve(&pool, Duration::from_secs(1));
    let id = store(&pool, &key(0)).id();
    let (mut wire, mut carrier) = shared_connection(&server);
    wire.queue(&Message::Get(vec![(id, BLOCK_BYTES as u32)]));
    assert_eq!(wire.receive().unwrap(), Message::Lengths(vec![BLOCK_BYTES as u32]));

    assert_all_slots_come_back(&pool);
    let mut buffer = vec![0; BLOCK_BYTES];
    let received = carrier.receive(&mut wire, &mut [(id, super::Sink::whole(&mut buffer))]);
    assert_eq!(received.unwrap(), [None]);
}

#[test]
fn clients_that_stall_hold_half_of_the_pool_and_then_a_block_each() {
    let pool = tiny_pool();
    let server = serve(&pool, AMPLE);
    let wanted: Vec<_> =
        (0..4).map(|name| (store(&pool, &key(name)).id(), BLOCK_BYTES as u32)).collect();
    let stalled = [(0, 2), (2, 1)].map(|(first, granted)| {
        let (mut wire, _) = shared_connection(&server);
        wire.queue(&Message::Get(wanted[first..].to_vec()));
        assert_eq!(wire.receive().unwrap(), Message::Lengths(vec![BLOCK_BYTES as u32; granted]));
        wire
    });
    assert_eq!(pool.available_blocks(), 1);
    drop(server);
    assert_eq!(pool.available_blocks(), SLOTS);
    drop(stalled);
}

#[test]
fn a_false_handle_stores_nothing() {
    let pool = tiny_pool();
    let server = serve(&pool, AMPLE);
    // Fresh staging memory is zero, so only the handle is wrong.
    let checksum = Checksum::of(&key(0).id(), &[0; BLOCK_BYTES]);
    let past_the_end = (MAX_BLOCK_BYTES - BLOCK_BYTES + 1) as u64;
    let cases =
        [(1, u64::MAX, 1), (1, past_the_end, 1), (2, 0, 1), (1, 0, 0), (1, 0, 2), (1, 0, 1)];
    for case @ (lease, offset, count) in cases {
        let (mut wire, _) = shared_connection(&server);
        wire.queue(&Message::Offer { eager: false, blocks: vec![(key(0), BLOCK_BYTES as u32)] });
        assert_eq!(wire.receive().unwrap(), Message::Wanted(vec![true]));
        wire.queue(&Message::Handles { lease, handles: vec![Handle { offset, checksum }; count] });
        let is_true = case == (1, 0, 1);
        assert_eq!(wire.receive().is_ok(), is_true, "{case:?}");
        assert_eq!(pool.pin(&key(0).id()).is_some(), is_true, "{case:?}");
    }
}

#[test]
fn a_stranger_or_another_version_gets_no_answer_to_a_request() {
    let pool = tiny_pool();
    let server = serve(&pool, AMPLE);
    let exists = Message::Exists(vec![store(&pool, &key(0)).id()]);
    let hello = |version| Message::Hello { version, nonce: [0; 32] };
    let answers = |messages: &[Message]| {
        let mut wire = Wire::connect(&server.address().into(), Patience::new(AMPLE, None)).unwrap();
        messages.iter().for_each(|message| wire.queue(message));
        std::iter::from_fn(|| wire.receive().ok()).collect::<Vec<_>>()
    };
    assert_eq!(answers(std::slice::from_ref(&exists)), []);
    assert_eq!(answers(&[hello(99)]), [Message::WrongVersion(handshake::VERSION)]);
    let denied = answers(&[hello(handshake::VERSION), exists]);
    assert!(matches!(denied[..], [Message::Challenge(_), Message::Denied]), "{denied:?}");
}

#[test]
fn a_server_that_lacks_the_secret_is_not_believed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let options =
        ClientOptions { secret: Some(Secret::new("s")), timeout: AMPLE, ..Default::default() };
    let client = Client::new(&listener.local_addr().unwrap().to_string(), options);
    let call = thread::spawn(move || client.exists(&[key(0).id()]));
    let socket = Arc::new(listener.accept().unwrap().0.into());
    let mut wire = Wire::new(socket, Patience::new(AMPLE, None)).unwrap();
    wire.receive().unwrap();
    wire.queue(&Message::Challenge([0; 32]));
    let Message::Proof(proof) = wire.receive().unwrap() else { panic!("no proof") };
    wire.queue(&Message::Welcome { proof, local_name: None });
    wire.flush().unwrap();
    assert!(matches!(call.join().unwrap(), Err(TransferError::Denied)));
}

#[test]
fn a_fuzzed_handshake_lets_nobody_in() {
    let (pool, listener) = (tiny_pool(), TcpListener::bind("127.0.0.1:0").unwrap());
    let options = ServerOptions { secret: Some(Secret::new("s")), ..Default::default() };
    let server = Server::start(pool.clone(), listener, options).unwrap();
    let (mut sample, mut challenge) = (Vec::new(), Vec::new());
    Message::Hello { version: handshake::VERSION, nonce: [1; 32] }.encode(&mut sample);
    Message::Proof([2; 32]).encode(&mut sample);
    Message::Get(vec![(store(&pool, &key(0)).id(), BLOCK_BYTES as u32)]).encode(&mut sample);
    Message::Challenge([0; 32]).encode(&mut challenge);

    Fuzz::new(100).run(&[sample], |bytes| {
        let (mut stream, mut answer) = (TcpStream::connect(server.address()).unwrap(), Vec::new());
        // The server may hang up at any point.
        let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut answer);
        assert!(answer.len() <= challenge.len() + message::HEADER_BYTES, "{answer:?}");
        Ok::<_, &str>(())
    });
}

#[test]
fn a_fuzzed_key_is_refused_or_travels_whole_and_leaks_nothing() {
    let pool = tiny_pool();
    let server = serve(&pool, AMPLE);
    let options = ClientOptions { timeout: AMPLE, ..Default::default() };
    let client = Client::new(&server.address().to_string(), options);
    let encode = |key: &BlockKey| {
        let mut bytes = Vec::new();
        key.encode(&mut bytes);
        bytes
    };
    let chain = Chain::new(KeyRoot::from_bytes([7; 32]), Scope::new("tenant")).keys(&[5; 70]);
    let samples: Vec<_> = chain.iter().chain([&key(0)]).map(encode).collect();

    Fuzz::new(1000).run(&samples, |bytes| {
        let mut rest = &bytes[..];
        let key = BlockKey::decode(&mut rest).ok_or("it is no key")?;
        assert_eq!([&encode(&key)[..], rest].concat(), *bytes);
        let (id, mut copy) = (key.id(), [0; 32]);
        assert!(client.put(&[(key, &id.as_bytes()[..])]).unwrap()[0].is_readable());
        assert!(client.get(&mut [(id, &mut copy[..])]).unwrap()[0].is_hit());
        assert_eq!(copy, *id.as_bytes());
        Ok::<_, &str>(())
    });
    assert_all_slots_come_back(&pool);
}
