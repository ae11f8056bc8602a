"""A small dataset of demo meshes, embedded by a backbone with random weights."""

import pytest

import v2gcli
from tests.support import load_demo_samples, write_off

CLASSES = ("chair", "lamp", "mug")
SHAPES_PER_CLASS = 14


class SmallLibrary:
    """`directory` has SHAPES_PER_CLASS unlabelled meshes of each class, named CLASS_N.off."""

    def __init__(self, root, probe_settings):
        self.root, self.directory = root, root / "library"
        self.settings = probe_settings | {"artifacts": root / "store", "precision": "float32"}
        for name in CLASSES:
            for number in range(SHAPES_PER_CLASS):
                shape = self.get_shape(name, number)
                write_off(self.directory / f"{name}_{number}.off", shape.vertices, shape.faces)

    @staticmethod
    def get_shape(name, number):
        return load_demo_samples(name)[0][number].shape

    def run_command(self, command, *sources, **settings):
        return getattr(v2gcli, command)(*sources, **self.settings | settings)

    def import_shapes(self, source):
        return v2gcli.import_shapes(source, artifacts=self.settings["artifacts"])

    @property
    def options(self):
        return [argument for name, value in self.settings.items() for argument in (f"--{name}", value)]


@pytest.fixture(scope="session")
def library(tiny, tmp_path_factory):
    return SmallLibrary(tmp_path_factory.mktemp("library"), tiny.probe_settings)
