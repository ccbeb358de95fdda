import polars as pl
import pytest

from tests.tui.driving import opened, press, screen_text, settle
from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis
from tracelens.report.sheets import FrameRows

pytestmark = pytest.mark.anyio


def with_buckets(diagnosis, buckets):
    analysis = Analysis(diagnosis.analysis.run)
    analysis.__dict__["buckets"] = buckets
    return Diagnosis(analysis)


async def test_sorting_and_filtering_choose_the_row_that_enter_shows(faulty, jumps):
    buckets = faulty.analysis.buckets
    async with opened(faulty) as pilot:
        await press(pilot, "3", "s", "enter")
        assert jumps == [buckets.sort("exposed").select("rank", "collective").row(-1)]
        assert "exposed▼" in screen_text(pilot.app)

        await press(pilot, "slash", *"e-sc", "enter")
        table = pilot.app.focused
        assert set(table.rows.frame["kind"]) == {"reduce_scatter"}
        text = screen_text(pilot.app)
        assert "Bus bandwidth of reduce-scatter" in text
        assert "90% from" in text

        await press(pilot, "slash", "1", "q")  # typed, and not taken as keys of the app
        assert "No bucket holds all of these words" in screen_text(pilot.app)
        await press(pilot, "escape")
        assert table.row_count == len(buckets)

        await pilot.click(table, offset=(table.line(-1, table.line_width).plain.index("payload") + 3, 1))
        await settle(pilot)
        assert table.selected["payload"] == buckets["payload"].max()


async def test_a_long_table_reads_only_the_rows_in_sight_and_names_stay_text(one_rank, monkeypatch):
    name = "[/a/b][pg=8]\x1b[2J"
    many = one_rank.analysis.buckets.sample(20_000, with_replacement=True, seed=0)
    many = many.with_columns(bucket=pl.int_range(pl.len()), module=pl.lit(name), label=pl.lit(name))
    read, get = set(), FrameRows.__getitem__
    monkeypatch.setattr(FrameRows, "__getitem__", lambda rows, index: read.add(index) or get(rows, index))
    async with opened(with_buckets(one_rank, many), size=(160, 40)) as pilot:
        await press(pilot, "3", "end")
        text = screen_text(pilot.app)
    assert "20,000  " in text
    assert "─ [/a/b][pg=8]\ufffd[2J · " in text
    assert "\x1b" not in text
    assert len(read) < 200
