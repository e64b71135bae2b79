"""A real etcd, API server, controller manager and scheduler on loopback, and a client of them."""

import json
import secrets
import ssl
import subprocess
import threading
from http.client import HTTPSConnection
from pathlib import Path

from .programs import Json, run, wait_for

SERVER = "https://127.0.0.1:6443"
GROUPS = {
    "deployments": "apps/v1",
    "statefulsets": "apps/v1",
    "jobs": "batch/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "poddisruptionbudgets": "policy/v1",
    "endpointslices": "discovery.k8s.io/v1",
    "ingresses": "networking.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "runtimeclasses": "node.k8s.io/v1",
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "servicemonitors": "monitoring.coreos.com/v1",
}


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self.token = secrets.token_hex(16)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.connection = HTTPSConnection("127.0.0.1", 6443, context=self.trust)
        self.one_at_a_time = threading.Lock()

    def start(self) -> None:
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        tokens = self.folder / "tokens.csv"
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes"
        request += " -addext subjectAltName=IP:127.0.0.1"
        run("openssl", *request.split(), "-keyout", key, "-out", certificate)
        self.trust.load_verify_locations(certificate)
        tokens.write_text(f"{self.token},tests,tests,system:masters\n")
        self.write_kubeconfig(certificate)

        self.spawn("etcd", f"--data-dir={self.folder}/etcd")
        self.spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={SERVER}",
            # This and the node lifecycle controller would taint nodes that send no heartbeat.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_for("the API server", self.is_ready)
        client = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self.spawn("kube-controller-manager", *client, "--controllers=*,-nodelifecycle")
        self.spawn("kube-scheduler", *client)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def write_kubeconfig(self, certificate: Path) -> None:
        cluster = {"server": SERVER, "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": self.token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def spawn(self, program: str, *flags: str) -> None:
        with (self.folder / f"{program}.log").open("w") as log:
            self.processes.append(subprocess.Popen([program, *flags], stdout=log, stderr=log))

    def is_ready(self) -> bool:
        try:
            return self.send("GET", "/readyz") == b"ok"
        except OSError:
            return False

    def send(self, method: str, path: str, body: Json | None = None) -> bytes | None:
        """The answer, or None if there is no such object."""
        with self.one_at_a_time:
            try:
                status, answer = self.exchange(method, path, body)
            except ConnectionError:
                # The server closes a connection that has been idle.
                status, answer = self.exchange(method, path, body)
        if status == 404:
            return None
        if status >= 300:
            raise OSError(f"{method} {path}: {answer.decode()}")
        return answer

    def exchange(self, method: str, path: str, body: Json | None) -> tuple[int, bytes]:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {self.token}", "content-type": content}
        data = None if body is None else json.dumps(body).encode()
        try:
            self.connection.request(method, path, data, headers)
            response = self.connection.getresponse()
            return response.status, response.read()
        except OSError:
            self.connection.close()
            raise

    def list(self, kind: str, namespace: str = "") -> list[Json]:
        return list(json.loads(self.send("GET", path_of(kind, namespace)) or "{}").get("items", []))

    def get(self, kind: str, namespace: str, name: str) -> Json:
        """The object, which is empty if there is none."""
        return dict(json.loads(self.send("GET", path_of(kind, namespace, name)) or "{}"))

    def create(self, kind: str, body: Json, namespace: str = "") -> None:
        assert self.send("POST", path_of(kind, namespace), body), f"no {kind} in {namespace!r}"

    def patch(self, kind: str, namespace: str, name: str, body: Json) -> None:
        self.send("PATCH", path_of(kind, namespace, name), body)

    def delete(self, kind: str, namespace: str, name: str, options: Json | None = None) -> None:
        self.send("DELETE", path_of(kind, namespace, name), options)


def path_of(kind: str, namespace: str, name: str = "") -> str:
    group = f"/apis/{GROUPS[kind]}" if kind in GROUPS else "/api/v1"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{group}{scope}/{kind}/{name}".rstrip("/")
