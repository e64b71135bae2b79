"""Stands in for the kubelets, the volume provisioner and the DNS, so that Helm can wait and test.

It runs the pods of the namespaces in `running`: it probes them, reports their state, and stops them
with their hook, signal and grace period. Other pods stay Pending. It restarts nothing, so a crash
shows. It enforces no resource limit and no network policy.
"""

import shutil
import signal
import subprocess
import threading
import time
import traceback
import urllib.request
from pathlib import Path

from .control_plane import ControlPlane
from .programs import HEARTH, Json, attempt, run
from .sandbox import BRIDGE, Container, Sandbox

HOSTS_BYTES = 65536


class Pod(threading.Thread):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(daemon=True)
        self.sandbox = sandbox
        self.containers: list[Container] = []
        self.deleted = threading.Event()
        self.reported: tuple[str, bool] | None = None
        self.trouble = ""

    def run(self) -> None:
        try:
            self.sandbox.fill_volumes()
            specs = self.sandbox.spec["containers"]
            self.containers = [Container(self.sandbox, spec) for spec in specs]
            if self.watch():
                self.terminate()
        except (OSError, KeyError, ValueError, AssertionError, subprocess.TimeoutExpired):
            self.trouble = traceback.format_exc()
        finally:
            self.kill()

    def watch(self) -> bool:
        """Returns whether the pod was deleted while it ran."""
        rounds = 0
        while not self.deleted.wait(1 if self.reported == ("Running", True) else 0.3):
            codes = [container.process.poll() for container in self.containers]
            if None not in codes:
                self.report("Failed" if any(codes) else "Succeeded", is_ready=False)
                assert self.sandbox.spec["restartPolicy"] == "Never", f"it exited with {codes}"
                return False
            is_ready = self.passes("readinessProbe")
            if is_ready and self.reported != ("Running", True):
                assert self.passes("startupProbe") and self.passes("livenessProbe")
            self.report("Running", is_ready)
            rounds += 1
            if rounds % 5 == 0:
                self.refresh_volumes()
        return True

    def refresh_volumes(self) -> None:
        try:
            self.sandbox.fill_volumes()
        except KeyError:
            # An uninstall deletes a Secret before the pods that mount it.
            return

    def passes(self, probe: str) -> bool:
        for spec in self.sandbox.spec["containers"]:
            if probe not in spec:
                continue
            request = spec[probe]["httpGet"]
            ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
            url = f"http://{self.sandbox.address}:{ports[request['port']]}{request['path']}"
            try:
                urllib.request.urlopen(url, timeout=30).close()
            except OSError:
                return False
        return True

    def report(self, phase: str, is_ready: bool) -> None:
        if self.reported == (phase, is_ready):
            return
        self.reported = (phase, is_ready)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        condition = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": self.sandbox.address, "conditions": [condition]}
        name = f"{self.sandbox.metadata['name']}/status"
        self.sandbox.kubernetes.patch("pods", self.sandbox.namespace, name, {"status": status})

    def terminate(self) -> None:
        deadline = time.monotonic() + self.sandbox.spec["terminationGracePeriodSeconds"]
        for container in self.containers:
            if hook := container.spec.get("lifecycle", {}).get("preStop"):
                run(*container.enter, *hook["exec"]["command"])
            container.send(signal.SIGTERM)
        for container in self.containers:
            code = container.process.wait(deadline - time.monotonic())
            assert code in (0, 128 + signal.SIGTERM), f"it stopped with {code}"

    def kill(self) -> None:
        for container in self.containers:
            container.send(signal.SIGKILL)
            container.process.wait()
        self.sandbox.close()

    def execute(self, *command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """As `kubectl exec` would."""
        return attempt(*self.containers[0].enter, *command, input=stdin)

    def describe(self) -> str:
        logs = [container.log.read_text()[-1500:] for container in self.containers]
        return "\n".join([f"== {self.sandbox.folder.name} {self.reported}", self.trouble, *logs])


class Nodes(threading.Thread):
    def __init__(self, kubernetes: ControlPlane, folder: Path) -> None:
        super().__init__(daemon=True)
        self.kubernetes = kubernetes
        self.folder = folder
        self.running: set[str] = set()
        self.pods: dict[str, Pod] = {}
        self.provisioned: set[str] = set()
        self.stopping = threading.Event()
        (folder / "programs").mkdir()
        shutil.copy(HEARTH, folder / "programs/hearth")
        shutil.copy(shutil.which("etcd") or "etcd", folder / "programs/etcd")
        (folder / "hosts").touch()
        bridge = f"""link add name {BRIDGE} type bridge
            link set {BRIDGE} address 02:00:00:00:00:01 up
            address add 10.244.0.1/16 dev {BRIDGE}"""
        run("ip", "-batch", "-", input=bridge)

    def add(self, name: str, devices: dict[str, str]) -> None:
        """One with GPUs is tainted, as it is in most clouds."""
        room = {"cpu": "192", "memory": "2Ti", "ephemeral-storage": "8Ti", "pods": "110"} | devices
        taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "spec": {"taints": taints if "nvidia.com/gpu" in devices else []},
            "status": {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.kubernetes.create("nodes", node)

    def run(self) -> None:
        while not self.stopping.wait(0.5):
            for claim in self.kubernetes.list("persistentvolumeclaims"):
                self.provision(claim)
            for pod in self.kubernetes.list("pods"):
                self.follow(pod)
            self.publish_names()

    def stop(self) -> None:
        self.stopping.set()
        self.join()
        for pod in self.pods.values():
            pod.kill()

    def provision(self, claim: Json) -> None:
        metadata, spec = claim["metadata"], claim["spec"]
        if metadata["uid"] in self.provisioned:
            return
        self.provisioned.add(metadata["uid"])
        volume = {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "storageClassName": spec.get("storageClassName", ""),
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": f"{self.folder}/volumes/{metadata['uid']}"},
        }
        body = {"metadata": {"name": metadata["uid"]}, "spec": volume}
        self.kubernetes.create("persistentvolumes", body)

    def follow(self, spec: Json) -> None:
        metadata = spec["metadata"]
        pod = self.pods.get(metadata["uid"])
        if "deletionTimestamp" not in metadata:
            if not pod and "nodeName" in spec["spec"] and metadata["namespace"] in self.running:
                pod = Pod(Sandbox(self.kubernetes, self.folder, spec, len(self.pods)))
                self.pods[metadata["uid"]] = pod
                pod.start()
        elif pod and pod.is_alive():
            pod.deleted.set()
        elif metadata["deletionGracePeriodSeconds"] > 0:
            at_once = {"gracePeriodSeconds": 0}
            self.kubernetes.delete("pods", metadata["namespace"], metadata["name"], at_once)

    def publish_names(self) -> None:
        lines = ["127.0.0.1 localhost"]
        for part in self.kubernetes.list("endpointslices"):
            service = part["metadata"]["labels"]["kubernetes.io/service-name"]
            name = f"{service}.{part['metadata']['namespace']}.svc"
            for endpoint in part.get("endpoints") or []:
                if endpoint["conditions"]["ready"]:
                    own = f"{endpoint['hostname']}.{name}" if "hostname" in endpoint else ""
                    lines.append(f"{endpoint['addresses'][0]} {name} {own}")
        # Pods have this very file mounted, and must never read it short.
        with (self.folder / "hosts").open("r+") as hosts:
            hosts.write("\n".join(lines).ljust(HOSTS_BYTES, "\n"))

    def of(self, namespace: str) -> list[Pod]:
        """Every pod that has run there, oldest first."""
        return [pod for pod in list(self.pods.values()) if pod.sandbox.namespace == namespace]
