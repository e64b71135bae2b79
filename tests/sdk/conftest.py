"""`hearth up` on loopback, for the vendors' own clients to call. No server outlives the run."""

import os
import re
import select
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

API_KEY = "a-key-for-these-tests"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Turns a hang into a failure. The first start may have to download the model.
PATIENCE_S = 600

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
CONFIG = f"""
model = "{MODEL}"
served_name = "hearth"
http = "127.0.0.1:0"
grpc = "127.0.0.1:0"
dram = "512MiB"
nvme = "0"

[[tenant]]
name = "tests"
api_keys = ["{API_KEY}"]

[[tenant]]
name = "compacted"
api_keys = ["{API_KEY}-compacted"]

[compaction.tenant.compacted]
http = true
"""


@pytest.fixture(scope="session", autouse=True)
def own_environment() -> Iterator[None]:
    """Keeps the developer's keys, URLs, proxy and Hearth settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ANTHROPIC_", "OPENAI_", "HEARTH_")):
                patch.delenv(name)
        patch.setenv("no_proxy", os.environ.get("no_proxy", "localhost") + ",127.0.0.1")
        yield


@pytest.fixture(scope="session")
def api_key() -> str:
    return API_KEY


@pytest.fixture(scope="session")
def start_hearth(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., str]]:
    """Starts a server with the given flags, and returns its URL."""
    servers: list[subprocess.Popen[str]] = []

    def start(*flags: str) -> str:
        folder = tmp_path_factory.mktemp("hearth")
        config, log = folder / "hearth.toml", folder / "log"
        config.write_text(CONFIG)
        command = [str(TARGET / "debug/hearth"), "up", f"--config={config}", f"--data-dir={folder}"]
        with log.open("w") as errors:
            server = subprocess.Popen(
                [*command, *flags], stdout=subprocess.PIPE, stderr=errors, text=True
            )
        servers.append(server)
        assert server.stdout is not None
        has_spoken, _, _ = select.select([server.stdout], [], [], PATIENCE_S)
        address = re.search(r"http=(\S+)", server.stdout.readline()) if has_spoken else None
        assert address, f"hearth did not start: {log.read_text()}"
        return f"http://{address[1]}"

    yield start
    for server in servers:
        server.kill()
        server.communicate()


@pytest.fixture(scope="session")
def sim_url(start_hearth: Callable[..., str]) -> str:
    """The simulated engine. Offered tools, it calls one until it has seen two results."""
    return start_hearth("--engine=sim", "--sim=cost=0,window=200000,reply=12,calls=2")


@pytest.fixture(scope="session")
def model_url(start_hearth: Callable[..., str]) -> str:
    """A real model."""
    return start_hearth()
