"""Profiles that are not Kineto's JSON, so that a refusal can say what the file is."""

import re

from tracelens.model.units import KIB

HEAD = 4 * KIB

_NSIGHT = b"NVIDIA Tegra Profiler Report"
# A Perfetto trace is a protobuf of nothing but packets: the tag of field 1, a length, and then that many bytes.
_PACKET = re.compile(rb"\n([\x80-\xff]{0,4}[\0-\x7f])")
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1f]")


def other_profile(head: bytes) -> str | None:
    if head.startswith(_NSIGHT):
        return "an Nsight Systems report"
    at = 0
    while packet := _PACKET.match(head, at):
        at = packet.end() + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(packet[1]))
    # The head may end between a packet's tag and the last byte of its length.
    is_packets = at > 0 and at >= len(head) - 5 * (len(head) == HEAD)
    return "a binary Perfetto trace" if is_packets and _BINARY.search(head) else None
