"""Find out why FSDP training is slow, and what to change, from PyTorch profiler traces."""

from importlib import import_module
from typing import TYPE_CHECKING

from tracelens.model.version import __version__ as __version__

if TYPE_CHECKING:
    from tracelens.analysis import Analysis
    from tracelens.model.errors import TracelensError
    from tracelens.model.run import Run
    from tracelens.notebook import (
        Breakdown,
        Comparison,
        CriticalPath,
        Diagnosis,
        Prediction,
        Recommendation,
        Recommendations,
        Scaling,
        Trend,
        Verdict,
        diagnose,
        read_trend,
    )
    from tracelens.pipeline.loader import load
    from tracelens.training.apply import compile_options
    from tracelens.training.capture import capture
    from tracelens.training.fsdp2 import apply_fsdp2
    from tracelens.training.torchtitan import apply_torchtitan

__all__ = [
    "Analysis",
    "Breakdown",
    "Comparison",
    "CriticalPath",
    "Diagnosis",
    "Prediction",
    "Recommendation",
    "Recommendations",
    "Run",
    "Scaling",
    "TracelensError",
    "Trend",
    "Verdict",
    "apply_fsdp2",
    "apply_torchtitan",
    "capture",
    "compile_options",
    "diagnose",
    "load",
    "read_trend",
]

# Imported on first use, so that `import tracelens` loads neither polars nor torch.
_HOMES = {
    "Analysis": "analysis",
    "Run": "model.run",
    "TracelensError": "model.errors",
    "apply_fsdp2": "training.fsdp2",
    "apply_torchtitan": "training.torchtitan",
    "capture": "training.capture",
    "compile_options": "training.apply",
    "load": "pipeline.loader",
    **dict.fromkeys(
        ("Breakdown", "Comparison", "CriticalPath", "Diagnosis", "Prediction", "Recommendation"), "notebook"
    ),
    **dict.fromkeys(("Recommendations", "Scaling", "Trend", "Verdict", "diagnose", "read_trend"), "notebook"),
}

if not TYPE_CHECKING:  # a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "torch":
                raise
        return _needs_torch(name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    def _needs_torch(name: str) -> object:
        """Fails when called rather than when looked up, so `help(tracelens)` and `import *` work without torch."""

        def refuse(*_args: object, **_keywords: object) -> None:
            message = f"tracelens.{name} needs PyTorch 2.13 or later: pip install 'torch>=2.13'"
            raise __getattr__("TracelensError")(message)

        return refuse
