"""A model's name in the pool changes with whatever changes its KV, and with nothing else."""

import os
import shutil
from pathlib import Path

import pytest

from hearthkv.identity import Adapters, describe_model, digest_weights
from hearthkv.settings import Settings


def test_weights_are_named_by_their_bytes(tmp_path: Path) -> None:
    first, copy = tmp_path / "first", tmp_path / "copy"
    first.mkdir()
    with pytest.raises(ValueError, match="finds no weights"):
        digest_weights(str(first))
    weights = bytearray(3 << 20 | 5)
    (first / "model.safetensors").write_bytes(weights)
    shutil.copytree(first, copy)
    (copy / "README.md").write_text("not weights")
    digests = {digest_weights(str(first)), digest_weights(str(copy))}
    assert len(digests) == 1

    for place in (0, 2 << 20, -1):
        weights[place] = 1
        (copy / "model.safetensors").write_bytes(weights)
        digests.add(digest_weights(str(copy)))
    assert len(digests) == 4


def test_settings_count_but_a_configs_origin_does_not() -> None:
    config = {"rope": {"rope_type": "default", "theta": 1e4}, "text": {"_name_or_path": "a"}}
    plain = describe_model("w", config, 8192, dtype="bf16")
    assert describe_model("w", config | {"text": {}}, 4096, dtype="bf16") == plain
    assert describe_model("w", config, 8192, dtype="fp16") != plain
    assert describe_model("w", config | {"rope": {"theta": 1e6}}, 8192, dtype="bf16") != plain
    long = {"rope": {"rope_type": "longrope"}}
    assert describe_model("w", long, 4096) != describe_model("w", long, 8192)


def test_an_adapter_that_changes_under_an_engine_is_never_cached_again(tmp_path: Path) -> None:
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(b"old")
    (tmp_path / "adapter_config.json").write_text("{}")
    adapters = Adapters()
    old = adapters.digest(str(tmp_path))
    assert old is not None and adapters.digest(str(tmp_path)) == old

    stamp = weights.stat().st_mtime_ns
    weights.write_bytes(b"newer")
    assert adapters.digest(str(tmp_path)) is None
    assert Adapters().digest(str(tmp_path)) not in (None, old)
    weights.write_bytes(b"old")
    os.utime(weights, ns=(stamp, stamp))
    assert adapters.digest(str(tmp_path)) is None


def test_a_misspelt_or_missing_setting_is_named() -> None:
    with pytest.raises(ValueError, match="no setting 'adress'"):
        Settings.parse({"adress": "127.0.0.1:7001"})
    with pytest.raises(ValueError, match="needs `address`"):
        Settings.parse({})
