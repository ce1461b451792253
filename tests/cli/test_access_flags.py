"""Wrong values for the flags that size a job, watch it, or open it to remote workers."""

import socket

import pytest

import elasticdl
from elasticdl.cli.reports import log_entry
from elasticdl.rpc.join_token import read_join_token
from tests.end_to_end.counting import Counting


@pytest.fixture
def refusal(tmp_path):
    counting = Counting(tmp_path, records=8)

    def refused(**options):
        with pytest.raises(elasticdl.InputError) as caught:
            elasticdl.train(counting.model, job_dir=tmp_path / "job", **counting.flags(**options))
        assert not (tmp_path / "job" / "job.json").exists()
        return str(caught.value)

    return refused


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"num_workers": text}, "MIN:MAX") for text in ("8:1", "0:0", "1:", "a:b", "1:99999")),
        ({"listen": "7000"}, "--listen takes a host as well as a port"),
        ({"listen": "localhost:70000"}, "--listen takes HOST:PORT"),
        ({"metrics_address": "nine"}, "--metrics-address takes HOST:PORT"),
        ({"tensorboard_log_dir": __file__}, "Check --tensorboard-log-dir"),
        ({"log_format": "xml"}, "--log-format must be 'text' or 'json'"),
        ({"wait_gpu": "util<ten"}, 'cannot read "util<ten"'),
        ({"wait_gpu_timeout": 5}, "--wait-gpu-timeout needs --wait-gpu"),
    ],
)
def test_a_wrong_value_is_refused_before_anything_starts(refusal, options, words):
    assert words in refusal(**options)


@pytest.mark.parametrize("keyword", ["listen", "metrics_address"])
@pytest.mark.slow
def test_a_port_in_use_is_refused(refusal, keyword):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"Cannot listen on {address}: Address already" in refusal(**{keyword: address})


def test_a_file_that_is_no_token_is_refused_without_being_quoted(tmp_path):
    (tmp_path / "token").write_text('{"format_version": 1, "token": "very secret"}')
    with pytest.raises(elasticdl.InputError, match="not a job's token file") as caught:
        read_join_token(tmp_path / "token")
    assert "secret" not in str(caught.value)


def test_text_logs_and_what_a_user_printed_become_json_too():
    time = "2026-01-02T03:04:05.678Z"
    entry = {"time": time, "level": "INFO", "process": "ps-0", "message": "a] b"}
    assert log_entry(f"[ps-0] {time} INFO a] b") == entry
    assert log_entry('[worker-1] {"time": "soon')["message"] == '{"time": "soon'
