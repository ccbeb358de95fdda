import pytest

from tests.analysis.test_breakdown import H100, two_blocks
from tests.tui.driving import opened, press, screen_text
from tracelens.tui.timeline.widget import Timeline

pytestmark = pytest.mark.anyio


async def test_rows_open_down_to_a_kernel_which_enter_shows(diagnose):
    async with opened(diagnose(two_blocks(deviceProperties=H100)), size=(80, 24)) as pilot:
        await press(pilot, "8")
        assert "layers.* ×2" in screen_text(pilot.app)
        assert "14% of a peak" in screen_text(pilot.app)
        await press(pilot, "right", "right")
        assert "Time by op in layers.1" in screen_text(pilot.app)
        await press(pilot, "left", "left", "b", "b")
        assert "vectorized_elementwise_kernel" in screen_text(pilot.app)
        await press(pilot, "enter")
        pick = pilot.app.screen.query_one(Timeline).pick
        assert (pick.row["name"], pick.end - pick.start) == ("nvjet_gemm", 500_000)
