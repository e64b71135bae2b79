"""The release archive and the CPU image each serve a session, away from the checkout."""

import json
import os
import re
import select
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from .programs import CHART, HEARTH, MODEL, PATIENCE_S, ROOT, run
from .sandbox import HUB

pytestmark = pytest.mark.packaging

UP = f"up --model {MODEL} --http 127.0.0.1:0 --grpc 127.0.0.1:0 --dram 256MiB --nvme 256MiB"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "hearth"


def serve_a_session(hearth: list[str], folder: Path, environment: dict[str, str]) -> None:
    server = subprocess.Popen(
        [*hearth, *UP.split()], stdout=subprocess.PIPE, text=True, cwd=folder, env=environment
    )
    try:
        assert server.stdout and select.select([server.stdout], [], [], PATIENCE_S)[0]
        address = re.search(r"grpc=(\S+)", server.stdout.readline())
        assert address, "hearth did not start"
        chat = [*hearth, "chat", f"--endpoint={address[1]}", "--max-tokens=12", "--json"]
        messages = "What is the capital of France?\nAnd of Italy?\n"
        output = run(*chat, input=messages, cwd=folder, env=environment)
    finally:
        server.terminate()
        server.wait(PATIENCE_S)
    first, second = map(json.loads, output.splitlines())
    assert "Paris" in first["text"]
    assert second["cached_tokens"] >= first["prompt_tokens"]


def test_the_archive_serves_and_the_packaged_chart_renders(tmp_path: Path) -> None:
    run(ROOT / "deploy/dist.sh", HEARTH, tmp_path)
    run("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path)
    [archive], [chart] = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.tgz")
    run("tar", "-xf", archive, cwd=tmp_path)
    [binary] = tmp_path.glob("hearth-*/hearth")
    serve_a_session([str(binary)], tmp_path, {"HOME": str(tmp_path), "HF_HUB_CACHE": str(HUB)})

    run("helm", "lint", "--strict", chart)
    workers = ["helm", "template", "hearth", "--show-only=templates/workers.yaml"]
    assert run(*workers, chart) == run(*workers, CHART)


def debian() -> Path:
    """The files of a minimal Debian, which are made once."""
    folder = CACHE / "debian-bookworm"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        run("debootstrap", "--variant=minbase", "bookworm", partial, timeout=1200)
        partial.rename(folder)
    return folder


@pytest.fixture(scope="module")
def container(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Of the CPU image, on a base that debootstrap makes, so that no registry is needed."""
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    folder = tmp_path_factory.mktemp("image")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/a"\nrunroot = "{folder}/b"\n'
    (folder / "storage.conf").write_text(storage)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        patch.setenv("BUILDER", "buildah")
        patch.setenv("BASE", "localhost/base")
        base = run("buildah", "from", "scratch").strip()
        run("buildah", "add", base, debian(), "/")
        run("buildah", "commit", "--rm", base, "localhost/base")
        run(ROOT / "deploy/images/build.sh", "cpu", HEARTH, timeout=1200)

        # Under the name that the chart asks for.
        rendered = run("helm", "template", CHART, "--show-only=templates/scheduler.yaml")
        [image] = re.findall(r'image: "(.*)"', rendered)
        yield run("buildah", "from", "--pull-never", image).strip()
        run("buildah", "rm", "--all")
        run("buildah", "rmi", "--all")


def test_the_image_serves_as_its_own_user(container: str, tmp_path: Path) -> None:
    assert run("buildah", "run", container, "id", "-u").strip() == "10001"
    inside = ["buildah", "run", f"--volume={HUB}:/models/huggingface/hub:ro", container]
    serve_a_session([*inside, "hearth"], tmp_path, dict(os.environ))


def test_an_rdma_worker_may_lock_memory_without_being_root(container: str) -> None:
    flags = ["--show-only=templates/workers.yaml", "--set=rdma.enabled=true"]
    command = re.search(
        r"command:\n(.*?)- hearth\n", run("helm", "template", CHART, *flags), re.DOTALL
    )
    assert command
    launcher = re.findall(r"^ +- (.*)", command[1], re.MULTILINE)
    # What a container runtime does for the pod's security context.
    runtime = "buildah run --user=0 --cap-add=CAP_IPC_LOCK {} setpriv --reuid=10001 --regid=10001"
    runtime += " --clear-groups --no-new-privs --inh-caps=-all --bounding-set=-all,+ipc_lock"
    effective = ["sed", "-n", r"s/^CapEff:\s//p", "/proc/self/status"]
    ipc_lock = 1 << 14
    assert int(run(*runtime.format(container).split(), *effective), 16) == 0
    assert int(run(*runtime.format(container).split(), *launcher, *effective), 16) == ipc_lock
