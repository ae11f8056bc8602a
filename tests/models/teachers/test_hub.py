"""Backbone weights, from a loopback mock of the hub."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from tests.support import BACKBONE
from v2gcli.errors import InputError
from v2gcli.models.teachers.hub import download_weights


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        self.send_response(self.server.status_code)
        self.send_header("X-Repo-Commit", self.server.revision)
        self.send_header("ETag", self.server.revision)
        self.send_header("Content-Length", str(len(self.server.revision)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.revision.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.request_count, server.status_code, server.revision = 0, 200, "a" * 40
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_cached_weights_make_no_request_unless_refreshed(server):
    expected = download_weights(BACKBONE)
    server.request_count, server.revision = 0, "b" * 40
    assert download_weights(BACKBONE) == download_weights(BACKBONE, "a" * 40) == expected
    assert server.request_count == 0
    path, revision = download_weights(BACKBONE, refresh=True)
    assert path.read_text() == revision == "b" * 40


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("timeout", [1_500_000_000, 10**20])
def test_a_huge_timeout_does_not_overflow(monkeypatch, name, timeout):
    monkeypatch.setattr(constants, name, timeout)
    assert download_weights(BACKBONE)[0].read_text() == "a" * 40


@pytest.mark.parametrize(
    ("status_code", "advice"), [(401, "HF_TOKEN"), (403, "terms"), (404, "another --backbone"), (503, "again later")]
)
def test_each_status_code_gets_its_own_advice(server, status_code, advice, caplog):
    server.status_code = status_code
    with pytest.raises(InputError, match=f"HTTP {status_code}.*{advice}") as raised:
        download_weights(BACKBONE)
    assert "network" not in str(raised.value)
    assert not caplog.records


def test_an_unwritable_cache_is_named(tmp_path):
    (tmp_path / "hub").write_text("a file")
    with pytest.raises(InputError, match="HF_HOME"):
        download_weights(BACKBONE)
