"""Whether a schedule is well formed, whatever graph it is meant for."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tracelens.model.schedule import OPERATIONS, GraphSchedule, Schedule


def schedule_fault(schedule: Schedule) -> str | None:
    """The first thing that is wrong with the schedule, if anything is."""
    if not schedule.graphs:
        return "`schedule` has no graphs"
    for number, graph in enumerate(schedule.graphs):
        if fault := next(_bucket_faults(graph), None) or next(_action_faults(graph), None):
            return f"in `schedule.graphs[{number}]`: {fault}"
    return None


def _bucket_faults(graph: GraphSchedule) -> Iterator[str]:
    for number, bucket in enumerate(graph.buckets):
        listed = len(graph.members(bucket.operation))
        if not bucket.members:
            yield f"bucket {number} is empty"
        elif max(bucket.members) >= listed:
            yield f"bucket {number} holds {bucket.operation} {max(bucket.members)}, and the graph lists {listed}"
    homes = Counter((bucket.operation, member) for bucket in graph.buckets for member in bucket.members)
    for operation in OPERATIONS:
        for member in range(len(graph.members(operation))):
            if homes[operation, member] != 1:
                yield f"{operation} {member} is in {homes[operation, member]} buckets, and must be in exactly one"


def _action_faults(graph: GraphSchedule) -> Iterator[str]:
    anchored = {"use": ("gathers", len(graph.gathers)), "ready": ("reductions", len(graph.reductions))}
    verbs: dict[int, list[str]] = defaultdict(list)
    for number, action in enumerate(graph.actions):
        verbs[action.bucket].append(action.verb)
        anchor, member = action.place.anchor, action.place.member
        if action.bucket >= len(graph.buckets):
            yield f"action {number} names bucket {action.bucket}, and the graph has {len(graph.buckets)}"
        elif anchor in anchored:
            noun, listed = anchored[anchor]
            if member is None or member >= listed:
                yield f"action {number} is placed at {anchor!r}, whose `member` must be one of the {listed} {noun}"
        elif member is not None:
            yield f"action {number} is placed at {anchor!r}, which takes no `member`"
    for number in range(len(graph.buckets)):
        if verbs[number] != ["issue", "wait"]:
            listing = ", ".join(verbs[number]) or "none"
            yield f"bucket {number} must be issued once and then awaited once; its actions are {listing}"
