from unittest.mock import patch

from v2gcli.store.files import compute_file_digest
from v2gcli.store.store import UNREADABLE_DIGEST, Store, compute_fingerprint


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path):
    files = [(name, tmp_path / name) for name in ("a.off", "b.off")]
    for name, path in files:
        path.write_text(name)
    with patch("v2gcli.store.store.compute_file_digest", side_effect=OSError(5, "Input/output error")):
        assert set(compute_fingerprint(Store(), tmp_path, files).digests.values()) == {UNREADABLE_DIGEST}
    assert compute_fingerprint(Store(), tmp_path, files).digests == {
        name: compute_file_digest(path) for name, path in files
    }
