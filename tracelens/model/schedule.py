"""A schedule as data. The simulator predicts this object, and the graph pass imposes it."""

from typing import Annotated, Literal, get_args

import msgspec

Index = Annotated[int, msgspec.Meta(ge=0)]
# A parameter's all-gather, a gradient's reduce-scatter, and HSDP's all-reduce of a gradient between replicas.
Operation = Literal["gather", "reduction", "replica_reduction"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)


class _Data(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Member(_Data, frozen=True):
    """One collective of the graph as it is traced, before anything merges or moves it."""

    elements: Index  # of the larger of its input and its output
    name: str | None = None  # of its parameter, where that is known


class Bucket(_Data, frozen=True):
    operation: Operation
    members: tuple[Index, ...]  # positions in the graph's list for that operation


class Place(_Data, frozen=True):
    """A point in a graph's compute, which no schedule moves, and which a trace and a graph both show.

    "use" is just before the first compute that needs `gathers[member]`. "ready" is just after the compute that
    produces the gradient of `reductions[member]`. Actions run in the order in which they are listed: one whose place
    lies before that of an earlier action runs straight after that action.
    """

    anchor: Literal["start", "use", "ready", "end"]
    member: Index | None = None


class Action(_Data, frozen=True):
    verb: Literal["issue", "wait"]
    bucket: Index  # position in the graph's `buckets`
    place: Place


class GraphSchedule(_Data, frozen=True):
    """The schedule of one compiled graph: a forward graph, a backward graph, or one that holds both.

    The three lists are in the graph's own order, and identify it. Every member is in exactly one bucket, and every
    bucket is issued once and awaited once. `actions` is in the order of execution.
    """

    gathers: tuple[Member, ...] = ()
    reductions: tuple[Member, ...] = ()
    replica_reductions: tuple[Member, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    actions: tuple[Action, ...] = ()

    def members(self, operation: Operation) -> tuple[Member, ...]:
        lists = {"gather": self.gathers, "reduction": self.reductions, "replica_reduction": self.replica_reductions}
        return lists[operation]


class Schedule(_Data, frozen=True):
    """One entry for each different graph of a step, on any pipeline stage."""

    graphs: tuple[GraphSchedule, ...]
