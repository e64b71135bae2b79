"""Each value file on a real API server, whose controllers make its pods and bind them. None runs."""

from pathlib import Path

import pytest

from .node import Nodes
from .programs import CHART, HEARTH, Json, attempt, run, wait_for
from .release import Release
from .sandbox import expand

pytestmark = pytest.mark.long

# Every part that the value files leave off.
EVERYTHING = [
    "engine=vllm,decode.gpus=2,store.replicas=1,store.nvme.size=1Ti,store.nvme.writeRate=1GB",
    "rdma.enabled=true,rdma.lockMemory=false,rdma.devices={mlx5_0},rdma.networks={roce}",
    "model.servedName=qwen,model.tokenSecret=token,image.pullSecrets={registry},ipFamily=IPv6",
    "etcd.endpoints={https://etcd:2379},etcd.tlsSecret=etcd,scheduler.ttftTarget=2.5s",
    "scheduler.interTokenTarget=50ms,telemetry.otlpEndpoint=http://collector:4317",
    "telemetry.traceRatio=0.1,telemetry.logFilter=debug,serviceMonitor.enabled=true",
    "ingress.enabled=true,ingress.host=hearth.example,ingress.tlsSecret=site,ingress.className=a",
    "networkPolicy.clients[0].ipBlock.cidr=10.0.0.0/8,networkPolicy.monitors[0].ipBlock.cidr=::/0",
    "gateway.tls.existingSecret=own,gateway.tls.hosts={hearth.example},decode.podAnnotations.a=b",
    "decode.extraEnv[0].name=A,decode.extraEnv[0].value=b,gateway.service.type=LoadBalancer",
]

CASES = [
    pytest.param("", [], "restricted", 9, 2, id="default"),
    pytest.param("cpu-trial", [], "restricted", 5, 0, id="cpu-trial"),
    pytest.param("one-gpu-node", ["decode.hbm=60Gi"], "restricted", 4, 1, id="one-gpu-node"),
    pytest.param("rdma-cluster", [], "privileged", 22, 12, id="rdma-cluster"),
    pytest.param("", EVERYTHING, "restricted", 7, 3, id="everything"),
]


def bound_pods(release: Release, count: int) -> list[Json]:
    def look() -> list[Json]:
        pods = [pod["spec"] for pod in release.objects("pods").values()]
        return pods if len(pods) == count and all("nodeName" in pod for pod in pods) else []

    return wait_for(f"{count} pods to be bound", look)


def gpus_of(pod: Json) -> int:
    limits = [container["resources"]["limits"] for container in pod["containers"]]
    return sum(int(limit.get("nvidia.com/gpu", 0)) for limit in limits)


def check_settings(release: Release, pod: Json, file: Path) -> None:
    """The binary checks its config file and its flags, and only then misses its secret."""
    command = pod["containers"][0]["command"]
    if "hearth" in command:
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        config = release.objects("configmaps")[volumes["config"]["configMap"]["name"]]
        file.write_text(config["data"]["hearth.toml"])
        words = command[command.index("hearth") + 1 :]
        words = [expand(word, {"POD_IP": "10.0.0.1", "POD_NAME": "pod"}) for word in words]
        result = attempt(HEARTH, *words, f"--config={file}", f"--cluster-secret-file={file}.absent")
        assert f"{file}.absent" in result.stderr


@pytest.mark.parametrize(("values", "settings", "level", "pod_count", "gpu_count"), CASES)
def test_install_upgrade_roll_back_and_uninstall(
    nodes: Nodes,
    tmp_path: Path,
    values: str,
    settings: list[str],
    level: str,
    pod_count: int,
    gpu_count: int,
) -> None:
    release = Release(nodes, f"life-{values or len(settings)}", values, level)
    flags = [f"--set={setting}" for setting in settings]
    if values == "rdma-cluster":
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Ti"}}}
        body = {"metadata": {"name": "hearth-models"}, "spec": claim}
        nodes.kubernetes.create("persistentvolumeclaims", body, release.namespace)

    assert "port-forward" in release.apply(*flags)
    pods = bound_pods(release, pod_count)
    assert sum(map(gpus_of, pods)) == gpu_count
    for pod in pods:
        assert pod["nodeName"].startswith("gpu") or not gpus_of(pod)
        check_settings(release, pod, tmp_path / "hearth.toml")
    secrets, before = release.secrets(), release.objects("statefulsets")
    gateways = before["hearth-gateway"]["spec"]["replicas"]

    more = f"--set=gateway.replicas={gateways + 1},tenants[0].name=default,tenants[1].name=new"
    release.apply(*flags, more)
    bound_pods(release, pod_count + 1)
    upgraded = release.secrets()
    assert upgraded["hearth-credentials"].pop("api-key-new")
    assert upgraded == secrets
    for name, after in release.objects("statefulsets").items():
        assert after["spec"]["template"] == before[name]["spec"]["template"], "it would restart"

    release.helm("rollback", "hearth", "1")
    bound_pods(release, pod_count)
    assert release.secrets() == secrets

    release.uninstall()
    assert not release.secrets()
    kept = {f"sessions-hearth-gateway-{number}" for number in range(gateways + 1)}
    wait_for(
        "every claim but the sessions' to go",
        lambda: set(release.objects("persistentvolumeclaims")) - {"hearth-models"} == kept,
    )


def test_the_restricted_level_is_really_enforced(nodes: Nodes) -> None:
    release = Release(nodes, "enforced", "one-gpu-node")
    release.apply("--set=rdma.enabled=true")
    wait_for("a refusal", lambda: "IPC_LOCK" in str(release.objects("events")))
    assert "hearth-decode-0" not in release.objects("pods")
    release.uninstall()


def test_a_new_host_is_signed_by_the_same_ca(nodes: Nodes, tmp_path: Path) -> None:
    release = Release(nodes, "hosts", "one-gpu-node")
    release.apply()
    (tmp_path / "ca.crt").write_text(release.secret("gateway-tls", "ca.crt"))
    release.apply("--set=gateway.tls.hosts={hearth.example}")
    check = ["-CAfile", f"{tmp_path}/ca.crt", "-verify_hostname", "hearth.example"]
    run("openssl", "verify", *check, input=release.secret("gateway-tls", "tls.crt"))
    release.uninstall()


def test_what_cannot_change_is_refused_by_its_key(nodes: Nodes) -> None:
    release = Release(nodes, "fixed", "one-gpu-node")
    release.apply()
    changes = {
        "etcd.replicas": "etcd.replicas=3",
        "gateway.sessions": "gateway.sessions.size=40Gi",
        "decode.nvme": "decode.nvme.claims=1,decode.nvme.claimSize=1Ti",
    }
    for key, change in changes.items():
        result = release.try_helm("upgrade", "hearth", CHART, *release.values, f"--set={change}")
        assert result.returncode != 0 and f"- {key} " in result.stderr

    # The remedy that the refusal gives.
    orphan = {"propagationPolicy": "Orphan"}
    nodes.kubernetes.delete("statefulsets", release.namespace, "hearth-gateway", orphan)
    wait_for("it to go", lambda: "hearth-gateway" not in release.objects("statefulsets"))
    release.apply(f"--set={changes['gateway.sessions']}")
    release.uninstall()
