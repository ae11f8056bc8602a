"""Reference students in the conventional style: channels first, 1x1 convolutions and materialised edges.

They import nothing from v2gcli, and have the students' state_dict keys, so that weights can be copied. Each maps
(batch, points, 3) to a `ReferenceOutput`, whose embedding is (batch, channels, anchors).
"""

from tests.models.students.reference.curvenet import ReferenceCurveNet
from tests.models.students.reference.dgcnn import ReferenceDGCNN
from tests.models.students.reference.foldingnet import ReferenceFoldingNet
from tests.models.students.reference.lean import ReferenceLean
from tests.models.students.reference.pointnet import ReferencePointNet
from tests.models.students.reference.pointnet2 import ReferencePointNet2


def build_reference_student(student, arguments, *, segmentation=False):
    if student == "dgcnn":
        return ReferenceDGCNN(segmentation, **arguments)
    classes = {"pointnet": ReferencePointNet, "pointnet2": ReferencePointNet2, "curvenet": ReferenceCurveNet}
    return {**classes, "foldingnet": ReferenceFoldingNet, "lean": ReferenceLean}[student](**arguments)


def copy_weights(network, reference):
    shapes = {name: value.shape for name, value in reference.state_dict().items()}
    reference.load_state_dict({name: value.reshape(shapes[name]) for name, value in network.state_dict().items()})
    return reference
