import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import timm
from huggingface_hub import constants
from safetensors.torch import save

import v2gcli
from tests.datasets.test_downloads import (
    CONTENT,
    server,  # noqa: F401 - a local server stands for modelnet10's address
)
from tests.inference.commands import run_command
from tests.support import BACKBONE, parse_json_lines, run_cli
from v2gcli.config.recipes import MOBILENET_BACKBONE, PROBE_BACKBONE
from v2gcli.datasets import downloads
from v2gcli.models.teachers import hub
from v2gcli.store.store import Store

REVISION = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path.endswith("/model.safetensors") else 404)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(self.server.weights).hexdigest())
        self.send_header("Content-Length", str(len(self.server.weights)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.weights)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def weight_requests(monkeypatch, request):
    """The (backbone, revision) pairs that the command requests in this process."""
    weight_requests = []

    def download(backbone, revision=None, refresh=False):
        assert refresh == (revision is None)
        weight_requests.append((backbone, revision))
        return Path("weights"), revision or REVISION

    if "tiny" not in request.fixturenames:
        monkeypatch.setattr(hub, "download_weights", download)
    return weight_requests


def test_a_data_set_is_fetched_once(capfd, request, weight_requests):
    (line,) = run_command(capfd, "fetch", "modelnet10", "demo").lines
    assert Path(line["path"]) == downloads.fetch_dataset("modelnet10")
    assert (request.getfixturevalue("server").requests, weight_requests) == (1, [])


def test_local_archive_is_added_to_the_cache(capfd, request, tmp_path):
    (tmp_path / "mine.zip").write_bytes(CONTENT)
    run_command(capfd, "fetch", "modelnet10", "--from", tmp_path / "mine.zip")
    assert (downloads.fetch_dataset("modelnet10").read_bytes(), request.getfixturevalue("server").requests) == (
        CONTENT,
        0,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["modelnet10", "modelnet4"], "No data set is called"),
        (["shapenet"], "terms"),
        (["--from", "x"], "one data set"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_download(capfd, request, weight_requests, arguments, message):
    assert message in run_command(capfd, "fetch", *arguments, expect_success=False).stderr
    assert (request.getfixturevalue("server").requests, weight_requests) == (0, [])


def test_the_default_is_the_default_teachers_at_the_stores_revision_too(capfd, weight_requests):
    Store().set_memo("weights", MOBILENET_BACKBONE, "b" * 40)
    run_command(capfd, "fetch")
    assert weight_requests == [(PROBE_BACKBONE, None), (MOBILENET_BACKBONE, None), (MOBILENET_BACKBONE, "b" * 40)]


@pytest.mark.slow
def test_fetched_weights_serve_a_node_with_no_network(tiny, tmp_path, monkeypatch):
    cache = tmp_path / "hf" / "hub"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub_server:
        hub_server.weights = save(timm.create_model(BACKBONE).state_dict())
        threading.Thread(target=hub_server.serve_forever, args=(0.01,), daemon=True).start()
        hub_variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}", "HF_HOME": str(cache.parent)}
        other_variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        (line,) = parse_json_lines(run_cli("fetch", "--backbone", BACKBONE, env=other_variables | hub_variables))
        hub_server.shutdown()
    assert Path(line["path"]).read_bytes() == hub_server.weights
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    teacher = v2gcli.train_teacher(tiny.views, backbone=BACKBONE, frozen=True)
    assert REVISION in teacher.settings.values()
