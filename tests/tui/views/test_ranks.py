import re

import numpy as np
import pytest
from textual.app import App

from tests.tui.driving import opened, press, screen_text
from tracelens.tui.widgets.heat_map import Heat, HeatMap

pytestmark = pytest.mark.anyio


async def test_it_opens_on_the_straggler_and_shows_the_clock_offset(faulty, jumps):
    async with opened(faulty) as pilot:
        await press(pilot, "4")
        text = screen_text(pilot.app)
        assert "rank 2, step 1" in text
        assert "Python GC" in text
        assert "step 2*" in text
        assert re.search(r" 2 +late .* 25\.0 ms", text)

        await press(pilot, "right", "down", "m", "enter")
        assert "Peer wait, by rank and step" in screen_text(pilot.app)
        assert jumps == [(3, *faulty.analysis.run.ranks[3].steps.filter(step=2).select("start", "end").row(0))]


async def test_one_rank_says_what_cannot_be_known(one_rank):
    async with opened(one_rank) as pilot:
        await press(pilot, "4")
        text = screen_text(pilot.app)
    assert "With one rank, these cannot be known" in text
    assert "wait caused" not in text.lower()


async def test_one_late_rank_of_1024_shows_without_colour_and_can_be_reached(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    values = np.zeros((3, 1024))
    values[1, 777] = 5e6
    values[2, :16] = np.nan
    heat = Heat(ranks=list(range(1024)), steps=[1, 2, 3], values=values, scale=(0, 5e6), colour="red")
    app, widget = App(), HeatMap(heat, id="heat", classes="")
    async with app.run_test(size=(80, 5)) as pilot:
        await app.mount(widget)
        widget.focus()
        await pilot.pause()
        lines = screen_text(app).splitlines()
        assert ["█" in line for line in lines[1:4]] == [False, True, False]
        assert "highest of 16 ranks" in lines[4]

        await pilot.click(widget, offset=(lines[2].index("█"), 2))
        assert (widget.rank, widget.step) == (777, 2)
        await pilot.press(*"wwww", "right")
        assert widget.rank == 778
        assert "█◆" in screen_text(app)
        await pilot.press("up", "n")
        assert (widget.rank, widget.step) == (777, 2)
