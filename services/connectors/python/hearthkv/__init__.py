"""Hearth's KV pool from Python. `hearthkv.vllm` and `hearthkv.sglang` put those engines on it."""

from hearthkv._native import (
    Blocks,
    Chain,
    Client,
    Keys,
    Namespace,
    Pages,
    PoolError,
    Refused,
    digest_files,
    key_root,
)

__all__ = [
    "Blocks",
    "Chain",
    "Client",
    "Keys",
    "Namespace",
    "Pages",
    "PoolError",
    "Refused",
    "digest_files",
    "key_root",
]
