"""The tables of the README and the manual come from the stored results."""

import shutil

import pytest

from benchmarks import report
from benchmarks.records import FOLDER, store


@pytest.fixture
def folder(tmp_path):
    """Has the results of kernels alone."""
    shutil.copy(FOLDER / "kernels.json", tmp_path)
    return tmp_path


def test_the_tables_are_up_to_date():
    for path, text in report.pages().items():
        assert path.read_text("utf-8") == text, "run `python -m benchmarks.report`"


def test_a_table_without_results_is_empty(folder):
    readme, manual = report.pages(folder).values()
    assert "<!-- zoo -->\n<!-- /zoo -->" in manual and "host included" not in readme


def test_both_pages_show_the_same_ratio(folder):
    steps = {"eager": 1.0, "inductor": 900.0, "graphs": 600.0, "ours": 400.0}
    store(folder / "zoo.json", {f"job/{peer}": {"machine": "A card.", "step_us": us} for peer, us in steps.items()})
    means = {"eager": 30.0, "inductor": 50.0, "ours": 10.0}
    store(folder / "shapes.json", {f"changing/job/{peer}": {"mean_ms": ms} for peer, ms in means.items()})
    readme, manual = report.pages(folder).values()
    assert "two modes | 1.50 | 1.50 |" in readme and "| job | 1 | 900 | 600 | 400 | 1.50 |" in manual
    assert "and Inductor | 3.00 | 3.00 |" in readme and "| job | Ours | 10.0 | 3.00 |" in manual
    assert "<!-- zoo -->\nA card.\n" in manual


def test_first_steps_are_compared_cold_and_warm(folder):
    seconds = {"inductor": 50.0, "ours": 20.0, "inductor/warm": 10.0, "ours/warm": 8.0}
    store(folder / "zoo.json", {f"job/{name}": {"first_step_s": each} for name, each in seconds.items()})
    _, manual = report.pages(folder).values()
    assert "| job | 10.0 | 8.0 | 0.40 | 0.80 |" in manual


def test_a_failure_is_shown_and_leaves_no_mean(folder):
    records = {f"{job}/{peer}": {"step_us": 2.0} for job in "ab" for peer in ("inductor", "graphs", "ours")}
    store(folder / "zoo.json", records | {"b/ours": {"failure": "ValueError: bad shape\nTraceback"}})
    readme, manual = report.pages(folder).values()
    zoo = manual.partition("<!-- zoo -->")[2].partition("<!-- /zoo -->")[0]
    assert "- b/ours failed: ValueError: bad shape\n" in zoo
    assert "mean" not in zoo and "host included" not in readme


def test_results_without_a_place_are_an_error():
    with pytest.raises(ValueError, match="no markers <!-- new -->"):
        report.filled("<!-- old -->\n<!-- /old -->", {"new": "| 1 |"})
