"""The first screen: how much of a step is lost, why, and what to change."""

from dataclasses import asdict
from functools import partial
from typing import ClassVar

import polars as pl
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, VerticalScroll
from textual.content import Content

from tracelens.advice import wording
from tracelens.advice.recommendation import Recommendation
from tracelens.model import units
from tracelens.model.notes import Note
from tracelens.model.units import count, duration, percent, size
from tracelens.tui.view import ShowCollective, ShowPlace, ShowView
from tracelens.tui.widgets.area_chart import AreaChart, Areas
from tracelens.tui.widgets.bars import PARTITION, flow, muted, plain, wrapped
from tracelens.tui.widgets.causes import Causes
from tracelens.tui.widgets.drawing import Drawing
from tracelens.tui.widgets.figures import defined, partition_bar, recommendation_lines, transfer_time
from tracelens.tui.widgets.findings import Findings
from tracelens.tui.widgets.responsive import ResponsiveView, titled
from tracelens.tui.widgets.step_areas import MOST_RANKS, measured_layers, phase_spans, spread_over, step_inks, step_name
from tracelens.tui.widgets.table import Column, FrameRows, Row, Table

TOP_RECOMMENDATIONS = 4

_TRAFFIC: list[Column[Row]] = [
    Column("axis", lambda row: row["axis"], left=True, cut_to=18),
    Column("kind", lambda row: wording.label(row["kind"]), left=True),
    Column("calls", lambda row: f"{row['count']:,.4g}", spare=1),
    Column("payload", lambda row: size(row["payload"]), spare=2),
    Column("transfer", transfer_time),
    Column("exposed", lambda row: duration(row["exposed"])),
    Column("bus", lambda row: units.bus_bandwidth(row["bus_bandwidth"], row["transfer_is_bound"]), spare=3),
]
_STAGES: list[Column[Row]] = [
    Column("stage", lambda row: str(row["stage"])),
    Column("ranks", lambda row: units.ranges(row["ranks"], 3), left=True),
    Column("calls", lambda row: f"{row['collectives']:,.0f}", spare=1),
    Column("compute", lambda row: duration(row["compute"])),
    Column("exposed", lambda row: duration(row["exposed_comm"])),
    Column("idle", lambda row: duration(row["idle"]), spare=2),
    Column("", bar=lambda row, width: partition_bar(row, row["span"], width), least=6),
]


class OverviewView(ResponsiveView):
    TITLE = "Overview"
    ABOUT = "How much of a typical step is lost, why, and what to change. Tab moves between the panels."
    FIGURES: ClassVar = {
        **defined("step time", "typical step", "compute", "exposed communication", "exposed copy", "idle"),
        "why": "Exposed time, then idle time. Each moment has one cause, so the rows add up. Shares are of the step.",
        **defined("cost, gain"),
        "gain with a range": "Predicted by replaying the step. “Up to” is an upper bound, “about” an estimate.",
        "memory": "What a change adds to a rank's peak.",
        "through the step": f"What the device does in each slice of time, as a mean of up to {MOST_RANKS} ranks.",
        "steps": "Means over the ranks. Steps that are partial or compile are left out of the typical step.",
        "traffic": "What one rank moves in a typical step, by mesh axis.",
        **defined("payload", "transfer", "bus bandwidth"),
        "health": "What is missing or suspect in the trace. With a ! it may affect the figures.",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "advice", "Advice", tooltip="The evidence, the lines to paste and the what-if panel"),
        Binding("tab", "app.focus_next", "Next panel"),
    ]

    def compose(self) -> ComposeResult:
        analysis = self.analysis
        self._recommendations: list[Recommendation] = []
        self._changes = Findings(id="changes")
        self._changes.show((), lambda _: [muted("Simulating changes…")])
        with VerticalScroll(can_focus=False):
            yield Drawing(self._verdict_lines, id="verdict")
            with Grid(id="answer"):
                yield titled(Causes(self.diagnosis, id="why"), "Why")
                yield titled(self._changes, "What to change")
            yield self._step_chart()
            with Grid(id="evidence"):
                yield self._steps()
                traffic = Table(_TRAFFIC, id="traffic")
                traffic.show(FrameRows(analysis.traffic), "No step holds a collective.")
                yield titled(traffic, "Traffic in a step")
            if analysis.stages:
                stages = Table(_STAGES, id="stages")
                stages.show(FrameRows(analysis.stage_times))
                yield titled(stages, "A typical step on each pipeline stage")
            health = Findings(id="health")
            notes = sorted(analysis.health, key=lambda note: note.level != "warning")
            sound = [] if notes else [muted("Nothing is missing or suspect.")]
            health.show([partial(_note_lines, note) for note in notes], lambda _: sound)
            yield titled(health, "Trace health")

    def on_mount(self) -> None:
        self.run_slow(
            lambda: (self.diagnosis.recommendations, self.diagnosis.schedule_note),
            self._show_changes,
            lambda message: self._show_changes(([], message)),
        )

    def _verdict_lines(self, width: int) -> list[Content]:
        verdict, times = self.diagnosis.verdict, asdict(self.analysis.times)
        words = Content.assemble(plain(verdict.headline, "bold"), " ", plain(" ".join(verdict.details)))
        labels = {name: ink.label for name, ink in PARTITION.items()} | (
            {"exposed_comm": "exposed"} if width < 100 else {}
        )
        shares = [
            Content.assemble(ink(), f" {labels[name]} ", (duration(times[name]), "bold"), " ", muted(percent(share)))
            for name, ink in PARTITION.items()
            if (share := times[name] / (times["span"] or 1)) >= 0.001
        ]
        gap = [] if self.has_class("-small") else [Content()]
        return [*wrapped(words, width), *gap, partition_bar(times, times["span"], width), *flow(shares, width)]

    def _show_changes(self, found: tuple[list[Recommendation], str | None]) -> None:
        recommendations, note = found
        self._recommendations = top = recommendations[:TOP_RECOMMENDATIONS]
        note = note or ("" if top else "Nothing clearly gains.")
        entries = [partial(recommendation_lines, number, own) for number, own in enumerate(top, 1)]
        self._changes.show(entries, lambda width: wrapped(muted(note), width) if note else [])
        more = len(recommendations) - len(top)
        titled(self._changes, "What to change", f"{more} more in Advice" if more else "")

    def _step_chart(self) -> AreaChart:
        analysis, step = self.analysis, self.analysis.typical.step
        windows = analysis.run.steps.filter(step=step).select("rank", "start", "end")
        sampled = spread_over(windows["rank"].to_list())
        self._charted_rank, start, end = windows.row(0)
        areas = Areas(
            start=start,
            end=end,
            inks=step_inks(analysis),
            lanes={"": measured_layers(analysis, sampled, end)},
            top=1,
            tick_label="{:.0%}".format,
            phases=phase_spans(analysis.run.ranks[self._charted_rank].phases, step),
        )
        chart = AreaChart(id="step", classes="panel")
        chart.show(areas if end > start else None, "No step holds any recorded work.")
        whose = f"mean of {count(len(sampled), 'rank')}" if len(sampled) > 1 else f"rank {self._charted_rank}"
        titled(chart, f"Through {step_name(analysis, step)}", f"share of device time, {whose}")
        return chart

    def _steps(self) -> Table[Row]:
        steps, typical = self.analysis.mean_step_times, self.analysis.typical
        kinds = {step: kind for kind in typical.kinds for step in kind.steps}
        longest = max(steps.filter(pl.col("step").is_in(list(kinds)))["span"])
        has_steps = self.analysis.run.first.info.step_source != "whole trace"

        def remark(row: Row) -> Content:
            if flag := "compiles" if row["compiles"] else "partial" if row["partial"] else "":
                return plain(f"! {flag}", "$warning")
            if row["step"] not in kinds:
                return muted("left out")
            if typical.cycle > 1:
                return muted(f"{kinds[row['step']].collectives:,} calls")
            return muted("typical" if row["step"] in typical.weights and len(steps) > 1 else "")

        table: Table[Row] = Table(
            [
                Column("step", lambda row: str(row["step"]) if has_steps else "all"),
                Column("time", lambda row: duration(row["span"]), least=7),
                Column("exposed", lambda row: duration(row["exposed_comm"]), spare=1),
                Column("", bar=lambda row, width: partition_bar(row, max(longest, row["span"]), width), least=6),
                Column("", remark, left=True, least=10 * (len(kinds) < len(steps))),
            ],
            id="steps",
        )
        table.show(FrameRows(steps))
        cycle = f"a cycle of {typical.cycle}, averaged" if typical.cycle > 1 else ""
        titled(table, "Steps", cycle if has_steps else "none marked")
        return table

    @on(Findings.Chosen, "#changes")
    def _show_recommendation(self, message: Findings.Chosen) -> None:
        place = self._recommendations[message.index].place
        self.post_message(ShowPlace(place) if place else ShowView("Advice"))

    @on(Table.Chosen, "#steps")
    def _show_step(self, message: Table.Chosen) -> None:
        step = self.analysis.mean_step_times["step"][message.index]
        self.post_message(ShowPlace(self.analysis.run.steps.filter(step=step).select("rank", "start", "end").row(0)))

    @on(Table.Chosen, "#stages")
    def _show_stage(self, message: Table.Chosen) -> None:
        rank = self.analysis.stage_times["ranks"][message.index][0]
        step = self.analysis.run.steps.filter(rank=rank, step=self.analysis.typical.step)
        self.post_message(ShowPlace(step.select("rank", "start", "end").row(0)))

    @on(Table.Chosen, "#traffic")
    def _show_most_exposed(self, message: Table.Chosen) -> None:
        axis, kind = self.analysis.traffic.select("axis", "kind").row(message.index)
        alike = self.analysis.buckets.filter(axis=axis, kind=kind).top_k(1, by="exposed")
        for rank, collective in alike.select("rank", "collective").rows():
            self.post_message(ShowCollective(rank, collective))

    @on(Findings.Chosen, "#health")
    def _show_timeline(self) -> None:
        self.post_message(ShowView("Timeline"))

    def on_area_chart_chosen(self, message: AreaChart.Chosen) -> None:
        self.post_message(ShowPlace((self._charted_rank, message.start, message.end)))

    def action_advice(self) -> None:
        self.post_message(ShowView("Advice"))


def _note_lines(note: Note, width: int) -> list[Content]:
    lead = plain("! ", "bold $warning") if note.level == "warning" else muted("· ")
    return wrapped(Content.assemble(plain(note.message), " ", plain(note.fix, "$primary")), width, lead)
