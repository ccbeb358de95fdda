"""A plan's schedule, held against what a trace ran. Sizes and order tell, so no graph record is needed."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple

import msgspec

from tracelens.model.schedule import OPERATIONS, Action, Bucket, GraphSchedule, Operation, Schedule
from tracelens.schemes.scheme import Adherence
from tracelens.whatif.packing import as_recorded
from tracelens.whatif.regions import Region


class _Turn(NamedTuple):
    verb: str
    operation: Operation
    elements: int

    def __str__(self) -> str:
        return f"the {self.verb} of a {self.operation.replace('_', ' ')} of {self.elements:,} elements"


def as_run(region: Region) -> GraphSchedule:
    """The recorded buckets and their order. Each action is at the place that is nearest to where it was seen."""
    buckets = [Bucket(name, tuple(members)) for name in OPERATIONS for members in as_recorded(region.slots[name])]
    seen = []
    for number, bucket in enumerate(buckets):
        source = region.slots[bucket.operation][bucket.members[0]].source
        seen += [(source.issue, "issue", number), (max(source.wait or region.end, source.issue), "wait", number)]
    actions, station = [], 0
    for point, verb, number in sorted(seen, key=itemgetter(0)):
        station = max(station, region.nearest_station(point, station))
        actions.append(Action("wait" if verb == "wait" else "issue", number, region.places[station]))
    return msgspec.structs.replace(region.listing, buckets=tuple(buckets), actions=tuple(actions))


def adherence(schedule: Schedule, regions: Sequence[Region]) -> Adherence:
    with_buckets = in_order = 0
    differences, ran = [], [as_run(region) for region in regions]
    planned = [_turns(graph) for graph in schedule.graphs]
    for graph in ran:
        turns = _turns(graph, any(planned.replica_reductions for planned in schedule.graphs))
        nearest = min(planned, key=lambda plan: (abs(_elements(plan) - _elements(turns)), plan != turns))
        with_buckets += Counter(turns) == Counter(nearest)
        in_order += turns == nearest
        differences += [pair for pair in zip_longest(nearest, turns, fillvalue="nothing more") if pair[0] != pair[1]][
            :1
        ]
    difference = "the plan has {} where the trace has {}".format(*differences[0]) if differences else None
    return Adherence(len(ran), with_buckets, in_order, difference, tuple(dict.fromkeys(ran)))


def _turns(graph: GraphSchedule, with_replicas: bool = True) -> list[_Turn]:
    sizes = [sum(graph.members(b.operation)[member].elements for member in b.members) for b in graph.buckets]
    turns = (
        _Turn(action.verb, graph.buckets[action.bucket].operation, sizes[action.bucket]) for action in graph.actions
    )
    return [turn for turn in turns if with_replicas or turn.operation != "replica_reduction"]


def _elements(turns: list[_Turn]) -> int:
    return sum(turn.elements for turn in turns)
