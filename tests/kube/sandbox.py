"""One pod as local processes, started from its spec with nothing in it rewritten.

It gets an address of its own, its volumes at their paths, its user and a read-only root. In place
of an image it sees this machine's /usr, with the programs under test in /usr/local/bin.
"""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

from .control_plane import ControlPlane
from .programs import MODEL, Json, run, wait_for

BRIDGE = "pods"
# As deploy/images/Dockerfile sets it.
IMAGE_DATA_DIR = "/var/lib/hearth"
HUB = Path(os.environ["HF_HUB_CACHE"])


class Sandbox:
    def __init__(self, kubernetes: ControlPlane, node_folder: Path, pod: Json, number: int) -> None:
        self.kubernetes = kubernetes
        self.node_folder = node_folder
        self.metadata: Json = pod["metadata"]
        self.spec: Json = pod["spec"]
        self.namespace: str = self.metadata["namespace"]
        self.address = f"10.244.{1 + number // 250}.{1 + number % 250}"
        self.folder = node_folder / "pods" / f"{self.namespace}.{self.metadata['name']}.{number}"
        self.folder.mkdir(parents=True)
        self.holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        self.in_network = ["nsenter", f"--target={self.holder.pid}", "--net"]
        self.connect(f"pod{number}")

    def connect(self, link: str) -> None:
        own, its = Path("/proc/self/ns/net"), Path(f"/proc/{self.holder.pid}/ns/net")
        wait_for("a network namespace", lambda: own.readlink() != its.readlink())
        outside = f"""link add {link} type veth peer name eth0 netns {self.holder.pid}
            link set {link} master {BRIDGE} up"""
        inside = f"""link set lo up
            link set eth0 up
            address add {self.address}/16 dev eth0"""
        run("ip", "-batch", "-", input=outside)
        run(*self.in_network, "ip", "-batch", "-", input=inside)

    def close(self) -> None:
        self.holder.kill()
        self.holder.wait()

    def data_of(self, kind: str, name: str) -> dict[str, bytes]:
        data = self.kubernetes.get(kind, self.namespace, name)["data"]
        decode = base64.b64decode if kind == "secrets" else str.encode
        return {key: decode(value) for key, value in data.items()}

    def files_of(self, volume: Json) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for source in volume.get("projected", {}).get("sources", [volume]):
            for field, kind in [("secret", "secrets"), ("configMap", "configmaps")]:
                if (reference := source.get(field)) is None:
                    continue
                data = self.data_of(kind, reference.get("secretName") or reference["name"])
                items = reference.get("items") or [{"key": key, "path": key} for key in data]
                files |= {item["path"]: data[item["key"]] for item in items}
        return files

    def folder_of(self, volume: Json) -> Path:
        if claim := volume.get("persistentVolumeClaim"):
            found = self.kubernetes.get(
                "persistentvolumeclaims", self.namespace, claim["claimName"]
            )
            return self.node_folder / "volumes" / str(found["spec"]["volumeName"])
        return self.folder / str(volume["name"])

    def fill_volumes(self) -> None:
        """Also brings them up to date, replacing each changed file at once."""
        for volume in self.spec.get("volumes", []):
            folder = self.folder_of(volume)
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in self.files_of(volume).items():
                if not (folder / name).exists() or (folder / name).read_bytes() != content:
                    (self.folder / "next").write_bytes(content)
                    (self.folder / "next").replace(folder / name)

    def variables(self, container: Json) -> dict[str, str]:
        fields = {
            "status.podIP": self.address,
            "metadata.name": self.metadata["name"],
            "metadata.namespace": self.namespace,
        }
        variables = {"PATH": "/usr/local/bin:/usr/bin", "HEARTH_DATA_DIR": IMAGE_DATA_DIR}
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if field := source.get("fieldRef"):
                value = fields[field["fieldPath"]]
            elif secret := source.get("secretKeyRef"):
                value = self.data_of("secrets", secret["name"])[secret["key"]].decode()
            else:
                value = expand(variable.get("value", ""), variables)
            variables[variable["name"]] = value
        return variables

    def enter(self, container: Json, variables: dict[str, str]) -> list[str]:
        """The start of a command that runs as `container` does."""
        security = self.spec["securityContext"] | container["securityContext"]
        words = ["--unshare-user", "--uid", security["runAsUser"], "--gid", security["runAsGroup"]]
        words += ["--unshare-uts", "--hostname", self.metadata["name"], "--chdir", "/"]
        words += ["--dev", "/dev", "--bind", "/proc", "/proc"]
        for path in ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ssl"]:
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", self.node_folder / "programs", "/usr/local/bin"]
        words += ["--ro-bind", self.node_folder / "hosts", "/etc/hosts"]
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            how = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [how, self.folder_of(volumes[mount["name"]]), mount["mountPath"]]
        if home := variables.get("HF_HOME"):
            # Pods reach no network, so they find the model as if they had fetched it before.
            cached = "models--" + MODEL.replace("/", "--")
            words += ["--ro-bind", HUB / cached, f"{home}/hub/{cached}"]
        if security["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        words += ["--clearenv"]
        for name, value in variables.items():
            words += ["--setenv", name, value]
        return [*self.in_network, "bwrap", *map(str, words)]


class Container:
    def __init__(self, sandbox: Sandbox, spec: Json) -> None:
        self.spec = spec
        self.log = sandbox.folder / f"{spec['name']}.log"
        variables = sandbox.variables(spec)
        self.enter = sandbox.enter(spec, variables)
        command = [expand(word, variables) for word in spec["command"] + spec.get("args", [])]
        reader, writer = os.pipe()
        with self.log.open("w") as log, open(reader) as info:
            self.process = subprocess.Popen(
                [*self.enter, "--info-fd", str(writer), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
            )
            os.close(writer)
            # bubblewrap passes on its child's exit code, and not its own signals.
            self.pid: int = json.load(info)["child-pid"]

    def send(self, number: signal.Signals) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def expand(text: str, variables: dict[str, str]) -> str:
    """Kubernetes's rule: $(NAME) is replaced if it is defined, and $$ is one dollar sign."""

    def replace(match: re.Match[str]) -> str:
        return variables.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\((\w+)\)", replace, text)
