"""The labelling page in Chromium. Suggestions and findings are fabricated, so no network runs."""

import csv

import pytest
from trimesh import creation

import v2gcli
from tests.support import write_off
from v2gcli.curation.audit import Finding, build_review_items
from v2gcli.curation.label_export import save_review_page
from v2gcli.reports.labelling_page import LabelTable, ReviewItem, save_labelling_page
from v2gcli.reports.previews import build_preview
from v2gcli.store.shapes import ShapesReader
from v2gcli.store.store import Store
from v2gcli.structures.shape import Mesh

pytestmark = pytest.mark.slow
both_widths = pytest.mark.parametrize("viewport_width", [640, 1366])
MARKUP, FORMULA = "<img src=x onerror=alert(1)>", '=1+1, "Größe"'
LABELS = {"a": "", "b": "", "c": "", "d": "", "old_1": "wardrobe", "old_2": "wardrobe", "old_3": "desk"}


class Project:
    """Boxes in `parts`, with a label table. The box `a` is 1 x 2 x 3, and `b` is three times as large."""

    def __init__(self, directory, store):
        self.directory, self.store = directory, store
        self.table, self.page = directory / "labels.csv", directory / "label.html"
        for number, name in enumerate(LABELS):
            self.add_box(name, (3, 6, 9) if name == "b" else (1, 2, 3 + number))
        rows = "".join(f"parts/{name}.off,{label},train,parts,{name} steel\n" for name, label in LABELS.items())
        self.table.write_text(f"file,label,split,library_path,material\n{rows}")

    def add_box(self, name, extents):
        box = creation.box(extents)
        write_off(self.directory / "parts" / f"{name}.off", box.vertices, box.faces)

    def import_table(self):
        return v2gcli.import_shapes(self.table, points=64, up="z")

    def write_page(self, *stems, suggestions=()):
        shapes = self.import_table()
        indices = {
            name.rpartition("/")[2][:-4]: index for index, name in enumerate(ShapesReader(shapes.path).table.names)
        }
        items = [ReviewItem([indices[stem]], dict(suggestions).get(stem)) for stem in stems]
        save_review_page(Store(self.store), shapes, items, "Label these shapes", self.page)
        return self.page

    def write_audit_page(self, *findings):
        shapes = self.import_table()
        items = build_review_items(ShapesReader(shapes.path).table, shapes.info.classes, list(findings))
        save_review_page(Store(self.store), shapes, items, "Check these shapes", self.page)
        return self.page

    def save_table(self, page, column="label"):
        """Save from the page, and return a column by file stem."""
        with page.expect_download() as download:
            page.keyboard.press("Control+s")
        download.value.save_as(self.table)
        return self.read_column(column)

    def read_column(self, column):
        rows = csv.DictReader(self.table.read_text(encoding="utf-8-sig").splitlines())
        return {row["file"].rpartition("/")[2][:-4]: row[column] for row in rows}


@pytest.fixture
def project(tmp_path, store):
    return Project(tmp_path / "parts & <b>", store)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def type_class(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def get_card_labels(page):
    return page.locator("#cards figure b").all_text_contents()


def get_class_keys(page):
    return dict(zip(*(page.locator(f"#classes {part}").all_text_contents() for part in (".name", "kbd")), strict=True))


def rename_class(page, old_name, new_name):
    page.get_by_label(f"Name of {old_name}").fill(new_name)
    page.keyboard.press("Enter")


def test_labels_survive_a_reload_and_import_reads_them(project, visit):
    for number, name in enumerate([MARKUP, "<!--<script>"]):
        project.add_box(name, (2, 5, 20 + number))
    page = visit(project.write_page(MARKUP, "a", "b", "<!--<script>", suggestions={"a": "desk"}))
    assert page.inner_text("#current b").endswith(f"{MARKUP}.off")
    page.fill("#class-input", FORMULA)
    press_keys(page, "Enter", "Enter", "Space")
    page.reload()
    assert page.inner_text("#progress") == "4 of 4; 2 decided"
    type_class(page, "N/A")
    assert "means no label" in page.inner_text("#message")
    page.fill("#class-input", " DESK ")
    press_keys(page, "Enter")
    assert project.save_table(page)[MARKUP] == f"'{FORMULA}"
    assert project.read_column("material")["a"] == "a steel"
    shapes = project.import_table()
    table, classes = ShapesReader(shapes.path).table, [*shapes.info.classes, ""]
    labels = {
        name.rpartition("/")[2][:-4]: classes[label] for name, label in zip(table.names, table.labels, strict=True)
    }
    assert labels == LABELS | {MARKUP: FORMULA, "a": "desk", "<!--<script>": "desk"}


@both_widths
def test_a_shape_shows_its_dimensions_and_columns_and_rotates_in_3d(project, visit):
    page = visit(project.write_page("a", "b"))
    assert page.inner_text("#current .details") == "1 × 2 × 3 · material: a steel"  # noqa: RUF001
    press_keys(page, "Space")
    page.click("#current .enlarge")
    assert page.inner_text("#viewer-details") == "3 × 6 × 9 · material: b steel"  # noqa: RUF001

    def measure_silhouette():
        return page.evaluate("""() => {
            const pixels = canvas.getContext("2d").getImageData(0, 0, 720, 720).data;
            const countOpaque = (start, step) =>
                [...Array(720).keys()].filter((n) => pixels[4 * (start + n * step) + 3]).length;
            return [countOpaque(360 * 720, 1), countOpaque(360, 720)];
        }""")

    box = page.locator("#viewer-canvas").bounding_box()
    assert box["width"] > 500
    x, y = box["x"] + 250, box["y"] + 250
    page.mouse.move(x, y)
    page.mouse.down()
    # Dragging by 100 px rotates by a radian, so these positions face two sides of the box.
    for offset, expected_ratio in ((-60, 3 / 9), (97, 6 / 9)):
        page.mouse.move(x + offset, y - 50)
        width, height = measure_silhouette()
        assert width / height == pytest.approx(expected_ratio, abs=0.02)
    page.mouse.up()
    press_keys(page, "-", "1", "Delete")
    assert measure_silhouette()[1] == pytest.approx(0.8 * height, abs=2)
    assert get_card_labels(page) == ["no label", "no label"]


@both_widths
def test_no_button_moves_between_shapes(project, visit):
    project.add_box(long_name := "bracket_" * 25, (4, 4, 1))
    page = visit(project.write_page("old_1", long_name, "old_3", "a", suggestions={"old_3": "long name " * 12}))

    def get_button_boxes():
        return page.evaluate("""[...document.querySelectorAll("#actions button, #classes button, #save")]
            .map((button) => button.getBoundingClientRect().toJSON())""")

    boxes, skip = get_button_boxes(), page.locator("#skip").bounding_box()
    assert max(box["bottom"] for box in boxes) <= page.locator("#panel").bounding_box()["height"]
    for _ in range(3):
        page.mouse.click(skip["x"] + 5, skip["y"] + 5)
        assert get_button_boxes() == boxes
    assert page.inner_text("#progress") == "4 of 4; 0 decided"
    press_keys(page, "ArrowLeft", "ArrowLeft", "1")
    assert get_button_boxes() == boxes
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@both_widths
def test_typing_completes_to_a_class_and_triggers_no_shortcut(project, visit):
    page = visit(project.write_page("a", "b", "c", "d"))
    type_class(page, "ward")
    type_class(page, "dresser x1")
    assert page.inner_text("#message") == "dresser x1, a new class (was no label): parts/b.off"
    page.keyboard.type("ward")
    assert page.locator("#completions li").all_text_contents() == ["wardrobe", "New class: ward"]
    press_keys(page, "ArrowDown", "Enter")
    assert get_card_labels(page) == ["wardrobe", "dresser x1", "ward", "no label"]


def test_a_held_key_or_a_double_click_decides_one_shape(project, visit):
    page = visit(project.write_page("a", "b", "c", "d", suggestions=dict.fromkeys("abcd", "desk")))
    for key in ("1", "Enter"):
        for _ in range(5):
            page.keyboard.down(key)
        page.keyboard.up(key)
    page.dblclick("#exclude")
    assert get_card_labels(page) == ["wardrobe", "desk", "left out", "desk?"]


def test_undo_and_redo_show_their_effect_and_the_save_status(project, visit):
    page = visit(project.write_page("old_3", "a"))
    assert page.inner_text("#save-status") == "No unsaved changes."
    press_keys(page, "1")
    assert page.inner_text("#save-status").startswith("Not saved yet: 1 shape.")
    assert project.save_table(page)["old_3"] == "wardrobe"
    assert page.inner_text("#save-status") == "No unsaved changes."
    press_keys(page, "Control+z")
    assert page.inner_text("#message") == "Undone: wardrobe (was desk): parts/old_3.off"
    assert (page.inner_text("#current .state"), page.inner_text("#progress")) == ("desk", "1 of 2; 0 decided")
    assert page.inner_text("#save-status").startswith("Not saved yet: 1 shape.")
    press_keys(page, "Control+y")
    assert get_card_labels(page) == ["wardrobe", "no label"]
    assert page.inner_text("#save-status") == "No unsaved changes."


def test_unsaved_labels_survive_a_new_page_whose_undo_does_not_reach_them(project, visit):
    first_page = visit(project.write_page("a", "b", "c"))
    type_class(first_page, "bed")
    press_keys(first_page, "2")
    first_page.close()
    project.add_box("added", (7, 1, 1))
    page = visit(project.write_page("added", "b"))
    press_keys(page, "Control+z")
    assert get_card_labels(page) == ["no label", "desk"]
    assert page.text_content("#other-edits-list") == "parts/a.off: bed"
    assert project.save_table(page) == LABELS | {"a": "bed", "b": "desk", "added": ""}


def test_a_table_edited_after_saving_supersedes_the_browser(project, visit):
    page = visit(project.write_page("a", "b"))
    press_keys(page, "2")
    project.save_table(page)
    project.table.write_text(project.table.read_text().replace("a.off,desk", "a.off,"))
    assert get_card_labels(visit(project.write_page("a", "b"))) == ["no label", "no label"]


def test_two_tabs_share_their_edits_and_undo_does_not_overwrite_the_other(project, visit):
    first_page, second_page = visit(project.write_page("a", "b")), visit(project.page)
    press_keys(first_page, "1")
    second_page.wait_for_selector("figure.decided")
    press_keys(second_page, "2")
    first_page.wait_for_selector("figure:has-text('desk')")
    press_keys(first_page, "Control+z")
    assert "another tab" in first_page.inner_text("#message")
    assert get_card_labels(first_page) == ["desk", "no label"]


def test_a_browser_without_storage_warns_and_still_saves(project, visit):
    page = visit(project.write_page("a", "b"))
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('quota'); }; }")
    press_keys(page, "1", "2")
    assert "cannot keep them" in page.inner_text("#save-status")
    assert project.save_table(page) == LABELS | {"a": "wardrobe", "b": "desk"}


@both_widths
def test_classes_are_renamed_merged_and_deleted_with_their_earlier_labels(project, visit):
    page = visit(project.write_page("a", "b", "c", suggestions={"c": "wardrobe"}))
    type_class(page, "cupboard")
    press_keys(page, "2")
    page.click("#edit-classes")
    rename_class(page, "wardrobe", "closet")
    rename_class(page, "cupboard", "Closet")
    assert page.inner_text("#message") == "Merged cupboard into closet: 1 shape"
    page.locator("#class-rows .delete").nth(1).click()
    assert page.inner_text("#message") == "Deleted desk: 2 shapes now unlabelled"
    press_keys(page, "Escape")
    assert (get_card_labels(page), get_class_keys(page)) == (["closet", "no label", "closet?"], {"closet": "1"})
    assert project.save_table(page) == dict.fromkeys(LABELS, "") | dict.fromkeys(["a", "old_1", "old_2"], "closet")
    assert page.text_content("#other-edits-list") == "class wardrobe: closet\nclass desk: deleted"
    press_keys(page, *["Control+z"] * 3)
    assert project.save_table(page) == LABELS | {"a": "cupboard", "b": "desk"}


@pytest.mark.parametrize("is_same_browser", [True, False])
def test_a_class_keeps_its_key_in_the_next_round(project, visit, is_same_browser):
    page = visit(project.write_page("a", "b", "c", "d"))
    for _ in range(3):
        type_class(page, "armchair")
    page.click("#edit-classes")
    page.get_by_label("Key of desk").select_option("7")
    press_keys(page, "Escape")
    project.save_table(page)
    if not is_same_browser:
        page.evaluate("localStorage.clear()")
    page.close()
    assert get_class_keys(visit(project.write_page("d"))) == {"wardrobe": "1", "desk": "7", "armchair": "3"}


@both_widths
def test_duplicates_take_one_decision_that_keeps_a_file(project, visit):
    reason = "the same bytes"
    page = visit(
        project.write_audit_page(
            Finding("copy", "parts/old_3.off", "parts/old_1.off", "desk", 100, reason),
            Finding("copy", "parts/old_2.off", "parts/old_1.off", "desk", 100, reason),
            Finding("label", "parts/old_1.off", None, "desk", 60, "labelled wardrobe, but more like desk"),
        )
    )
    stems = ["old_1", "old_2", "old_3"]

    def save_splits():
        splits = project.save_table(page, "split")
        return [splits[stem] for stem in stems]

    assert (page.locator("#cards figure").count(), page.locator(".member").count()) == (1, 3)
    press_keys(page, "Shift+Delete", "Shift+Delete")
    assert save_splits() == ["excluded", "excluded", "train"]
    page.locator(".member", has_text="old_2").locator("label").click()
    press_keys(page, "Enter")
    assert (save_splits(), project.read_column("label")["old_2"]) == (["excluded", "train", "excluded"], "desk")
    assert project.import_table().info.count == len(LABELS) - 2
    page.get_by_label("Keep all").click()
    press_keys(page, "1")
    assert save_splits() == ["train"] * 3
    assert {project.read_column("label")[stem] for stem in stems} == {"wardrobe"}


def test_a_confirmed_label_stays_in_the_table_until_it_changes(project, visit):
    page = visit(project.write_audit_page(Finding("label", "parts/old_3.off", None, "wardrobe", 60, "reason")))
    page.click("#confirm")
    expected = dict.fromkeys(LABELS, "")
    assert project.save_table(page, "confirmed_label") == expected | {"old_3": "desk"}
    page.evaluate("localStorage.clear()")
    page = visit(project.write_page("old_3"))
    assert page.inner_text("#current .details").endswith("material: old_3 steel")
    assert project.save_table(page, "confirmed_label") == expected | {"old_3": "desk"}
    press_keys(page, "1")
    assert project.save_table(page, "confirmed_label") == expected


def test_a_page_without_findings_still_saves(project, visit):
    page = visit(project.write_audit_page())
    assert page.inner_text("#message") == "Nothing was found."
    assert project.save_table(page) == LABELS


@both_widths
def test_a_page_of_2000_shapes_is_small_and_a_decision_redraws_one_card(tmp_path, visit):
    sphere, names = creation.icosphere(4), [f"{number}.off" for number in range(2000)]
    preview = build_preview(sphere.vertices[:1024], Mesh(sphere.vertices, sphere.faces), 1, 4, len(names))
    table = LabelTable(["file", "label", "split"], [[name, "", ""] for name in names], names, "spheres")
    items, path = [ReviewItem([index], "ball") for index in range(2000)], tmp_path / "label.html"
    save_labelling_page(path, "Label", table, items, names, dict.fromkeys(range(2000), preview), [{}] * 2000)
    assert path.stat().st_size < 20_000_000
    page = visit(path)
    page.evaluate("""() => {
        window.changedCards = new Set();
        new MutationObserver((changes) => changes.forEach(({ target }) => changedCards.add(target.closest("figure"))))
            .observe(getElement("cards"), { subtree: true, childList: true, attributeFilter: ["class"] });
    }""")
    press_keys(page, "Enter")
    assert (page.inner_text("#progress"), page.evaluate("changedCards.size")) == ("2 of 2000; 1 decided", 1)
