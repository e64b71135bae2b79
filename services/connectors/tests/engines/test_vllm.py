"""The connector in a real vLLM. What is loaded must give, to the bit, what vLLM's own cache gives."""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hearthkv import Chain
from tests.engines.vllm_server import Vllm
from tests.pool import Pool, Relay

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["--max-model-len=1024", f"--kv-cache-memory-bytes={64 << 20}"]
# Every second layer has a sliding window. Large weights make the output hang on every block.
MAKE_MODEL = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=512, hidden_size=128, intermediate_size=128, num_hidden_layers=4, head_dim=64,
    num_attention_heads=2, num_key_value_heads=2, sliding_window=64, initializer_range=0.12,
    layer_types=["sliding_attention", "full_attention"] * 2)
torch.manual_seed(0)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(20, 500), k=length)


def test_servers_share_prefixes_and_outlive_each_other_and_the_pool(tmp_path: Path) -> None:
    tokens, other = prompt(0, 330), prompt(1, 330)
    with Pool("256MiB") as pool:
        relay = Relay(pool)
        with Vllm(MODEL, tmp_path / "first.log", {"address": pool.address}, *SMALL) as first:
            cold, warm = first.complete(tokens), first.complete(tokens)
            assert (cold.cached_tokens, warm.cached_tokens) == (0, 320)
            other_cold = first.complete(other)
            check_keys_behind_a_worker(first, pool)

            over_tcp = {"address": relay.address, "transport": "tcp"}
            with Vllm(MODEL, tmp_path / "second.log", over_tcp, *SMALL) as second:
                loaded = second.complete(tokens)
                assert loaded.cached_tokens == 320 and loaded.equals(warm)
                assert second.complete(tokens, cache_salt="a tenant").cached_tokens == 0

                first.kill()
                with Vllm(
                    MODEL, tmp_path / "again.log", {"address": pool.address}, *SMALL
                ) as again:
                    loaded = again.complete(tokens)
                    assert loaded.cached_tokens == 320 and loaded.equals(warm)
                    assert again.complete(tokens, cache_salt="a tenant").cached_tokens == 320

                relay.after_sending(2 << 20, pool.kill)
                recomputed = second.complete(other)
                assert pool.process.returncode is not None, "the pool died under the load"
                assert recomputed.cached_tokens == 0 and recomputed.equals(other_cold)

                second.empty_own_cache()
                pool.start()
                assert second.complete(tokens).equals(cold)
                second.empty_own_cache()
                assert second.complete(tokens).cached_tokens == 320

                second.empty_own_cache()
                second.call("/reset_prefix_cache?reset_external=true", {})
                assert second.complete(tokens).cached_tokens == 0


def check_keys_behind_a_worker(server: Vllm, pool: Pool) -> None:
    reply = server.raw([1], kv_transfer_params={"hearth": {"describe": True}})
    described = reply["kv_transfer_params"]["hearth"]
    assert (described["block_tokens"], described["shard_bytes"]) == (32, 32 * 23040)

    tokens, scope = prompt(2, 60), {"tenant": "acme", "purge_epoch": 2, "global_blocks": 0}
    made = server.complete(tokens, kv_transfer_params={"hearth": scope})
    server.empty_own_cache()
    chain = Chain(bytes.fromhex(described["key_root"]), "acme", 2, 0)
    assert pool.client().exists(chain.keys(tokens + made.tokens)) == [True, True]
    for given, cached_tokens in [(scope | {"purge_epoch": 3}, 0), ({"tenant": 5}, 0), (scope, 32)]:
        answer = server.complete(tokens, kv_transfer_params={"hearth": given})
        assert answer.cached_tokens == cached_tokens
        server.empty_own_cache()


def test_shards_and_sliding_windows_survive_preemption(tmp_path: Path, pool: Pool) -> None:
    model = tmp_path / "model"
    python = Path(os.environ["VLLM_ENV"], "bin/python")
    subprocess.run([python, "-c", MAKE_MODEL, model], check=True)
    flags = ["--skip-tokenizer-init", "--tensor-parallel-size=2", "--max-model-len=512"]
    flags += ["--num-gpu-blocks-override=40", "--max-num-batched-tokens=96", SMALL[1]]
    with Vllm(str(model), tmp_path / "log", {"address": pool.address}, *flags) as server:
        reply = server.raw([1], kv_transfer_params={"hearth": {"describe": True}})
        described = reply["kv_transfer_params"]["hearth"]
        assert (described["shards"], described["layer_groups"]) == (2, 2), json.dumps(described)

        tokens = prompt(0, 300)
        server.complete(tokens)
        warm = server.complete(tokens)
        server.empty_own_cache()
        loaded = server.complete(tokens)
        assert loaded.cached_tokens == warm.cached_tokens == 288 and loaded.equals(warm)

        prompts = [prompt(seed, 100) for seed in range(1, 7)]
        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = list(threads.map(lambda each: server.complete(each, max_tokens=200), prompts))
        assert server.counter("num_preemptions_total") > 0

        # Batches of other shapes round differently, so these are not equal to the bit.
        for begun, made in zip(prompts, replies, strict=True):
            server.empty_own_cache()
            loaded = server.complete(begun + made.tokens[:-1], max_tokens=1)
            fresh = server.complete(begun + made.tokens[:-1], max_tokens=1, cache_salt="fresh")
            assert (loaded.cached_tokens, fresh.cached_tokens) == (288, 0)
            assert loaded.logprobs == pytest.approx(fresh.logprobs, abs=0.1)
            assert made.logprobs[-1:] == pytest.approx(fresh.logprobs, abs=0.1)
