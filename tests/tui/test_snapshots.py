"""The main screens as text, on a seeded synthetic run. After a deliberate change: pytest --snapshot-update tests/tui"""

import pytest

from tests.tui.driving import opened, press, screen_text, settle
from tracelens.tui.screens.run import VIEWS

pytestmark = pytest.mark.anyio


async def steady_text(pilot):
    """The focus and the footer follow a view's content by a few messages."""
    earlier = None
    while (text := screen_text(pilot.app)) != earlier:
        earlier = text
        await settle(pilot)
    return text


@pytest.mark.parametrize("size", [(80, 24), (120, 40)], ids=["80x24", "120x40"])
async def test_views(synthetic_pair, size, snapshot, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")  # so that the glyphs say all that the colours would
    before, after = synthetic_pair
    async with opened(before, against=after, size=size) as pilot:
        for digit, title in enumerate(VIEWS, 1):
            await press(pilot, str(digit), *(["x"] if title == "Timeline" else []))
            lines = (line.rstrip() for line in (await steady_text(pilot)).splitlines())
            assert "\n".join(lines) == snapshot(name=title)
