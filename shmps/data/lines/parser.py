"""Lines of text to feature ids and values. Saved models depend on every bit of the ids.

An id is mix(code ^ salt). The salt is mix(the code of the namespace or field ^ SALT), and a code is an index's number
or a name's hash. A fault does not stop the kernel: it is noted for the row, whose features then mean nothing.
"""

import math

import numpy as np

from shmps.data.features import mix
from shmps.data.lines.directory import look_up
from shmps.data.numerals import low_bytes, parse_number, parse_short_integer
from shmps.data.tokenizer import signed
from shmps.kernels import (
    F64,
    I64,
    U8,
    U16,
    U32,
    U64,
    address,
    helper,
    kernel,
    load_u64,
    match_bytes,
    popcount,
    trailing_zeros,
)

LIBSVM, LIBFFM, VW = range(3)
BAD_LABEL, BAD_WEIGHT, BAD_HEAD, BAD_FEATURE, BAD_VALUE, NO_BAR = range(1, 7)
IGNORED = 0xFFFF  # in place of a field
SALT = np.uint64(0x6C696E6573A5C3E1)

_BODY, _NAMESPACE, _HEAD, _REST = range(4)
_SPACE, _TAB, _RETURN, _NEWLINE, _COLON, _BAR, _HASH, _APOSTROPHE, _COMMA, _DIGIT_ONE = b" \t\r\n:|#',1"
_QID, _COST, _NAN, _NA, _NULL, _QUESTION = (
    np.uint64(int.from_bytes(word, "little")) for word in (b"qid:", b"cost:", b"nan", b"na", b"null", b"?")
)
_IS_ONE = np.uint64(int.from_bytes(b":1 ", "little"))
_MASKS = np.array([256 ** min(max(size, 0), 8) - 1 for size in range(-8, 17)], np.uint64)
_LOWER_CASE = np.uint64(0x2020202020202020)
_NAMELESS_TAG = np.uint64(0xFF << 56)
_ONE, _NONE = np.uint64(1), np.uint64(0)


@kernel
def parse_lines(
    text: U8,
    length: int,
    syntax: int,
    salts: U64,
    salt_starts: U32,
    salt_fields: U16,
    bounds: U32,
    keys: U64,
    values: F64,
    fields: U16,
    ends: U32,
    places: U32,
    labels: F64,
    weights: F64,
    faults: U8,
    report: I64,
) -> None:
    """Parse text that ends with a line break. The salts are a Directory, with one more field for unknown ones.

    For each row: where its features end, its label or NaN, its weight, its fault, and the offset of the word at fault
    or else of the line. `report` gets the number of rows, and of values that are not 1.
    """
    mark = _BAR if syntax == VW else _HASH
    first_salt = salt = mix(SALT)
    first_field = field = salt_fields[look_up(salt, salts, salt_starts)]
    rows = features = valued = start = place = numbers = fault = nameless = 0
    state, filled, label, weight, scale = _HEAD, False, math.nan, 1.0, 1.0
    word, words = 0, _find_word_ends(text, length, mark, bounds)
    while word < words:
        if state == _BODY and scale == 1.0 and field != IGNORED:
            if syntax == VW:
                taken = _take_names(text, bounds, word, start, salt, keys, features)
            else:
                taken = _take_indices(text, bounds, word, start, salt, keys, features) if syntax == LIBSVM else 0
            for feature in range(features, features + taken):
                values[np.uint64(feature)], fields[np.uint64(feature)] = 1.0, field
            word, features = word + taken, features + taken
            start = signed(bounds[np.uint64(word - 1)]) + 1
        stop = signed(bounds[np.uint64(word)])
        word += 1
        ender = text[np.uint64(stop)]
        if start < stop and state != _REST:
            colon = _find(text, start, stop, _COLON)
            if state == _HEAD and syntax != VW and (colon < stop or numbers):
                state = _BODY
            code, value, at = _NONE, 1.0, colon + 1
            if state == _HEAD:
                initial = text[np.uint64(start)]
                if syntax == VW and (ender == _BAR or initial == _APOSTROPHE):  # a tag, which ends the head
                    at, fault, numbers = stop + 1, BAD_HEAD * (numbers > 3), 4
                elif initial == _HASH and not filled:
                    at, state = stop + 1, _REST
                else:
                    at = start
            elif syntax == VW:
                code = _hash(_NONE, text, start, colon)
            else:
                name = start
                if syntax == LIBFFM and colon < stop:
                    code, sound = _parse_index(text, start, colon)
                    salt = mix(code ^ SALT)
                    field = salt_fields[look_up(salt, salts, salt_starts)]
                    name = colon + 1 if sound else colon
                    colon = _find(text, name, stop, _COLON)
                    at = colon + 1
                code, sound = _parse_index(text, name, colon)
                if not sound or at >= stop:
                    opening = load_u64(address(text) + start)
                    if opening & low_bytes(np.uint64(5)) == _COST:
                        state, numbers, at = _HEAD, 1, start + 5
                    else:
                        value, at, fault = 0.0, stop + 1, BAD_FEATURE * (opening & low_bytes(np.uint64(4)) != _QID)
            if at <= stop and (at + 1 != stop or text[np.uint64(at)] != _DIGIT_ONE):
                value = parse_number(text, at, stop, 0)
                if value == value and _find(text, at, stop, _COMMA) < stop:
                    fault = BAD_LABEL if state == _HEAD and not numbers else BAD_VALUE
                elif value == value:
                    pass
                elif _is_missing(text, at, stop) and state != _NAMESPACE:
                    value = math.nan if state == _HEAD else 0.0
                elif state == _BODY and syntax == VW:
                    code, value = _hash(mix(code) ^ _NAMELESS_TAG, text, at, stop), 1.0
                else:
                    fault = BAD_LABEL if state == _HEAD and not numbers else BAD_VALUE
            if state == _BODY:
                if colon == start:
                    code, nameless = code ^ _NAMELESS_TAG ^ np.uint64(nameless), nameless + 1
                value *= scale
                keys[np.uint64(features)], fields[np.uint64(features)] = mix(code ^ salt), field
                values[np.uint64(features)] = value
                kept = (value != 0.0) & (field != IGNORED)
                features, valued = features + kept, valued + (kept & (value != 1.0))
            elif state == _NAMESPACE:
                salt, scale = mix(code ^ SALT), value
                field = salt_fields[look_up(salt, salts, salt_starts)]
            elif at <= stop and not fault:
                if numbers == 0:
                    label = value
                elif numbers == 1:
                    weight, fault = value, BAD_WEIGHT * (not 0 <= value < 1e30)
                elif numbers > 2 or value != 0.0:
                    fault = BAD_HEAD
                numbers += 1
            filled |= state != _REST
            if fault:
                state, place = _REST, start
        if state == _NAMESPACE:
            state = _BODY
        start = stop + 1
        if ender == _SPACE:
            continue
        if ender == _BAR and state != _REST:
            state, filled, salt, field, scale, nameless = _NAMESPACE, True, first_salt, first_field, 1.0, 0
        elif ender == _HASH:
            state = _REST
        elif (ender == _NEWLINE) | (ender == _RETURN):
            if filled:
                ends[rows], places[rows], labels[rows], weights[rows] = features, place, label, weight
                faults[rows] = NO_BAR if syntax == VW and state == _HEAD else fault
                rows += 1
            state, filled, label, weight, place, numbers, fault = _HEAD, False, math.nan, 1.0, start, 0, 0
    report[0], report[1] = rows, valued


@helper
def _find_word_ends(text: U8, length: int, mark: int, bounds: U32) -> int:
    count = 0
    for block in range(0, length, 64):
        at = address(text) + block
        found = match_bytes(at, _SPACE) | match_bytes(at, _TAB) | match_bytes(at, mark)
        found |= match_bytes(at, _NEWLINE) | match_bytes(at, _RETURN)
        found &= ~_NONE if block + 64 <= length else (_ONE << np.uint64(length - block)) - _ONE
        before = count
        count += popcount(found)
        for group in range(before, count, 12):  # a fixed count is predictable; the excess is overwritten
            for step in range(12):
                bounds[np.uint64(group + step)] = block + trailing_zeros(found)
                found &= found - _ONE
    return count


@helper
def _take_names(text: U8, bounds: U32, first: int, start: int, salt: np.uint64, keys: U64, features: int) -> int:
    """The usual words have a loop of their own: short names without values, before a space. Gives their number."""
    taken = 0
    while True:
        stop = signed(bounds[np.uint64(first + taken)])
        size = np.uint64(stop - start)
        plain = np.uint64(trailing_zeros(match_bytes(address(text) + start, _COLON))) > size
        if not plain & (size - _ONE < np.uint64(16)) & (text[np.uint64(stop)] == _SPACE):
            return taken
        keys[np.uint64(features + taken)] = mix(_hash_short(_NONE, text, start, stop) ^ salt)
        taken, start = taken + 1, stop + 1


@helper
def _take_indices(text: U8, bounds: U32, first: int, start: int, salt: np.uint64, keys: U64, features: int) -> int:
    """Likewise for indices of up to eight digits with the value 1."""
    taken = 0
    while True:
        stop = signed(bounds[np.uint64(first + taken)])
        size = np.uint64(stop - 2 - start)
        if size - _ONE >= np.uint64(8) or load_u64(address(text) + stop - 2) & np.uint64(0xFFFFFF) != _IS_ONE:
            return taken
        index, sound = parse_short_integer(load_u64(address(text) + start), size)
        if not sound:
            return taken
        keys[np.uint64(features + taken)] = mix(np.uint64(signed(index)) ^ salt)
        taken, start = taken + 1, stop + 1


@helper
def _find(text: U8, start: int, stop: int, byte: int) -> int:
    """The offset of the first such byte, or `stop`."""
    found = match_bytes(address(text) + start, byte)
    while start + 64 < stop and not found:
        start += 64
        found = match_bytes(address(text) + start, byte)
    return min(start + int(trailing_zeros(found)), stop)


@helper
def _hash(code: np.uint64, text: U8, start: int, stop: int) -> np.uint64:
    """As for a cell's text."""
    code = _hash_short(code, text, start, stop)
    for at in range(start + 16, stop, 8):
        code = mix(code) ^ load_u64(address(text) + at) & low_bytes(np.uint64(stop - at))
    return code


@helper
def _hash_short(code: np.uint64, text: U8, start: int, stop: int) -> np.uint64:
    """Of the first 16 bytes. There is no branch, since the lengths of names cannot be predicted."""
    code = mix(code) ^ load_u64(address(text) + start) & _MASKS[np.uint64(min(stop - start, 16) + 8)]
    longer = mix(code) ^ load_u64(address(text) + start + 8) & _MASKS[np.uint64(min(stop - start, 16))]
    return np.uint64(code ^ (code ^ longer) & np.uint64((start + 8 - stop) >> 63))


@helper
def _parse_index(text: U8, start: int, stop: int) -> tuple[np.uint64, bool]:
    """The number, modulo 2^64, and whether the text is all digits."""
    number, sound, size = _NONE, start < stop, ((stop - start - 1) & 7) + 1
    while start < stop:
        digits, plain = parse_short_integer(load_u64(address(text) + start), np.uint64(size))
        number, sound = number * np.uint64(10**8) + np.uint64(signed(digits)), sound & plain
        start, size = start + size, 8
    return number, sound


@helper
def _is_missing(text: U8, start: int, stop: int) -> bool:
    word = (load_u64(address(text) + start) | _LOWER_CASE) & low_bytes(np.uint64(stop - start))
    return bool((word == _NONE) | (word == _NAN) | (word == _NA) | (word == _NULL) | (word == _QUESTION))
