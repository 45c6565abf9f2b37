"""Cells that hold several values, such as `a|b|c` or `['a', 'b']`."""

import math

from shmps.data.features import mix, read_cell
from shmps.data.tokenizer import QUOTE, SPACE, signed
from shmps.kernels import F32, I64, U8, U16, U32, U64, F32x2, U64x2, helper, kernel

JOINER = "\x1f"  # between the values of a Parquet list

_JOINER, _BAR, _SEMICOLON, _COMMA = (JOINER + "|;,").encode()
_APOSTROPHE, _OPEN, _CLOSE, _OPEN_SET, _CLOSE_SET = b"'[]{}"


@kernel
def spread_lists(
    text: U8,
    bounds: U32,
    firsts: U32,
    plan: U64x2,
    scratch: U8,
    keys: U64x2,
    key_values: F32x2,
    key_fields: U16,
    ids: U64,
    values: F32,
    fields: U16,
    ends: I64,
) -> None:
    """Write each row's fixed `keys`, and then its lists.

    A line of `plan` is: position, field, salt, one more separator.
    Each of a list's n values has the value 1 / sqrt(n), so that long lists do not drown the other columns.
    """
    used = 0
    for row in range(len(firsts)):
        for slot in range(len(key_fields)):
            ids[used], fields[used] = keys[row, slot], key_fields[slot]
            values[used] = key_values[row, slot] if key_values.shape[1] else 1
            used += 1
        for line in range(len(plan)):
            cell, salt, separator = signed(firsts[row]) + signed(plan[line, 0]), plan[line, 2], signed(plan[line, 3])
            at, stop, first = signed(bounds[cell]), signed(bounds[cell + 1]) - 1, used
            while at < stop:
                end = at
                while end < stop and not _separates(text[end], separator):
                    end += 1
                start, finish = _strip(text, at, end)
                code = read_cell(text, start, finish, 0, False, scratch)[0]
                ids[used] = mix(code ^ salt)
                at, used = end + 1, used + (code != 0)
            if used == first:
                ids[used] = mix(salt)
                used += 1
            for feature in range(first, used):
                values[feature], fields[feature] = 1 / math.sqrt(used - first), plan[line, 1]
        ends[row] = used


@helper
def _separates(byte: int, separator: int) -> bool:
    return (byte == separator) | (byte == _JOINER) | (byte == _BAR) | (byte == _SEMICOLON) | (byte == _COMMA)


@helper
def _strip(text: U8, start: int, stop: int) -> tuple[int, int]:
    while start < stop and _is_wrapping(text[start], _OPEN, _OPEN_SET):
        start += 1
    while start < stop and _is_wrapping(text[stop - 1], _CLOSE, _CLOSE_SET):
        stop -= 1
    return start, stop


@helper
def _is_wrapping(byte: int, bracket: int, brace: int) -> bool:
    return (byte <= SPACE) | (byte == QUOTE) | (byte == _APOSTROPHE) | (byte == bracket) | (byte == brace)
