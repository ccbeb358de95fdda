"""Whether any candidate beat the unchanged job beyond the noise."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Self

from tracelens.compare.noise import measure_noise
from tracelens.model.units import duration, percent
from tracelens.tuning.record import BEST, Trial, Tuning, read_tuning

LEAST_NOISE = 0.01  # of the step; two runs of one job can agree more closely than that by luck
# Shares of how far the parameters moved. Adam turns a gradient's last bits into a visible step where it is near zero.
REPEATS_ITSELF, WITHIN_ROUNDING = 0.005, 0.05


@dataclass(frozen=True)
class Judgement:
    """Times are µs a step."""

    tuning: Tuning

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(read_tuning(folder))

    @cached_property
    def _baseline_steps(self) -> list[float]:
        return [trial.step_us for trial in self.tuning.baselines if trial.step_us]

    @property
    def baseline(self) -> float | None:
        return fmean(self._baseline_steps) if self._baseline_steps else None

    @property
    def is_complete(self) -> bool:
        """Whether the unchanged job was timed both before and after the candidates."""
        baselines = self.tuning.baselines
        return len(baselines) > 1 and baselines[-1] is self.tuning.trials[-1]

    @property
    def noise(self) -> float | None:
        """How far two runs of the unchanged job lie apart."""
        if not (self.is_complete and self.baseline):
            return None
        return max(max(self._baseline_steps) - min(self._baseline_steps), LEAST_NOISE * self.baseline)

    @property
    def is_deterministic(self) -> bool:
        differences = [trial.parameter_difference for trial in self.tuning.baselines[1:]]
        return bool(differences) and all(share is not None and share <= REPEATS_ITSELF for share in differences)

    def same_parameters(self, trial: Trial) -> bool | None:
        """None where that cannot be told, or is not expected."""
        if trial.parameter_difference is None or trial.changes_numerics or not self.is_deterministic:
            return None
        return trial.parameter_difference <= WITHIN_ROUNDING

    def beats_baseline(self, trial: Trial) -> bool:
        if self.noise is None or trial.step_us is None or trial.candidate is None:
            return False
        fastest = min(self.tuning.baselines, key=lambda baseline: baseline.step_us or 0)
        scatter = measure_noise(fastest.steps_us, trial.steps_us).margin or 0
        return (fastest.step_us or 0) - trial.step_us > max(self.noise, scatter)

    @cached_property
    def best(self) -> Trial | None:
        sound = (trial for trial in self.tuning.candidates if self.same_parameters(trial) is not False)
        return min(filter(self.beats_baseline, sound), key=lambda trial: trial.step_us or 0, default=None)

    def predicted(self, trial: Trial) -> float | None:
        return trial.predicted_ratio * self.baseline if trial.predicted_ratio and self.baseline else None

    def ratio(self, trial: Trial) -> float | None:
        return trial.step_us / self.baseline if trial.step_us and self.baseline else None

    def result(self, trial: Trial) -> str:
        if trial.status != "timed":
            return trial.status
        if self.same_parameters(trial) is False:
            return "reaches other parameters"
        if trial.candidate is None or self.noise is None:
            return ""
        if self.beats_baseline(trial):
            return "best" if trial is self.best else "faster"
        return "slower" if (trial.step_us or 0) > max(self._baseline_steps) + self.noise else "within the noise"

    @property
    def verdict(self) -> str:
        tuning, best = self.tuning, self.best
        if self.baseline is None:
            return "The unchanged job has not been timed. Its log is in the trial's folder."
        unchanged = duration(1000 * self.baseline)
        if not tuning.candidates:
            return f"No plan was tried, so nothing changes. A step takes {unchanged}. {tuning.note}".strip()
        if self.noise is None:
            return (
                "The unchanged job was not timed again after the candidates, so the noise is unknown and no plan is "
                "chosen. Run the same command to go on."
            )
        noise = f"The noise between runs is {percent(self.noise / self.baseline)}."
        if best is None or best.step_us is None:
            return (
                f"No candidate beats the unchanged job's {unchanged}, so nothing changes. {noise} {tuning.note}".strip()
            )
        sentences = (
            f"Trial {best.number} cuts the step from {unchanged} to {duration(1000 * best.step_us)}, by "
            f"{percent(1 - best.step_us / self.baseline)}, and its plan is {BEST}.",
            noise,
            self._on_parameters(best),
            tuning.note,
        )
        return " ".join(filter(None, sentences))

    def _on_parameters(self, trial: Trial) -> str:
        if trial.changes_numerics:
            return "It changes the numerics."
        if self.same_parameters(trial):
            return "It reaches the same parameters, within rounding."
        return "The job does not repeat itself exactly, so its parameters were not compared."
