"""Names a model by what decides its KV: the bytes of its weights and its settings, never its name."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hearthkv import digest_files

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
# These say where a config came from, and change nothing in a forward pass.
PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}
# These position encodings depend on the longest sequence that the server takes.
ROPE_BY_LENGTH = {"longrope", "su", "dynamic"}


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
    """The digests of LoRA adapters. An engine may hold an adapter's old bytes or its new ones, so
    one whose files change while the engine runs has no digest from then on."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[list[tuple[Path, int, int]], str | None]] = {}

    def digest(self, adapter: str) -> str | None:
        try:
            files = weight_files(adapter)
            files.append(files[0].with_name("adapter_config.json"))
            stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            if adapter not in self._seen:
                self._seen[adapter] = (stamps, digest_files(files))
        except (OSError, ValueError):
            stamps = []
        if not stamps or self._seen[adapter][0] != stamps:
            self._seen[adapter] = ([], None)
        return self._seen[adapter][1]
