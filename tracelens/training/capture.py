"""Recording a training loop with the profiler options that tracelens needs."""

import gc
import gzip
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import orjson
import torch

from tracelens.model.errors import TracelensError
from tracelens.model.files import atomic_write
from tracelens.model.units import count
from tracelens.training.facts import graph_facts, run_facts
from tracelens.training.graph_watch import GraphWatch
from tracelens.training.trace_folder import prepare_folder
from tracelens.training.trace_metadata import publisher

GZIP_LEVEL = 3  # training stands still while the file is written


class Capture:
    """The handle that `capture` yields."""

    def __init__(
        self, profiler: "torch.profiler.profile | None", after_step: Callable[[], None] = lambda: None
    ) -> None:
        self._profiler = profiler
        self._after_step = after_step
        self.path: Path | None = None  # this rank's trace, once it is written

    def step(self) -> None:
        """Mark the end of a training step."""
        if self._profiler is not None:
            self._profiler.step()
            self._after_step()


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    model: "torch.nn.Module | None" = None,
    *,
    skip: int = 5,
    steps: int = 5,
    memory: bool = False,
    ranks: Collection[int] | None = None,
    compile_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    tokens_per_step: int | None = None,
) -> Iterator[Capture]:
    """Let `skip` steps pass, record the next `steps`, and write `folder/rank<N>.json.gz`. The loop may run on.

        with tracelens.capture("traces/before", model) as recording:
            for batch in batches:
                train_step(batch)
                recording.step()

    `model` supplies parameter names and compile options; pass `compile_options` where a function was compiled instead.
    `memory` adds allocator events. `ranks` limits recording to those global ranks. `tokens_per_step` is that
    of the whole job, and gives tokens a second.
    """
    if skip < 1 or steps < 1:
        raise TracelensError(f"capture needs skip >= 1, to warm up, and steps >= 1; got skip={skip}, steps={steps}")
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TracelensError(f"capture's `model` must be an nn.Module; got {type(model).__name__}")
    rank = _global_rank()
    target = prepare_folder(folder, overwrite, "overwrite=True") / f"rank{rank}.json.gz"
    if ranks is not None and rank not in ranks:
        yield Capture(None)
        return

    facts = run_facts(model, compile_options) | ({"tokens_per_step": int(tokens_per_step)} if tokens_per_step else {})
    graphs = GraphWatch(model)
    gc_spans = _GarbageCollectionSpans()
    finished = False

    def save(profiler: "torch.profiler.profile") -> None:
        nonlocal finished
        finished = True
        gc_spans.remove()
        try:
            records = graphs.records()
            of_graphs = graph_facts(records, graphs.exact_plan()) if records else publisher.graph_facts
            _write(profiler, orjson.dumps(facts | of_graphs), target)
            recording.path = target
        except (TracelensError, OSError, RuntimeError) as error:  # a lost trace must not end the training job
            warnings.warn(f"tracelens could not save {target}: {error}", stacklevel=2)

    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=skip - 1, warmup=1, active=steps, repeat=1),
        on_trace_ready=save,
        record_shapes=True,
        profile_memory=memory,
        experimental_config=torch.profiler._ExperimentalConfig(enable_cuda_sync_events=True),
    )

    def leave_recorded_steps_alone() -> None:
        if profiler.step_num >= skip:
            graphs.stop()

    recording = Capture(profiler, leave_recorded_steps_alone)
    with ExitStack() as stack:
        stack.enter_context(publisher.paused())
        graphs.start()
        stack.callback(graphs.stop)
        gc.callbacks.append(gc_spans.callback)
        stack.callback(gc_spans.remove)
        stack.enter_context(profiler)
        yield recording
    if profiler.step_num < skip + steps:
        warnings.warn(
            f"tracelens {'cut the trace short' if finished else 'recorded nothing'}: the loop called step() "
            f"{count(profiler.step_num, 'time')}, and skip={skip} with steps={steps} needs {skip + steps}",
            stacklevel=3,
        )


class _GarbageCollectionSpans:
    """Marks Python's collections in the trace. The profiler's own option for that works only with costly stacks."""

    def __init__(self) -> None:
        self._span: Any = None
        self.callback = torch.compiler.disable(self._mark)  # a collection can start inside compiled code

    def _mark(self, phase: str, _details: dict[str, int]) -> None:
        if phase == "start":
            self._span = torch._C._profiler._RecordFunctionFast("Python GC")
            self._span.__enter__()
        elif self._span is not None:
            self._span.__exit__(None, None, None)
            self._span = None

    def remove(self) -> None:
        if self.callback in gc.callbacks:
            gc.callbacks.remove(self.callback)


def _global_rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    variable = os.environ.get("RANK", "")
    return int(variable) if variable.isdecimal() else 0


def _write(profiler: "torch.profiler.profile", facts: bytes, target: Path) -> None:
    """The facts are spliced in here, because Kineto's metadata call breaks any string that holds a quote."""
    with tempfile.TemporaryDirectory() as scratch:
        exported = Path(scratch, target.stem)
        profiler.export_chrome_trace(str(exported))
        with exported.open("rb") as source, atomic_write(target) as stream:
            _, brace, rest = source.read(64).partition(b"{")
            if not brace:
                raise TracelensError("the profiler exported no trace")
            with gzip.GzipFile(filename="", mode="wb", compresslevel=GZIP_LEVEL, fileobj=stream) as packed:
                packed.write(b'{\n  "tracelens": ' + facts + b"," + rest)
                shutil.copyfileobj(source, packed)
