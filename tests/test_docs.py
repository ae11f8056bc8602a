"""The manual's examples, links and commands."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

import v2gcli
from docs import generate
from tests.support import QUICK_TEACHER, check_command

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def iter_commands(page):
    for line in "".join(read_code_blocks(page, "sh|bash")).replace("\\\n", " ").splitlines():
        for part in line.partition(" > ")[0].split(" | "):
            if re.match(r"\s*(\S*/)?v2g ", part):
                yield shlex.split(part, comments=True)[1:]


@pytest.mark.parametrize("arguments", [arguments for page in PAGES for arguments in iter_commands(page)], ids=" ".join)
def test_documented_commands_have_valid_options(arguments):
    check_command(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_generated_pages_are_current():
    for path, expected in generate.generate_pages().items():
        assert path.read_text(encoding="utf-8") == expected, f"{path.name} is outdated: run `make docs`"


def test_a_headline_reads_the_cells_of_its_table():
    table = {"columns": ["Data", "Accuracy"], "rows": [["Cups", 70.5], ["Mugs, 1,200", 80.5]]}
    table["headlines"] = {"Mugs": "{rows[Mugs, 1,200][Accuracy]}%"}
    assert generate.format_headlines({"table": [table]}).endswith("| Mugs | 80.5% |")


def test_a_table_rejects_a_row_with_a_missing_cell():
    with pytest.raises(ValueError, match="1 cells, for 2 columns"):
        generate.format_table(["Data", "Accuracy"], [["Cups"]])


def test_the_api_reference_describes_every_export_and_keyword():
    reference = generate.format_api_reference()
    assert set(re.findall(r"^### (\w+)$", reference, re.MULTILINE)) >= set(v2gcli.__all__) - {"__version__"}
    for keyword in list(inspect.signature(v2gcli.distill).parameters)[1:]:
        assert f"| `{keyword}` |" in reference


@pytest.mark.slow
def test_the_example_encoder_learns(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_encoder.py").write_text(read_code_blocks(ROOT / "docs/extending.md", "python")[0])
    settings = {"student": "my_encoder:MyEncoder", "student_arg": {"channels": 64}, "epochs": 15, "batch_size": 8}
    assert v2gcli.distill(tiny.descriptors, **settings).summary["accuracy"] > 75


@pytest.mark.slow
def test_the_custom_training_loop_example_runs(tiny, monkeypatch):
    teacher = v2gcli.train_teacher(tiny.views, epochs=1, **QUICK_TEACHER)
    monkeypatch.setattr("v2gcli.api.render", lambda source, size: teacher)  # no download, and smaller work
    namespace = {}
    exec(read_code_blocks(ROOT / "docs/extending.md", "python")[1], namespace)
    assert namespace["encoder"].weight.grad.abs().sum() > 0
