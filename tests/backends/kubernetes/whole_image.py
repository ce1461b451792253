"""Builds docker/Dockerfile's images with no network, and trains with each: `make test-image`.

The base is a Debian with nothing but Python. The wheels and .debs come from the build context.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.backends.kubernetes import own_cluster
from tests.backends.kubernetes.own_cluster import ROOT

BASE = "only-python:1"
TESTS = {"keras": "test_example.py", "torch": "test_pytorch.py"}  # by engine
SOURCES = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"]


def run(*words, **options):
    return subprocess.run(words, check=True, **options)


def apt_mirror():
    """The one that this machine's apt uses."""
    targets = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm")
    return run(*targets, capture_output=True, text=True).stdout.split()[0]


def pack_base(work):
    """Also downloads what redis-server needs beyond that base."""
    root, debs = work / "base", work / "context" / "docker" / "debs"
    run(
        "debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", root, apt_mirror()
    )
    (debs / "partial").mkdir()
    run(
        *("apt-get", "install", "--yes", "--download-only", "--no-install-recommends"),
        *("-o", f"Dir::State::status={root}/var/lib/dpkg/status", "-o", "Debug::NoLocking=1"),
        *("-o", f"Dir::Cache::archives={debs}", "-o", "Dir::Cache::pkgcache=", "redis-server"),
    )
    run("tar", "-cf", work / "base.tar", "--exclude=*.deb", "-C", root, ".")


def gather_context(context):
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            context.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, context)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    fetch = (sys.executable, "-m", "pip", "wheel", "-q", "-w", context / "docker" / "wheels")
    for engine in TESTS:
        listing = (sys.executable, ROOT / "docker" / "requirements.py", engine)
        needs = run(*listing, capture_output=True, text=True).stdout.splitlines()
        run(*fetch, "--constraint", ROOT / "constraints.txt", *needs)
    run(*fetch, *project["build-system"]["requires"])
    run(*fetch, "async-timeout")  # redis needs it on Debian's Python, which is before 3.11.3


def docker(*words):
    own_cluster.control("exec", "docker", *words, stdout=None, check=True)


def build_and_test(engine, context):
    image = f"localhost:5000/elasticdl:{engine}"
    arguments = ("--build-arg", f"BASE={BASE}", "--build-arg", f"ENGINE={engine}")
    docker("build", *arguments, "-f", context / "docker" / "Dockerfile", "--tag", image, context)
    docker("push", image)
    test = Path(__file__).parent / "cluster" / TESTS[engine]
    return own_cluster.run_tests(test, image=image, stdout=None).returncode


def main():
    if not shutil.which("debootstrap"):
        sys.exit("This needs debootstrap. Run: apt-get install debootstrap")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        gather_context(context := work / "context")
        pack_base(work)
        with own_cluster.running():
            docker("import", "--change", "ENV PATH=/usr/sbin:/usr/bin", work / "base.tar", BASE)
            return max(build_and_test(engine, context) for engine in TESTS)


if __name__ == "__main__":
    sys.exit(main())
