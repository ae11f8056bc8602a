"""Primitive3D (Li et al., CVPR 2022): random solids built from labelled primitives."""

from v2gcli.geometry.primitives.manmade import generate_manmade
from v2gcli.geometry.primitives.objects import MAX_LEAVES, PrimitiveObject, generate_primitive_object
from v2gcli.geometry.primitives.solids import PRIMITIVE_TYPE_NAMES
from v2gcli.geometry.primitives.trees import CSG_OPERATIONS, build_csg_mesh

__all__ = [
    "CSG_OPERATIONS",
    "MAX_LEAVES",
    "PRIMITIVE_TYPE_NAMES",
    "PrimitiveObject",
    "build_csg_mesh",
    "generate_manmade",
    "generate_primitive_object",
]
