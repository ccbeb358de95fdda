"""Memory estimates as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, get_args

from tracelens.estimate import Estimate, Remedy, Setup, Stage
from tracelens.estimate.result import Group
from tracelens.estimate.setup import FSDP_SETTINGS
from tracelens.model.units import GIB, printable


def estimate_json(result: Estimate, remedies: Sequence[Remedy] = ()) -> dict[str, Any]:
    return {
        **_subject_json(result.setup),
        **_result_json(result),
        "remedies": [
            {"setting": remedy.setting, "value": remedy.value, "total_gib": remedy.estimate.total_bytes / GIB}
            for remedy in remedies
        ],
    }


def search_json(setup: Setup, results: Sequence[Estimate]) -> dict[str, Any]:
    return {**_subject_json(setup), "configurations": [_result_json(result) for result in results]}


def _subject_json(setup: Setup) -> dict[str, Any]:
    model = setup.model
    counts = {"parameters": model.parameters, "active_parameters": model.active_parameters}
    return {
        "model": {**asdict(model), "name": printable(model.name), **counts},
        "device": {"name": setup.device.name, "capacity_gib": setup.device.capacity_bytes / GIB},
    }


def _result_json(result: Estimate) -> dict[str, Any]:
    setup = result.setup
    settings = {field.name: getattr(setup, field.name) for field in fields(setup)}
    settings |= {"reshard_after_forward": setup.reshards, "dp": setup.dp, "micro_batches": setup.micro_batches}
    left_out = ("model", "device", *(() if setup.sharding == "fsdp" else FSDP_SETTINGS))
    return {
        "settings": {name: value for name, value in settings.items() if name not in left_out},
        "verdict": result.verdict.value,
        "share": result.share,
        **_sums_json(result.peak),
        "host_gib": result.host_bytes / GIB,
        "peak_stage": result.peak.name,
        "stages": [
            {"stage": stage.name, **_sums_json(stage), "terms_gib": {t.key: t.bytes / GIB for t in stage.terms}}
            for stage in result.stages
        ],
    }


def _sums_json(stage: Stage) -> dict[str, float]:
    sums = {f"{group}_gib": stage.group_bytes(group) / GIB for group in get_args(Group)}
    return {**sums, "total_gib": stage.total_bytes / GIB, "allocated_gib": stage.allocated_bytes / GIB}
