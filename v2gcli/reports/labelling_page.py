"""The page on which shapes are labelled, or their labels corrected."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from v2gcli.reports.html import save_page
from v2gcli.reports.previews import ShapePreview
from v2gcli.store.files import compute_json_digest

# Columns that the page adds to the table that it saves: a label that the user confirmed, and the class's shortcut key.
CONFIRMED_LABEL_COLUMN, CLASS_KEY_COLUMN = "confirmed_label", "class_key"


@dataclass(frozen=True)
class LabelTable:
    """A dataset as a table that `import` reads back. Its first columns are file, label and split.

    Attributes:
        rows: one for each shape, in order, and then one for each excluded file.
        shape_ids: a digest of each shape's location and content. The browser stores edits under it.
        dataset_id: a digest of the dataset's location, which is the same in every round of labelling.
        modified_time: that of the label table that the labels came from, in milliseconds; 0 if there is none.
    """

    column_names: list[str]
    rows: list[list[str]]
    shape_ids: list[str]
    dataset_id: str
    modified_time: float = 0


@dataclass
class ReviewItem:
    """One decision: about a shape, or about a group of duplicates.

    Attributes:
        sample_indices: the shapes. Of duplicates, the first is the one that the page proposes to keep.
        suggested: the proposed class.
        findings: (sample index, kind, reason) of each finding.
        keep_all: the duplicates are not all exact, so the page proposes to exclude none.
    """

    sample_indices: list[int]
    suggested: str | None = None
    findings: list[tuple[int, str, str]] = field(default_factory=list)
    keep_all: bool = False


def save_labelling_page(
    path: Path,
    title: str,
    label_table: LabelTable,
    review_items: list[ReviewItem],
    names: list[str],
    previews: dict[int, ShapePreview],
    metadata: list[dict[str, str]],
) -> None:
    """Write the page. `names` and `metadata` have every shape, and `previews` has those of `review_items`."""
    items = [asdict(item) for item in review_items]
    data = {
        "page_id": compute_json_digest([vars(label_table), items])[:16],
        "table": vars(label_table),
        "confirmed_label_column": CONFIRMED_LABEL_COLUMN,
        "class_key_column": CLASS_KEY_COLUMN,
        "items": items,
        "shapes": {
            index: vars(preview) | {"name": names[index], "metadata": list(metadata[index].items())}
            for index, preview in previews.items()
        },
    }
    save_page(path, "labelling.html", title=title, data=data)
