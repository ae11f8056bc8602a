import pytest

from tests.datasets.builders import make_off_text, write_and_index_dataset
from v2gcli.errors import InputError

VALID_FILES = {"cup/train/a.off": make_off_text(), "cup/train/a_labels.txt": "part10\n1 2\npart2\n3 4\n"}


def test_parts_are_numbered_by_class_then_name(tmp_path):
    dataset_index = write_and_index_dataset(
        tmp_path, VALID_FILES | {"bed/test/b.off": make_off_text(), "bed/test/b_labels.txt": "top\n4\nleg\n1 2 3\n"}
    )
    assert dataset_index.parts == [("bed", "leg"), ("bed", "top"), ("cup", "part2"), ("cup", "part10")]
    assert [shape_ref.read().parts.tolist() for shape_ref in dataset_index.shape_refs] == [[0, 0, 0, 1], [3, 3, 2, 2]]
    assert (dataset_index.points, dataset_index.views, dataset_index.up, dataset_index.ignored_file_counts) == (
        2048,
        16,
        "y",
        {},
    )


def test_polygons_label_goes_to_all_its_triangles(tmp_path):
    pyramid = "OFF\n5 3 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n3 0 1 4\n4 0 1 2 3\n3 1 2 4\n"
    dataset_index = write_and_index_dataset(tmp_path, {"a.off": pyramid, "a_labels.txt": "base\n2\nside\n1 3\n"})
    sample = dataset_index.shape_refs[0].read()
    assert dataset_index.classes == ["object"]
    assert sample.parts.tolist() == sample.shape.vertices[sample.shape.faces, 2].max(axis=1).tolist()
    assert len(sample.parts) == 4


@pytest.mark.parametrize(
    "labels", ["\ufeffPart10\r\n\r\n1,2,\r\nempty\r\n\r\npart2 \r\n3\t4", "# by face\npart2\n3\n4\npart10\n2.0 1.0\n"]
)
def test_label_file_formatting_variants_are_parsed(tmp_path, labels):
    dataset_index = write_and_index_dataset(
        tmp_path, VALID_FILES | {"cup/train/b.off": make_off_text(), "cup/train/B_Labels.TXT": labels}
    )
    assert dataset_index.parts == [("cup", "part2"), ("cup", "part10")]
    assert dataset_index.shape_refs[1].read().parts.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "missing"),
        ("", "too short"),
        ("part2\n1 2 3\n", "too short; 1 of 4 faces have no part, such as face 4"),
        ("part2\n1 2 3 4 5\n", "face 5 is out of range"),
        ("part2\n0 1 2 3\n", "face 0 is out of range"),
        ("part2\n1 2 3\npart10\n3 4\n", "face 3 is in part10 and in another"),
        ("part2\n1 2 x 4\n", "line 2: not a list of integers"),
        ("1\n1\n2\n2\n", "line 1: numbers come before"),
    ],
)
def test_bad_label_file_is_named(tmp_path, labels, message):
    files = (
        VALID_FILES
        | {"cup/train/b.off": make_off_text()}
        | ({} if labels is None else {"cup/train/b_labels.txt": labels})
    )
    dataset_index = write_and_index_dataset(tmp_path, files)
    assert len(dataset_index.parts) == 2
    with pytest.raises(InputError, match=rf"cup/train/b_labels\.txt.*{message}"):
        dataset_index.shape_refs[1].read()


def test_content_covers_the_labels_and_their_numbering(tmp_path):
    files = {"cup/a.off": make_off_text(), "cup/a_labels.txt": "lid\n1 2 3 4\n"}
    single_content = write_and_index_dataset(tmp_path, files).shape_refs[0].content
    extended_content = (
        write_and_index_dataset(tmp_path, {"cup/b.off": make_off_text(), "cup/b_labels.txt": "body\n1 2 3 4\n"})
        .shape_refs[0]
        .content
    )
    assert [file.name for file in single_content.files] == [file.name for file in extended_content.files] == list(files)
    assert single_content.detail != extended_content.detail
