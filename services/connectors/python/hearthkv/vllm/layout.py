"""Reads how vLLM has laid out its cache. Pages are opaque, so whatever gives their bytes a meaning
goes into the key, and what this file does not know is refused."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from hearthkv import Client, Pages
from hearthkv.paged import Copier, Group, HostCopier, Mover
from hearthkv.paged.device import DeviceCopier
from hearthkv.vllm.messages import Shard

# By exact name: their subclasses drop or rewrite pages in ways of their own.
KNOWN_MANAGERS = ["FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"]
MAX_BLOCK_BYTES = 64 << 20
LONGER_THAN_ANY_WINDOW = 1 << 40


def unsupported(what: str) -> ValueError:
    return ValueError(f"HearthConnector does not support {what}")


def refuse_unsupported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise unsupported("context parallelism")
    # Only the last stage would begin its saves, so their pages would be held for ever.
    is_old_runner = not getattr(config, "use_v2_model_runner", True)
    if is_old_runner and parallel.pipeline_parallel_size > 1 and config.speculative_config:
        raise unsupported("speculative decoding in a pipeline, on vLLM's V1 model runner")
    # vLLM also turns it off by itself, for models whose KV depends on later tokens.
    if not config.cache_config.enable_prefix_caching:
        raise unsupported("a server without prefix caching")
    if config.weight_transfer_config is not None:
        raise unsupported("weights that change while it runs (--weight-transfer-config)")


def refuse_unknown_groups(manager: KVCacheManager) -> None:
    for group in manager.coordinator.single_type_managers:
        if type(group).__name__ not in KNOWN_MANAGERS:
            raise unsupported(f"layers that are kept by {type(group).__name__}")
    config = manager.kv_cache_config
    if len(config.prefix_cacheable_group_ids) != len(config.kv_cache_groups):
        raise unsupported("layers whose state is not addressed by their prefix")


def groups(manager: KVCacheManager, shards: Sequence[Shard]) -> list[Group]:
    found = []
    for number, group in enumerate(manager.coordinator.single_type_managers):
        skipped = group.get_num_skipped_tokens(LONGER_THAN_ANY_WINDOW)
        window = LONGER_THAN_ANY_WINDOW - skipped if skipped else None
        holders = sorted({shard.number for shard in shards if number in shard.page_bytes})
        window = getattr(group, "attention_chunk_size", window)
        found.append(Group(group.block_size, window, tuple(holders)))
    return found


def open_shard(
    config: VllmConfig,
    cache: KVCacheConfig,
    tensors: Mapping[str, torch.Tensor],
    client: Client,
) -> tuple[Shard, Mover]:
    layers: dict[int, list[torch.Tensor]] = {}
    described = []
    for number, group in enumerate(cache.kv_cache_groups):
        # Layers that reuse another's KV share its tensor.
        seen = set()
        for name in group.layer_names:
            view, order = page_view(name, tensors.get(name), cache.num_blocks)
            if view.data_ptr() not in seen:
                seen.add(view.data_ptr())
                layers.setdefault(number, []).append(view)
            attention = config.compilation_config.static_forward_context[name].get_attn_backend()
            tensor = tensors[name]
            form = [attention.get_name(), str(tensor.dtype), list(tensor.shape[1:]), order]
            described.append([number, name, *form])
    views = [view for group in layers.values() for view in group]
    known = {view.data_ptr() for view in views}
    if strays := [name for name, tensor in tensors.items() if tensor.data_ptr() not in known]:
        raise unsupported(f"the cache of {strays[0]}, which is in no layer group")
    page_bytes = {number: sum(view[0].nbytes for view in group) for number, group in layers.items()}
    if max(page_bytes.values()) > MAX_BLOCK_BYTES:
        raise unsupported("blocks of over 64 MiB on one device: lower --block-size")
    device = views[0].device
    if device.type not in ("cpu", "cuda") or any(view.device != device for view in views):
        raise unsupported("a cache that is not wholly on the CPU or on one CUDA device")

    def new_copier() -> Copier:
        if device.type == "cuda":
            return DeviceCopier(client, layers)
        arrays = {number: [view.numpy() for view in group] for number, group in layers.items()}
        return HostCopier(client, {number: Pages(group) for number, group in arrays.items()})

    # With MLA, or with fewer KV heads than devices, neighbouring ranks hold the same bytes.
    rank = get_pp_group().rank_in_group * get_tp_group().world_size + get_tp_group().rank_in_group
    number, replica = divmod(rank, cache.kv_tp_replicas)
    form = [vllm.__version__, hardware(device), config.cache_config.cache_dtype, described]
    shard = Shard(number, json.dumps(form), page_bytes)
    return shard, Mover(new_copier, number, list(layers), saves=replica == 0)


def page_view(name: str, tensor: object, pages: int) -> tuple[torch.Tensor, list[int]]:
    """A layer as bytes, with a row for each page and its other axes in order of memory. Also gives
    that order. A kernel may split each page into several rows of its own."""
    if (
        not isinstance(tensor, torch.Tensor)
        or tensor.dim() != 4
        or tensor.shape[0] % pages != 0
        or tensor.stride(-1) != 1
    ):
        raise unsupported(f"the cache of {name}, which is not [block, head, token, content]")
    view = tensor.view(torch.uint8).unflatten(0, (pages, -1))
    # An axis of length one may have any stride.
    order = sorted([1, 2, 3], key=lambda axis: -view.stride(axis) if view.shape[axis] > 1 else 0)
    return view.permute(0, *order, 4), order


def hardware(device: torch.device) -> object:
    """Attention kernels pack a page to suit the instructions that they find."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    flags = re.findall(r"\b(?:avx|amx|asimd|sve|bf16|rvv)\w*", Path("/proc/cpuinfo").read_text())
    return sorted(set(flags))
