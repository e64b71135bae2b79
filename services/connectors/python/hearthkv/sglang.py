"""A HiCache storage back end for SGLang. A page moves as one block, straight between the pool and
SGLang's host memory. Nothing here raises for a pool that is away: that is a miss.

SGLang's page hashes cover the tokens, the salt and the adapter's id. Each host pool's namespace
adds the weights, the settings, the layout and the rank.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.mem_cache.pool_host import HostKVCache
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_model, get_serving, process_model_config
from sglang.version import __version__

from hearthkv import Blocks, Keys, Namespace, Pages, PoolError, digest_files
from hearthkv.identity import describe_model, digest_weights
from hearthkv.settings import Complaints, Settings, logger

Extra: TypeAlias = HiCacheStorageExtraInfo | None
KV = str(PoolName.KV)


class HearthStorage(HiCacheStorage):  # type: ignore[misc]
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        extra: Mapping[str, Any] = config.extra_config or {}
        if not extra.get("interface_v1"):
            raise ValueError('HearthStorage needs "interface_v1": 1 in its extra config')
        if config.should_split_heads:
            raise ValueError("HearthStorage does not support tp_lcm_size")
        settings = Settings.parse(extra.get("hearth", {}))
        model = process_model_config()
        self._config = config
        self._client = settings.connect()
        self._serving: tuple[str, str] | None = serving()
        self._model = describe_model(
            settings.weights or digest_weights(model.model_path, model.revision),
            model.hf_config.to_dict(),
            model.context_len,
            dtype=model.dtype,
            quantization=model.quantization,
            version=get_serving().weight_version,
            kv_format=kv_format(),
        )
        self._pools: dict[str, tuple[HostKVCache, Namespace]] = {}
        self._complaints = Complaints("Pages go without Hearth's pool")

    def register_mem_pool_host(self, mem_pool_host: HostKVCache) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: HostKVCache, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        config, name = self._config, str(host_pool_name)
        # As in SGLang's own choice of the ranks that write.
        is_sharded = name == PoolName.MAMBA or (
            name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
            and isinstance(host_pool, MHATokenToKVPoolHost)
        )
        is_shared = config.is_rank_replicated and not is_sharded
        form = {
            "engine": ["sglang", __version__, config.model_name],
            "pool": [name, type(host_pool).__name__, host_pool.layout, l3_page_span(host_pool)],
            "dtype": str(host_pool.dtype),
            "tensor": None if is_shared else [config.tp_rank, config.tp_size],
            "pipeline": [config.pp_rank, config.pp_size],
            "context": [config.attn_cp_rank, config.attn_cp_size],
            "layers": [getattr(host_pool, end, None) for end in ("start_layer", "end_layer")],
        }
        self._pools[name] = (host_pool, Namespace(self._model, json.dumps(form)))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Extra = None) -> int:
        return max(self._resumable(KV, keys, None), default=0)

    def batch_exists_v2(
        self,
        keys: Sequence[str],
        pool_transfers: Sequence[PoolTransfer] | None = None,
        extra_info: Extra = None,
    ) -> PoolTransferResult:
        restorable = self._resumable(KV, keys, None)
        keys = keys[: len(restorable)]
        hits = {KV: len(keys)} if keys else {}
        for transfer in pool_transfers or []:
            window = None
            if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                window = max(1, len(transfer.keys or []))
            elif transfer.hit_policy != PoolHitPolicy.ALL_PAGES:
                raise ValueError(f"HearthStorage does not support {transfer.hit_policy}")
            ends = self._resumable(transfer.name, keys, window)
            if ends:
                hits[transfer.name] = ends[-1]
            restorable = sorted(set(restorable) & set(ends))
        return PoolTransferResult(max(restorable, default=0), hits, restorable)

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Extra = None
    ) -> list[bool]:
        return self._get(KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Extra = None
    ) -> list[bool]:
        before = extra_info.prefix_keys if extra_info else None
        return self._set(KV, keys, host_indices, before or [])

    def batch_get_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: Extra = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            results[each.name] += self._get(each.name, each.keys or [], each.host_indices)
        return results

    def batch_set_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: Extra = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            results[each.name] += self._set(each.name, each.keys or [], each.host_indices, [])
        return results

    def clear(self) -> None:
        """Other servers share the pages, so they stay. This one stops using them."""
        self._serving = None
        logger.warning("Hearth's pool is not used until the back end is attached again")

    def get(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("HearthStorage has only the zero-copy calls")

    set = batch_get = batch_set = get

    def _resumable(self, pool: str, keys: Sequence[str], window: int | None) -> list[int]:
        try:
            return self._client.resumable([(self._keys(pool, keys, []), 1, window)])
        except PoolError as error:
            self._complaints.add(error)
            return []

    def _get(self, pool: str, keys: Sequence[str], indices: torch.Tensor) -> list[bool]:
        try:
            blocks = self._blocks(pool, indices, len(keys))
            lengths = self._client.get(self._keys(pool, keys, []), blocks)
        except (PoolError, ValueError) as error:
            self._complaints.add(error)
            return [False] * len(keys)
        return [length == size for length, size in zip(lengths, blocks.sizes(), strict=True)]

    def _set(
        self, pool: str, keys: Sequence[str], indices: torch.Tensor, before: Sequence[str]
    ) -> list[bool]:
        try:
            blocks = self._blocks(pool, indices, len(keys))
            return self._client.put(self._keys(pool, keys, before), blocks)
        except (PoolError, ValueError) as error:
            self._complaints.add(error)
            return [False] * len(keys)

    def _keys(self, pool: str, keys: Sequence[str], before: Sequence[str]) -> Keys:
        if serving() != self._serving:
            self._serving = None
            raise PoolError("the weights were updated, or the storage cleared")
        _, namespace = self._pools[pool]
        parent = namespace.keys([key.encode() for key in before[-1:]])
        return namespace.chain([key.encode() for key in keys], parent)

    def _blocks(self, pool: str, indices: torch.Tensor, count: int) -> Blocks:
        host_pool, _ = self._pools[pool]
        if count == 0:
            return Blocks.at([], [], 0)
        places = host_pool.get_page_buffer_meta(indices)
        if places is None:
            # Some models' main pool has no bytes, and only marks which pages the others have.
            return Pages([bytearray(count)]).select(range(count))
        addresses, sizes = places
        return Blocks.at(addresses, sizes, count)


def kv_format() -> list[str | None]:
    """A host pool's own dtype is `uint8` for every format of eight bits or fewer."""
    given = get_model()
    scales = given.quantization_param_path
    return [given.kv_cache_dtype, given.indexer_kv_cache_dtype, scales and digest_files([scales])]


def serving() -> tuple[str, str]:
    """Changes when SGLang is given other files, or weights with a version of their own."""
    return process_model_config().model_path, get_serving().weight_version
