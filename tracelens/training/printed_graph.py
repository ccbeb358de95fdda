"""An FX graph from its printed form, which is all that a compiled graph keeps of it, in memory and in the cache."""

import ast
import operator
import re
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._dtype_abbrs import dtype_abbrs

_TENSOR = re.compile(r"(\w+)\[(.*?)\]")
_DTYPES = {abbreviation: dtype for dtype, abbreviation in dtype_abbrs.items()}
_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)")


def parse_graph(text: str) -> Graph:
    """The graph can be read but not run. Nothing in the text is executed, and a dynamic size counts as 0."""
    graph = Graph()
    module = next(statement for statement in ast.parse(text).body if isinstance(statement, ast.ClassDef))
    inputs = []
    for argument in _forward(module).args.args[1:]:
        inputs.append(_described(graph.placeholder(argument.arg), argument.annotation))
    graph.output(_read_body(graph, module, inputs, name=None))
    return graph


def _forward(module: ast.ClassDef) -> ast.FunctionDef:
    return next(statement for statement in module.body if isinstance(statement, ast.FunctionDef))


def _read_body(graph: Graph, module: ast.ClassDef, inputs: list[Any], name: str | None) -> Any:
    forward = _forward(module)
    subgraphs = {statement.name: statement for statement in module.body if isinstance(statement, ast.ClassDef)}
    values: dict[str, Any] = dict(zip((argument.arg for argument in forward.args.args[1:]), inputs, strict=True))

    def value_of(expression: ast.expr | None) -> Any:
        match expression:
            case ast.Name(id=variable):
                return values.get(variable)
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [value_of(item) for item in items]
        return None

    def read(variable: str, expression: ast.expr | None) -> Any:
        match expression:
            case ast.Attribute(attr=attribute) if attribute in subgraphs:
                return attribute
            case ast.Subscript(value=sequence, slice=index) if isinstance(value_of(sequence), Node):
                return graph.create_node("call_function", operator.getitem, (value_of(sequence), value_of(index)))
            case ast.Call(func=function, args=[_, subgraph, *rest]) if ast.unparse(function).endswith("control_deps"):
                # Inductor's overlap scheduler wraps each node that it pins.
                return _read_body(graph, subgraphs[value_of(subgraph)], [value_of(item) for item in rest], variable)
            case ast.Call(func=function, args=positional, keywords=keywords):
                args = tuple(value_of(item) for item in positional)
                kwargs = {keyword.arg: value_of(keyword.value) for keyword in keywords}
                return graph.create_node("call_function", _target(function), args, kwargs, name or variable)
        return None

    for statement in forward.body:
        match statement:
            case ast.AnnAssign(target=ast.Name(id=variable), value=expression, annotation=annotation):
                values[variable] = _described(read(variable, expression), annotation)
            case ast.Assign(targets=[ast.Name(id=variable)], value=expression):
                values[variable] = read(variable, expression)
            case ast.Return(value=expression):
                return value_of(expression)
    return None


def _target(function: ast.expr) -> Any:
    if not (qualified := _OPERATOR.fullmatch(ast.unparse(function))):
        return _other_call
    return operator.attrgetter(".".join(qualified.groups()))(torch.ops)


def _other_call(*_args: object, **_kwargs: object) -> None:
    """Stands for a call of anything but an operator."""


def _described(node: Any, annotation: ast.expr | None) -> Any:
    tensor = _TENSOR.match(str(annotation.value)) if isinstance(annotation, ast.Constant) else None
    if isinstance(node, Node) and tensor and tensor[1] in _DTYPES:
        sizes = [int(size) if size.isdecimal() else 0 for size in tensor[2].split(", ") if size]
        node.meta["val"] = torch.empty(sizes, dtype=_DTYPES[tensor[1]], device="meta")
    return node
