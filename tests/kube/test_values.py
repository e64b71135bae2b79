"""What the chart accepts and refuses, with no cluster."""

import re
from pathlib import Path

import pytest

from .programs import CHART, attempt, run

VALUE_FILES = sorted((CHART / "values").iterdir())

# Each is refused with the first words, which name the key.
MISTAKES = [
    ("gatway", "gatway.replicas=1"),
    ("replcas", "gateway.replcas=1"),
    ("clams", "decode.nvme.clams=1"),
    ("quota", "tenants[0].name=a,tenants[0].quota=1"),
    ("gpus", "store.gpus=1"),
    ("gateway.replicas", "gateway.replicas=-1"),
    ("decode.dram", "decode.dram=lots"),
    ("decode.dram", "decode.dram=96"),
    ("decode.dram", "decode.dram=500m"),
    ("decode.dram", "decode.dram=1Mi"),
    ("prefill.nvme.size", "prefill.nvme.size=-1Gi"),
    ("prefill.nvme.size", "prefill.nvme.size=100"),
    ("scheduler.ttftTarget", "scheduler.ttftTarget=soon"),
    ("engine", "engine=vlm"),
    ("etcd.replicas", "etcd.replicas=2"),
    ("etcd.endpoints", "etcd.endpoints={etcd}"),
    ("etcd.tlsSecret", "etcd.endpoints={https://etcd:2379}"),
    ("tenants.0.name", "tenants[0].name=a b"),
    ("tenants[1].name", "tenants[0].name=a,tenants[1].name=a"),
    ("pinBytes", "tenants[0].name=a,tenants[0].poolBytes=1GB,tenants[0].pinBytes=1Gi"),
    ("decode.replicas", "decode.replicas=0"),
    ("decode.hbm", "decode.hbm=96Gi"),
    ("decode.hbm", "decode.hbm=1Gi,gpu.enabled=false"),
    ("prefill.hbm", "prefill.hbm=1Gi,engine=vllm"),
    ("prefill.gpus", "prefill.gpus=2"),
    ("gpu.enabled", "engine=sim"),
    ("scheduler.disaggregate", "scheduler.disaggregate=always,prefill.replicas=0"),
    (
        "decode.nvme.claimSize",
        "decode.nvme.size=2Ti,decode.nvme.claims=2,decode.nvme.claimSize=1Ti",
    ),
    ("decode.nvme.claims", "decode.nvme.storageClass=local"),
    ("minReplicas", "decode.autoscaling.enabled=true,decode.autoscaling.minReplicas=9"),
    ("model.cacheClaim", "model.name=/models/mine"),
    ("rdma.enabled", "rdma.devices={mlx5_0}"),
    ("ingress.host", "ingress.enabled=true"),
    ("gateway.tls.hosts", "gateway.tls.existingSecret=mine"),
]
# Making certificates takes most of a rendering's time.
OWN_CERTIFICATES = "--set=clusterTls.existingSecret=mine,gateway.tls.enabled=false"


def render(template: str, *flags: str) -> str:
    only = f"--show-only=templates/{template}"
    return run("helm", "template", "hearth", CHART, only, OWN_CERTIFICATES, *flags)


@pytest.mark.long
@pytest.mark.parametrize(
    "values", [CHART / "values.yaml", *VALUE_FILES], ids=lambda path: path.stem
)
def test_lint_passes(values: Path) -> None:
    run("helm", "lint", "--strict", CHART, "--values", values)


@pytest.mark.parametrize(("key", "setting"), MISTAKES)
def test_a_mistake_is_refused_by_its_key(key: str, setting: str) -> None:
    result = attempt("helm", "template", CHART, "--set", setting)
    assert result.returncode != 0
    # The schema writes a key's path with slashes.
    assert key in result.stderr.replace("/", ".")


@pytest.mark.parametrize(
    ("sizes", "limit"),
    [
        ("decode.dram=100Gi", "108Gi"),
        ("decode.dram=1.5GiB,decode.overhead=512Mi", "2Gi"),
        ("decode.dram=1GB,decode.overhead=48576kB", "1000Mi"),
        ("decode.dram=1Ti,decode.nvme.size=2Ti", "1034Gi"),
    ],
)
def test_the_memory_limit_follows_from_the_pool(sizes: str, limit: str) -> None:
    workers = render("workers.yaml", f"--set=prefill.replicas=0,{sizes}")
    assert re.findall(r" memory: (\S+)", workers) == [limit, limit]


def test_one_value_gives_the_gpus_to_vllm() -> None:
    workers = render("workers.yaml", "--set=prefill.replicas=0,engine=vllm,decode.gpus=4")
    worker, vllm = workers.split("- name: vllm\n")
    assert "nvidia.com/gpu: " not in worker and "-cuda" not in worker
    assert "nvidia.com/gpu: 4" in vllm and "--tensor-parallel-size=4" in vllm


def test_values_saved_on_windows_render_the_same(tmp_path: Path) -> None:
    text = (
        CHART / "values/cpu-trial.yaml"
    ).read_text() + "extraConfig: |\n  [prices]\n  read = 1\n"
    (tmp_path / "clean.yaml").write_text(text)
    (tmp_path / "windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    clean, windows = (render("config.yaml", f"--values={path}") for path in tmp_path.iterdir())
    assert clean == windows and "read = 1" in clean


def test_long_release_names_stay_valid_and_apart() -> None:
    names = []
    for release in ("a" * 53, "a" * 52 + "b"):
        flags = ["--show-only=templates/services.yaml", OWN_CERTIFICATES]
        names += re.findall(
            r"^  name: (.*)", run("helm", "template", release, CHART, *flags), re.MULTILINE
        )
    assert len(set(names)) == len(names) > 0
    assert max(map(len, names)) <= 52
