"""One Helm release in a namespace of its own, as its operator sees it."""

import base64
import json
import subprocess
from pathlib import Path

from .control_plane import ControlPlane
from .node import Nodes, Pod
from .programs import CHART, PATIENCE_S, Json, attempt, wait_for

WAIT = ("--wait", f"--timeout={PATIENCE_S}s")


class Release:
    def __init__(
        self, nodes: Nodes, namespace: str, values: str, level: str = "restricted"
    ) -> None:
        self.nodes = nodes
        self.kubernetes: ControlPlane = nodes.kubernetes
        self.namespace = namespace
        self.values = [f"--values={CHART}/values/{values}.yaml"] if values else []
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.kubernetes.create("namespaces", {"metadata": {"name": namespace, "labels": labels}})

    def try_helm(self, *words: str | Path) -> subprocess.CompletedProcess[str]:
        where = [f"--kubeconfig={self.kubernetes.kubeconfig}", f"--namespace={self.namespace}"]
        return attempt("helm", *words, *where)

    def helm(self, *words: str | Path) -> str:
        result = self.try_helm(*words)
        assert result.returncode == 0, f"{result.stderr}\n{self.describe()}"
        return result.stdout

    def apply(self, *flags: str) -> str:
        """Installs it, or upgrades it to its value file and `flags`."""
        return self.helm("upgrade", "--install", "hearth", CHART, *self.values, *flags)

    def serve(self, *flags: str) -> None:
        """The same, with its pods run, until they are all up to date and ready."""
        self.nodes.running.add(self.namespace)
        self.apply(*WAIT, *flags)

    def uninstall(self) -> None:
        self.helm("uninstall", "hearth")
        wait_for("its pods to go", lambda: not self.objects("pods"))
        assert not any(pod.trouble for pod in self.nodes.of(self.namespace)), self.describe()

    def describe(self) -> str:
        return "\n".join(pod.describe() for pod in self.nodes.of(self.namespace))

    def objects(self, kind: str) -> dict[str, Json]:
        found = self.kubernetes.list(kind, self.namespace)
        return {item["metadata"]["name"]: item for item in found}

    def secrets(self) -> dict[str, Json]:
        """The data of each but Helm's own."""
        found = self.objects("secrets")
        return {name: found[name]["data"] for name in found if name.startswith("hearth")}

    def secret(self, name: str, key: str) -> str:
        return base64.b64decode(self.secrets()[f"hearth-{name}"][key]).decode()

    def pod(self, name: str) -> Pod:
        pods = self.nodes.of(self.namespace)
        return [pod for pod in pods if pod.sandbox.metadata["name"] == f"hearth-{name}"][-1]

    def hearth(self, *words: str, stdin: str = "", pod: str = "gateway-0") -> str:
        result = self.pod(pod).execute("hearth", *words, stdin=stdin)
        assert result.returncode == 0, f"{result.stdout}{result.stderr}\n{self.describe()}"
        return result.stdout

    def chat(self, session: str, *messages: str, pod: str = "gateway-0") -> list[Json]:
        key = self.secret("credentials", "api-key-default")
        flags = [f"--api-key={key}", f"--session={session}", "--max-tokens=8", "--json"]
        output = self.hearth("chat", *flags, stdin="\n".join(messages), pod=pod)
        return [json.loads(line) for line in output.splitlines()]
