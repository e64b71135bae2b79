//! What a client puts, it gets.

use std::thread;

use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::fixture::*;

fn serve(config: PoolConfig) -> Node {
    let options = ServerOptions { timeout: AMPLE, ..Default::default() };
    Node::serve(Pool::open(config).unwrap(), "127.0.0.1:0", options)
}

#[test]
fn blocks_of_any_size_and_model_come_back_over_either_transport() {
    let node = serve(PoolConfig { shareable: true, ..PoolConfig::store(96 << 20) });
    let sizes = [1, 16 << 10, (128 << 10) + 1, (1 << 20) - 7, 16 << 20];
    for (writer, reader) in [(Transport::Tcp, Transport::Shm), (Transport::Shm, Transport::Tcp)] {
        for size in sizes {
            let space = Namespace::new(&format!("model {size}"), &writer.to_string(), "tenant");
            let keys = [space.key(b"one name for all", Part::default())];
            assert_eq!(node.client(reader).exists(&ids(&keys)).unwrap(), [false]);
            assert_eq!(put(&node.client(writer), &keys, size).unwrap(), [Stored::Written]);
            assert_eq!(get(&node.client(reader), &keys, size).unwrap(), [true]);
        }
    }
    assert_settles(&node.pool);
}

#[test]
fn a_block_is_the_same_however_either_side_cuts_it() {
    let node = serve(PoolConfig { shareable: true, ..PoolConfig::store(32 << 20) });
    let cuts = [(24 << 10, 7), (13, 300 << 10), (1 << 20, 4096)];
    let cases = TRANSPORTS.into_iter().flat_map(|transport| cuts.map(|cut| (transport, cut)));
    for (key, (transport, (put_cut, get_cut))) in keys(0..6).iter().zip(cases) {
        let (client, block) = (node.client(transport), bytes(key, 400_000));
        let source = block.chunks(put_cut).chain([&[][..]]).collect();
        assert_eq!(client.put_pieces([(key, source)]).unwrap(), [Stored::Written]);

        let mut buffer = vec![1; block.len() + 100];
        let sink = buffer.chunks_mut(get_cut).collect();
        assert!(client.get_pieces(&mut [(key.id(), sink)]).unwrap()[0].is_hit());
        assert!(buffer[..block.len()] == block && buffer[block.len()..] == [1; 100]);
    }
}

#[test]
fn the_parts_of_blocks_form_chains_of_their_own() {
    let [first, second] = keys(0..2).try_into().unwrap();
    let second = second.with_parent(first.id());
    let (shard, group) = (Part { layer_group: 0, shard: 1 }, Part { layer_group: 1, shard: 0 });
    assert_eq!(second.part(Part::default()), second);
    assert_eq!(first.part(shard).parent(), None);
    assert_eq!(second.part(shard).parent(), Some(first.part(shard).id()));
    let all = [second.clone(), second.part(shard), second.part(group), first.part(shard)];
    assert_eq!(std::collections::HashSet::<_>::from_iter(ids(&all)).len(), all.len());
}

#[test]
fn batches_of_many_rounds_keep_their_order() {
    for transport in TRANSPORTS {
        let node = serve(PoolConfig { shareable: true, ..PoolConfig::store(32 << 20) });
        let (client, all) = (node.client(transport), keys(0..5000));
        let mut random = StdRng::seed_from_u64(1);
        let chosen: Vec<bool> = all.iter().map(|_| random.random_bool(0.3)).collect();
        let some = all.iter().zip(&chosen).filter(|(_, chosen)| **chosen);
        put(&client, &some.map(|(key, _)| key.clone()).collect::<Vec<_>>(), 100).unwrap();
        assert_eq!(client.exists(&ids(&all)).unwrap(), chosen);
        assert_eq!(get(&client, &all, 100).unwrap(), chosen);
        let stored = put(&client, &all, 100).unwrap();
        assert!(stored.iter().map(|stored| *stored == Stored::Present).eq(chosen));
        assert_eq!(client.traffic()[0].sent_bytes, 5000 * 100, "each block moved once");
    }
}

#[test]
fn a_put_is_readable_as_soon_as_it_is_acknowledged() {
    let node = Node::start(4 * 20 * 2 + 8);
    thread::scope(|scope| {
        for (writer, transport) in (0..).zip(TRANSPORTS.repeat(2)) {
            let (client, pool) = (node.client(transport), &node.pool);
            scope.spawn(move || {
                for pair in keys(writer * 100..writer * 100 + 40).chunks(2) {
                    assert_eq!(put(&client, pair, BLOCK_BYTES).unwrap(), [Stored::Written; 2]);
                    assert!(pool.pin_many(&ids(pair)).iter().all(Option::is_some));
                }
            });
        }
    });
}

#[test]
fn sizes_that_do_not_fit_are_named() {
    for transport in TRANSPORTS {
        let keys = keys(0..3);
        let node = Node::holding(&keys[..2]);
        let client = node.client(transport);
        let (mut short, mut long) = (vec![0; BLOCK_BYTES - 1], vec![0; BLOCK_BYTES + 1]);
        let loaded =
            client.get(&mut [(keys[0].id(), &mut short), (keys[1].id(), &mut long)]).unwrap();
        assert!(matches!(
            loaded[..],
            [Loaded::TooLarge { bytes: BLOCK_BYTES }, Loaded::Hit { bytes: BLOCK_BYTES, .. }]
        ));
        assert!(matches!(put(&client, &keys, 0), Err(TransferError::BlockSize { bytes: 0 })));
        assert_eq!(put(&client, &keys[2..], 8 * BLOCK_BYTES).unwrap(), [Stored::NoRoom]);
        assert_eq!(get(&client, &[], 1).unwrap(), [false; 0]);
    }
}

#[test]
fn a_pool_in_use_refuses_a_put_and_the_connection_goes_on() {
    for transport in TRANSPORTS {
        let (node, keys) = (Node::start(4), keys(0..5));
        let (client, pins) = (node.client(transport), store(&node.pool, &keys[..4]));
        for size in [100, BLOCK_BYTES] {
            assert_eq!(put(&client, &keys[3..4], size).unwrap(), [Stored::Present]);
            assert_eq!(put(&client, &keys[4..], size).unwrap(), [Stored::NoRoom]);
        }
        drop(pins);
        assert_eq!(put(&client, &keys[4..], BLOCK_BYTES).unwrap(), [Stored::Written]);
        assert_eq!(client.traffic()[0].failures, 0);
    }
}

#[test]
fn a_batch_larger_than_dram_comes_from_nvme() {
    let (folder, keys) = (tempfile::tempdir().unwrap(), keys(0..24));
    let nvme = Some(NvmeConfig::new(folder.path().to_owned(), 64 * BLOCK_BYTES as u64));
    let node = serve(PoolConfig { nvme, ..config(8) });
    for keys in keys.chunks(4) {
        put(&node.client(Transport::Tcp), keys, BLOCK_BYTES).unwrap();
        node.pool.flush();
    }
    for transport in TRANSPORTS {
        assert_eq!(get(&node.client(transport), &keys, BLOCK_BYTES).unwrap(), [true; 24]);
    }
}

#[test]
fn shared_memory_is_chosen_where_there_is_some() {
    for (shareable, expected) in [(true, Transport::Shm), (false, Transport::Tcp)] {
        let node = serve(PoolConfig { shareable, ..config(4) });
        let client =
            Client::new(&node.address, ClientOptions { timeout: AMPLE, ..Default::default() });
        put(&client, &keys(0..1), BLOCK_BYTES).unwrap();
        assert_eq!(client.traffic()[0].transport, expected);
        let forced = node.client(Transport::Shm).exists(&ids(&keys(0..1)));
        assert_eq!(matches!(forced, Err(TransferError::NoSharedMemory)), !shareable);
    }
}

#[test]
#[ignore = "heavy: `make limits-test`"]
fn limits_of_a_block_are_one_byte_and_64_mib() {
    let (node, keys) = (Node::start(600), keys(0..3));
    for transport in TRANSPORTS {
        let client = node.client(transport);
        for (key, length) in keys.chunks(1).zip([1, 64 << 20]) {
            assert!(put(&client, key, length).unwrap()[0].is_readable());
            assert_eq!(get(&client, key, length).unwrap(), [true]);
        }
        for length in [0, (64 << 20) + 1] {
            let refusal = put(&client, &keys[2..], length).unwrap_err().to_string();
            assert!(refusal.contains("1 to 67108864 bytes"), "{refusal}");
        }
    }
    assert_settles(&node.pool);
}
