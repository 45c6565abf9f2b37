"""Numbers as people write them, for the kernels."""

import math

import numpy as np

from shmps.data.tokenizer import signed
from shmps.kernels import U8, address, helper, load_u64

LARGEST_EXACT = float(2**53)

_PLUS, COMMA, _MINUS, POINT, ZERO, _E = b"+,-.0e"
_OPEN, _CLOSE = b"()"
_TYPOGRAPHIC_MINUS = int.from_bytes("\N{MINUS SIGN}".encode(), "little")
_ORNAMENTS = np.array(
    [int.from_bytes(sign.encode(), "little") for sign in "-(\N{MINUS SIGN})+$€£¥% '\xa0\u2009\u202f"], np.int64
)
_POWERS = np.array([float(f"1e{power}") for power in range(309)])


@helper
def low_bytes(length: np.uint64) -> np.uint64:
    """A mask for the first bytes of a word. Two shifts, because one by 64 bits is undefined."""
    half = min(length, np.uint64(8)) * np.uint64(4)
    return (np.uint64(1) << half << half) - np.uint64(1)


@helper
def parse_short_integer(word: np.uint64, length: np.uint64) -> tuple[float, bool]:
    """The value of a word's first `length` bytes, NaN for none, and whether they are all digits."""
    digits = (word ^ np.uint64(0x3030303030303030)) & low_bytes(length)
    wrong = (digits | (digits + np.uint64(0x7676767676767676))) & np.uint64(0x8080808080808080)
    digits <<= (np.uint64(64) - np.uint64(8) * length) & np.uint64(63)
    digits = (digits * np.uint64(10 << 8 | 1)) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100 << 16 | 1)) >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF)
    digits = (digits * np.uint64(10000 << 32 | 1)) >> np.uint64(32)
    return float(np.int32(digits)) if length else math.nan, wrong == np.uint64(0)


@helper
def parse_number(text: U8, at: int, stop: int, thousands: int) -> float:
    """The number in text[at:stop], or NaN. A point or comma is the decimal mark unless it can group thousands."""
    negative = text[np.uint64(at)] == _MINUS
    at += negative | (text[np.uint64(at)] == _PLUS)
    mantissa = power = digits = fraction = 0
    while at < stop:
        if fraction and stop - at >= 8 and mantissa < 10**10:
            eight, all_digits = parse_short_integer(load_u64(address(text) + at), np.uint64(8))
            if all_digits:
                mantissa, power, digits, at = mantissa * 10**8 + signed(eight), power - 8, digits + 8, at + 8
                continue
        byte = signed(text[np.uint64(at)])
        if _is_digit(byte):
            room = mantissa < 10**17
            mantissa = mantissa * 10 + byte - ZERO if room else mantissa
            power += 1 - room - fraction
            digits += 1
        elif fraction or (byte != POINT and byte != COMMA):
            break
        elif not (byte == thousands and mantissa and _is_group(text, at + 1, stop)):
            fraction = 1
        at += 1
    if at + 1 < stop and text[np.uint64(at)] | 32 == _E:
        at, exponent = _parse_exponent(text, at + 1, stop)
        power += exponent
    if at != stop or not digits or power + (power > 280) * digits > 300:
        return math.nan
    scale: float = _POWERS[np.uint64(min(abs(power), 308))]
    number = mantissa * scale if power >= 0 else mantissa / scale * (power >= -308)
    return -number if negative else number


@helper
def _is_digit(byte: int) -> bool:
    return bool(np.uint64(byte - ZERO) < np.uint64(10))


@helper
def _is_group(text: U8, at: int, stop: int) -> bool:
    """Whether exactly three digits follow."""
    end = at
    while end < stop and _is_digit(text[np.uint64(end)]):
        end += 1
    return end == at + 3


@helper
def _parse_exponent(text: U8, at: int, stop: int) -> tuple[int, int]:
    negative = text[np.uint64(at)] == _MINUS
    at += (negative | (text[np.uint64(at)] == _PLUS)) & (at + 1 < stop)
    exponent = 0
    while at < stop and exponent < 100 and _is_digit(text[np.uint64(at)]):
        exponent = exponent * 10 + signed(text[np.uint64(at)]) - ZERO
        at += 1
    return at, -exponent if negative else exponent


@helper
def strip_ornaments(text: U8, at: int, stop: int, scratch: U8) -> int:
    """Write `$1 200`, `(15)`, `15-` or `15%` as a sign and digits. Return their length, or 0 for other text."""
    scratch[0] = _PLUS
    length, gap = 1, False
    while at < stop:
        byte = signed(text[np.uint64(at)])
        size = 1 + (byte >= 0xC0) + (byte >= 0xE0)
        if _is_digit(byte) or (byte == POINT) | (byte == COMMA):
            if gap and not _is_group(text, at, stop):
                return 0
            scratch[np.uint64(length)] = byte
            length, gap = length + 1, False
        else:
            sign, known = signed(load_u64(address(text) + at) & low_bytes(np.uint64(size))), False
            for ornament in range(len(_ORNAMENTS)):
                known |= sign == _ORNAMENTS[ornament]
            negative = (sign == _MINUS) | (sign == _OPEN) | (sign == _TYPOGRAPHIC_MINUS)
            gap = length > 1
            if not known or (gap and at + size < stop and (negative | (sign == _CLOSE) | (sign == _PLUS))):
                return 0
            if negative:
                scratch[0] = _MINUS
        at += size
    return length


@helper
def write_integer(number: int, scratch: U8) -> int:
    """Write the decimal digits, and return how many bytes they take."""
    scratch[0] = _MINUS
    length, rest = 1 + (number < 0), abs(number) // 10
    while rest:
        length, rest = length + 1, rest // 10
    rest = abs(number)
    for at in range(length - 1, (number < 0) - 1, -1):
        scratch[np.uint64(at)] = ZERO + rest % 10
        rest //= 10
    return length
