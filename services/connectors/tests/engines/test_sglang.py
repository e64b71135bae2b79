"""The back end under SGLang's own controller, threads, page hashes and host pools, on the CPU.

Only the pinning of host memory is turned off. Nothing here runs a model, or copies to a device.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.server_args import ServerArgs

from tests.pool import AMPLE_S, Pool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS, PAGES = 16, 200
# More pages than the controller moves in one call.
TOKENS = list(range(150 * PAGE_TOKENS))
BACK_END = {"backend_name": "hearth", "module_path": "hearthkv.sglang", "interface_v1": 1}
DEVICE = {"size": PAGES * PAGE_TOKENS, "page_size": PAGE_TOKENS, "device": "cpu"}
SHAPE = {"layer_num": 3, "enable_memory_saver": False, **DEVICE}
KINDS = {
    "mha": partial(MHATokenToKVPool, head_num=2, head_dim=64, enable_alt_stream=False, **SHAPE),
    "mla": partial(MLATokenToKVPool, kv_lora_rank=64, qk_rope_head_dim=32, **SHAPE),
}


@pytest.fixture(scope="module", autouse=True)
def unpinned(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    meeting = tmp_path_factory.mktemp("group") / "file"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=0, world_size=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            ALLOC_MEMORY_FUNCS, "cpu", lambda dims, dtype, *_, **__: torch.zeros(dims, dtype=dtype)
        )
        yield


@contextmanager
def controller(
    pool: Pool,
    kind: str = "mha",
    layout: str = "page_first",
    dtype: torch.dtype = torch.bfloat16,
    kv_format: str = "auto",
    **settings: str,
) -> Iterator[HiCacheController]:
    arguments = ServerArgs(model_path=MODEL, device="cpu", page_size=PAGE_TOKENS)
    ranks = runtime_context.SpawnRanks(world_rank=0)
    context = runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    context.override("test", hicache_mem_layout=layout, hicache_ratio=2.0, kv_cache_dtype=kv_format)
    device = KINDS[kind](dtype=dtype)
    made = HiCacheController(
        PagedTokenToKVPoolAllocator(dtype=dtype, kvcache=device, need_sort=False, **DEVICE),
        build_kv_host_pool(kv_pool=device, page_size=PAGE_TOKENS),
        PAGE_TOKENS,
        torch.distributed.group.WORLD,
        threading.Event(),
        io_backend="direct",
        storage_backend="dynamic",
        model_name="served",
        storage_backend_extra_config={
            **BACK_END,
            "class_name": "HearthStorage",
            "hearth": {"address": pool.address, "timeout": AMPLE_S, **settings},
        },
    )
    try:
        yield made
    finally:
        made.detach_storage_backend()


def contents(host: Any, indices: torch.Tensor) -> torch.Tensor:
    return torch.stack([host.get_data_page(index) for index in indices[::PAGE_TOKENS]])


def back_up(writer: HiCacheController, tokens: list[int]) -> tuple[int, torch.Tensor]:
    """Gives the tokens that were stored, and their pages."""
    host = writer.mem_pool_host
    host.kv_buffer.copy_(torch.randn(host.kv_buffer.shape))
    indices = host.alloc(len(tokens))
    writer.write_storage(indices, tokens, get_storage_hash_str(tokens, None, page_size=PAGE_TOKENS))
    return writer.ack_backup_queue.get(timeout=AMPLE_S).completed_tokens, contents(host, indices)


def look_up(reader: HiCacheController, tokens: list[int]) -> Any:
    reader.prefetch("request", tokens)
    return reader.prefetch_hit_queue.get(timeout=AMPLE_S)


def fetch(reader: HiCacheController, found: Any) -> int:
    """As the radix cache does, gives the hit its place and waits for it. Gives its tokens."""
    reader.mem_pool_host.alloc(3 * PAGE_TOKENS)
    found.host_indices = reader.mem_pool_host.alloc(found.storage_hit_count)
    reader.prefetch_buffer.put(found)
    tokens = 0
    while not (progress := reader.ack_prefetch_queue.get(timeout=AMPLE_S)).completed_req:
        tokens = progress.completed_tokens
    return tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["page_first", "page_first_direct", "layer_first"])
def test_one_server_prefetches_what_another_backed_up(pool: Pool, kind: str, layout: str) -> None:
    with controller(pool, kind, layout) as writer:
        stored, pages = back_up(writer, TOKENS)
        assert stored == len(TOKENS)
    with controller(pool, kind, layout) as reader:
        found = look_up(reader, TOKENS[:2250] + [0] * 100)
        assert found.storage_hit_count == fetch(reader, found) == 140 * PAGE_TOKENS
        assert torch.equal(contents(reader.mem_pool_host, found.host_indices), pages[:140])


def test_other_weights_formats_and_layouts_miss(pool: Pool) -> None:
    with controller(pool) as writer:
        back_up(writer, TOKENS)
        runtime_context.get_context().override("test", weight_version="updated")
        assert look_up(writer, TOKENS).storage_hit_count == 0
    others: list[dict[str, Any]] = [
        {"weights": "other"},
        {"dtype": torch.float16},
        {"kv_format": "fp8_e5m2"},
        {"layout": "page_first_direct"},
    ]
    for other in others:
        with controller(pool, **other) as reader:
            assert look_up(reader, TOKENS).storage_hit_count == 0


def test_a_pool_that_dies_after_the_lookup_is_a_miss_until_it_is_back(pool: Pool) -> None:
    with controller(pool) as both:
        back_up(both, TOKENS[:320])
        found = look_up(both, TOKENS)
        pool.kill()
        assert (found.storage_hit_count, fetch(both, found)) == (320, 0)
        assert back_up(both, TOKENS[:320])[0] == 0
        pool.start()
        assert back_up(both, TOKENS[:320])[0] == look_up(both, TOKENS).storage_hit_count == 320


def test_a_hybrid_prefix_ends_where_its_window_is_stored(pool: Pool) -> None:
    with controller(pool) as both:
        storage, keys = both.storage_backend, get_storage_hash_str(TOKENS[:160], None, PAGE_TOKENS)
        window = build_kv_host_pool(
            kv_pool=KINDS["mha"](dtype=torch.bfloat16), page_size=PAGE_TOKENS
        )
        storage.register_mem_host_pool_v2(window, PoolName.SWA)
        back_up(both, TOKENS[:160])
        window.kv_buffer.normal_()
        written, read = window.alloc(3 * PAGE_TOKENS), window.alloc(3 * PAGE_TOKENS)
        trailing = partial(PoolTransfer, PoolName.SWA, hit_policy=PoolHitPolicy.TRAILING_PAGES)
        assert storage.batch_set_v2([trailing(written, keys=keys[4:7])]) == {"swa": [True] * 3}

        found = storage.batch_exists_v2(keys, [trailing(keys=keys[-2:])])
        assert (found.kv_hit_pages, found.restorable_prefix_pages) == (7, [6, 7])
        assert storage.batch_exists_v2(keys, [PoolTransfer(PoolName.SWA)]).kv_hit_pages == 0
        assert storage.batch_get_v2([trailing(read, keys=keys[4:7])]) == {"swa": [True] * 3}
        assert torch.equal(contents(window, read), contents(window, written))
