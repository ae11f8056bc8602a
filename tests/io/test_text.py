import random

import pytest

from v2gcli.errors import InputError
from v2gcli.io.text import convert_to_utf8, decode_text

WESTERN = ["écrou", "Größe", "piñón", "µm", "Ø8", "hex\xa0bolt", "mão", "kjøkken", "90°", "½in", "nut", "bolt"]
ANY = [*WESTERN, "стул", "椅子", "テーブル", "łóżko", "Ø⌀½→😀", "①"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_table_round_trips(encoding):
    generator = random.Random(0)
    for _ in range(100):
        labels = generator.sample(WESTERN if encoding == "cp1252" else ANY, generator.randint(1, 4))
        text = "".join(f"m/{row}.off;{generator.choice(labels)}\n" for row in range(generator.choice([3, 6, 100])))
        assert decode_text(text.encode(encoding), "l.csv") == text


def test_other_code_pages_are_rejected():
    with pytest.raises(InputError, match=r"l\.csv is not text in UTF-8.*Save it as UTF-8"):
        decode_text("a.off,стул\nb.off,кровать\n".encode("cp1251"), "l.csv")


def test_empty_data_decodes_to_empty_text():
    assert decode_text(b"", "l.csv") == decode_text(b"\xef\xbb\xbf", "l.csv") == ""


def test_binary_data_passes_unchanged():
    for data in (bytes(100), b"ply\n\xff\xfe\0"):
        assert convert_to_utf8(data) == data
