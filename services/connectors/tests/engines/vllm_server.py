"""A real vLLM on loopback, from the environment that VLLM_ENV names."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import hearthkv

# The first start may have to download the model.
PATIENCE_S = 900
PASSED_ON = ("HOME", "HF_", "LD_", "OMP_", "CUDA_", "VLLM_CPU_", "SSL_")
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": str(Path(hearthkv.__file__).parents[1]),
}


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int

    def equals(self, other: Self) -> bool:
        return (self.tokens, self.logprobs) == (other.tokens, other.logprobs)


class Vllm:
    def __init__(self, model: str, log: Path, settings: Mapping[str, object], *flags: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        connector = {
            "kv_connector": "HearthConnector",
            "kv_connector_module_path": "hearthkv.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"timeout": 120, **settings},
        }
        programs = Path(os.environ["VLLM_ENV"], "bin")
        command = [str(programs / "vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
        command += ["--dtype=bfloat16", "--block-size=32", "--enforce-eager", *flags]
        command += [
            "--enable-prompt-tokens-details",
            f"--kv-transfer-config={json.dumps(connector)}",
        ]
        environment = {name: os.environ[name] for name in os.environ if name.startswith(PASSED_ON)}
        environment |= ENVIRONMENT | {"PATH": f"{programs}:{os.defpath}"}
        self.log, self._url = log, f"http://127.0.0.1:{port}"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, process_group=0
            )

    def __enter__(self) -> Self:
        deadline = time.monotonic() + PATIENCE_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.call("/health")
                return self
            time.sleep(0.5)
        self.kill()
        raise RuntimeError(f"vLLM did not start: {self.log.read_text()[-6000:]}")

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def call(self, path: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=PATIENCE_S) as response:
            return str(response.read().decode())

    def raw(self, prompt: Sequence[int], **options: object) -> Any:
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        return json.loads(self.call("/v1/completions", body | options))

    def complete(self, prompt: Sequence[int], **options: object) -> Reply:
        reply = self.raw(prompt, **options)
        [choice], details = reply["choices"], reply["usage"].get("prompt_tokens_details") or {}
        logprobs = choice["logprobs"]["token_logprobs"]
        return Reply(choice["token_ids"], logprobs, details.get("cached_tokens") or 0)

    def empty_own_cache(self) -> None:
        """Succeeds only once no page is held, so it also waits for saves and finds leaks."""
        deadline = time.monotonic() + PATIENCE_S
        while not json.loads(self.call("/reset_prefix_cache", {}))["success"]:
            assert time.monotonic() < deadline, "vLLM's pages are still held"
            time.sleep(0.1)

    def counter(self, name: str) -> float:
        lines = self.call("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))
