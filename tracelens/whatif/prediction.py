"""What an edit is predicted to do."""

from dataclasses import dataclass

from tracelens.model.schedule import Schedule
from tracelens.whatif.description import BucketDescription
from tracelens.whatif.edit import Edit


@dataclass(frozen=True)
class Prediction:
    """Times are ns a step. Where tracelens declines to predict, `declined` says why and the figures are None."""

    edit: Edit
    measured: float
    replayed: float | None  # with modelled transfer times and no stored delays
    unexplained: float | None = None  # the share of the step that is delay which no edge explains
    ratio: float | None = None  # changed step time / unchanged
    ratio_range: tuple[float, float] | None = None
    collectives: int | None = None
    baseline_collectives: int = 0
    extra_memory: int | None = None  # bytes by which the peak grows; negative where it falls
    declined: str | None = None
    caveats: tuple[str, ...] = ()
    schedule: Schedule | None = None  # what was simulated, where the edit reschedules
    exact: bool = False  # a plan imposes that very schedule
    buckets: tuple[BucketDescription, ...] = ()  # of the first rank's different graphs

    @property
    def replay_error(self) -> float | None:
        return None if self.replayed is None or not self.measured else self.replayed / self.measured - 1

    @property
    def predicted(self) -> float | None:
        return None if self.ratio is None else self.ratio * self.measured

    @property
    def gain(self) -> float:
        """0 where declined."""
        return 0.0 if self.ratio is None else (1 - self.ratio) * self.measured

    @property
    def gain_range(self) -> tuple[float, float]:
        low, high = self.ratio_range or (1, 1)
        return (1 - high) * self.measured, (1 - low) * self.measured
