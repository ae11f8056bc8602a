import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from v2gcli import progress
from v2gcli.datasets import downloads
from v2gcli.errors import InputError

CONTENT = bytes(range(256)) * 3000
BREAK_OFFSET = len(CONTENT) * 9 // 10


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-")) if fault != "no range" else 0
        self.server.offsets.append(offset)
        self.send_response(503 if fault == "down" else 206 if offset else 200)
        body = {"down": b"", "wrong": CONTENT[::-1]}.get(fault, CONTENT)[offset:]
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(CONTENT) - 1}/{len(CONTENT)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(CONTENT[offset:BREAK_OFFSET] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A local HTTP server that replaces every download URL."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.offsets = 0, [], []
        url = f"http://127.0.0.1:{server.server_port}/Set.zip"
        download = downloads.Download("Set.zip", url, len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setattr(downloads, "DOWNLOADS", {"modelnet10": download})
        monkeypatch.setattr(downloads.time, "sleep", lambda seconds: None)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", len(CONTENT) // 10)
        monkeypatch.setenv("V2G_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_download_shows_progress_and_happens_once(server, tmp_path, monkeypatch):
    steps = []

    class Recorder(progress.ProgressReporter):
        @contextmanager
        def open_progress_bar(self, description, total, completed):
            yield steps.append

    monkeypatch.setattr(progress, "_reporter", Recorder())
    path = downloads.fetch_dataset("modelnet10")
    assert path.read_bytes() == CONTENT
    assert path.is_relative_to(tmp_path / "cache")
    assert (sum(steps), max(steps) < len(CONTENT)) == (len(CONTENT), True)
    assert (downloads.fetch_dataset("modelnet10"), server.requests) == (path, 1)


def test_failed_requests_are_retried(server):
    server.faults = ["down", "cut", "wrong"]
    assert downloads.fetch_dataset("modelnet10").read_bytes() == CONTENT
    assert server.requests == 4


@pytest.mark.parametrize(("fault", "cause"), [("down", "503"), ("wrong", "wrong checksum")])
def test_failed_download_leaves_nothing(server, tmp_path, fault, cause):
    server.faults = [fault] * 4
    with pytest.raises(InputError, match=f"could not be downloaded.*{cause}.*pass its path.*fetch modelnet10 --from"):
        downloads.fetch_dataset("modelnet10")
    assert not [
        file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size and file.suffix != ".lock"
    ]


def test_broken_connection_resumes_at_its_offset(server, caplog):
    server.faults = ["cut"]
    assert downloads.fetch_dataset("modelnet10").read_bytes() == CONTENT
    assert server.offsets == [0, BREAK_OFFSET]
    assert "resume" not in caplog.text


@pytest.mark.parametrize(("fault", "expected_offset"), [(None, BREAK_OFFSET), ("no range", 0)])
def test_next_run_resumes_a_failed_download(server, fault, expected_offset):
    server.faults = ["cut"] * 50
    with pytest.raises(InputError, match="again to resume"):
        downloads.fetch_dataset("modelnet10")
    server.faults, server.offsets = [fault], []
    assert downloads.fetch_dataset("modelnet10").read_bytes() == CONTENT
    assert server.offsets == [expected_offset]


def test_truncated_cache_file_is_replaced():
    downloads.fetch_dataset("modelnet10").write_bytes(CONTENT[:9])
    assert downloads.fetch_dataset("modelnet10").read_bytes() == CONTENT


def test_archive_added_to_the_cache_is_not_downloaded(server, tmp_path):
    archive_path = tmp_path / "mine.zip"
    archive_path.write_bytes(CONTENT)
    assert downloads.add_archive_to_cache("modelnet10", archive_path) == downloads.fetch_dataset("modelnet10")
    assert (downloads.fetch_dataset("modelnet10").read_bytes(), archive_path.read_bytes(), server.requests) == (
        CONTENT,
        CONTENT,
        0,
    )


@pytest.mark.parametrize(
    ("content", "message"), [(b"x", "has 1 bytes"), (CONTENT[::-1], "checksum")], ids=["size", "sum"]
)
def test_archive_with_wrong_size_or_checksum_is_rejected(tmp_path, content, message):
    (tmp_path / "mine.zip").write_bytes(content)
    with pytest.raises(InputError, match=message):
        downloads.add_archive_to_cache("modelnet10", tmp_path / "mine.zip")
    assert not list(tmp_path.rglob("Set.zip")) + list(tmp_path.rglob("*.part"))


def test_unusable_cache_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(InputError, match="V2G_CACHE"):
        downloads.fetch_dataset("modelnet10")


@pytest.mark.parametrize("name", ["shapenet", "shapenetpart", "scanobjectnn", "scannet10"])
def test_gated_dataset_error_gives_its_url(name):
    assert name in downloads.DATASET_NAMES
    with pytest.raises(InputError, match=r"https://.*path"):
        downloads.fetch_dataset(name)
