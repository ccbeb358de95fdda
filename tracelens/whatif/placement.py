"""Where buckets are issued and awaited. A station is a position in a region's `places`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import NamedTuple

import msgspec

from tracelens.model.schedule import Action, Bucket, GraphSchedule, Operation
from tracelens.whatif.regions import Region


@dataclass(slots=True, eq=False)
class Load:
    """A bucket, as placement sees it."""

    operation: Operation
    members: tuple[int, ...]
    size: int
    first: int  # the station of its first member
    last: int
    then: "Load | None" = None  # HSDP's second collective for the same gradients


class Reach(NamedTuple):
    """How far a gather runs ahead of its use, or a reduction's wait behind its issue."""

    buckets: int  # at least this many
    between: float = -1  # and further, while the buckets in between hold no more bytes than this


IN_PLACE, ONE_BUCKET, WHOLE_REGION = Reach(0), Reach(1), Reach(1, inf)


class Step(NamedTuple):
    """Steps sort in the order of execution: at one station, issues come before waits, so that the link stays busy."""

    station: int
    turn: int
    number: int
    is_wait: bool
    load: Load


def load_of(region: Region, operation: Operation, members: Sequence[int], with_replicas: bool = True) -> Load:
    """For gradients under HSDP, it is the first of their two collectives."""
    slots, stations = region.slots[operation], [region.stations[operation][member] for member in members]
    load = Load(operation, tuple(members), sum(slots[member].size for member in members), min(stations), max(stations))
    replicas = tuple(replica for member in members if (replica := slots[member].replica) is not None)
    if not (replicas and with_replicas):
        return load
    size = sum(region.slots["replica_reduction"][replica].size for replica in replicas)
    partner = Load("replica_reduction", replicas, size, load.first, load.last)
    first, second = (partner, load) if region.replicas_first else (load, partner)
    first.then = second
    return first


def in_order(operation: Operation, loads: Iterable[Load]) -> list[Load]:
    return sorted(loads, key=attrgetter("first" if operation == "gather" else "last"))


def _furthest(loads: Sequence[Load], reach: Reach) -> list[int]:
    """For each load, the index of the earliest that lies within reach before it. Below 0 is the region's edge."""
    through = [0, *accumulate(load.size for load in loads)]
    indices, earliest = [], -1
    for index in range(len(loads)):
        while earliest < index and through[index] - through[earliest + 1] > reach.between:
            earliest += 1
        indices.append(min(earliest, index - reach.buckets))
    return indices


def issue_stations(gathers: Sequence[Load], reach: Reach) -> list[int]:
    if reach == IN_PLACE:
        return [load.first for load in gathers]
    return [gathers[index].first if index > 0 else 0 for index in _furthest(gathers, reach)]


def wait_stations(reductions: Sequence[Load], reach: Reach, end: int) -> list[int]:
    backwards = reductions[::-1]
    return [backwards[index].last if index >= 0 else end for index in _furthest(backwards, reach)][::-1]


def gather_steps(gathers: Sequence[Load], issues: Sequence[int]) -> list[Step]:
    steps = [
        Step(station, 0, number, False, load)
        for number, (load, station) in enumerate(zip(gathers, issues, strict=True))
    ]
    return steps + [Step(load.first, 2, number, True, load) for number, load in enumerate(gathers)]


def reduction_steps(reductions: Sequence[Load], waits: Sequence[int], handovers: Sequence[int] | None) -> list[Step]:
    """At its handover a load is awaited and its second collective issued. Only HSDP has any."""
    steps = []
    for number, (load, wait) in enumerate(zip(reductions, waits, strict=True)):
        steps.append(Step(load.last, 1, 2 * number, False, load))
        if load.then is None or handovers is None:
            steps.append(Step(wait, 3, 2 * number, True, load))
            continue
        handover = handovers[number]
        steps += [Step(handover, 3, 2 * number, True, load), Step(handover, 3, 2 * number + 1, False, load.then)]
        steps.append(Step(max(wait, handover), 4, number, True, load.then))
    return steps


class Reaches(NamedTuple):
    ahead: Reach  # of gathers
    behind: Reach  # of reductions
    handover: Reach  # of the first of HSDP's two collectives


def place(region: Region, gathers: Sequence[Load], reductions: Sequence[Load], reaches: Reaches) -> list[Step]:
    end = len(region.places) - 1
    waits, handovers = wait_stations(reductions, reaches.behind, end), None
    if region.slots["replica_reduction"]:
        handovers = wait_stations(reductions, reaches.handover, end)
        if reaches.behind != IN_PLACE:  # the second collective gets a bucket's compute to hide behind, too
            waits = list(map(max, waits, [*handovers[1:], end]))
    issues = issue_stations(gathers, reaches.ahead)
    return sorted(gather_steps(gathers, issues) + reduction_steps(reductions, waits, handovers))


def as_schedule(region: Region, steps: Iterable[Step]) -> GraphSchedule:
    ordered = sorted(steps)
    numbers = {load: number for number, load in enumerate(step.load for step in ordered if not step.is_wait)}
    return msgspec.structs.replace(
        region.listing,
        buckets=tuple(Bucket(load.operation, load.members) for load in numbers),
        actions=tuple(
            Action("wait" if step.is_wait else "issue", numbers[step.load], region.places[step.station])
            for step in ordered
        ),
    )
