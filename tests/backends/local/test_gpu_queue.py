"""When a synchronous job's worker waits for a GPU, in a process that sees one stand-in."""

import os
import subprocess
import sys

import pytest

from elasticdl.process.gpus import EXIT_NO_USABLE_GPU
from tests.process.fake_gpus import IDLE, FakeGpus

# Prints what each started worker is told, before and after the check gives its exit code.
TWO_WORKERS = """
import sys, types
from elasticdl.backends.local import gpu_queue
from elasticdl.job.instances import Role

given = []
def start(role, number, environment):
    given.append(environment["ELASTICDL_GIVEN_GPU"])
    return types.SimpleNamespace(code=None)

gpu_queue.CHECK_COMMAND = ("sh", "-c", "exit $(cat $0)", sys.argv[2])
table = types.SimpleNamespace(start=start, instances=list)
queue = gpu_queue.GpuQueue(table, None, None, is_synchronous=True)
for number in range(2):
    queue.start(Role.WORKER, number)
print(given)
with open(sys.argv[2], "w") as pipe:
    pipe.write(sys.argv[1])
queue._check.wait()
queue.instances()
print(given)
"""


@pytest.mark.parametrize(
    ("code", "given"), [(0, ["GPU 0"]), (1, ["GPU 0"]), (EXIT_NO_USABLE_GPU, ["GPU 0", ""])]
)
@pytest.mark.slow
def test_the_second_worker_starts_only_once_the_gpu_is_known_to_be_useless(tmp_path, code, given):
    os.mkfifo(checking := tmp_path / "checking")
    environment = os.environ | FakeGpus(tmp_path, IDLE).environment
    words = [sys.executable, "-c", TWO_WORKERS, str(code), checking]
    printed = subprocess.check_output(words, env=environment, text=True, timeout=60)
    assert printed.splitlines() == ["['GPU 0']", str(given)]
