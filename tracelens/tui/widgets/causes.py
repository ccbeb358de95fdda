"""Why time is lost in a typical step, largest cause first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from textual.content import Content

from tracelens.advice import wording
from tracelens.advice.diagnosis import Diagnosis, Place
from tracelens.model import units
from tracelens.model.terms import Cause, IdleCause
from tracelens.tui.view import ShowPlace
from tracelens.tui.widgets.bars import EXPOSED, IDLE, Ink, bar, muted, plain, wrapped
from tracelens.tui.widgets.findings import Findings

MINOR = 0.01  # of the step; such causes share a row
MAJOR = 0.1  # such a cause gets its meaning even where that takes a line
BAR, WIDTH_FOR_MEANINGS = 16, 92


@dataclass(frozen=True)
class _Loss:
    ink: Ink
    label: str
    time: float
    meaning: str
    culprit: str
    place: Callable[[], Place | None]


class Causes(Findings):
    def __init__(self, diagnosis: Diagnosis, *, id: str) -> None:
        super().__init__(id=id)
        self._diagnosis, self._span = diagnosis, diagnosis.analysis.times.span
        self._losses = [*self._exposed(), *self._idle()] if self._span else []
        nothing = "" if self._losses else "No time is lost: the device always computes."
        self.show([partial(self._lines, loss) for loss in self._losses], lambda width: _note(nothing, width))

    def _exposed(self) -> Iterator[_Loss]:
        diagnosis = self._diagnosis
        minor = self._minor(list(diagnosis.analysis.causes.items()))
        for cause, time in diagnosis.analysis.causes.items():
            if cause not in minor:
                culprit = _late_ranks(diagnosis) if cause is Cause.LATE_PEER else ""
                place = partial(diagnosis.longest_stretch, cause)
                yield _Loss(EXPOSED, wording.label(cause), time, wording.CAUSES[cause], culprit, place)
        if minor:
            yield _rest(EXPOSED, "other exposed", minor, partial(diagnosis.longest_stretch, *map(Cause, minor)))

    def _idle(self) -> Iterator[_Loss]:
        diagnosis = self._diagnosis
        minor = self._minor(list(diagnosis.analysis.idle_causes.items()))
        for cause, time in diagnosis.analysis.idle_causes.items():
            if cause not in minor:
                culprit = _syncing_op(diagnosis) if cause is IdleCause.HOST_SYNC else ""
                place = partial(diagnosis.longest_idle, cause)
                yield _Loss(IDLE, wording.label(cause), time, wording.IDLE_CAUSES[cause], culprit, place)
        if minor:
            rest = _rest(IDLE, "other idle", minor, partial(diagnosis.longest_idle, *map(IdleCause, minor)))
            sync = _syncing_op(diagnosis) if IdleCause.HOST_SYNC in minor else ""
            yield replace(rest, meaning=f"{rest.meaning}; {sync}") if sync else rest

    def _minor(self, causes: list[tuple[str, float]]) -> dict[str, float]:
        minor = {cause: time for cause, time in causes[1:] if time < MINOR * self._span}
        return minor if len(minor) > 1 else {}

    def _lines(self, loss: _Loss, width: int) -> list[Content]:
        label = max(len(own.label) for own in self._losses)
        line = Content.assemble(
            loss.ink(),
            f" {loss.label:<{label}} {units.duration(loss.time):>7} ",
            muted(f"{units.percent(loss.time / self._span):>4} "),
        )
        share = loss.time / (max(own.time for own in self._losses) or 1)
        note = plain(loss.culprit, "$warning") if loss.culprit else muted(loss.meaning)
        if width >= WIDTH_FOR_MEANINGS:
            return wrapped(note, width, line + bar(share, BAR, loss.ink) + " ")
        line += bar(share, max(width - len(line), 0), loss.ink)
        # The verdict has put the first one in words already.
        explained = loss.time >= MAJOR * self._span and loss is not self._losses[0] and loss.meaning != loss.label
        return [line, *(wrapped(note, width, "  ") if loss.culprit or explained else ())]

    def on_cursor_list_chosen(self, message: Findings.Chosen) -> None:
        message.stop()
        if place := self._losses[message.index].place():
            self.post_message(ShowPlace(place))


def _note(text: str, width: int) -> list[Content]:
    return wrapped(muted(text), width) if text else []


def _rest(ink: Ink, label: str, causes: dict[str, float], place: Callable[[], Place | None]) -> _Loss:
    return _Loss(ink, label, sum(causes.values()), ", ".join(map(wording.label, causes)), "", place)


def _late_ranks(diagnosis: Diagnosis) -> str:
    analysis = diagnosis.analysis
    if analysis.stages and sum(late.peer_wait for late in diagnosis.stragglers) < analysis.causes[Cause.LATE_PEER] / 2:
        return "mostly pipeline stages that wait for one another"
    if not diagnosis.stragglers:
        return ""
    worst, *others = diagnosis.stragglers
    doing = f": {worst.doing}" if worst.doing else ""
    also = f"; also {units.ranks(sorted(own.rank for own in others))}" if others else ""
    return f"rank {worst.rank} is {units.duration(worst.lag)} late{doing}{also}"


def _syncing_op(diagnosis: Diagnosis) -> str:
    syncs = diagnosis.analysis.host_syncs
    return f"{syncs['op'][0] or syncs['call'][0]} waits for the device" if len(syncs) else ""
