"""What tracelens does in a process of `tracelens run`, as that process imports PyTorch and its trainer."""

import os
import sys
from functools import cache

import msgspec

from tracelens.training.launch.protocol import REQUEST_VARIABLE, Request
from tracelens.training.launch.session import Session
from tracelens.training.launch.steps import StepWatch


@cache
def _session() -> Session:
    session = Session(msgspec.json.decode(os.environ[REQUEST_VARIABLE], type=Request))
    StepWatch(session.optimizer_made, session.before_first_update, session.step_ended).install()
    return session


def after_import(name: str) -> None:
    if not hasattr(sys.modules["torch"], "compile"):
        return  # torch is still importing itself
    session = _session()
    if name == "torch":
        session.imposition.watch_torch()
    elif name == "torch.distributed.fsdp":
        session.imposition.watch_fsdp2()
    else:
        session.imposition.watch_torchtitan()
