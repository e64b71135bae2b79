"""Imports `hearthkv.vllm` without vLLM or PyTorch, and stands in for the parts of vLLM that its
planner reads. These keep vLLM's names, and only what the planner relies on of its behaviour."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Record
from typing import Any
from unittest.mock import MagicMock

import pytest

from hearthkv import Chain

__all__ = ["Planner", "Shard", "refuse_unsupported"]

BLOCK_TOKENS, PAGES = Chain.BLOCK_TOKENS, 64
VLLM_MODULES = [
    "vllm",
    "vllm.config",
    "vllm.distributed",
    "vllm.distributed.kv_events",
    "vllm.distributed.kv_transfer.kv_connector.v1.base",
    "vllm.v1.core.kv_cache_manager",
    "vllm.v1.core.kv_cache_utils",
    "vllm.v1.core.sched.output",
    "vllm.v1.kv_cache_interface",
    "vllm.v1.outputs",
    "vllm.v1.request",
]


class EmptyClasses(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "torch", MagicMock())
    for module in VLLM_MODULES:
        patch.setitem(sys.modules, module, EmptyClasses(module))
    from hearthkv.vllm.layout import refuse_unsupported
    from hearthkv.vllm.messages import Shard
    from hearthkv.vllm.planner import Planner


def vllm_config(model: Path) -> Any:
    return Record(
        model_config=Record(
            model=str(model),
            model_weights=None,
            revision=None,
            hf_config=Record(to_dict=dict),
            max_model_len=PAGES * BLOCK_TOKENS,
            dtype="bfloat16",
            quantization=None,
            quantization_config=None,
        ),
        cache_config=Record(enable_prefix_caching=True),
        kv_transfer_config=Record(is_kv_producer=True, is_kv_consumer=True),
        load_config=Record(load_format="auto"),
        parallel_config=Record(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            pipeline_parallel_size=1,
        ),
        scheduler_config=Record(policy="priority"),
        speculative_config=None,
        use_v2_model_runner=True,
        weight_transfer_config=None,
    )


class Request:
    """Its hashes cover only its tokens, so whatever else a key binds is the connector's doing."""

    def __init__(
        self,
        tokens: bytes,
        salt: str | None = None,
        adapter: Path | None = None,
        hearth: dict[str, object] | None = None,
    ) -> None:
        self.request_id = str(id(self))
        self.all_token_ids = list(tokens)
        self.num_tokens = len(tokens)
        self.num_computed_tokens = 0
        ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
        self.block_hashes = [hashlib.sha256(tokens[:end]).digest() for end in ends]
        self.cache_salt = salt
        self.lora_request = Record(lora_path=str(adapter)) if adapter else None
        self.kv_transfer_params = {"hearth": hearth}
        self.resumable = False
        self.mm_features = self.prompt_embeds = None


@dataclass
class Block:
    block_id: int
    ref_cnt: int = 0
    block_hash: bytes | None = None
    is_null: bool = False


class BlockPool:
    hash_block_size = BLOCK_TOKENS

    def __init__(self) -> None:
        self.blocks = [Block(number) for number in range(PAGES)]

    def get_cached_block(self, block_hash: bytes, groups: Sequence[int]) -> list[Block] | None:
        return next(([block] for block in self.blocks if block.block_hash == block_hash), None)

    def evict_blocks(self, block_ids: set[int]) -> None:
        for block_id in block_ids:
            self.blocks[block_id].block_hash = None

    def touch(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_cnt -= 1


class Manager:
    """One group of full attention. No page is given out twice."""

    def __init__(self) -> None:
        group = Record(block_size=BLOCK_TOKENS, get_num_skipped_tokens=lambda _: 0)
        self.coordinator = Record(single_type_managers=[group])
        self.block_pool = BlockPool()
        self.tables: dict[str, list[Block]] = {}
        self._unused = iter(self.block_pool.blocks)

    def get_blocks(self, request_id: str) -> Record:
        return Record(blocks=[self.tables[request_id]])

    def admit(self, request: Request) -> int:
        """Gives the request its cached pages, and returns their tokens."""
        table = self.tables[request.request_id] = []
        for block_hash in request.block_hashes[: (request.num_tokens - 1) // BLOCK_TOKENS]:
            if not (cached := self.block_pool.get_cached_block(block_hash, [0])):
                break
            table += cached
        self.block_pool.touch(table)
        return len(table) * BLOCK_TOKENS

    def allocate(self, request: Request, tokens: int) -> None:
        table = self.tables[request.request_id]
        while len(table) * BLOCK_TOKENS < tokens:
            table.append(next(self._unused))
            self.block_pool.touch(table[-1:])

    def schedule(self, request: Request, tokens: int) -> None:
        """As in vLLM, the pages can be hit from now on, though they are not yet filled."""
        self.allocate(request, tokens)
        hashes = request.block_hashes[: tokens // BLOCK_TOKENS]
        for block, block_hash in zip(self.tables[request.request_id], hashes, strict=False):
            block.block_hash = block_hash

    def free(self, request: Request) -> None:
        self.block_pool.free_blocks(self.tables.pop(request.request_id))
        request.num_computed_tokens = 0
