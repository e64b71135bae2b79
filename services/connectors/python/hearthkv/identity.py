"""Names a model by what decides its KV: the bytes of its weights and its settings, never its name."""

import json
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hearthkv import digest_files

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
# These say where a config came from, and change nothing in a forward pass.
PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}
# These position encodings depend on the longest sequence that the server takes.
ROPE_BY_LENGTH = {"longrope", "su", "dynamic"}
# An engine imports its connector while it starts, before it can load any adapter.
STARTED_NS = time.time_ns()

# The size and ctime of each file.
Stamps = dict[Path, tuple[int, int]]


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    """Those of a file, a folder, or a model that the engine has just fetched from the hub."""
    path = Path(model)
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        names = ["config.json", "params.json", "adapter_config.json"]
        cached = [try_to_load_from_cache(model, name, revision=revision) for name in names]
        path = next((Path(file).parent for file in cached if isinstance(file, str)), path)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in files if file.suffix in WEIGHT_SUFFIXES and file.is_file()]
    if not files:
        raise ValueError(
            f"hearthkv finds no weights of {model} to digest. Set `weights` to a text that "
            "changes whenever they do."
        )
    return files


def describe_model(weights: str, config: Mapping[str, Any], max_tokens: int, **rest: object) -> str:
    """`config` is the model's own, with the server's overrides."""
    length = max_tokens if depends_on_length(config) else None
    description = {"weights": weights, "config": without_provenance(config), "length": length}
    return json.dumps(description | rest, sort_keys=True, default=str)


def digest_weights(model: str, revision: str | None = None) -> str:
    return digest_files(weight_files(model, revision))


def without_provenance(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    kept = (name for name in value if name not in PROVENANCE)
    return {str(name): without_provenance(value[name]) for name in kept}


def depends_on_length(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    rope = str(value.get("rope_type", value.get("type")))
    return rope in ROPE_BY_LENGTH or any(map(depends_on_length, value.values()))


class Adapters:
    """The digests of LoRA adapters. An engine does not say when it reads an adapter's files, so
    one has a digest only while they are as they were when the engine started."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Stamps, str | None]] = {}

    def digest(self, adapter: str) -> str | None:
        if adapter not in self._seen:
            stamps = old_stamps(adapter)
            try:
                self._seen[adapter] = (stamps, digest_files(list(stamps)) if stamps else None)
            except OSError:
                self._seen[adapter] = ({}, None)
        stamps, digest = self._seen[adapter]
        if digest and old_stamps(adapter) != stamps:
            self._seen[adapter] = ({}, None)
        return self._seen[adapter][1]


def old_stamps(adapter: str) -> Stamps:
    """Empty if a file cannot be read, or may not be the one that was there at the start."""
    try:
        files = weight_files(adapter)
        files.append(files[0].with_name("adapter_config.json"))
        stamps = {file: (file.stat().st_size, file.stat().st_ctime_ns) for file in files}
        steps = {step for file in files for step in route(file.absolute())}
        return {} if any(map(is_replaced, steps)) else stamps
    except (OSError, ValueError):
        return {}


def route(path: Path) -> Iterator[Path]:
    """The file, and every folder and link that leads to it."""
    for step in [path, *path.parents]:
        yield step
        if step.is_symlink():
            yield from route(step.parent.resolve() / step.readlink())


def is_replaced(path: Path) -> bool:
    """Goes by ctime, which no copy or move preserves. A folder that has only gained or lost an
    entry has that time as its mtime too, and one that was moved here does not."""
    status = path.lstat()
    is_same_folder = stat.S_ISDIR(status.st_mode) and status.st_ctime_ns == status.st_mtime_ns
    return status.st_ctime_ns >= STARTED_NS and not is_same_folder
