import gzip
import pickle
import random
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.datasets.builders import make_off_text, write_and_index_dataset, write_dataset
from v2gcli.datasets import archives, files
from v2gcli.datasets.layout_detection import index_source
from v2gcli.errors import InputError

ARCHIVE_NAMES = ["set.zip", "set.tar", "set.tar.gz", "set.tar.bz2", "set.tar.xz"]
NAMES = [f"{label}/{index}.off" for label in "ab" for index in range(20)]


def read_digests(dataset_index):
    with ThreadPoolExecutor(4) as pool:
        return list(
            pool.map(lambda shape_ref: (shape_ref.name, shape_ref.read().digest), dataset_index.shape_refs[::-1])
        )


@pytest.mark.parametrize("archive_name", ARCHIVE_NAMES)
def test_archive_and_directory_give_equal_digests(tmp_path, archive_name):
    assert read_digests(write_and_index_dataset(tmp_path / archive_name, NAMES)) == read_digests(
        write_and_index_dataset(tmp_path / "directory", NAMES)
    )


@pytest.mark.slow
def test_readers_are_small_when_pickled_and_work_in_a_subprocess(tmp_path):
    shape_refs = [
        write_and_index_dataset(tmp_path / archive_name, NAMES).shape_refs[3]
        for archive_name in ("set", "set.zip", "set.tar.gz")
    ]
    assert all(len(pickle.dumps(shape_ref.read)) < 600 for shape_ref in shape_refs)
    script = "import pickle, sys; print(*(read().digest for read in pickle.load(sys.stdin.buffer)))"
    readers = pickle.dumps([shape_ref.read for shape_ref in shape_refs])
    process = subprocess.run([sys.executable, "-c", script], input=readers, capture_output=True, check=True)
    assert process.stdout.decode().split() == [shape_refs[0].read().digest] * 3


def test_compressed_tar_is_decompressed_once_in_any_read_order(tmp_path, monkeypatch):
    path = write_dataset(tmp_path / "set.tar.gz", NAMES)
    starts = []
    original = gzip._GzipReader._read_gzip_header
    monkeypatch.setattr(gzip._GzipReader, "_read_gzip_header", lambda self: starts.append(original(self)) or starts[-1])
    assert len(read_digests(index_source(path))) == len(NAMES)
    assert sum(starts) == 1


@pytest.mark.parametrize("archive_name", ARCHIVE_NAMES)
def test_corrupt_archive_raises_input_error_or_gives_the_same_shapes(tmp_path, archive_name):
    archive_bytes = write_dataset(tmp_path / archive_name, NAMES[::4]).read_bytes()
    expected = {digest for _, digest in read_digests(index_source(tmp_path / archive_name))}
    rng, rejected_count = random.Random(0), 0
    for trial in range(40):
        offset = rng.randrange(len(archive_bytes))
        # An uncompressed tar has no content checksum, so it is only truncated.
        tail = (
            b""
            if trial % 2 or archive_name == "set.tar"
            else bytes([archive_bytes[offset] ^ 0x55]) + archive_bytes[offset + 1 :]
        )
        path = tmp_path / f"{trial}{archive_name}"
        path.write_bytes(archive_bytes[:offset] + tail)
        try:
            dataset_index = index_source(path)
            actual = {digest for _, digest in read_digests(dataset_index)}
            # A changed letter in a file's extension leaves it unread, and counted.
            assert actual <= expected and len(actual) + sum(dataset_index.ignored_file_counts.values()) == len(expected)
        except InputError:
            rejected_count += 1
    assert rejected_count >= 10


def test_tar_truncated_between_members_is_rejected(tmp_path):
    path = write_dataset(tmp_path / "set.tar", NAMES)
    path.write_bytes(path.read_bytes()[:4096])
    with pytest.raises(InputError, match=r"set\.tar is truncated"):
        index_source(path)


def test_encrypted_zip_is_rejected(tmp_path):
    path = tmp_path / "set.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.off", "")
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(InputError, match="encrypted"):
        index_source(path)


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tar.gz"])
@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_ARCHIVE_MEMBERS", "more than 30 files"), ("MAX_UNPACKED_BYTES", "GiB")]
)
def test_archive_over_a_limit_is_rejected(tmp_path, monkeypatch, archive_name, limit, message):
    monkeypatch.setattr(archives, limit, 30)
    with pytest.raises(InputError, match=message):
        write_and_index_dataset(tmp_path / archive_name, NAMES)


def test_too_many_files_are_rejected_from_a_zips_end_record(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    path = write_dataset(tmp_path / "set.zip", NAMES)
    monkeypatch.setattr(archives, "MAX_ARCHIVE_MEMBERS", 30)
    monkeypatch.delattr(zipfile, "ZipFile")
    with pytest.raises(InputError, match="more than 30 files"):
        index_source(path)


def test_huge_member_is_rejected_from_its_header(tmp_path):
    member = tarfile.TarInfo("a.off")
    member.size = 2**40
    (tmp_path / "set.tgz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(InputError, match="more than 256 GiB"):
        index_source(tmp_path / "set.tgz")


def test_file_over_the_size_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match=r"a\.off: .* past the limit"):
        write_and_index_dataset(tmp_path / "set.zip", ["a.off"]).shape_refs[0].read()


def test_member_names_are_normalised_and_links_are_resolved(tmp_path):
    dataset_index = write_and_index_dataset(tmp_path / "set.zip", ["./a/1.off", "b\\2.off", "/c/3.off"])
    assert dataset_index.classes == ["a", "b", "c"]
    directory = write_dataset(tmp_path / "directory", ["a/1.off"])
    (directory / "a/2.off").symlink_to("1.off")
    (directory / "a/3.off").hardlink_to(directory / "a/1.off")
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(directory, ".")
    assert read_digests(index_source(tmp_path / "set.tar.gz")) == read_digests(index_source(directory))


def test_rewritten_archive_is_reopened(tmp_path):
    assert len(write_and_index_dataset(tmp_path / "set.zip", NAMES).shape_refs) == 40
    assert len(write_and_index_dataset(tmp_path / "set.zip", NAMES[:3]).shape_refs) == 3


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("source", ["set.zip", "set.tar", "set.tar.gz"])
def test_members_with_duplicate_names_are_renamed(tmp_path, source):
    # Each of these spellings is stored as it is, and read as a/x.off.
    files = {
        "a/x.off": make_off_text(1),
        "./a/x.off": make_off_text(2),
        "a//x.off": make_off_text(3),
        "b/x.off": make_off_text(4),
    }
    dataset_index = index_source(write_dataset(tmp_path / source, files))
    heights = {shape_ref.name: shape_ref.read().shape.vertices.max() for shape_ref in dataset_index.shape_refs}
    assert heights == {"a/x.off": 1, "a/x (2).off": 2, "a/x (3).off": 3, "b/x.off": 4}
    assert "repeats some names" in dataset_index.messages[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_without_the_utf8_flag_are_decoded(tmp_path, encoding):
    name = "stühle".encode(encoding)
    path = write_dataset(tmp_path / "set.zip", ["Q" * len(name) + "/a.off", "tische/a.off"])
    path.write_bytes(path.read_bytes().replace(b"Q" * len(name), name))
    dataset_index = index_source(path)
    assert dataset_index.classes == ["stühle", "tische"]
    assert dataset_index.shape_refs[0].read().shape.is_mesh


@pytest.mark.parametrize("archive_name", ["set.tar.zst", "set.zip"])
def test_zstandard_archive_is_read_and_its_corruption_is_reported(tmp_path, archive_name):
    path = write_dataset(tmp_path / archive_name, NAMES, zipfile.ZIP_ZSTANDARD)
    assert read_digests(index_source(path)) == read_digests(write_and_index_dataset(tmp_path / "directory", NAMES))
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\x28\xb5\x2f\xfe"))  # the frames' magic number
    with pytest.raises(InputError, match="damaged"):
        read_digests(index_source(path))
