"""What Python puts, it gets, and what it gets wrong is refused by name."""

import array
import ctypes
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hearthkv import Blocks, Chain, Client, Keys, Namespace, Pages, PoolError, Refused
from tests.pool import AMPLE_S, Pool

SPACE = Namespace("model", "layout", "tenant")


def keys(count: int, space: Namespace = SPACE) -> Keys:
    return space.keys([b"%d" % number for number in range(count)])


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_blocks_come_back_into_any_buffer(pool: Pool, transport: str) -> None:
    client = pool.client(transport)
    blocks = [random.Random(size).randbytes(size) for size in (1, 4096, 5 << 20)]
    assert client.put(keys(3), blocks) == [True] * 3
    assert client.exists(keys(4)) == [True, True, True, False]

    small, words, large = bytearray(9), array.array("I", bytes(4096)), bytearray(5 << 20)
    assert client.get(keys(4), [small, words, large, bytearray(1)]) == [1, 4096, 5 << 20, 0]
    assert [bytes(small[:1]), words.tobytes(), bytes(large)] == blocks
    assert client.transports() == [transport]


def test_each_part_of_a_namespace_and_of_a_block_has_its_own_keys() -> None:
    spaces = [("a", "b", "c"), ("x", "b", "c"), ("a", "x", "c"), ("a", "b", "x"), ("ab", "", "c")]
    found = [keys(1, Namespace(*space)) for space in spaces]
    found += [found[0].part(0, 1), found[0].part(1, 0)]
    assert len({each.ids()[0] for each in found}) == len(found)
    assert found[0].part(0, 0) == found[0]


def test_keys_derived_in_steps_or_in_another_process_are_the_same() -> None:
    chain, tokens = Chain(bytes(32), "tenant", 3, 1), list(range(150))
    whole, head = chain.keys(tokens), chain.keys(tokens[:70])
    assert len(whole) == 4 and head + chain.keys(tokens[64:], head) == whole
    assert pickle.loads(pickle.dumps(whole[1:3])).ids() == whole.ids()[1:3]

    first = SPACE.chain([b"a"])
    assert first + SPACE.chain([b"b"], first) == SPACE.chain([b"a", b"b"])
    assert SPACE.chain([b"a", b"b"]).ids() == SPACE.keys([b"a", b"b"]).ids()


def test_a_page_is_its_rows_whatever_their_strides(pool: Pool) -> None:
    client, memory = pool.client(), bytearray(random.Random(0).randbytes(4800))
    view = memoryview(memory)
    layers = [view[:1600].cast("B", (8, 200)), view[1600:].cast("H", (16, 5, 20))[::2]]
    assert client.put(keys(2), Pages(layers).select([5, 2])) == [True, True]

    expected = [memory[200 * page :][:200] + memory[1600 + 400 * page :][:200] for page in (5, 2)]
    whole = [bytearray(400), bytearray(400)]
    assert client.get(keys(2), whole) == [400, 400] and whole == expected

    target = (ctypes.c_char * 1000)()
    start = ctypes.addressof(target)
    places = Blocks.at([start + 600, start, start + 300, start + 700], [100, 300, 200, 200], 2)
    assert client.get(keys(2), places) == [400, 400]
    assert target.raw[600:700] + target.raw[:300] == expected[0]
    assert target.raw[500:600] == target.raw[900:] == bytes(100)


def test_a_sequence_resumes_where_every_chain_has_its_window(pool: Pool) -> None:
    client, draw = pool.client(), random.Random(1)
    for case in range(60):
        chains, stored = [], []
        for number in range(draw.randint(1, 3)):
            size, window = draw.choice([2, 4]), draw.choice([None, 1, 3, 8])
            chain = keys(24 // size, Namespace(str(case), str(number)))
            present = {block for block in range(len(chain)) if draw.random() < 0.85}
            for block in present:
                client.put(chain[block : block + 1], [b"x"])
            chains.append((chain, size, window))
            stored.append((present, size, window or 24))
        held = draw.choice([0, 4, 12])
        expected = [
            end
            for end in range(held + 1, 25)
            if all(
                end % size == 0
                and all(token // size in present for token in range(max(held, end - window), end))
                for present, size, window in stored
            )
        ]
        assert client.resumable(chains, held) == expected


def test_a_wrong_call_changes_no_memory_and_names_its_cause(pool: Pool) -> None:
    client, buffer = pool.client(), bytearray(8)
    client.put(keys(2), [b"12345678"] * 2)
    pages = Pages([memoryview(buffer).cast("B", (1, 8))])
    wrong: list[tuple[str, Blocks | list[bytes | bytearray | memoryview]]] = [
        ("2 keys for 1 blocks", [buffer]),
        ("read-only", [buffer, bytes(8)]),
        ("overlaps", [buffer, memoryview(buffer)[4:]]),
        ("overlaps", pages.select([0, 0])),
        ("contiguous", [memoryview(buffer)[::2], bytearray(8)]),
        ("not empty", [buffer, bytearray()]),
        ("block 0 has 8 bytes", [memoryview(buffer)[:7], bytearray(8)]),
    ]
    for cause, blocks in wrong:
        with pytest.raises(ValueError, match=cause):
            client.get(keys(2), blocks)
    assert buffer == bytes(8)
    with pytest.raises(IndexError, match="no page 1"):
        pages.select([1])
    with pytest.raises(ValueError, match="as many rows"):
        Pages([bytes(2), bytes(3)])
    with pytest.raises(ValueError, match="do not make 0 blocks"):
        Blocks.at([1], [1], 0)
    with pytest.raises(ValueError, match="HOST:PORT"):
        Client("http://127.0.0.1:7001")
    with pytest.raises(ValueError, match="not keys"):
        Keys(b"short")


def test_the_secret_is_read_as_hearth_reads_it(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    secret, file = "sixteen or more characters", tmp_path / "secret"
    with Pool(secret=secret) as pool:
        with pytest.raises(Refused, match="secret"):
            pool.client().exists(keys(1))
        monkeypatch.setenv("HEARTH_CLUSTER_SECRET", secret)
        assert pool.client().exists(keys(1)) == [False]
        monkeypatch.setenv("HEARTH_CLUSTER_SECRET", "the file comes first")
        monkeypatch.setenv("HEARTH_CLUSTER_SECRET_FILE", str(file))
        file.write_bytes(f"{secret}\r\n".encode("utf-8-sig"))
        assert pool.client().exists(keys(1)) == [False]


def test_python_runs_while_a_call_waits_and_cannot_free_its_buffer(pool: Pool) -> None:
    client, buffer = pool.client(), bytearray(4)
    client.put(keys(1), [b"data"])
    pool.process.send_signal(signal.SIGSTOP)
    os.waitpid(pool.process.pid, os.WUNTRACED)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.get, keys(1), [buffer])
        with pytest.raises(BufferError):
            while not call.done():
                buffer.append(0)
        pool.process.send_signal(signal.SIGCONT)
        assert call.result(AMPLE_S) == [4] and buffer.startswith(b"data")


def test_a_client_outlives_its_pool(pool: Pool) -> None:
    client = pool.client()
    client.put(keys(1), [b"x"])
    pool.kill()
    with pytest.raises(PoolError, match=pool.address):
        client.get(keys(1), [bytearray(1)])
    pool.start()
    assert client.exists(keys(1)) == [False]
