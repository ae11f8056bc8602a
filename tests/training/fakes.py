"""Fakes of stored samples and models."""

from types import SimpleNamespace

import numpy as np

from v2gcli.store.model_config import StudentModelConfig
from v2gcli.training.data import Subset, TrainingSet
from v2gcli.training.model_wrapper import StudentWrapper


class FakeRecordReader:
    """Coordinates encode the point and sample indices. A point is visible if the view's embedding divides its index."""

    def __init__(self, count, label, points=1024):
        self.table, self.points = SimpleNamespace(labels=np.full(count, label)), points

    def __getitem__(self, sample_indices):
        points = np.zeros((len(sample_indices), self.points, 3), np.float32)
        points[:, :, 0], points[:, :, 1] = np.arange(self.points), sample_indices[:, None]
        divisors = np.array([[2], [3], [5]])
        return {
            "points": points,
            "parts": points[:, :, 0].astype(np.int64),
            "visible": np.tile(np.arange(self.points) % divisors == 0, (len(sample_indices), 1, 1)),
            "view_descriptors": np.broadcast_to(divisors, (len(sample_indices), 3, 1)).astype(np.float32),
            "radii": np.ones(len(sample_indices), np.float32),
            "labels": self.table.labels[sample_indices],
        }

    def read_columns(self, sample_indices, *names):
        return self[sample_indices]


def make_fake_training_set(labelled, unlabelled=0, points=1024):
    labelled_subset, unlabelled_subset = (
        Subset(FakeRecordReader(count, label, points), np.arange(count))
        for count, label in ((labelled, 1), (unlabelled, -1))
    )
    return TrainingSet(labelled_subset, [unlabelled_subset] if unlabelled else [])


def make_student_wrapper(student="lean", classes="ab"):
    sampling = {"points": 1024, "up": "z", "sampler": "builtin"}
    architecture = {"student": student, "arguments": {}, "segmentation": False}
    return StudentWrapper.from_config(
        StudentModelConfig(task="cls", classes=list(classes), parts=[], **architecture, **sampling), 0
    )
