"""The docs hold what benchmarks/figures.json does. `python -m benchmarks write` makes them."""

import re

import pytest
from PIL import Image

from benchmarks import __main__ as command
from benchmarks import figures, pages, targets
from benchmarks.figures import Figure
from benchmarks.groups import GROUPS


@pytest.mark.parametrize("page", pages.pages(), ids=lambda page: page.name)
def test_a_page_shows_the_figures_in_the_file(page):
    text = page.read_text()
    assert text.count("<!-- figures:") == text.count("<!-- /figures -->")
    assert pages.filled(text, figures.load()) == text


def test_the_plot_shows_the_figures_in_the_file():
    with Image.open(pages.PLOT) as image:
        assert image.info["Description"] == repr(pages.plotted(figures.load()))


def test_every_group_is_measured_and_shown_once():
    page = (figures.ROOT / "docs/performance.md").read_text()
    shown = " ".join(re.findall(r"<!-- figures: (.*) -->", page)).split()
    assert sorted(shown) == sorted(GROUPS) == sorted(figures.load())


@pytest.mark.parametrize(("speedup", "count"), [(100.0, 0), (0.1, 13)])
def test_each_target_finds_its_figure_and_can_be_missed(speedup, count):
    records = figures.load()
    for row in (row for record in records.values() for row in record["rows"]):
        row |= {k: Figure(speedup, "x") for k, cell in row.items() if isinstance(cell, Figure)}
    assert len([*targets.misses(records, [*GROUPS])]) == count


def test_a_changed_figure_changes_the_page():
    records, page = figures.load(), "<!-- figures: int8 -->\nold\n<!-- /figures -->\nkept"
    records["int8"]["rows"][0]["Same top token"] = Figure(0.123, "share")
    filled = pages.filled(page, records)
    assert "| 12% |" in filled and "old" not in filled and filled.endswith("-->\nkept")


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        *(((12.4, "s"), "12 s"), ((0.5432, "s"), "543 ms"), ((0.00123, "s"), "1.2 ms")),
        *(((2.1e-5, "s"), "21 us"), ((0.924, "x"), "0.92x"), ((23.7, "x"), "24x")),
        ((2**31, "bytes"), "2,048 MiB"),
    ],
)
def test_a_figure_is_rounded_for_reading(figure, text):
    assert str(Figure(*figure)) == text


def test_a_group_that_fails_keeps_its_figures_and_the_next_is_saved(tmp_path, monkeypatch):
    def run(group, rounds):
        if group == "int8":
            raise RuntimeError
        return {"rows": [{"Work": "new", "Time": Figure(1.234567, "s")}]}

    before = figures.load()
    monkeypatch.setattr(figures, "FILE", tmp_path / "figures.json")
    monkeypatch.setattr(command, "_in_fresh_process", run)
    figures.save(before)
    assert command.measure(["int8", "ranks"], 1) == ["int8"]
    new = {"rows": [{"Work": "new", "Time": Figure(1.235, "s")}]}
    assert figures.load() == before | {"ranks": new}
