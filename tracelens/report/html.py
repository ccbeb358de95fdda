"""Reports as one HTML file, which has no script and loads nothing."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from tracelens import __version__
from tracelens.advice.diagnosis import Diagnosis
from tracelens.compare import Comparison
from tracelens.model import units
from tracelens.report import comparison_sheets, palette, run_sheets
from tracelens.report.glossary import DEFINITIONS
from tracelens.report.pictures import axes
from tracelens.report.pictures.buckets import bucket_plot
from tracelens.report.pictures.change import change_plot
from tracelens.report.pictures.memory import memory_plots
from tracelens.report.pictures.timeline import comparison_timelines, run_timelines
from tracelens.report.sheets import shorten
from tracelens.report.tuning import command_line, trials_sheet
from tracelens.tuning.judgement import Judgement

MARKS = {
    "compute": palette.COMPUTE,
    "packing": palette.PACKING,
    "exposed": palette.EXPOSED,
    "hidden": palette.HIDDEN,
    "copy": palette.COPY,
    "idle": palette.IDLE,
    "warning": palette.WARNING,
}


def run_page(diagnosis: Diagnosis) -> str:
    analysis = diagnosis.analysis
    template = _environment().get_template("run.html")
    return template.render(
        diagnosis=diagnosis,
        analysis=analysis,
        timelines=run_timelines(diagnosis) if analysis.times.span else [],
        bucket_plot=bucket_plot(analysis),
        memory_plots=memory_plots({"": analysis}),
    )


def comparison_page(comparison: Comparison) -> str:
    template = _environment().get_template("comparison.html")
    return template.render(
        comparison=comparison,
        change=change_plot(comparison),
        timelines=comparison_timelines(comparison),
        memory_plots=memory_plots({"A: ": comparison.a.analysis, "B: ": comparison.b.analysis}),
    )


def tuning_page(label: str, judgement: Judgement) -> str:
    return (
        _environment()
        .get_template("tuning.html")
        .render(
            label=label,
            command=command_line(judgement),
            verdict=judgement.verdict,
            trials=trials_sheet(judgement),
            definitions={},
        )
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tracelens.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": units.duration,
        "percent": units.percent,
        "short": shorten,
        "code": lambda snippet: "\n".join(map(units.printable, snippet.split("\n"))),
    }
    environment.globals |= {
        "version": __version__,
        "marks": MARKS,
        "definitions": DEFINITIONS,
        "run_sheets": run_sheets,
        "comparison_sheets": comparison_sheets,
        "area_box": f"0 0 {axes.COLUMNS} {axes.LEVELS}",
    }
    return environment
