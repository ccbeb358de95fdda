"""A quick estimate of one region's time under a schedule: one rank, and one queue for each link.

The search tries thousands of schedules with it. The simulator has the last word.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracelens.whatif.costs import Costs
from tracelens.whatif.layout import Site
from tracelens.whatif.memory import Span
from tracelens.whatif.placement import Load, Step
from tracelens.whatif.regions import Region

SLOWER_LINK = 1.2  # at least; a schedule has to do well on such a link too


class _Cost(NamedTuple):
    at_issue: float
    taken: float  # from the compute beside it
    at_wait: float
    link: str | None
    expected: float
    slow: float


class Estimator:
    """Twins are regions that get one schedule. Their median timing is used, and the memory of each has to fit."""

    def __init__(self, twins: Sequence[Site], costs: Costs, slow_costs: Costs, budget: float) -> None:
        self._site, self._costs, self._slow_costs = twins[0], costs, slow_costs
        region = self.region = twins[0].region
        stretches = np.median([_stretches(region, twin.region) for twin in twins], axis=0)
        self._times: list[float] = np.r_[0, np.cumsum(stretches)].tolist()
        self._room = np.min([twin.step_peak + budget - twin.liveness.rest for twin in twins], axis=0)
        issuing = sum(source.host_cost for sources in region.sources.values() for source in sources)
        launching = 0 if region.graph.inline else region.end.host - region.start.host
        # Where the host is the limit, its time is the stream's.
        self._host_bound = launching > self._times[-1] > 0
        if self._host_bound and launching - issuing > self._times[-1]:
            self._times = [time * (launching - issuing) / self._times[-1] for time in self._times]
        self._loads: dict[Load, _Cost] = {}

    def _cost(self, load: Load) -> _Cost:
        source, size = self.region.slots[load.operation][load.members[0]].source, load.size
        charge = self._site.overheads.charge(load.operation, source, size, len(load.members) > 1, self._costs)
        expected = self._costs.time(source, size, True)
        slow = max(self._slow_costs.time(source, size, True), SLOWER_LINK * expected)
        at_issue = charge.at_issue + source.host_cost * self._host_bound
        cost = self._loads[load] = _Cost(
            at_issue, self._costs.taken_from_compute(size), charge.at_wait, source.link, expected, slow
        )
        return cost

    def time(self, steps: Sequence[Step]) -> float:
        """The mean of the region's time on the expected link and on a slow one."""
        times, costs = self._times, self._loads
        busy = stall = slow_stall = 0.0  # the stream's time is its compute, plus `busy`, plus its stall
        free: dict[str | None, tuple[float, float]] = {}
        ends: dict[Load, tuple[float, float]] = {}
        for station, _, _, is_wait, load in steps:
            at_issue, taken, at_wait, link, expected, slow = costs.get(load) or self._cost(load)
            if is_wait:
                now, (end, slow_end) = times[station] + busy, ends[load]
                if end - now > stall:
                    stall = end - now
                if slow_end - now > slow_stall:
                    slow_stall = slow_end - now
                busy += at_wait
            else:
                busy += at_issue
                now, (end, slow_end) = times[station] + busy, free.get(link, (0.0, 0.0))
                free[link] = ends[load] = max(end, now + stall) + expected, max(slow_end, now + slow_stall) + slow
                busy += taken
        return times[-1] + busy + (stall + slow_stall) / 2

    def excess_memory(self, steps: Sequence[Step]) -> float:
        """Bytes over the budget; 0 if it fits."""
        issues = {step.load: step.station for step in steps if not step.is_wait}
        spans = (Span(load.operation, load.members, issues[load], at) for at, _, _, is_wait, load in steps if is_wait)
        return max(float((self._site.liveness.live(spans) - self._room).max()), 0)


def _stretches(lead: Region, twin: Region) -> np.ndarray:
    """The twin's time between the lead's stations."""
    return np.diff(np.maximum.accumulate(twin.graph.unscheduled[[twin.point(place).position for place in lead.places]]))
