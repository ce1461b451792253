"""The Deployment and the Service that `serve --yaml` writes, asked from another pod."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.backends.kubernetes.harness import PATIENCE_SECS, wait_until
from tests.end_to_end.clicks import write_clicks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

MODEL = Path(__file__).parent.parent / "torch_model.py"
SERVER = "elasticdl-clicks-serve"
RECORDS = [{"user": 2**40, "item": f"item, {n}", "price": 0.5} for n in range(4)]
# Asks until /data/enough is there or a request is refused, and prints each status and reply.
CLIENT = """
import http.client, json, pathlib, sys, time
host, token, body = sys.argv[1:]
while not pathlib.Path("/data/enough").exists():
    link = http.client.HTTPConnection(host, 8501, timeout=60)
    link.request("POST", "/v1/models/clicks:predict", body, {"Authorization": "Bearer " + token})
    response = link.getresponse()
    print(json.dumps([response.status, json.load(response)]))
    if response.status != 200:
        break
    pathlib.Path("/data/answered").touch()
    time.sleep(0.1)
"""


def test_it_answers_through_its_service_and_rolls_back_with_no_failed_request(namespace, tmp_path):
    (tmp_path / "clicks").mkdir()
    namespace.upload(write_clicks(tmp_path / "clicks" / "a.parquet", 4000).parent, "clicks")
    flags = namespace.flags(
        training_data="/data/clicks",
        label_column="click",
        job_name="clicks",
        num_workers=1,
        num_epochs=1,
        minibatch_size=100,
        checkpoint_steps=20,
        embedding_store="memory",
    )
    namespace.start("clicks", "train", MODEL, **flags).finish()
    token = secrets.token_hex(32)
    namespace.kubectl("create", "secret", "generic", SERVER, f"--from-literal=token={token}")

    def deploy(job):
        file = tmp_path / f"{job}.yaml"
        namespace.elasticdl("serve", job, yaml=file)
        namespace.kubectl("apply", "-f", file)
        namespace.kubectl("rollout", "status", f"deploy/{SERVER}", f"--timeout={PATIENCE_SECS}s")

    def ask(token, check=True):
        words = (SERVER, token, json.dumps({"instances": RECORDS}))
        lines = namespace.shell("python", "-c", CLIENT, *words, stdin=b"", check=check)
        return [json.loads(line) for line in lines.splitlines()]

    def pods():
        return set(namespace.kubectl("get", "pods", "-l", "app=elasticdl-serve", "-o=name").split())

    deploy("clicks")
    [(status, _)] = wait_until(lambda: ask("wrong" * 8, check=False), "the Service to answer")
    assert status == 401
    (old,) = pods()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, token)
        try:
            wait_until(
                lambda: asking.done() or b"answered" in namespace.shell("ls", "/data", stdin=b""),
                "an answer",
            )
            deploy("clicks@20")
            wait_until(lambda: old not in pods(), "the old pod to end")
        finally:
            namespace.shell("python", "-c", "open('/data/enough', 'w')", stdin=b"")
        statuses, replies = zip(*asking.result(), strict=True)
    assert set(statuses) == {200}
    assert (replies[0]["version"], replies[-1]["version"]) == ("40", "20")

    questions, output = tmp_path / "questions.jsonl", tmp_path / "answers.csv"
    questions.write_text("".join(f"{json.dumps(record)}\n" for record in RECORDS))
    job_dir = json.loads(namespace.elasticdl("status", "clicks", json=True).stdout)["job_dir"]
    copy = namespace.download(job_dir)
    namespace.elasticdl("predict", f"{copy}@20", prediction_data=questions, output=output)
    expected = np.loadtxt(output, skiprows=1)
    np.testing.assert_allclose(replies[-1]["predictions"], expected, atol=1e-5)
    assert not np.allclose(replies[0]["predictions"], expected, atol=1e-3)
