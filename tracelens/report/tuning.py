"""The trials of a tuning, as a table, as JSON and as CSV."""

import shlex

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from tracelens.model.units import duration, size
from tracelens.report.documents import Document
from tracelens.report.sheet_text import plain, sheet_text
from tracelens.report.sheets import Sheet, line, numbers, sheet
from tracelens.tuning.judgement import Judgement
from tracelens.tuning.record import Trial

TRIAL_COLUMNS = (
    "number", "title", "status", "result", "predicted_step_us", "step_us", "ratio", "peak_bytes", "compile_seconds",
    "same_parameters", "detail",
)  # fmt: skip
_TONES = {"best": "better", "faster": "better", "within the noise": "", "": ""}


def trials_sheet(judgement: Judgement) -> Sheet:
    def cells(trial: Trial) -> tuple[object, ...]:
        predicted, ratio = judgement.predicted(trial), judgement.ratio(trial)
        return (
            trial.number,
            trial.title,
            predicted and duration(1000 * predicted),
            trial.step_us and duration(1000 * trial.step_us),
            trial.peak_bytes and size(trial.peak_bytes),
            None if trial.compile_seconds is None else f"{trial.compile_seconds:,.0f} s",
            f"{ratio - 1:+.1%}" if ratio and trial.candidate else None,
            judgement.result(trial),
        )

    trials = judgement.tuning.trials
    lines = [line(*cells(trial), tone=_TONES.get(judgement.result(trial), "worse")) for trial in trials]
    headings = numbers("predicted", "measured", "peak memory", "compiling", "change")
    details = " ".join(f"Trial {trial.number}: {trial.detail}" for trial in trials if trial.detail)
    return sheet("Trials", [("#", "text"), ("plan", "text"), *headings, ("result", "text")], lines, details)


def command_line(judgement: Judgement) -> str:
    return shlex.join(judgement.tuning.command)


def tuning_text(judgement: Judgement) -> RenderableType:
    return Group(
        plain(command_line(judgement), "dim"),
        *sheet_text(trials_sheet(judgement)),
        Text(),
        plain(judgement.verdict, "bold"),
    )


def tuning_document(judgement: Judgement) -> Document:
    return {
        "command": judgement.tuning.command,
        "verdict": judgement.verdict,
        "best": judgement.best and judgement.best.number,
        "baseline_step_us": judgement.baseline,
        "noise_us": judgement.noise,
        "deterministic": judgement.is_deterministic,
        "trials": [
            {
                **msgspec.to_builtins(trial),
                "step_us": trial.step_us,
                "predicted_step_us": judgement.predicted(trial),
                "ratio": judgement.ratio(trial),
                "same_parameters": judgement.same_parameters(trial),
                "result": judgement.result(trial),
            }
            for trial in judgement.tuning.trials
        ],
    }
