"""A pool to test against, and a relay that can break a transfer at a chosen byte."""

import os
import re
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from hearthkv import Client

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[3] / "target"))
# A timeout that no test should meet, however loaded the machine.
AMPLE_S = 120


class Pool:
    def __init__(self, dram: str = "64MiB", secret: str | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._flags = [f"--dram={dram}", "--nvme=0", f"--data-dir={self._folder.name}"]
        self._environment = {"HEARTH_CLUSTER_SECRET": secret} if secret else {}
        self.address = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        """After a kill, on the same port, and empty."""
        command = [str(TARGET / "debug/hearth"), "store", f"--transfer-listen={self.address}"]
        self.process = subprocess.Popen(
            [*command, *self._flags], stdout=subprocess.PIPE, text=True, env=self._environment
        )
        assert self.process.stdout is not None
        ready = re.search(r"transfer=(\S+)", self.process.stdout.readline())
        assert ready, "hearth did not start"
        self.address = ready[1]

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def client(self, transport: str | None = None) -> Client:
        return Client(self.address, transport=transport, timeout=AMPLE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.kill()
        self._folder.cleanup()


class Relay:
    """Passes TCP connections on to a pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._action: Callable[[], None] | None = None
        self._bytes_left = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def after_sending(self, count: int, action: Callable[[], None]) -> None:
        """Calls `action` once, when the pool has sent this many more bytes."""
        self._bytes_left, self._action = count, action

    def _accept(self) -> None:
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(("127.0.0.1", int(self._pool.address.split(":")[1])))
            except OSError:
                near.close()
                continue
            for ends in [(near, far, False), (far, near, True)]:
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, is_from_pool: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_from_pool:
                    self._count(len(data))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def _count(self, count: int) -> None:
        with self._lock:
            self._bytes_left -= count
            if self._action and self._bytes_left <= 0:
                action, self._action = self._action, None
                action()
