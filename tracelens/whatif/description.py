"""A schedule in plain words."""

from dataclasses import dataclass

from tracelens.model.schedule import GraphSchedule, Operation, Place
from tracelens.model.terms import Phase
from tracelens.whatif.regions import Region


@dataclass(frozen=True)
class BucketDescription:
    """The names may hold text from a trace."""

    operation: Operation
    phase: Phase | None
    payload: int
    members: tuple[str, ...]
    issued: str
    awaited: str


def describe(region: Region, schedule: GraphSchedule) -> list[BucketDescription]:
    """In the order of issue."""
    places = {(action.bucket, action.verb): _place(region, action.place) for action in schedule.actions}
    descriptions = []
    for number in (action.bucket for action in schedule.actions if action.verb == "issue"):
        operation, members = schedule.buckets[number].operation, schedule.buckets[number].members
        slots = [region.slots[operation][member] for member in members]
        names = tuple(_name(region, operation, member) for member in members)
        payload, issued, awaited = sum(slot.size for slot in slots), places[number, "issue"], places[number, "wait"]
        descriptions.append(BucketDescription(operation, slots[0].source.phase, payload, names, issued, awaited))
    return descriptions


def _name(region: Region, operation: Operation, member: int) -> str:
    slot = region.slots[operation][member]
    return slot.name or slot.source.module or f"{'parameter' if operation == 'gather' else 'gradient'} {member + 1}"


def _place(region: Region, place: Place) -> str:
    if place.member is None:
        return f"at the {place.anchor}"
    if place.anchor == "use":
        return f"before {_name(region, 'gather', place.member)} is used"
    slot, name = region.slots["reduction"][place.member], _name(region, "reduction", place.member)
    return f"once {'the gradient of ' * bool(slot.name or slot.source.module)}{name} is ready"
