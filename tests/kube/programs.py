"""Where the programs under test are, and how to run and wait for them."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm/hearth"
HEARTH = Path(os.environ.get("HEARTH_BINARY", ROOT / "target/debug/hearth")).resolve()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Turns a hang into a failure.
PATIENCE_S = 180

Json = dict[str, Any]
Found = TypeVar("Found")


def attempt(*command: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end, whatever its exit code."""
    options.setdefault("timeout", 2 * PATIENCE_S)
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(*command: str | Path, **options: Any) -> str:
    """Runs a command that must succeed, and returns its output."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def wait_for(what: str, look: Callable[[], Found | None]) -> Found:
    """Calls `look` until it returns something true."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found
