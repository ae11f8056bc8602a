import numpy as np
import pytest

import v2gcli
from v2gcli import InputError
from v2gcli.geometry.primitives import generate_manmade
from v2gcli.store import arrays
from v2gcli.store.files import read_json


def test_manmade_objects_are_stored_under_a_separate_key(tiny):
    manmade = v2gcli.gen_primitives(style="manmade", count=8, points=128, seed=3)
    random = v2gcli.gen_primitives(count=8, points=128, seed=3)
    assert manmade.key != random.key
    assert "style" not in random.settings
    assert not arrays.has_array(manmade.path, "trees")
    expected = generate_manmade(3, 5, count=128)
    for name, values in {"points": expected.points, "parts": expected.types, "instances": expected.instances}.items():
        np.testing.assert_array_equal(arrays.open_array(manmade.path, name)[5], values)


@pytest.mark.slow
def test_manmade_objects_support_the_default_pretraining_tasks(tiny):
    model = v2gcli.pretrain(v2gcli.gen_primitives(style="manmade", count=16, points=128), student="pointnet", epochs=1)
    (epoch,) = read_json(model.path / "history.json")
    assert np.isfinite([epoch["type"], epoch["instance"], epoch["recon"]]).all()


@pytest.mark.parametrize("settings", [{"leaves": "3"}, {"ops": "difference"}])
def test_manmade_rejects_the_settings_of_the_random_style(tiny, settings):
    with pytest.raises(InputError, match="only to --style random"):
        v2gcli.gen_primitives(style="manmade", count=2, **settings)
