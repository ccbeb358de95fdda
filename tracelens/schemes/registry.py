"""Which schemes a run can use, and which of them carries out an edit."""

from tracelens.analysis import Analysis
from tracelens.model.plan import Plan
from tracelens.schemes.compiled import Compiled
from tracelens.schemes.ddp import Ddp
from tracelens.schemes.fsdp1 import Fsdp1
from tracelens.schemes.fsdp2 import Fsdp2
from tracelens.schemes.inductor_options import InductorOptions
from tracelens.schemes.scheme import Adherence, Scheme
from tracelens.schemes.sharded_optimizer import GradientHooks, HandWritten
from tracelens.whatif import Edit, Predictor
from tracelens.whatif.recording import Recording

# For one flavour, the scheme whose schedules are surest comes first.
REGISTRY: tuple[type[Scheme], ...] = (Compiled, InductorOptions, Fsdp2, Fsdp1, Ddp, GradientHooks, HandWritten)


class Schemes:
    """`budget` is the bytes by which a schedule may raise the peak. `recording` stands in for the run's own steps."""

    def __init__(self, analysis: Analysis, budget: int, recording: Recording | None = None) -> None:
        recording = recording or Recording(analysis)
        self.budget = budget
        self.usable = [scheme(recording, budget) for scheme in REGISTRY if scheme.fits(analysis)]
        self.predictor = Predictor(recording, self.for_edit)

    def for_edit(self, edit: Edit) -> Scheme:
        return next((scheme for scheme in self.usable if scheme.serves(edit)), self.usable[-1])

    @property
    def usual(self) -> Scheme:
        """The one that the run has now."""
        return self.for_edit(Edit())

    def follows(self, plan: Plan) -> Adherence | None:
        """None for a plan without a schedule, or where the trace cannot tell."""
        return self.usable[0].follows(plan)
