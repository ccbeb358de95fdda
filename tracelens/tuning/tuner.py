"""The order of the trials: the unchanged job, the candidates, and the unchanged job again."""

import fcntl
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis
from tracelens.model.errors import TracelensError
from tracelens.model.plan import read_plan, write_plan
from tracelens.model.units import count
from tracelens.pipeline.loader import load
from tracelens.training.launch.protocol import read_reports
from tracelens.tuning.candidates import Candidate, find_candidates
from tracelens.tuning.judgement import Judgement
from tracelens.tuning.record import BEST, Trial, Tuning, is_tuning, read_tuning, trial_folder, write_tuning
from tracelens.tuning.trial import OutOfTime, Patience, run_trial

COMPILING = 1800.0  # seconds that a start may take beyond the unchanged job's, whose compile cache may be warm
SLOW_STEPS, SHORTEST_PATIENCE = 20, 60.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    trials: int  # candidates, in all calls together
    minutes: float | None = None  # for this call
    timeout: float | None = None  # seconds without a finished step
    numerics: bool = False
    memory_budget: int | None = None


class Tuner:
    """`on_progress` gets a trial's title, its steps so far and their total. `on_trial` gets each finished trial."""

    def __init__(
        self,
        folder: Path,
        requested: Tuning,
        limits: Limits,
        on_progress: Callable[[str, int, int], None] = lambda title, done, total: None,
        on_trial: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        self._folder, self._limits = folder.expanduser().absolute(), limits
        self._on_progress, self._on_trial = on_progress, on_trial
        self.tuning = _resumed(self._folder, requested)
        self._deadline = time.monotonic() + 60 * (limits.minutes or math.inf)

    def waiting(self) -> list[Candidate]:
        """The candidates that are still to try. They come from the first trial's recording."""
        if not self.tuning.baselines:
            return []
        home = trial_folder(self._folder, self.tuning.baselines[0].number)
        if not any(home.glob("rank*.json.gz")):
            problems = (report.problem for report in read_reports(str(home / "reports")))
            reason = next(filter(None, problems), "Its log.txt may say why.")
            raise TracelensError(f"{home}: holds no recording to find plans in. {reason}")
        diagnosis = Diagnosis(Analysis(load(str(home / "rank*.json.gz"))), self._limits.memory_budget)
        candidates = find_candidates(diagnosis, self._limits.numerics)
        self.tuning.note = (
            "" if candidates else diagnosis.schedule_note or "The job has no schedule that a plan can set."
        )
        tried = {trial.candidate for trial in self.tuning.candidates}
        untried = [candidate for candidate in candidates if candidate.identity not in tried]
        return untried[: max(self._limits.trials - len(tried), 0)]

    def run(self) -> Judgement:
        with _locked(self._folder):
            try:
                with suppress(OutOfTime):
                    self._run_trials()
            finally:
                self._save()
        return Judgement(self.tuning)

    def _run_trials(self) -> None:
        tuning = self.tuning
        if not tuning.baselines or not any(trial_folder(self._folder, tuning.baselines[0].number).glob("rank*.gz")):
            tuning.trials = []  # nothing can build on it
            tuning.note = "The time ran out before the unchanged job was recorded."
            if (first := self._try(None, self._deadline)).status != "timed":
                log = trial_folder(self._folder, first.number) / "log.txt"
                raise TracelensError(f"the unchanged job could not be timed ({first.status}). {first.detail} See {log}")
        last_run = 1.2 * tuning.baselines[0].wall_seconds  # is kept free for the unchanged job
        waiting = self.waiting()
        for place, candidate in enumerate(waiting):
            try:
                if time.monotonic() + 2 * last_run > self._deadline:
                    raise OutOfTime
                self._try(candidate, self._deadline - last_run)
            except OutOfTime:
                tuning.note = f"The time ran out with {count(len(waiting) - place, 'candidate')} left to try."
                break
        if tuning.candidates and not Judgement(tuning).is_complete:
            self._try(None, math.inf)

    def _try(self, candidate: Candidate | None, deadline: float) -> Trial:
        title = f"Trial {len(self.tuning.trials) + 1}: {candidate.title if candidate else 'The unchanged job'}"
        trial = run_trial(
            self._folder, self.tuning, candidate, self._patience(deadline), partial(self._on_progress, title)
        )
        self.tuning.trials.append(trial)
        self._save()
        self._on_trial(trial)
        return trial

    def _patience(self, deadline: float) -> Patience:
        if self._limits.timeout or not self.tuning.baselines:  # a first start may wait in a queue
            return Patience(self._limits.timeout or math.inf, self._limits.timeout or math.inf, deadline)
        first = self.tuning.baselines[0]
        stepping = max(SLOW_STEPS * max(first.steps_us) / 1e6, SHORTEST_PATIENCE)
        return Patience(first.wall_seconds + COMPILING, stepping, deadline)

    def _save(self) -> None:
        write_tuning(self._folder, self.tuning)
        judgement = Judgement(self.tuning)
        if judgement.best:
            write_plan(read_plan(trial_folder(self._folder, judgement.best.number) / "plan.json"), self._folder / BEST)
        elif judgement.is_complete:  # the trials that chose it have been overruled
            (self._folder / BEST).unlink(missing_ok=True)


def _resumed(folder: Path, requested: Tuning) -> Tuning:
    if not is_tuning(folder):
        if folder.exists() and (not folder.is_dir() or any(path.name != ".lock" for path in folder.iterdir())):
            raise TracelensError(f"{folder}: is not an empty folder, and holds no tuning; choose another")
        return requested
    stored = read_tuning(folder)
    if not stored.baselines:
        return requested
    for name, label in (("command", "command"), ("plan", "--plan"), ("skip", "--skip"), ("steps", "--steps")):
        if getattr(stored, name) != getattr(requested, name):
            raise TracelensError(
                f"{folder}: holds a tuning with another {label}; repeat that, or choose another folder"
            )
    return stored


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise TracelensError(f"{folder}: cannot write here: {error.strerror or error}") from error
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise TracelensError(f"{folder}: another `tracelens tune` is using it") from error
        except OSError:
            pass  # some cluster file systems have no locks
        yield
