"""The connector's half in vLLM's scheduler: it looks prefixes up and plans each step's moves.

A save holds a reference to its pages until every worker has ended it. So no page is reused under
a save, whether its request ends, is preempted, or slides its window on.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hearthkv import PoolError
from hearthkv.paged import Progress
from hearthkv.paged.progress import PageTable
from hearthkv.settings import Complaints, Settings
from hearthkv.vllm import layout, worker
from hearthkv.vllm.messages import Plan, Shard
from hearthkv.vllm.naming import Names


@dataclass
class Tracked:
    request: Request
    message: Mapping[str, Any] | None
    progress: Progress | None
    local_tokens: int = 0
    # By the end of the last step that it was in.
    computed_tokens: int = 0
    is_announced: bool = False


@dataclass
class Save:
    pages: list[KVCacheBlock]
    workers_left: int


class Planner:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        manager: KVCacheManager,
        shards: Sequence[Shard],
    ) -> None:
        self._config = config
        self._manager = manager
        self._pool = manager.block_pool
        self._shards = shards
        self._groups = layout.groups(manager, shards)
        hash_tokens = self._pool.hash_block_size
        self._names = Names(config, settings.weights, shards, self._groups, hash_tokens)
        # A lookup holds up the whole engine, so it gets less patience than a transfer.
        self._client = replace(settings, timeout=settings.timeout / 4).connect()
        self._complaints = Complaints("A prefix could not be looked up in Hearth's pool")
        self._tracked: dict[str, Tracked] = {}
        self._plan = Plan()
        self._saves: dict[int, Save] = {}
        self._save_numbers = itertools.count()
        self._events: list[worker.HearthScheduled] = []

    def look_up(self, request: Request, held_tokens: int) -> int:
        tracked = self._tracked.get(request.request_id) or self._track(request)
        tracked.local_tokens = held_tokens
        if tracked.progress is None:
            return 0
        try:
            found_tokens = tracked.progress.look_up(self._client, held_tokens, request.num_tokens)
        except PoolError as error:
            self._complaints.add(error)
            return 0
        return found_tokens if self._config.kv_transfer_config.is_kv_consumer else 0

    def load(self, request: Request, found_tokens: int) -> None:
        progress = self._tracked[request.request_id].progress
        assert progress is not None
        self._plan.loads[request.request_id] = progress.load(self._table(request), found_tokens)

    def plan(self, step: SchedulerOutput) -> Plan:
        if self._config.scheduler_config.policy == "priority":
            for request_id in self._tracked.keys() & (step.preempted_req_ids or ()):
                self._evict_uncomputed(self._tracked[request_id])
        for new in step.scheduled_new_reqs:
            self._announce(self._tracked.get(new.req_id), new.num_computed_tokens)
        # Past this, the pool is slower than the engine. The blocks are offered in a later step.
        has_room = (
            sum(len(save.pages) for save in self._saves.values()) < len(self._pool.blocks) / 2
        )
        saves = has_room and self._config.kv_transfer_config.is_kv_producer
        for request_id, tokens in step.num_scheduled_tokens.items():
            tracked = self._tracked.get(request_id)
            if tracked is None:
                continue
            request = tracked.request
            # Beyond the known tokens lie drafts, which may yet be rejected.
            tracked.computed_tokens = min(request.num_computed_tokens + tokens, request.num_tokens)
            if tracked.progress:
                tracked.progress.run()
                if saves:
                    self._save(request, tracked.progress, tracked.computed_tokens)
        plan, self._plan = self._plan, Plan()
        return plan

    def end_saves(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._saves[number].workers_left -= 1
            if self._saves[number].workers_left == 0:
                # The end of a prefix is evicted first.
                self._pool.free_blocks(self._saves.pop(number).pages[::-1])

    def finish(self, request: Request) -> dict[str, Any] | None:
        """Gives the `kv_transfer_params` of the reply."""
        self._tracked.pop(request.request_id, None)
        if not (worker.message(request) or {}).get("describe"):
            return None
        root, pages = self._names.root, len(self._pool.blocks)
        return worker.describe(self._config, root, self._groups, self._shards, pages)

    def is_saving(self) -> bool:
        return bool(self._saves)

    def holds_last_references(self) -> bool:
        """Whether the end of a save will free a page, so that no request need be preempted."""
        return any(page.ref_cnt == 1 for save in self._saves.values() for page in save.pages)

    def take_events(self) -> list[worker.HearthScheduled]:
        events, self._events = self._events, []
        return events

    def forget_weights(self) -> None:
        """vLLM resets a connector when its weights may have changed, to ones that no file has."""
        self._names.forget_weights()
        for tracked in self._tracked.values():
            tracked.progress = None

    def _track(self, request: Request) -> Tracked:
        message = worker.message(request)
        naming = None if message and message.get("describe") else self._names.of(request, message)
        progress = Progress(self._groups, naming) if naming else None
        self._tracked[request.request_id] = Tracked(request, message, progress)
        return self._tracked[request.request_id]

    def _announce(self, tracked: Tracked | None, cached_tokens: int) -> None:
        if tracked is None or tracked.message is None or tracked.is_announced:
            return
        tracked.is_announced = True
        attempt = tracked.message.get("attempt")
        if isinstance(attempt, str) and attempt.isascii():
            local_tokens = min(tracked.local_tokens, cached_tokens)
            self._events.append(worker.HearthScheduled(attempt, cached_tokens, local_tokens))

    def _evict_uncomputed(self, tracked: Tracked) -> None:
        """vLLM caches pages when it schedules them, and by priority it may preempt their request
        later in the same step. They would then be hit, and saved, without being filled."""
        computed_hashes = tracked.computed_tokens // self._pool.hash_block_size
        hashes = tracked.request.block_hashes[computed_hashes:]
        for block_hash, group in itertools.product(hashes, range(len(self._groups))):
            while pages := self._pool.get_cached_block(block_hash, [group]):
                self._pool.evict_blocks({pages[0].block_id})

    def _save(self, request: Request, progress: Progress, computed_tokens: int) -> None:
        moves = progress.save(self._table(request), computed_tokens)
        if moves and self._names.still_hold(request):
            pages = [self._pool.blocks[page] for move in moves for page in move.pages]
            self._pool.touch(pages)
            number = next(self._save_numbers)
            self._saves[number] = Save(pages, len(self._shards))
            self._plan.saves[number] = moves

    def _table(self, request: Request) -> PageTable:
        def table(group: int, blocks: slice) -> list[int | None]:
            pages = self._manager.get_blocks(request.request_id).blocks[group][blocks]
            return [None if page.is_null else page.block_id for page in pages]

        return table
