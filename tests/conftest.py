import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import TinyPipeline
from v2gcli.errors import InputError
from v2gcli.rendering.pyrender_backend import render_mesh_pyrender

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def real_data():
    """The directory of public research data, which is not part of the repository."""
    if not os.environ.get("V2G_TEST_DATA"):
        pytest.skip("V2G_TEST_DATA is not set")
    return Path(os.environ["V2G_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Give each test a separate store and download cache."""
    monkeypatch.setenv("V2G_ARTIFACTS", str(tmp_path / "store"))
    monkeypatch.setenv("V2G_CACHE", str(tmp_path / "cache"))
    return tmp_path / "store"


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    """Share the cache of ONNX graphs between tests, since tracing an architecture takes seconds."""
    os.environ.setdefault("V2G_GRAPH_CACHE", str(tmp_path_factory.mktemp("graphs")))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small pipeline's artifacts, each built on first access. Treat them as read-only."""
    return TinyPipeline(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def opengl():
    """Skips the test on a machine where pyrender cannot draw."""
    try:
        render_mesh_pyrender(np.eye(3), np.array([[0, 1, 2]]), views=4, size=8)
    except InputError as error:
        pytest.skip(str(error))
