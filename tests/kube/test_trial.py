"""The CPU trial, run from its pod specs as the API server holds them, with a real model."""

import json
import re
import urllib.request
from collections.abc import Iterator

import pytest

from .node import Nodes
from .programs import CHART, PATIENCE_S, ROOT, Json, attempt
from .release import Release

MONITORING = ROOT / "deploy/monitoring"
PROMPT = "A hearth is the floor of a fireplace, of brick or stone. " * 6 + "What is it made of?"
METRIC = re.compile(r"\bhearth_[a-z_]+")


@pytest.fixture(scope="module")
def trial(nodes: Nodes) -> Iterator[Release]:
    release = Release(nodes, "trial", "cpu-trial")
    # On a prompt this short, the scheduler would otherwise leave the prefill worker out.
    release.serve("--set=scheduler.disaggregate=always")
    yield release
    # Without waiting for its pods, which the run's end stops.
    release.helm("uninstall", "hearth")


@pytest.fixture(scope="module")
def turns(trial: Release) -> list[Json]:
    return trial.chat("first", PROMPT, "And where is it?")


def break_the_cache(trial: Release) -> None:
    """Loses over 2,000 tokens by an edit. Until then the metrics of breaks have no series."""
    url = f"http://{trial.pod('gateway-0').sandbox.address}:8080/v1/chat/completions"
    key = trial.secret("credentials", "api-key-default")
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    headers["x-session-id"] = "edited"

    def complete(*messages: Json) -> Json:
        body = json.dumps({"messages": messages, "max_tokens": 4, "temperature": 0}).encode()
        request = urllib.request.Request(url, body, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as response:
            return dict(json.load(response)["choices"][0]["message"])

    reply = complete({"role": "user", "content": "Count these:" + " three" * 2100})
    complete({"role": "user", "content": "Cleared."}, reply, {"role": "user", "content": "Go on."})


@pytest.fixture(scope="module")
def pages(trial: Release, turns: list[Json]) -> dict[str, str]:
    """The metrics at each address that a ServiceMonitor would find."""
    break_the_cache(trial)
    found = {}
    for part in trial.objects("endpointslices").values():
        for port in (port["port"] for port in part["ports"] if port["name"] == "metrics"):
            for endpoint in part["endpoints"]:
                url = f"http://{endpoint['addresses'][0]}:{port}/metrics"
                with urllib.request.urlopen(url, timeout=60) as response:
                    found[endpoint["targetRef"]["name"]] = response.read().decode()
    return found


def test_it_serves_a_session(turns: list[Json], pages: dict[str, str]) -> None:
    first, second = turns
    assert first["text"] and first["cached_tokens"] == 0
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert re.search(
        r"^hearth_hand_off_seconds_count [1-9]", pages["hearth-decode-0"], re.MULTILINE
    )


def test_helm_test_passes(trial: Release) -> None:
    assert "Succeeded" in trial.helm("test", "hearth")


def test_the_commands_in_the_notes_work(trial: Release) -> None:
    trial.hearth("status")
    trial.hearth("doctor", pod="decode-0")
    tiers = json.loads(trial.hearth("pool", "--json", "--wait=60s"))["tiers"]
    capacity = {tier["tier"]: tier["capacity_bytes"] for tier in tiers}
    assert capacity["dram"] == pytest.approx(1 << 30, rel=0.01)
    assert capacity["nvme"] == pytest.approx(2 << 30, rel=0.01)


def test_a_worker_can_neither_write_its_root_nor_read_a_key(trial: Release) -> None:
    worker = trial.pod("decode-0")
    assert "Read-only" in worker.execute("touch", "/etc/hearth/new").stderr
    files = worker.execute("find", "/etc/hearth", "-type", "f", "-printf", "%f ").stdout.split()
    assert sorted(files) == ["ca.crt", "hearth.toml", "secret", "tls.crt", "tls.key"]


def test_promtool_passes_the_metrics_of_every_role(pages: dict[str, str]) -> None:
    assert len(pages) == 4
    for pod, page in pages.items():
        result = attempt("promtool", "check", "metrics", input=page)
        assert result.returncode == 0, f"{pod}: {result.stdout}{result.stderr}"


def test_every_metric_that_is_named_exists(pages: dict[str, str]) -> None:
    served = set(METRIC.findall("\n".join(pages.values())))
    for user in [*MONITORING.iterdir(), CHART / "templates/autoscalers.yaml"]:
        named = set(METRIC.findall(user.read_text()))
        assert named and named <= served, f"{user} names {named - served}"


def test_every_metric_is_in_the_manual(pages: dict[str, str]) -> None:
    families = set(re.findall(r"^# TYPE (\w+)", "\n".join(pages.values()), re.MULTILINE))
    assert not families - set(METRIC.findall((ROOT / "docs/monitoring.md").read_text()))
