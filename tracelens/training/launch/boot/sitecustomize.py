"""Python runs this at start-up in each process of `tracelens run`, which puts this folder first on PYTHONPATH.

It loads nothing until the process imports torch, and it is valid in any Python 3, since launch scripts use many.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
WATCHED = ("torch", "torch.distributed.fsdp", "torchtitan.experiments.graph_trainer.trainer")


class AfterImport:
    """Finds no module itself. It has tracelens told when a watched one has been run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in WATCHED:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)  # type: ignore[arg-type]
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                if getattr(module, "__name__", None) == name:  # a loader may serve several modules
                    tell(name)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def tell(name: str) -> None:
    try:
        if "tracelens" not in sys.modules:  # the launcher's own copy, whatever this environment has
            spec = importlib.util.spec_from_file_location("tracelens", os.path.join(PACKAGE, "__init__.py"))
            assert spec is not None and spec.loader is not None
            sys.modules["tracelens"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["tracelens"])
        importlib.import_module("tracelens.training.launch.hooks").after_import(name)
    except Exception as error:
        advice = "It needs Python 3.11 or later, with PyTorch 2.13 or later, msgspec and orjson."
        message = "tracelens cannot run in " + sys.executable + ": " + repr(error) + ". " + advice
        if os.environ.get("TRACELENS_RUN_REQUIRED"):
            raise SystemExit(message) from error
        print(message, file=sys.stderr)


def run_the_users_own() -> None:
    this_module = sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = this_module
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    if os.environ.get("TRACELENS_RUN"):
        sys.meta_path.insert(0, AfterImport())
    run_the_users_own()
