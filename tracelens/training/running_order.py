"""The order in which a graph's collectives, waits and main compute really run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch.fx import Graph, Node

from tracelens.training.graph_nodes import (
    COLLECTIVE_NAMESPACES,
    collective_kind,
    is_main_compute,
    is_wait,
    kind_of_op,
    op_name,
    reach,
)

_CALL = re.compile(r"\s*(?:(\w+) = )?(?:torch\.ops\.(\w+)\.(\w+)\.\w+|extern_kernels\.(?:bias_)?(\w+))\((.*)")
_ITEM = re.compile(r"\s*(\w+) = (\w+)\[\d+\]")  # one result of a coalesced collective
_BUFFER = re.compile(r"\b(?:buf\d+|[a-z]+_\d+|arg\d+_\d+)\b")
_OUT = re.compile(r"out=(?:reinterpret_tensor\()?(\w+)")
_PARTITION = re.compile(r"partitions\[(\d+)\]\(")

What = Literal["collective", "wait", "compute"]


class Step(NamedTuple):
    what: What
    node: Node | None  # for a wait, its collective; None for compute that was not found in the graph
    op: str = ""


def as_written(graph: Graph) -> list[Step]:
    """For a graph that runs node by node."""
    steps = []
    for node in graph.nodes:
        if collective_kind(node):
            steps.append(Step("collective", node))
        elif is_wait(node):
            behind = reach([node], lambda source: () if collective_kind(source) else source.all_input_nodes[:1])
            if collective_kind(behind[-1]):
                steps.append(Step("wait", behind[-1]))
        elif is_main_compute(op_name(node)):
            steps.append(Step("compute", node, op_name(node)))
    return steps


def as_generated(graph: Graph, source: str) -> list[Step]:
    """For a graph that Inductor turned into `source`, in which buffers are numbered in the graph's order."""
    calls = _calls(source)
    in_graph: dict[str, list[Node]] = defaultdict(list)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in sorted(graph.nodes, key=lambda node: position.get(node.kwargs.get("out"), position[node])):
        if collective_kind(node) or is_main_compute(op_name(node)):
            in_graph[op_name(node).rstrip("_")].append(node)

    node_of: dict[int, Node] = {}
    for op, nodes in in_graph.items():
        by_buffer = sorted((call.buffer, index) for index, call in enumerate(calls) if call.op == op)
        if len(by_buffer) == len(nodes):  # a product that became a generated kernel breaks the count
            node_of |= {index: node for (_, index), node in zip(by_buffer, nodes, strict=True)}
        elif collective_kind(nodes[0]):
            raise ValueError(f"the graph has {len(nodes)} of {op}, and its generated code has {len(by_buffer)}")
    return [
        Step(call.what, node_of.get(index if call.awaits is None else call.awaits), call.op)
        for index, call in enumerate(calls)
    ]


class _Call(NamedTuple):
    what: What
    op: str = ""
    buffer: int = 0  # the number of the one that it writes
    awaits: int | None = None  # counts the calls, from 0


def _calls(source: str) -> list[_Call]:
    calls: list[_Call] = []
    issuer: dict[str, int] = {}  # by buffer
    for line in _lines(source):
        if call := _CALL.match(line):
            result, namespace, op, kernel, rest = call.groups()
            op = (op or kernel).rstrip("_")
            buffer = result or next(iter(_OUT.findall(rest) or _BUFFER.findall(rest)), "")
            number = int(buffer[3:]) if buffer.startswith("buf") else 0
            if op == "wait_tensor" and buffer in issuer:
                calls.append(_Call("wait", awaits=issuer[buffer]))
            elif namespace in COLLECTIVE_NAMESPACES and kind_of_op(op):
                issuer[buffer] = len(calls)
                calls.append(_Call("collective", op, number))
            elif is_main_compute(op):
                calls.append(_Call("compute", op, number))
        elif (item := _ITEM.match(line)) and item[2] in issuer:
            issuer[item[1]] = issuer[item[2]]
    return calls


def _lines(source: str) -> Iterator[str]:
    """Those of the function `call`, with the partitions that CUDA graphs need in their places."""
    lines = source.split("\n")
    bodies = {
        function.name: lines[function.lineno : function.end_lineno]
        for statement in ast.parse(source).body
        for function in (statement.body if isinstance(statement, ast.ClassDef) else [statement])
        if isinstance(function, ast.FunctionDef)
    }
    for line in bodies["call"]:
        partition = _PARTITION.search(line)
        yield from bodies[f"partition_{partition[1]}"] if partition else [line]
