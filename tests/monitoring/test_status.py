"""`llmserve status`."""

import json
import socket
import sys

import pytest
from starlette.responses import Response

from llmserve.cli.main import main
from llmserve.instance.messages import Output
from llmserve.router.errors import Unavailable
from tests.monitoring.proxied import KEY, PREFIX
from tests.monitoring.routers import NAME, large_router, report, submit


@pytest.fixture
def status(monkeypatch, capsys):
    """Runs the command, and gives what it printed and the message that it failed with."""
    monkeypatch.setenv("LLMSERVE_API_KEY", KEY)
    monkeypatch.setenv("COLUMNS", "50")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["llmserve", "status", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return capsys.readouterr().out, ending.value.code

    return run


def test_measured_figures_stand_beside_predicted_ones(site, status):
    (stream,) = submit(site.router, age_s=500)
    report(site.router, 0, Output(stream.request.id, [1]), new_requests=1, running=1, kv_usage=0.5)
    site.router.detach(site.router.instances[1], "died")
    site.router.instances[1].facts["error"] = "no [/memory]\x1b[2J"
    printed, failure = status(f"{site.url}/v1")
    assert not failure
    assert "\x1b" not in printed
    words = " ".join(printed.split())
    for part in (
        "org/<img src=x> [bold]",
        "1 of 2 instances ready",
        "0 ready 0 1+0 50% 500 s 500 s - 10.0 1 restarting",
        "predicted 100 ms 200 ms 10 ms 400.0 target 2 s 100 ms",
        "10 tokens in (0 cached), 1 out; 1 restart.",
        "a 429 if their predicted TTFT is over",
        "Front end 1: restarting on CPUs 3",
        "Instance 1: no [/memory]",
    ):
        assert part in words


def test_every_instance_of_a_large_machine_is_listed(site, status):
    site.router = large_router()
    assert "61 ready 252-255" in " ".join(status(site.url)[0].split())


def test_a_server_that_cannot_serve_is_shown_and_fails(site, status):
    site.router.close()
    with pytest.raises(Unavailable):
        submit(site.router)
    printed, failure = status(site.url, "--json")
    assert json.loads(printed)["model"] == NAME
    assert "no instance is ready" in failure
    assert "1 refused while unavailable" in status(site.url)[0]


def test_the_key_comes_from_a_flag_or_a_file_before_the_environment(
    site, status, monkeypatch, tmp_path
):
    assert "refused the API key" in status(site.url, "--api-key", "wrong")[1]
    monkeypatch.setenv("LLMSERVE_API_KEY", "stale")
    (tmp_path / "keys").write_text(f"# ours\r\n{KEY}\r\n", encoding="utf-16")
    assert not status(site.url, "--api-key-file", tmp_path / "keys")[1]
    monkeypatch.delenv("LLMSERVE_API_KEY")
    assert "needs an API key" in status(site.url)[1]


@pytest.mark.parametrize("body", ["<html>", "[]", '{"instances": [{"state": 1}]}', b"\xff", ""])
def test_another_servers_answer_is_not_shown(site, status, body):
    site.stand_in = Response(body)
    printed, failure = status(site.url, "--json")
    assert not printed
    assert "does not answer as llmserve does" in failure


def test_a_wrong_address_is_explained(site, status):
    assert "HTTP 404. Check the URL" in status(site.url.removesuffix(PREFIX))[1]
    assert "is not a server's URL" in status("8000")[1]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "`llmserve up`" in status("http://{}:{}".format(*unused.getsockname()))[1]
