"""Slow work, off the thread that draws."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from textual.widget import Widget

from tracelens.model.errors import Cancelled, TracelensError, describe_bug
from tracelens.model.units import printable

T = TypeVar("T")

# A diagnosis fills its caches as it is read, so only one thread at a time may work on one.
DIAGNOSIS_LOCK = threading.Lock()


class AnalysisFailed(TracelensError):
    """A bug in tracelens. The app says so and goes on."""


async def in_thread(work: Callable[[], T], lock: "threading.Lock | None" = None) -> T:
    """Textual's own threads are waited for at exit. This one is not, so `q` never waits for a search."""
    result: Future[T] = Future()

    def run() -> None:
        with lock or threading.Lock():
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work())
                except (Cancelled, TracelensError) as error:
                    result.set_exception(error)
                except BaseException as error:  # a panic in polars is no Exception
                    message = f"This could not be worked out, which is a bug in tracelens ({describe_bug(error)})."
                    result.set_exception(AnalysisFailed(message))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def run_then(
    owner: Widget,
    work: Callable[[], T],
    then: Callable[[T], object],
    group: str | None = None,
    lock: "threading.Lock | None" = None,
    failed: Callable[[str], object] | None = None,
) -> None:
    """Call `then(work())`, unless `owner` is gone or has since started other work of the same `group`.

    An error's message goes to `failed`, or else into a notification.
    """

    async def run() -> None:
        try:
            result = await in_thread(work, lock)
        except Cancelled:
            return
        except TracelensError as error:
            owner.call_later(failed or partial(owner.notify, severity="error", markup=False), printable(str(error)))
        else:
            owner.call_later(then, result)

    owner.run_worker(run, group=group or "default", exclusive=group is not None)  # type: ignore[arg-type]
