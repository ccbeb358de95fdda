"""Open a run in the app without a terminal, and end as soon as its overview is drawn."""

import os
import sys

from textual.pilot import Pilot

from tracelens.tui.app import TracelensApp
from tracelens.tui.screens.run import RunScreen


async def wait_for_the_run(pilot: Pilot) -> None:
    while not isinstance(pilot.app.screen, RunScreen):
        await pilot.pause(0.05)
    await pilot.pause()
    os._exit(0)  # quitting would wait for the search, which goes on behind the first screen


if __name__ == "__main__":
    TracelensApp(sys.argv[1:]).run(headless=True, size=(132, 42), auto_pilot=wait_for_the_run)
    sys.exit("The app ended before it showed the run.")
