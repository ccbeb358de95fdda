"""A window that slides over a stream of text."""

import re

import msgspec

from tracelens.ingest.streams import Blocks, Damaged, Unreadable
from tracelens.model.units import KIB, MIB

MAX_VALUE = 32 * MIB  # one event, or one top-level value
_NEAR = 4 * KIB
_ANY_VALUE = msgspec.json.Decoder(msgspec.Raw)
# msgspec cannot decode a prefix, but it says where the value gave way to something else.
_FAULT = re.compile(r"malformed: (.*) \(byte (\d+)\)")


class TooLarge(Unreadable):
    def __init__(self, offset: int) -> None:
        super().__init__(f"the event at byte {offset:,} is over {MAX_VALUE // MIB} MiB long")


class Cursor:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.text = bytearray()  # from the current place on
        self.offset = 0  # of the current place
        self.damage: str | None = None  # why the stream stopped, if not at its proper end

    def fill(self, size: int) -> bool:
        """Have `size` bytes ready, or as many as are left; tell which."""
        try:
            while len(self.text) < size and (block := next(self._blocks, None)) is not None:
                self.text += block
        except Damaged as damage:
            self.damage = str(damage)
        return len(self.text) >= size

    def advance(self, size: int) -> None:
        del self.text[:size]
        self.offset += size

    def abandon(self) -> None:
        self._blocks = iter(())
        self.text.clear()

    def copy(self, size: int) -> bytes:
        return bytes(memoryview(self.text)[:size])

    def skip(self, run: re.Pattern[bytes]) -> bytes:
        """Move past a run of characters, however long. Returns the next one, or nothing at the end."""
        while self.fill(1) and (hit := run.match(self.text)):
            self.advance(hit.end())
        return self.copy(1)

    def match(self, pattern: re.Pattern[bytes], at: int = 0) -> re.Match[bytes] | None:
        """Match something short, `at` bytes from here."""
        self.fill(at + _NEAR)
        return pattern.match(self.text[at : at + _NEAR])

    def search(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """The first match within MAX_VALUE. Its groups are good only until the cursor moves."""
        size = _NEAR
        while True:
            more = self.fill(size)
            hit = pattern.search(self.text, 0, size)
            # A match at the edge of the window might be another with more text in view.
            if not more or size >= MAX_VALUE or (hit and hit.end() < size - KIB):
                return hit
            size = min(size * 16, MAX_VALUE)

    def value_size(self) -> int | None:
        """Bytes up to whatever follows the JSON value here; None if it is not valid."""
        for size in (_NEAR, 32 * _NEAR, MAX_VALUE // 32, MAX_VALUE):
            more = self.fill(size)
            try:
                _ANY_VALUE.decode(memoryview(self.text)[:size])
            except RecursionError:
                raise Unreadable(f"is nested too deeply to be a trace, at byte {self.offset:,}") from None
            except msgspec.DecodeError as error:
                fault = _FAULT.search(str(error))
                if fault and fault[1] == "trailing characters":
                    return int(fault[2]) - 1
                if not more or (fault and int(fault[2]) < size - 16):  # not just a token that the window cuts
                    return None
            else:
                if not more:
                    return len(self.text)
        raise TooLarge(self.offset)
