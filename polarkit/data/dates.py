"""From a column of dates, as exports and spreadsheets write them, to days, weeks, months or years."""

import datetime
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from polarkit.errors import UserError

# How each period is named. The names sort in the order of time.
PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
# A time of day with its zone and any remark in brackets, or a time in ISO's compact form.
_TIME = (
    r"(^|,? at |[T ,:_-]+)\d{1,2}[:h]\d\d(:\d\d([.,]\d+)?)?[\s\x{202f}]*([AaPp]\.?[Mm]\.?)? ?(Uhr|[A-Z]{1,4}\b)?"
    r"([+-][\d:]+)?( ?\(.*\)| ?·)?|T\d{4}\S*"
)
# As in 20240331120000. Read as a Unix time, that would be in the 1970s or after 2030.
_COMPACT = r"^((?:199|20[0-9])\d(?:0[1-9]|1[0-2])[0-3]\d)(?:\d\d){1,3}$"
# Seconds since 1970, then any digits of milli-, micro- or nanoseconds.
_UNIX_TIME = r"^(?P<seconds>\d{9,10}?)(?:\d{3}){0,3}(?:[.,]\d*)?$"
# A day and a month in figures, in either order, and then the year.
_IN_FIGURES = re.compile(r"(?<![\d/.-])(\d{1,2})([/. -]) ?(\d{1,2})[/. -] ?(\d{4}|\d\d)(?!\d)")
# What a date leaves out is taken from one of these, so it shows as a difference between the two readings.
_DEFAULTS = (datetime.datetime(2001, 1, 1), datetime.datetime(2002, 3, 15))


def without_time(cells: pa.Array) -> pa.Array:
    """The part of each cell that names the day, so that a million times become a few distinct values.

    The day is the one that is written, in the cell's own time zone. That of a Unix time is in UTC.
    """
    if pa.types.is_timestamp(cells.type):
        return cells.cast(pa.date32())
    if pa.types.is_floating(cells.type):
        cells = pc.floor(pc.if_else(pc.is_finite(cells), cells, None)).cast(pa.int64(), safe=False)
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    cells = pc.replace_substring_regex(cells, _COMPACT, r"\1")
    seconds = pc.struct_field(pc.extract_regex(cells, _UNIX_TIME), "seconds").cast(pa.int64())
    days = seconds.cast(pa.timestamp("s")).cast(pa.date32()).cast(pa.string())
    return pc.coalesce(days, pc.replace_substring_regex(cells, _TIME, " "))


def periods_of(days: Sequence[str], period: str, places: Sequence[str]) -> list[str]:
    """The name of each day's period, or "" for a blank. `places` say where each day stands in its file."""
    day_first = _day_comes_first(days, period, places)
    names = []
    for day, place in zip(days, places, strict=True):
        try:
            names.append(_period_of(day, period, day_first))
        except (ValueError, OverflowError):
            raise UserError(
                f"{place}: {day[:40]!r} is not a date that tells the {period}. Write dates as 2024-03-31, "
                f"or leave out :{period} to group by the values as they are."
            ) from None
    return names


def first_day(name: str, period: str) -> datetime.date:
    """The reverse of naming a period."""
    if period == "week":
        return datetime.date.fromisoformat(name)
    return datetime.datetime.strptime(name, PERIODS[period]).date()


def _period_of(day: str, period: str, day_first: bool) -> str:
    if day.casefold() in ("", "na", "n/a", "nan", "nat", "null", "none"):
        return ""
    day = re.sub(r"^(20\d\d)(\d\d)$", r"\1-\2", re.sub("[年月년월] ?", "-", day).rstrip("-日일"))
    figures = _IN_FIGURES.search(day)
    # dateutil would guess at a spreadsheet's day number, such as 45321, and at which end of 24-03-31 is the year.
    if (day.isdecimal() and len(day) not in (4, 8)) or (figures and figures[2] == "-" and len(figures[4]) == 2):
        raise ValueError
    swapped = day_first and bool(figures)
    names = {parser.parse(day, default=own, dayfirst=swapped).strftime(PERIODS[period]) for own in _DEFAULTS}
    if len(names) > 1:
        raise ValueError
    return names.pop()


def _day_comes_first(days: Sequence[str], period: str, places: Sequence[str]) -> bool:
    """Whether 03/04/2024 is in April. The other dates in its column must tell."""
    found = {row: match for row, day in enumerate(days) if (match := _IN_FIGURES.search(day))}
    day_first = [row for row, match in found.items() if int(match[1]) > 12]
    month_first = [row for row, match in found.items() if int(match[3]) > 12]
    remedy = "Write the dates as 2024-03-31."
    if day_first and month_first:
        one, other = day_first[0], month_first[0]
        raise UserError(f"{places[one]} has {days[one]}, but {places[other]} has {days[other]}. {remedy}")
    if day_first or month_first:
        return bool(day_first)
    # Where dates are written with full stops, the day comes first.
    doubtful = [row for row, match in found.items() if match[2] != "." and int(match[1]) != int(match[3])]
    if doubtful and period != "year":
        row = doubtful[0]
        raise UserError(f"{places[row]}: nothing tells whether {days[row]} has the day or the month first. {remedy}")
    return True
