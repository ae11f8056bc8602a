"""The decisions of the pose search, with a classifier whose outputs are known functions of the pose."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.models.ood_detection import OodDetector
from v2gcli.models.prediction import Calibration, ClassifierOutput, PoseDiscriminator, predict_with_pose_search

IDENTITY = np.eye(3, dtype=np.float32)
# A marker of the up direction, and the corners of a box.
UPRIGHT = np.float32([[0, 0, 0.1], *(np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * [0.3, 0.6, 1.2]])
Y_UP, X_UP = rotate_from_z_up(UPRIGHT, "y"), rotate_from_z_up(UPRIGHT, "x")
OBLIQUE = Rotation.from_euler("xyz", [115, 25, 40], degrees=True).apply(UPRIGHT).astype(np.float32)
# The uprightness is about 1 where the marker points up, and about -1 where it points along another axis.
DISCRIMINATOR = PoseDiscriminator(
    centre=np.zeros(3),
    basis=IDENTITY,
    known=np.concatenate([-IDENTITY, IDENTITY]),
    coefficients=np.float32([-1, -1, -1, -1, -1, 1]),
    mean_margin=np.float32([2]),
    limits=np.float32([0, 1.7]),
)
DETECTOR = OodDetector(np.zeros(3), IDENTITY, IDENTITY[2:], np.float32([0.01, 0.1]))
CALIBRATION = Calibration(DETECTOR, DISCRIMINATOR)


class MarkerClassifier:
    """Predicts class 0 for an upright marker, with a logit margin of 2, and else class 1, with `rotated_margin`."""

    def __init__(self, rotated_margin=1.0):
        self.rotated_margin, self.pose_count = rotated_margin, 0

    def classify_points(self, points, radii):
        self.pose_count += len(points)
        up = points[:, 0] / np.linalg.norm(points[:, 0], axis=1, keepdims=True)
        return ClassifierOutput(np.where(up[:, 2:] > 0.95, [4.0, 0], [0, 2 * self.rotated_margin]), up, up.copy())

    def classify_rotated_points(self, points, radii, rotations):
        return self.classify_points(points[0] @ rotations, radii)


def predict(clouds, calibration=CALIBRATION, network=None, search_mask=True):
    search_mask = np.broadcast_to(search_mask, len(clouds))
    return predict_with_pose_search(
        network or MarkerClassifier(), calibration, np.stack(clouds), np.ones(len(clouds)), search_mask
    )


@pytest.mark.parametrize("calibration", [CALIBRATION, Calibration(DETECTOR)], ids=["discriminator", "knn"])
@pytest.mark.parametrize(("cloud", "pose_count"), [(UPRIGHT, 1), (Y_UP, 3), (X_UP, 27), (OBLIQUE, 27)])
def test_search_stops_at_the_first_set_with_an_upright_pose(calibration, cloud, pose_count):
    network = MarkerClassifier()
    output = predict([cloud], calibration, network)
    assert (output.logits.tolist(), output.is_rotated[0]) == ([[4, 0]], cloud is not UPRIGHT)
    assert output.ood_scores[0] < 0.1
    assert network.pose_count == pose_count


def test_masked_clouds_are_not_rotated_and_do_not_affect_the_others():
    output = predict([Y_UP, UPRIGHT, Y_UP], search_mask=[False, True, True])
    assert output.is_rotated.tolist() == [False, False, True]
    assert output.logits.argmax(1).tolist() == [1, 0, 0]
    assert output.ood_scores[0] == pytest.approx(10)


def test_a_more_confident_input_pose_is_kept():
    assert not predict([Y_UP], network=MarkerClassifier(rotated_margin=3)).is_rotated[0]


@pytest.mark.parametrize(("min_gain", "expected"), [(2.9, True), (3.1, False)])
def test_the_gain_must_exceed_the_calibrated_threshold(min_gain, expected):
    discriminator = replace(DISCRIMINATOR, limits=np.float32([0, min_gain]))
    assert predict([Y_UP], Calibration(DETECTOR, discriminator)).is_rotated[0] == expected


def test_without_a_discriminator_an_accepted_shape_is_not_searched():
    network, detector = MarkerClassifier(), replace(DETECTOR, limits=np.float32([0.01, 1.5]))
    assert not predict([Y_UP], Calibration(detector), network).is_rotated[0]
    assert network.pose_count == 1


def test_a_saved_calibration_gives_the_same_scores(tmp_path):
    assert Calibration.from_directory(tmp_path) == Calibration()
    CALIBRATION.save_to_directory(tmp_path)
    loaded, output = Calibration.from_directory(tmp_path), MarkerClassifier().classify_points(OBLIQUE[None], None)
    np.testing.assert_allclose(loaded.pose_discriminator.score_poses(output), DISCRIMINATOR.score_poses(output), 1e-5)
    assert loaded.pose_discriminator.thresholds == DISCRIMINATOR.thresholds
