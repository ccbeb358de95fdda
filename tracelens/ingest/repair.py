"""Valid JSON from the invalid JSON that PyTorch writes."""

import json
import re

_STRING = rb'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_NEXT_KEY = rb'[\s,]*+"[^"\n]{0,200}+"\s*+:'
_AFTER_MEMBER = rb"(?=\s*+(?:," + _NEXT_KEY + rb"|[\s,]*+\}\s*+(?:[,}\]{]|\Z)|,?\s*+\Z))"
_AFTER_ELEMENT = rb"(?=\s*+[,\]])"

_GAP = re.compile(rb"[\s,]*+")  # commas mean nothing here, so stray ones do no harm
_KEY = re.compile(rb"(" + _STRING + rb")\s*+:\s*+")
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,2})?|true|false|null")
_LOOSE_NUMBER = re.compile(rb"(-?)(0|[1-9]\d*+)[.,](\d*+)((?:[eE][-+]?\d{1,2})?)")
_DECIMAL_COMMA = re.compile(rb'(":\s?-?\d+),(?=\d)')


class _Scalars:
    """How a string or a bare word ends, which depends on what it is inside."""

    def __init__(self, after: bytes, word: bytes) -> None:
        self.string = re.compile(_STRING + after)
        self.unescaped_string = re.compile(rb'"(.*?)"' + after, re.DOTALL)
        self.word = re.compile(word)


_IN_OBJECT = _Scalars(_AFTER_MEMBER, rb'[^"\[\]{}]*+')
_IN_ARRAY = _Scalars(_AFTER_ELEMENT, rb'[^"\[\]{},]++')


class BeyondRepair(Exception):
    pass


def fix_decimal_commas(text: bytes) -> bytes:
    """A quick first try: some locales put this fault in every kernel."""
    return _DECIMAL_COMMA.sub(lambda match: match[1] + b".", text)


def rewrite(text: bytes) -> tuple[bytes, int]:
    """The value that `text` opens with, as valid JSON, and where in `text` it ends."""
    try:
        return _value(text, 0, _IN_OBJECT)
    except RecursionError as error:
        raise BeyondRepair from error


def _value(text: bytes, at: int, scalars: _Scalars) -> tuple[bytes, int]:
    opener = text[at : at + 1]
    if opener in (b"{", b"["):
        return _container(text, at)
    if opener == b'"':
        if match := scalars.string.match(text, at):
            return _valid_string(match[0]), match.end()
        if match := scalars.unescaped_string.match(text, at):
            return _quoted(match[1].decode(errors="replace")), match.end()
    # With no value at all, the comma before the next key is all that is matched.
    elif match := scalars.word.match(text, at):
        return _word(match[0].rstrip(b", \t\r\n")), match.end()
    raise BeyondRepair


def _container(text: bytes, at: int) -> tuple[bytes, int]:
    opener, closer = (b"{", b"}") if text.startswith(b"{", at) else (b"[", b"]")
    items = []
    at += 1
    while not text.startswith(closer, at := _past_gap(text, at)):
        if opener == b"[":
            item, at = _value(text, at, _IN_ARRAY)
        elif key := _KEY.match(text, at):
            item, at = _value(text, key.end(), _IN_OBJECT)
            item = _valid_string(key[1]) + b":" + item
        else:
            raise BeyondRepair
        items.append(item)
    return opener + b",".join(items) + closer, at + 1


def _past_gap(text: bytes, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _valid_string(literal: bytes) -> bytes:
    """Without invalid UTF-8 or half a surrogate pair."""
    if literal.isascii() and b"\\u" not in literal:
        return literal
    return _quoted(json.loads(literal.decode(errors="replace")))


def _word(word: bytes) -> bytes:
    if _NUMBER.fullmatch(word):
        return word
    if number := _LOOSE_NUMBER.fullmatch(word):
        return b"%s%s.%s%s" % (number[1], number[2], number[3] or b"0", number[4])
    return _quoted(word.decode(errors="replace")) if word else b"null"


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")
