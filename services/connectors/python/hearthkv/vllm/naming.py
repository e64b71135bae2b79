"""Gives a request's blocks their keys. All of them bind the weights, the settings and the layout.

Behind a Hearth worker they are the gateway's own keys. Otherwise they are named by vLLM's block
hashes, which cover the tokens, the media and the tenant's salt.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.request import Request

from hearthkv import Chain, Keys, Namespace, key_root
from hearthkv.identity import Adapters, describe_model, digest_weights
from hearthkv.paged import Group, Naming
from hearthkv.settings import Complaints
from hearthkv.vllm.messages import Shard


class Names:
    def __init__(
        self,
        config: VllmConfig,
        weights: str | None,
        shards: Sequence[Shard],
        groups: Sequence[Group],
        hash_tokens: int,
    ) -> None:
        model, draft = config.model_config, config.speculative_config
        if weights is None and config.load_config.load_format == "dummy":
            raise ValueError("HearthConnector needs the setting `weights` for a dummy model")
        self._model = describe_model(
            weights or digest(model),
            model.hf_config.to_dict(),
            model.max_model_len,
            dtype=model.dtype,
            quantization=[model.quantization, model.quantization_config],
            # A draft's layers are in the pages too. Its mistakes cost only time.
            draft=draft and [draft.method, draft.model],
        )
        forms = [[group.block_tokens, group.window_tokens, group.shards] for group in groups]
        self._layout = json.dumps(["vllm", forms, [shard.layout for shard in shards]])
        self._hash_tokens = hash_tokens
        self._fits_chains = all(group.block_tokens == Chain.BLOCK_TOKENS for group in groups)
        self._adapters = Adapters()
        self._complaints = Complaints("A request goes without Hearth's pool")
        self.root = key_root(self._model, self._layout)

    def forget_weights(self) -> None:
        """From now on this server shares blocks with no other, nor with its own past."""
        self.root = secrets.token_bytes(32)

    def of(self, request: Request, scope: Mapping[str, Any] | None) -> Naming | None:
        """None if the request must go without the pool."""
        # Its tokens may be taken back.
        if request.resumable:
            return None
        if request.lora_request:
            if adapter := self._adapters.digest(request.lora_request.lora_path):
                return self._by_hashes(request, adapter)
            self._complaints.add("its LoRA adapter is newer than the engine, or cannot be read")
            return None
        is_plain = not request.mm_features and request.prompt_embeds is None
        if scope is None or not is_plain or not self._fits_chains:
            return self._by_hashes(request, "")
        try:
            in_ids = scope["tenant"], scope["purge_epoch"], scope["global_blocks"]
            chain = Chain(self.root, *in_ids, scope.get("session", 0), scope.get("purge_stamp", 0))
        except (KeyError, OverflowError, TypeError, ValueError):
            self._complaints.add("its kv_transfer_params.hearth is malformed")
            return None

        def naming(known: Keys, block_tokens: int, blocks: int) -> Keys:
            tokens = request.all_token_ids[len(known) * block_tokens : blocks * block_tokens]
            return chain.keys(tokens, known)

        return naming

    def still_hold(self, request: Request) -> bool:
        """vLLM may read an adapter again, or for the first time, after its request was named."""
        adapter = request.lora_request
        return not adapter or self._adapters.digest(adapter.lora_path) is not None

    def _by_hashes(self, request: Request, adapter: str) -> Naming:
        tenant = (request.cache_salt or "").encode(errors="replace").decode()
        namespace = Namespace(self.root.hex(), adapter, tenant)

        def naming(known: Keys, block_tokens: int, blocks: int) -> Keys:
            # A hash covers its whole prefix, so a block of several takes the last.
            step = block_tokens // self._hash_tokens
            hashes = request.block_hashes[(len(known) + 1) * step - 1 : blocks * step : step]
            return namespace.chain(hashes, known)

        return naming


def digest(model: ModelConfig) -> str:
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return digest_weights(model.model_weights or model.model, revision)
