import pytest

from v2gcli.geometry.up_axis import LayoutUpAxis, get_overridden_declaration, resolve_up_axis
from v2gcli.store.artifact import SamplingConfig

Y_UP, Z_UP = LayoutUpAxis("one", "y"), LayoutUpAxis("another", "z")


def test_the_layout_comes_before_the_format_and_that_before_the_assumed_axis():
    sampling = SamplingConfig(points=64, up="x")
    assert [resolve_up_axis(sampling, *declared) for declared in ((Z_UP, "y"), (None, "y"), (None, None))] == [
        "z",
        "y",
        "x",
    ]


@pytest.mark.parametrize("declared", [(None, None), (None, "y"), (Y_UP, None), (Z_UP, "y"), (None, "z")])
@pytest.mark.parametrize("user_axis", "xyz")
def test_files_like_the_training_files_get_the_axis_that_was_passed_for_those(user_axis, declared):
    sampling = SamplingConfig(
        points=64, up=user_axis, overruled_up=list(filter(None, [get_overridden_declaration(user_axis, *declared)]))
    )
    assert resolve_up_axis(sampling, *declared) == user_axis


def test_overriding_a_layout_leaves_other_layouts_and_formats_alone():
    sampling = SamplingConfig(points=64, up="z", overruled_up=[get_overridden_declaration("z", Y_UP, None)])
    assert resolve_up_axis(sampling, None, "y") == resolve_up_axis(sampling, LayoutUpAxis("a third", "y"), None) == "y"
