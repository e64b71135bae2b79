"""Upgrades of a release that is serving, with TLS and three etcd members as by default.

The engine is simulated: its next token depends on every byte of KV that it reads.
"""

import json
import ssl
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator

import pytest

from .node import Nodes
from .programs import wait_for
from .release import WAIT, Release

pytestmark = pytest.mark.long

CLUSTER = [
    "--set=engine=sim,gateway.tls.enabled=true,etcd.replicas=3,store.replicas=1,store.dram=64Mi",
    "--set=gateway.replicas=2,decode.replicas=2,decode.dram=64Mi,prefill.dram=64Mi",
]
PROMPT = "Keep this in mind. " * 40


@pytest.fixture(scope="module")
def release(nodes: Nodes) -> Iterator[Release]:
    release = Release(nodes, "upgrades", "cpu-trial")
    release.serve(*CLUSTER)
    yield release
    release.uninstall()


def complete(release: Release, key: str) -> int:
    """The status of a request to one of the Service's ready endpoints, as a proxy would send it."""
    parts = release.objects("endpointslices").values()
    [part] = [part for part in parts if part["metadata"]["generateName"] == "hearth-"]
    ready = [endpoint for endpoint in part["endpoints"] if endpoint["conditions"]["ready"]]
    trust = ssl.create_default_context(cadata=release.secret("gateway-tls", "ca.crt"))
    # The pods' own clients check the name.
    trust.check_hostname = False
    request = urllib.request.Request(
        f"https://{ready[-1]['addresses'][0]}:8080/v1/chat/completions",
        json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}).encode(),
        {"authorization": f"Bearer {key}", "content-type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, context=trust, timeout=60) as response:
            return int(response.status)
    except urllib.error.HTTPError as error:
        return error.code


def test_helm_test_passes_over_tls(release: Release) -> None:
    release.helm("test", "hearth")


def test_a_tenant_comes_and_goes_with_no_restart(release: Release) -> None:
    started = len(release.nodes.of(release.namespace))
    quotas = "tenants[1].poolBytes=1Gi,tenants[1].pinBytes=0,tenants[1].requestsPerMinute=1000000"
    release.serve(*CLUSTER, f"--set=tenants[0].name=default,tenants[1].name=team.b,{quotas}")
    key = release.secret("credentials", "api-key-team.b")
    wait_for("the key to work", lambda: complete(release, key) == 200)
    release.helm("rollback", "hearth", *WAIT)
    wait_for("the key to be refused", lambda: complete(release, key) == 401)
    assert len(release.nodes.of(release.namespace)) == started


def test_replacing_every_member_drops_no_request_and_keeps_the_cache(release: Release) -> None:
    [before] = release.chat("kept", PROMPT)
    key = release.secret("credentials", "api-key-default")
    old = [release.pod(name) for name in ("gateway-0", "decode-0", "prefill-0", "store-0")]
    done = threading.Event()
    outcomes: list[object] = []

    def keep_calling() -> None:
        while not done.wait(0.1):
            try:
                outcomes.append(complete(release, key))
            except (OSError, IndexError) as error:
                outcomes.append(repr(error))

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        release.serve(*CLUSTER, "--set=telemetry.logFormat=text")
    finally:
        done.set()
        caller.join()
    assert not any(pod.is_alive() for pod in old)
    assert set(outcomes) == {200}
    [after] = release.chat("kept", "And now?")
    assert after["cached_tokens"] > before["prompt_tokens"] - 32


def test_removing_a_gateway_moves_its_sessions(release: Release) -> None:
    release.serve(*CLUSTER)
    [before] = release.chat("moved", PROMPT, pod="gateway-1")
    release.serve(*CLUSTER, "--set=gateway.replicas=1")
    wait_for("the gateway to go", lambda: "hearth-gateway-1" not in release.objects("pods"))
    [after] = release.chat("moved", "And now?")
    assert after["prompt_tokens"] > before["prompt_tokens"]
