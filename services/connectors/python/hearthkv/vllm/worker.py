"""What `hearth worker --engine vllm` and the connector tell each other, in a request's
`kv_transfer_params` and in vLLM's KV events."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.request import Request

from hearthkv.paged import Group
from hearthkv.vllm.messages import Shard

VERSION = 1


class HearthScheduled(KVCacheEvent):  # type: ignore[misc]
    """A request has begun to run. vLLM's own reply gives these counts only at its end."""

    attempt: str
    cached_tokens: int
    # Those of them that vLLM held itself.
    local_tokens: int


def message(request: Request) -> Mapping[str, Any] | None:
    """What a Hearth worker has sent with the request, if one has."""
    given = request.kv_transfer_params
    found = given.get("hearth") if isinstance(given, Mapping) else None
    return found if isinstance(found, Mapping) else None


def describe(
    config: VllmConfig, root: bytes, groups: Sequence[Group], shards: Sequence[Shard], pages: int
) -> dict[str, Any]:
    sizes = {size for shard in shards for size in shard.page_bytes.values()}
    events = config.kv_events_config
    publishes = events is not None and events.enable_kv_cache_events
    description = {
        "version": VERSION,
        "key_root": root.hex(),
        "block_tokens": groups[0].block_tokens,
        "layer_groups": len(groups),
        "shards": len({shard.number for shard in shards}),
        "shard_bytes": sizes.pop() if len(sizes) == 1 else 0,
        "capacity_tokens": pages * groups[0].block_tokens,
        "window_tokens": config.model_config.max_model_len,
        "grammar_backend": config.structured_outputs_config.backend,
        "chunk_tokens": config.scheduler_config.max_num_batched_tokens,
        "data_parallel": config.parallel_config.data_parallel_size,
        "priorities": config.scheduler_config.policy == "priority",
        "events": events.endpoint if publishes else None,
        "replay": events.replay_endpoint if publishes else None,
    }
    return {"hearth": description}
