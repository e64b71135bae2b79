"""A `hearth` process of the benchmark's own, on loopback, and its CPU clock."""

import contextlib
import http.client
import os
import ssl
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

# The stubs are made as this is imported, from `proto/` on the module path.
api, services = grpc.protos_and_services("hearth/v1/session.proto")

LOOK_SECONDS = 0.05
IDLE_SHARE = 0.02


class Server:
    def __init__(self, command: list[str], certificate: Path | None = None) -> None:
        self.command, self.certificate = command, certificate
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, text=True, env=quiet_environment()
        )
        assert self.process.stdout is not None
        words = self.process.stdout.readline().split()
        if not words:
            raise SystemExit(f"{self.command} did not start")
        self.ports = dict(word.split("=", 1) for word in words if "=" in word)
        if "grpc" in self.ports:
            self.sessions = services.SessionServiceStub(self.channel())
        self.settle()

    def settle(self) -> None:
        """Waits out what a server does in the background as it starts."""
        before = -1.0
        while self.cpu_seconds() - before > IDLE_SHARE * LOOK_SECONDS:
            before = self.cpu_seconds()
            time.sleep(LOOK_SECONDS)

    def stop(self) -> None:
        with self.process:
            self.process.kill()

    def channel(self) -> grpc.Channel:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        if self.certificate is None:
            return grpc.insecure_channel(self.ports["grpc"], options)
        trust = grpc.ssl_channel_credentials(self.certificate.read_bytes())
        return grpc.secure_channel(self.ports["grpc"], trust, options)

    def http(self) -> http.client.HTTPConnection:
        if self.certificate is None:
            return http.client.HTTPConnection(self.ports["http"])
        trust = ssl.create_default_context(cafile=self.certificate)
        return http.client.HTTPSConnection(self.ports["http"], context=trust)

    def cpu_seconds(self) -> float:
        # Linux's id for a process's CPU clock, as `clock_getcpuclockid` makes it.
        return time.clock_gettime(~self.process.pid << 3 | 2)


def quiet_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HEARTH_")}
    return kept | {"HEARTH_LOG": "error"}


@dataclass
class Bench:
    """What a case may start. All of it ends with `stack`."""

    hearth: str
    model: str
    stack: contextlib.ExitStack
    servers: list[Server]

    def folder(self) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory()))

    def start(self, *arguments: str, certificate: Path | None = None) -> Server:
        server = Server([self.hearth, *arguments, f"--data-dir={self.folder()}"], certificate)
        self.stack.callback(server.stop)
        self.servers.append(server)
        return server

    def up(
        self,
        *flags: str,
        window: int = 8_000_000,
        disaggregate: str = "never",
        certificate: Path | None = None,
    ) -> Server:
        sim = f"--sim=cost=0,token-bytes=8,chunk=65536,window={window}"
        engine = ["--engine=sim", sim, f"--model={self.model}", "--dram=256MiB", "--nvme=0"]
        roles = ["--http=127.0.0.1:0", "--grpc=127.0.0.1:0", f"--disaggregate={disaggregate}"]
        return self.start("up", *engine, *roles, *flags, certificate=certificate)

    def run(self, *arguments: str, text: str = "") -> str:
        command, environment = [self.hearth, *arguments], quiet_environment()
        return subprocess.check_output(command, input=text, text=True, env=environment)
