"""What `capture` stores of each compiled graph, under the key "graphs" of its facts."""

from typing import Literal

import msgspec

from tracelens.model.schedule import GraphSchedule, Operation


class _Data(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="node"):
    pass


class CollectiveNode(_Data, frozen=True, tag="collective"):
    kind: str  # a value of `Kind`
    group: str  # the process group's name
    group_size: int
    dtype: str  # as torch names it, such as "bfloat16"
    payload: int  # unsharded bytes
    axis: str | None = None  # the mesh's name for the group
    backward: bool = False
    operation: Operation | None = None  # None unless it moves parameters or their gradients
    members: tuple[int, ...] = ()  # positions in the list for that operation, in the record's `schedule`


class WaitNode(_Data, frozen=True, tag="wait"):
    collective: int  # counts the record's collectives, from 0


class ComputeNode(_Data, frozen=True, tag="compute"):
    """A matrix product or an attention call."""

    op: str
    module: str | None = None
    backward: bool = False


class GraphRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["forward", "backward", "joint"]
    nodes: tuple[CollectiveNode | WaitNode | ComputeNode, ...]  # in the order in which they run
    # Its lists always describe the graph as traced, with names. It has buckets and actions if a plan imposed them.
    schedule: GraphSchedule
