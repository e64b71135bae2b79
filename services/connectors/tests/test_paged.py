"""The vLLM connector's core, under a toy engine whose pages spell out what they should hold."""

import hashlib
import random
import time
from collections.abc import Sequence
from typing import TypeVar

import pytest

from hearthkv import Client, Keys, Namespace, Pages
from hearthkv.paged import Group, HostCopier, Mover, Progress
from hearthkv.paged.mover import Queue
from tests.pool import AMPLE_S, Pool, Relay

Job = TypeVar("Job")
PAGES, LAYERS, LAYER_BYTES = 64, 3, 64 << 10
FULL = [Group(4, None, (0,))]
MIXED = [Group(4, None, (0, 1)), Group(2, 5, (0, 1))]


def end(queue: Queue[Job]) -> bool:
    deadline = time.monotonic() + AMPLE_S
    while not (ended := queue.take_ended()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    [(_, succeeded)] = ended
    return succeeded


class Request:
    """One request, on an engine of its own that has given it pages at random."""

    def __init__(self, client: Client, groups: Sequence[Group], tokens: bytes) -> None:
        self.client, self.groups, self.tokens = client, groups, tokens
        self.progress = Progress(groups, self.naming)
        self.window_end = 0
        self.pages = random.Random(tokens).sample(range(PAGES), PAGES)
        self.layers = [
            [memoryview(bytearray(PAGES * LAYER_BYTES)) for _ in range(LAYERS)]
            for _ in groups[0].shards
        ]
        self.movers = [self.mover(shard) for shard in groups[0].shards]

    def mover(self, shard: int) -> Mover:
        pages = Pages([layer.cast("B", (PAGES, LAYER_BYTES)) for layer in self.layers[shard]])
        groups = range(len(self.groups))
        copier = HostCopier(self.client, dict.fromkeys(groups, pages))
        return Mover(lambda: copier, shard, groups, saves=True)

    def naming(self, known: Keys, size: int, blocks: int) -> Keys:
        names = [self.tokens[: (block + 1) * size] for block in range(len(known), blocks)]
        return Namespace("toy", "toy").chain(names, known)

    def table(self, group: int, blocks: slice) -> list[int | None]:
        size, window = self.groups[group].block_tokens, self.groups[group].window_tokens
        first = max(0, self.window_end - window) // size if window else 0
        pages = self.pages[group :: len(self.groups)]
        return [None if block < first else page for block, page in enumerate(pages)][blocks]

    def cells(self, tokens: int) -> list[tuple[memoryview, bytes]]:
        """Each layer of each page that the first `tokens` need, with its right bytes."""
        found = []
        for number, group in enumerate(self.groups):
            for block, page in enumerate(self.table(number, slice(tokens // group.block_tokens))):
                prefix = self.tokens[: (block + 1) * group.block_tokens]
                for shard in group.shards if page is not None else []:
                    for layer, memory in enumerate(self.layers[shard]):
                        right = hashlib.sha256(bytes([number, shard, layer]) + prefix).digest()
                        cell = memory[(page or 0) * LAYER_BYTES :][:LAYER_BYTES]
                        found.append((cell, right * (LAYER_BYTES // len(right))))
        return found

    def compute(self, tokens: int, movers: Sequence[Mover] | None = None) -> int:
        """Returns the number of blocks that it offered to the pool."""
        for cell, right in self.cells(tokens):
            cell[:] = right
        moves = self.progress.save(self.table, tokens)
        for mover in movers or self.movers:
            mover.saves.start(0, moves)
            assert end(mover.saves)
        return sum(len(move.pages) for move in moves)

    def look_up(self, held_tokens: int = 0) -> int:
        return self.progress.look_up(self.client, held_tokens, len(self.tokens))

    def load(self, tokens: int) -> bool:
        self.window_end = tokens
        moves = self.progress.load(self.table, tokens)
        for mover in self.movers:
            mover.loads.start("request", moves)
        succeeded = {end(mover.loads) for mover in self.movers} == {True}
        assert not succeeded or all(bytes(cell) == right for cell, right in self.cells(tokens))
        return succeeded


@pytest.mark.parametrize("groups", [FULL, MIXED])
def test_a_request_loads_exactly_the_prefix_that_another_computed(
    pool: Pool, groups: list[Group]
) -> None:
    first = Request(pool.client(), groups, b"a shared beginning, and one end")
    assert first.look_up() == 0
    for tokens in (7, 8, 31):
        first.compute(tokens)

    second = Request(pool.client(), groups, b"a shared beginning, but another")
    assert second.look_up() == 20 and second.load(20)
    assert second.compute(23) == len(groups) - 1, "only the new, whole blocks are offered"


def test_the_last_token_is_left_to_compute(pool: Pool) -> None:
    Request(pool.client(), FULL, b"sixteen tokens..").compute(16)
    again = Request(pool.client(), FULL, b"sixteen tokens..")
    assert again.look_up() == 12 and again.look_up(held_tokens=8) == 4
    assert again.compute(16) == 0


def test_blocks_that_only_the_engine_holds_are_saved_too(pool: Pool) -> None:
    request = Request(pool.client(), FULL, b"twelve held, and more")
    assert request.look_up(held_tokens=12) == 0
    assert request.compute(21) == 5


def test_a_prefix_needs_every_shard_but_only_the_window_of_a_sliding_group(pool: Pool) -> None:
    tokens = b"some twenty tokens..."
    request = Request(pool.client(), MIXED, tokens)
    request.compute(20, request.movers[:1])
    assert Request(pool.client(), MIXED, tokens).look_up() == 0

    request = Request(pool.client(), MIXED, tokens)
    request.window_end = 20
    request.compute(20)
    reader = Request(pool.client(), MIXED, tokens)
    assert reader.look_up() == 20 and reader.load(20)
    assert Request(pool.client(), MIXED, tokens[:19]).look_up() == 0


def test_a_load_that_loses_its_pool_fails_and_is_not_tried_for_ever(pool: Pool) -> None:
    tokens, relay = bytes(range(201)), Relay(pool)
    Request(pool.client(), FULL, tokens).compute(200)
    client = Client(relay.address, transport="tcp", timeout=AMPLE_S)
    request = Request(client, FULL, tokens)
    assert request.look_up() == 200
    relay.after_sending(1 << 20, pool.kill)
    assert not request.load(200)

    pool.start()
    assert not request.load(200), "blocks that went after the lookup are a failure too"
    Request(pool.client(), FULL, tokens).compute(200)
    assert request.look_up() == 0
    request.progress.run()
    assert request.look_up() == 200, "a request that is preempted may load again"
