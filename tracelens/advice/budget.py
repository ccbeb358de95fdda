"""How much more memory a recommendation may use."""

from dataclasses import dataclass

from tracelens.analysis import Analysis
from tracelens.estimate.recorded import recorded_setup
from tracelens.model import units
from tracelens.model.terms import SAFE_SHARE, IdleCause

USABLE_SHARE = 0.9  # of the device: the CUDA context and NCCL's buffers are outside the allocator
BLIND_BUDGET = units.GIB  # what Inductor's own overlap scheduler allows itself
BLIND_SHARE = 0.02  # of a known device, if that is less


@dataclass(frozen=True)
class Budget:
    extra: int  # bytes by which the peak may grow
    reason: str
    peak: int | None  # measured allocated bytes, on the rank that has most

    def peak_with(self, extra: int | None) -> int | None:
        return None if self.peak is None or extra is None else self.peak + extra


def memory_budget(analysis: Analysis, stated: int | None) -> Budget:
    peaks = analysis.memory_peaks
    peak = peaks[0].allocated if peaks else None
    if stated is not None:
        return Budget(stated, "as given", peak)
    if len(analysis.stalls(IdleCause.ALLOCATOR_RETRY)):
        return Budget(0, "the allocator already frees memory to make room", peak)
    rooms = [top.headroom - int((1 - USABLE_SHARE) * top.capacity) for top in peaks if top.capacity and top.headroom]
    if rooms:
        return Budget(max(min(rooms), 0), f"from the reserved peak up to {USABLE_SHARE:.0%} of the device", peak)
    capacity = analysis.run.first.info.capacity_bytes
    extra = min(BLIND_BUDGET, int(BLIND_SHARE * capacity)) if capacity else BLIND_BUDGET
    estimated = None if peaks else recorded_setup(analysis).estimate
    # The run did not fail, so an estimate that leaves no room says only that the default is the safer figure.
    if estimated and (room := int(SAFE_SHARE * estimated.setup.device.capacity_bytes - estimated.total_bytes)) > extra:
        reason = f"from an estimated peak of {units.size(estimated.total_bytes)} up to {SAFE_SHARE:.0%} of the device"
        return Budget(room, reason, peak)
    unknown = "the capacity is not recorded; give --memory-budget" if peaks else "record with profile_memory=True"
    return Budget(extra, f"a small default, as the headroom is unknown: {unknown}", peak)
