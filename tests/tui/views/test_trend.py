import pytest

from tests.trend.jobs import record
from tests.tui.driving import opened, press, screen_text, settle
from tracelens.tui.views import trend

pytestmark = pytest.mark.anyio


def row(app, label):
    return next(line for line in screen_text(app).splitlines() if line.strip("│ ").startswith(label))


async def test_recordings_appear_and_are_opened_and_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(trend, "POLL", 0.2)
    job = tmp_path / "job"
    record(job, "step_1")
    async with opened(record(job, "step_2"), size=(80, 24)) as pilot:
        app = pilot.app
        await press(pilot, "9")
        assert "open" in row(app, "step_2") and "Too few to tell" in screen_text(app)

        async def written(text, **recording):
            record(job, "step_3", idle_us=500, **recording)
            for _ in range(300):
                if text in screen_text(app):
                    return
                await pilot.pause(0.1)
                await settle(pilot)
            pytest.fail(f"{text} did not appear")

        await written("1 waiting", ranks=[0])
        await press(pilot, "down", "enter")
        assert app.screen.diagnosis.analysis.run.label == "job/step_2"
        await written("3 recordings", ranks=[1])
        await press(pilot, "enter")
        assert (app.screen.diagnosis.analysis.run.label, app.screen.against) == ("job/step_3", None)
        await press(pilot, "9", "space", "up", "up", "enter")
        labels = [run.analysis.run.label for run in (app.screen.diagnosis, app.screen.against)]
        assert labels == ["job/step_1", "job/step_3"]


async def test_a_run_with_no_siblings_says_how_to_get_them_and_all_tabs_fit(handmade):
    async with opened(handmade, size=(80, 24)) as pilot:
        await press(pilot, "8")
        tabs = screen_text(pilot.app).splitlines()[1]
        assert tabs.split()[::2] == list("123456789") and "8 Breakdown" in tabs and "9 Trend" in tabs
        await press(pilot, "9")
        assert "A trend needs several recordings" in screen_text(pilot.app)
        await press(pilot, "question_mark")
        assert "1-9" in screen_text(pilot.app)
