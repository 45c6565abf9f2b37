"""Dates and times as people write them, to seconds since 1970. A time with a zone is moved to UTC."""

import math

import numpy as np

from shmps.data.tokenizer import signed
from shmps.kernels import U8, U32, F64x2, helper, kernel

DAY = 86_400

_ZERO, _COLON, _POINT, _COMMA, _PLUS, _MINUS, _SLASH, _SPACE, _QUOTE, _A = b'0:.,+-/ "a'
_MONTH_NAMES = "january february march april may june july august september october november december"
_IDLE_WORDS = (
    "t z utc gmt st nd rd th of at monday tuesday wednesday thursday friday saturday sunday "
    "mon tue tues wed thu thur thurs fri sat sun"
)
_AM, _PM, _IDLE = 13, 14, 15


def _spell(word: str) -> int:
    return sum((ord(letter) - _A + 1) << 5 * place for place, letter in enumerate(reversed(word)))


_MEANINGS = {name[:length]: month + 1 for month, name in enumerate(_MONTH_NAMES.split()) for length in (3, 9)}
_MEANINGS |= {"sept": 9, "am": _AM, "pm": _PM} | dict.fromkeys(_IDLE_WORDS.split(), _IDLE)
_WORDS = np.array([_spell(word) << 4 | meaning for word, meaning in _MEANINGS.items()], np.int64)


@kernel
def read_dates(text: U8, bounds: U32, firsts: U32, position: int, seconds: F64x2) -> None:
    """Line 0 of `seconds` reads 01/02/2024 with the day first, and line 1 with the month first. NaN is no date."""
    for row in range(seconds.shape[1]):
        cell = signed(firsts[row]) + position
        seconds[0, row], seconds[1, row] = _parse(text, signed(bounds[cell]), signed(bounds[cell + 1]) - 1)


@helper
def _parse(text: U8, at: int, stop: int) -> tuple[float, float]:
    """A number before a colon begins the time. The others, with a month's name if there is one, are the date."""
    first = second = last = count = month = first_digits = last_digits = short = dots = 0
    clock = -1
    while at < stop:
        byte = signed(text[at])
        if 0 <= byte - _ZERO < 10:
            start = at
            at, number = _digits(text, at, stop)
            if clock < 0 and ((at < stop and text[at] == _COLON and at - start < 3) or count == 3):
                at, clock = _clock(text, start, stop)
                if clock < 0:
                    return math.nan, math.nan
            elif count == 0 and at - start == 8:
                first, second, last, count = number // 10_000, number // 100 % 100, number % 100, 3
                first_digits = 4
            elif count == 3 or at - start == 3 or at - start > 4:
                return math.nan, math.nan
            else:
                if count == 0:
                    first, first_digits = number, at - start
                elif count == 1:
                    second = number
                last, last_digits, count, short = number, at - start, count + 1, short + (at - start == 1)
        elif 0 <= (byte | 32) - _A < 26:
            at, meaning = _word(text, at, stop)
            if meaning == 0 or (meaning <= 12 and month):
                return math.nan, math.nan
            month = meaning if meaning <= 12 else month
        elif byte <= _SPACE or byte == _QUOTE or _COMMA <= byte <= _SLASH:
            at, dots = at + 1, dots + (byte == _POINT) + (byte == _COMMA)
        else:
            return math.nan, math.nan
    time = clock - DAY if clock >= 0 else 0
    if count + (month > 0) != 3 or (dots > 1 and short and max(first_digits, last_digits) < 4):  # 1.2.10 is a version
        return math.nan, math.nan
    if first_digits == 4:
        moment = _midnight(first, month if month else second, last) + time
        return moment, moment
    year = last if last_digits == 4 else -1 if last_digits == 1 else last + (2000 if last < 69 else 1900)
    if month:
        moment = _midnight(year, month, first) + time
        return moment, moment
    return _midnight(year, second, first) + time, _midnight(year, first, second) + time


@helper
def _digits(text: U8, at: int, stop: int) -> tuple[int, int]:
    number = 0
    while at < stop and 0 <= signed(text[at]) - _ZERO < 10:
        at, number = at + 1, min(number * 10 + signed(text[at]) - _ZERO, 10**15)
    return at, number


@helper
def _word(text: U8, at: int, stop: int) -> tuple[int, int]:
    """A month's number, _AM, _PM, _IDLE, or 0 for any other word."""
    spelled = 0
    while at < stop and 0 <= signed(text[at] | 32) - _A < 26:
        at, spelled = at + 1, min(spelled << 5 | signed(text[at] & 31), 1 << 55)
    for known in range(len(_WORDS)):
        if _WORDS[known] >> 4 == spelled:
            return at, _WORDS[known] & 15
    return at, 0


@helper
def _clock(text: U8, start: int, stop: int) -> tuple[int, int]:
    """Seconds since the midnight before last, which a zone cannot make negative, or -1."""
    at, hour = _digits(text, start, stop)
    minute = second = 0
    if at - start == 6:
        hour, minute, second = hour // 10_000, hour // 100 % 100, hour % 100
    elif at == stop or text[at] != _COLON:
        return at, -1
    else:
        at, minute = _digits(text, at + 1, stop)
        if at < stop and text[at] == _COLON:
            at, second = _digits(text, at + 1, stop)
    if at < stop and (text[at] == _POINT or text[at] == _COMMA):
        at = _digits(text, at + 1, stop)[0]
    while at < stop and (text[at] == _SPACE or text[at] >= 128):  # some systems put a narrow space before PM
        at += 1
    at, meaning = _word(text, at, stop) if at < stop and text[at] >= 64 else (at, _IDLE)
    if meaning < _AM or hour > 24 or minute > 59 or second > 60:
        return at, -1
    if meaning != _IDLE:
        hour = hour % 12 + 12 * (meaning == _PM)
    at += at < stop and text[at] == _SPACE
    zone = 0
    if at < stop and (text[at] == _PLUS or text[at] == _MINUS):
        sign, start = 1 if text[at] == _PLUS else -1, at + 1
        at, zone = _digits(text, start, stop)
        zone = zone // 100 * 60 + zone % 100 if at - start > 2 else zone * 60
        if at < stop and text[at] == _COLON:
            at, minutes = _digits(text, at + 1, stop)
            zone += minutes
        if zone > 18 * 60:
            return at, -1
        zone *= sign
    return at, DAY + hour * 3600 + (minute - zone) * 60 + second


@helper
def _midnight(year: int, month: int, day: int) -> float:
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    length = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    if not (year >= 1000 and 1 <= month <= 12 and 1 <= day <= length):
        return math.nan
    year -= month < 3  # in years that begin in March, the leap day comes last
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day
    return float((days - 719_469) * DAY)
