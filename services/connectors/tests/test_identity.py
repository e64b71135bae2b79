"""A model's name in the pool changes with whatever changes its KV, and with nothing else."""

import shutil
from pathlib import Path

import pytest

from hearthkv import identity
from hearthkv.identity import Adapters, describe_model, digest_weights
from hearthkv.settings import Settings

WEIGHTS = "adapter_model.safetensors"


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


def write_adapter(folder: Path, weights: bytes) -> None:
    folder.mkdir(parents=True)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / "adapter_config.json").write_text("{}")


def start_engine(monkeypatch: pytest.MonkeyPatch, folder: Path) -> Adapters:
    """Files are stamped by a coarse clock, so this waits for its next tick."""
    clock = folder / "clock"
    clock.touch()
    before = clock.stat().st_ctime_ns
    while clock.stat().st_ctime_ns == before:
        clock.touch()
    monkeypatch.setattr(identity, "STARTED_NS", clock.stat().st_ctime_ns)
    return Adapters()


@pytest.mark.parametrize("was_requested", [False, True])
@pytest.mark.parametrize("change", ["file", "link", "folder"])
def test_an_adapter_that_changes_under_an_engine_has_no_digest_until_a_restart(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, change: str, was_requested: bool
) -> None:
    write_adapter(tmp_path / "old/adapter", b"old")
    write_adapter(tmp_path / "new/adapter", b"new")
    link = tmp_path / "current"
    link.symlink_to("old")
    adapter = str(link / "adapter")
    adapters = start_engine(monkeypatch, tmp_path)
    (tmp_path / "old/unrelated").touch()
    old = (adapters if was_requested else Adapters()).digest(adapter)
    assert old is not None

    if change == "file":
        # This keeps the size, and an mtime from before the start.
        shutil.copy2(tmp_path / "new/adapter" / WEIGHTS, adapter)
    elif change == "link":
        link.unlink()
        link.symlink_to("new")
    else:
        (tmp_path / "old").rename(tmp_path / "retired")
        (tmp_path / "new").rename(tmp_path / "old")
    assert adapters.digest(adapter) is None
    assert start_engine(monkeypatch, tmp_path).digest(adapter) not in (None, old)
    assert adapters.digest(adapter) is None


def test_a_misspelt_or_missing_setting_is_named() -> None:
    with pytest.raises(ValueError, match="no setting 'adress'"):
        Settings.parse({"adress": "127.0.0.1:7001"})
    with pytest.raises(ValueError, match="needs `address`"):
        Settings.parse({})
