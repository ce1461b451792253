"""Starts the test cluster, and runs each file of cluster/ next to it."""

import os
from pathlib import Path

import pytest

from tests.backends.kubernetes import own_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        "ELASTICDL_TEST_KUBECONFIG" in os.environ, reason="they run on the cluster that is named"
    ),
]

FOLDER = Path(__file__).parent / "cluster"
FILES = sorted(set(FOLDER.glob("test_*.py")) - {FOLDER / "test_example.py"})  # make test-image
IN_SOAK = ("dependencies", "flights", "following", "refusals", "serving", "sharing")
MARKS = {f"test_{name}": pytest.mark.soak for name in IN_SOAK}
CASES = [pytest.param(file, id=file.stem, marks=MARKS.get(file.stem, ())) for file in FILES]


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with own_cluster.with_all_nodes():
        yield


@pytest.mark.parametrize("file", CASES)
def test_passes(file):
    done = own_cluster.run_tests(file, "--tb=short")
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)
