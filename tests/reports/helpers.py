import json
import re
import shutil

import numpy as np

from v2gcli.config.settings import StageSettings
from v2gcli.datasets.inputs import StageInputs
from v2gcli.reports.show import compose_figure
from v2gcli.stages.run import StageRun
from v2gcli.store.arrays import open_array
from v2gcli.store.artifact import Artifact
from v2gcli.store.store import Store


def compose_test_figure(*artifacts, **options):
    store = artifacts[-1].path.parent
    return compose_figure(
        StageRun(StageSettings(artifacts=store), StageInputs.from_arguments(Store(store), artifacts)), **options
    )


def filter_panels(figure_spec, kind):
    return [panel for panel in figure_spec.panels if isinstance(panel, kind)]


def get_gallery_indices(gallery):
    return [thumbnail.sample_index for thumbnail in gallery.thumbnails]


def read_stored_array(artifact, name):
    return open_array(artifact.path, name)[:]


def copy_artifacts(directory, *artifacts):
    """Copy these artifacts without their other parents, and return the last copy."""
    return [Artifact.open(shutil.copytree(artifact.path, directory / artifact.name)) for artifact in artifacts][-1]


def find_colours_in_image(image, colours):
    """Return the indices of the colours that a shaded image contains, compared by chromaticity."""
    pixels = image.reshape(-1, 1, 3).astype(float)
    differences = np.abs(pixels / pixels.sum(2, keepdims=True) - colours / colours.sum(1, keepdims=True)).max(2)
    return set(np.flatnonzero((differences < 0.01).sum(0) > 10).tolist())


def read_page_data(path):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', path.read_text())[1])
