"""Finding the collectives that move parameters and their gradients, and leaving all others alone."""

from collections.abc import Iterator, Mapping

from torch.fx import Graph, Node

from tracelens.model.schedule import OPERATIONS, GraphSchedule, Member, Operation
from tracelens.training.graph_nodes import (
    Storages,
    collective_kind,
    group_name,
    is_main_compute,
    is_tensor,
    is_wait,
    only_moves_data,
    op_name,
    reach,
    unsharded_elements,
)

Names = Mapping[Node, str | None]
Members = dict[Operation, list[Node]]

# A key of a node's `meta`, which follows the node into the forward and the backward graph.
_LABEL = "tracelens_member"
_ACCUMULATES = frozenset({"add", "add_", "mul", "mul_", "div", "div_", "copy", "copy_"})


def label_members(graph: Graph, parameters: Names, gradients: Names) -> None:
    """`parameters` are the graph's inputs that hold one, and `gradients` the outputs that hold a parameter's."""
    for node in graph.nodes:
        if _is_plain(node, "all_gather_into_tensor") and (source := parameter_behind(node.args[0], parameters)):
            node.meta[_LABEL] = ("gather", parameters[source])

    storages = Storages(graph)
    accumulators = [node for node in graph.find_nodes(op="placeholder") if storages.writers_of(node)]
    all_reduces: dict[Node, str | None] = {}
    for end, name in {**dict.fromkeys(node for node in accumulators if node not in parameters), **gradients}.items():
        sharded = _upstream(end, storages)
        for reduction in (node for node in sharded if _is_plain(node, "reduce_scatter_tensor")):
            reduction.meta[_LABEL] = ("reduction", name)
            path = (*sharded, *_upstream(reduction.args[0], storages))
            all_reduces |= {node: name for node in path if _is_plain(node, "all_reduce")}
    # Tensor parallelism all-reduces some gradients too, but its group also carries activations.
    other_groups = {group_name(node) for node in graph.nodes if collective_kind(node) and node not in all_reduces}
    for node, name in all_reduces.items():
        if group_name(node) not in other_groups:
            node.meta[_LABEL] = ("replica_reduction", name)


def labelled_members(graph: Graph) -> Members:
    """In the graph's order."""
    members: Members = {operation: [] for operation in OPERATIONS}
    for node in graph.nodes:
        if _LABEL in node.meta and collective_kind(node):
            members[node.meta[_LABEL][0]].append(node)
    return members


def parameter_name(member: Node) -> str | None:
    name: str | None = member.meta[_LABEL][1]
    return name


def listing(members: Members) -> GraphSchedule:
    """The lists that identify the graph, with no buckets."""
    gathers, reductions, replica_reductions = (
        tuple(Member(unsharded_elements(node), parameter_name(node)) for node in members[operation])
        for operation in OPERATIONS
    )
    return GraphSchedule(gathers, reductions, replica_reductions)


def wait_of(member: Node) -> Node:
    """The first, where reads of one weight share a gather and each awaits it."""
    return min(member.users)


def drop_repeated_waits(member: Node) -> None:
    first, *repeats = sorted(member.users)
    for wait in repeats:
        wait.replace_all_uses_with(first)
        member.graph.erase_node(wait)


def parameter_behind(node: Node, parameters: Names) -> Node | None:
    """The input from which alone the node is made, without communication or a product, if that is a parameter."""

    def ends_the_search(ancestor: Node) -> bool:
        return is_wait(ancestor) or is_main_compute(op_name(ancestor))

    ancestors = reach([node], lambda ancestor: () if ends_the_search(ancestor) else ancestor.all_input_nodes)
    inputs = [ancestor for ancestor in ancestors if ancestor.op == "placeholder" and is_tensor(ancestor)]
    if len(inputs) == 1 and inputs[0] in parameters and not any(map(ends_the_search, ancestors)):
        return inputs[0]
    return None


def _is_plain(node: Node, name: str) -> bool:
    """Whether it is that collective, of one tensor, and only its waits read it."""
    return op_name(node) == name and bool(node.users) and all(map(is_wait, node.users))


def _upstream(gradient: Node, storages: Storages) -> list[Node]:
    """Back through copies, sums and all-reduces, as far as a reduce-scatter or the compute of the gradient."""

    def sources(node: Node) -> Iterator[Node]:
        yield from storages.writers_of(node)
        if only_moves_data(node) or is_wait(node) or op_name(node) in (*_ACCUMULATES, "all_reduce"):
            yield from node.all_input_nodes

    return reach([gradient], sources)
