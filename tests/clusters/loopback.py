"""What a script needs to start a cluster of real processes on loopback."""

import os
import shutil
import socket
from pathlib import Path


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def etcd_command(url: str, folder: Path) -> list[str]:
    """Runs the etcd on the PATH, or else the one that deploy/setup.sh has unpacked."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    peer = f"http://{free_address()}"
    return [
        shutil.which("etcd") or str(cache / "hearth/etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--initial-cluster=default={peer}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
    ]
