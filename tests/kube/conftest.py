"""One control plane for the whole run, in the network namespace that `run.sh` made for it."""

import os
from collections.abc import Iterator

import pytest

from .control_plane import ControlPlane
from .node import Nodes
from .programs import run, wait_for

# It takes any object: the real definition is the Prometheus operator's.
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "long: left out of the quick run")
    config.addinivalue_line("markers", "packaging: the archive and the image, on the real network")


@pytest.fixture(scope="session", autouse=True)
def own_environment() -> Iterator[None]:
    """Keeps the developer's cluster and Hearth settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("HEARTH_", "HELM_", "ETCD_")):
                patch.delenv(name)
        patch.setenv("KUBECONFIG", os.devnull)
        yield


@pytest.fixture(scope="session")
def nodes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nodes]:
    """Two nodes without a GPU, and three with eight each. All have RDMA."""
    is_isolated = os.getpid() == 1
    assert is_isolated, "these tests change the network, so start them with tests/kube/run.sh"
    os.environ["no_proxy"] = "*"
    run("ip", "link", "set", "lo", "up")
    kubernetes = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    kubernetes.start()
    kubernetes.create("customresourcedefinitions", SERVICE_MONITORS)
    nodes = Nodes(kubernetes, tmp_path_factory.mktemp("nodes"))
    for number in range(2):
        nodes.add(f"cpu-{number}", {"rdma/hca": "64"})
    for number in range(3):
        nodes.add(f"gpu-{number}", {"nvidia.com/gpu": "8", "rdma/hca": "64"})
    nodes.start()
    wait_for("the controllers", lambda: kubernetes.get("serviceaccounts", "default", "default"))
    yield nodes
    nodes.stop()
    kubernetes.stop()
