"""Getting a plan into a script that does not mention it."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch

from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan, read_plan
from tracelens.model.terms import Flavour

FSDP2 = (Flavour.FSDP2, Flavour.FSDP2_COMPILED)
_NOT_MET = {
    Flavour.SIMPLE_FSDP: "neither Inductor nor torchtitan's graph trainer compiled a graph that gathers parameters",
    Flavour.DDP: "the job made no DistributedDataParallel",
    **dict.fromkeys(FSDP2, "the job ran no model that `fully_shard` had sharded"),
}


class Imposition:
    """Without a plan it changes nothing, and only has torchtitan's graph stored for a recording."""

    def __init__(self, plan: str | None, records: bool, refuse: Callable[[str], NoReturn]) -> None:
        self._plan = read_plan(plan) if plan else None
        self._records, self._refuse = records, refuse
        self._met = self._in_torchtitan = False

    def confirm(self) -> bool:
        """At the first step: whether there is a plan. One that has had no effect stops the job."""
        if self._plan is None:
            return False
        if self._plan.schedule is not None and not self._in_torchtitan:
            from tracelens.training import applied

            self._met = applied.was_imposed(self._plan)
        if not self._met:
            self._refuse(f"it is for {self._plan.flavour}, and {_NOT_MET[self._plan.flavour]}")
        return True

    def watch_torch(self) -> None:
        if self._plan and self._plan.flavour is Flavour.SIMPLE_FSDP:
            self._watch_compile(self._plan)
        elif self._plan and self._plan.flavour is Flavour.DDP:
            self._watch_ddp(self._plan)

    def watch_fsdp2(self) -> None:
        if self._plan and self._plan.flavour in FSDP2:
            from tracelens.training.launch.regrouping import Regrouping

            Regrouping(self._plan, self._note_met, self._refuse).install()

    def watch_torchtitan(self) -> None:
        plan = self._plan if self._plan and self._plan.flavour is Flavour.SIMPLE_FSDP else None
        if not (plan or self._records):
            return
        trainer = sys.modules["torchtitan.experiments.graph_trainer.trainer"].GraphTrainer
        initialise = trainer.__init__

        @wraps(initialise)
        def initialise_with_plan(instance: object, config: Any, *args: Any, **keywords: Any) -> None:
            from tracelens.training.torchtitan import apply_torchtitan

            self._in_torchtitan = True
            try:
                apply_torchtitan(config, plan)
                self._met = plan is not None
            except TracelensError as error:
                reason = str(error).removeprefix("apply_torchtitan: ")
                if plan:
                    self._refuse(reason)
                warnings.warn(f"tracelens: the traces will not name parameters: {reason}", stacklevel=2)
            initialise(instance, config, *args, **keywords)

        trainer.__init__ = initialise_with_plan

    def _note_met(self) -> None:
        self._met = True

    def _watch_compile(self, plan: Plan) -> None:
        """The backend's own object takes options beside a `mode`, which `torch.compile` refuses."""
        backend = torch._TorchCompileInductorWrapper
        initialise = backend.__init__

        @wraps(initialise)
        def initialise_with_plan(instance: Any, *args: Any, **keywords: Any) -> None:
            initialise(instance, *args, **keywords)
            if self._in_torchtitan:
                return
            from tracelens.training.apply import compile_options

            instance.config = {name: _without_our_passes(value) for name, value in instance.config.items()}
            with torch._inductor.config.patch(instance.config):  # so that the script's own passes are carried over
                instance.apply_options(compile_options(plan))
            self._met = True

        backend.__init__ = initialise_with_plan

    def _watch_ddp(self, plan: Plan) -> None:
        wrapper = torch.nn.parallel.DistributedDataParallel
        initialise = wrapper.__init__

        @wraps(initialise)
        def initialise_with_plan(*args: Any, **keywords: Any) -> None:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            from tracelens.training import applied

            call = inspect.signature(initialise).bind(*args, **keywords)
            if plan.bucket_mb is not None:
                call.arguments["bucket_cap_mb"] = plan.bucket_mb
                call.arguments.pop("bucket_cap_mb_list", None)
            initialise(*call.args, **call.kwargs)
            hooks = {"bfloat16": default_hooks.bf16_compress_hook, "float16": default_hooks.fp16_compress_hook}
            if hook := hooks.get(plan.reduce_dtype or ""):
                args[0].register_comm_hook(args[0].process_group, hook)
            applied.note_model(plan, args[0])
            self._met = True

        wrapper.__init__ = initialise_with_plan


def _without_our_passes(option: object) -> object:
    """The given plan takes the place of one that the script applies."""

    def is_ours(graph_pass: object) -> bool:
        return type(graph_pass).__module__.startswith("tracelens.")

    if isinstance(option, list):
        return [item for item in option if not is_ours(item)]
    return None if is_ours(option) else option
