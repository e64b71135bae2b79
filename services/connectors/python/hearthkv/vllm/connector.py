"""vLLM's hooks, each handed to the `Planner` in the scheduler or to the `Mover` in a worker.

Whole blocks move between steps, so the hooks for single layers are empty and CUDA graphs stay whole.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from hearthkv.paged import Mover
from hearthkv.settings import Settings
from hearthkv.vllm import layout
from hearthkv.vllm.messages import EndedSaves, Plan, Shard
from hearthkv.vllm.planner import Planner

Farewell = tuple[bool, dict[str, Any] | None]


class HearthConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        layout.refuse_unsupported(vllm_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        # A miss may cost only time. The scheduler reads this after it has made its connector.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        self._planner: Planner
        self._shard: Shard
        self._mover: Mover | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], Shard]
    ) -> None:
        shards = [metadata[rank] for rank in sorted(metadata)]
        self._planner = Planner(self._vllm_config, self._settings, self._kv_cache_manager, shards)

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        layout.refuse_unknown_groups(kv_cache_manager)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        found_tokens = self._planner.look_up(request, num_computed_tokens)
        return found_tokens, found_tokens > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens > 0:
            self._planner.load(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._planner.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if ended := connector_output.kv_connector_worker_meta:
            self._planner.end_saves(ended.numbers)

    def request_finished(self, request: Request, block_ids: object) -> Farewell:
        return False, self._planner.finish(request)

    def request_finished_all_groups(self, request: Request, block_ids: object) -> Farewell:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return self._planner.holds_last_references()

    def has_pending_push_work(self) -> bool:
        return self._planner.is_saving()

    def take_events(self) -> Iterable[KVCacheEvent]:
        return self._planner.take_events()

    def reset_cache(self) -> bool:
        self._planner.forget_weights()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self.shutdown()
        self._shard, self._mover = layout.open_shard(
            self._vllm_config, self._kv_cache_config, kv_caches, self._settings.connect()
        )

    def get_handshake_metadata(self) -> Shard:
        return self._shard

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        assert self._mover is not None
        for request_id, moves in self._get_connector_metadata().loads.items():
            self._mover.loads.start(request_id, moves)

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        pass

    def wait_for_save(self) -> None:
        assert self._mover is not None
        for number, moves in self._get_connector_metadata().saves.items():
            self._mover.saves.start(number, moves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = dict(self._mover.loads.take_ended()) if self._mover else {}
        failed = {request_id for request_id, succeeded in ended.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> EndedSaves | None:
        ended = self._mover.saves.take_ended() if self._mover else []
        return EndedSaves([number for number, _ in ended]) if ended else None

    def shutdown(self) -> None:
        if self._mover:
            self._mover.close()
