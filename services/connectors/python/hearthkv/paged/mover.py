"""Moves one shard's pages in the background, loads on one thread and saves on another.

Every job is reported once, whatever goes wrong, and only when nothing touches its pages any more.
The queues are bounded by the engine's pages, which a job holds until it is reported.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

from hearthkv import Client, Keys, Pages
from hearthkv.paged.progress import Move
from hearthkv.settings import Complaints

Job = TypeVar("Job")


class Copier(Protocol):
    """Copies between the pool and one kind of memory. One thread uses it at a time."""

    def fence(self) -> Callable[[], None]:
        """Called on the engine's thread. Calling the result orders later copies after the work
        that the engine has begun so far."""

    def load(self, group: int, keys: Keys, pages: list[int]) -> bool:
        """Whether every page was filled."""

    def save(self, group: int, keys: Keys, pages: list[int]) -> bool:
        """Whether every block is now in the pool."""


class HostCopier:
    def __init__(self, client: Client, groups: Mapping[int, Pages]) -> None:
        self._client = client
        self._groups = groups

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def load(self, group: int, keys: Keys, pages: list[int]) -> bool:
        blocks = self._groups[group].select(pages)
        return self._client.get(keys, blocks) == blocks.sizes()

    def save(self, group: int, keys: Keys, pages: list[int]) -> bool:
        return all(self._client.put(keys, self._groups[group].select(pages)))


class Queue(Generic[Job]):
    """The jobs of one direction, which end in the order of their start."""

    def __init__(
        self,
        copy: Callable[[int, Keys, list[int]], bool],
        fence: Callable[[], Callable[[], None]],
        parts: Mapping[int, int],
        complaints: Complaints,
    ) -> None:
        self._copy = copy
        self._fence = fence
        self._parts = parts
        self._complaints = complaints
        self._thread = ThreadPoolExecutor(1, "hearthkv")
        self._running: list[tuple[Job, Future[bool]]] = []

    def start(self, job: Job, moves: Sequence[Move]) -> None:
        self._running.append((job, self._thread.submit(self._run, self._fence(), moves)))

    def take_ended(self) -> list[tuple[Job, bool]]:
        """With whether each succeeded."""
        ended = []
        while self._running and self._running[0][1].done():
            job, future = self._running.pop(0)
            if error := future.exception():
                self._complaints.add(error)
            ended.append((job, error is None and future.result()))
        return ended

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, wait_for_engine: Callable[[], None], moves: Sequence[Move]) -> bool:
        wait_for_engine()
        return all(
            self._copy(move.group, move.keys.part(move.group, self._parts[move.group]), move.pages)
            for move in moves
            if move.group in self._parts
        )


class Mover:
    """Of several workers that hold the same shard, only one saves. A stage of a pipeline may have
    only some of the groups."""

    def __init__(
        self, new_copier: Callable[[], Copier], shard: int, groups: Sequence[int], saves: bool
    ) -> None:
        loader, saver = new_copier(), new_copier()
        parts = dict.fromkeys(groups, shard)
        recomputed = Complaints("A prefix did not load from Hearth's pool, and is recomputed")
        unsaved = Complaints("Blocks were not saved to Hearth's pool")
        self.loads = Queue[str](loader.load, loader.fence, parts, recomputed)
        self.saves = Queue[int](saver.save, saver.fence, parts if saves else {}, unsaved)

    def close(self) -> None:
        """Waits for the jobs that have begun."""
        self.loads.close()
        self.saves.close()
