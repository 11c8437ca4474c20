"""The times in a record of faults, as days: dates as people type them, Unix times, or numbers."""

import re
from collections.abc import Sequence
from datetime import datetime

from seatrial.core.errors import BadInput
from seatrial.files.numbers import parse_number

_DAY_SECONDS = 86_400
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = (
    r"(?:[\s,t]*(?P<half>上午|下午)?\s*(?P<h>\d\d?)[:时点](?P<min>\d\d?)分?"
    r"(?::?(?P<s>\d\d(?:[.,]\d+)?)秒?)?\s*(?P<m12>[ap]m)?\s*(?P<zone>z|utc|gmt)?"
    r"(?P<offset>[+-]\d\d?(?::?\d\d)?)?)?"
)
_DATES = [
    re.compile(date + _TIME)
    for date in (
        r"(?P<y>\d{4})\s?[-/.年]\s?(?P<m>\d\d?)\s?[-/.月]\s?(?P<d>\d\d?)(?:\s?日)?",
        r"(?P<y>(?:19|20)\d\d)(?P<m>[01]\d)(?P<d>[0-3]\d)",
        r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{4})",
        r"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/](?P<y>\d{4}|\d\d\b)",
        r"(?P<d>\d\d?)[- ](?P<m>[a-z]{3,9})\.?[- ,]+(?P<y>\d{4}|\d\d\b)",
        r"(?P<m>[a-z]{3,9})\.? (?P<d>\d\d?),? (?P<y>\d{4})",
    )
]
UNIT_SECONDS = {
    **dict.fromkeys(("days", "day", "d", "天"), _DAY_SECONDS),
    **dict.fromkeys(("hours", "hour", "h", "小时"), 3600),
    **dict.fromkeys(("minutes", "min", "分钟"), 60),
    **dict.fromkeys(("seconds", "s", "秒"), 1),
}
# No count of days is as large as a Unix time.
_UNIX_SECONDS_FROM, _UNIX_MILLISECONDS_FROM, _UNIX_MILLISECONDS_TO = 1e8, 1e11, 1e14


class Clock:
    """Reads one record's times, which must all be of one kind."""

    def __init__(self, cells: Sequence[str], decimal_mark: str | None) -> None:
        self._mark, self._first = decimal_mark, ("", "")
        self._dates = {cell: _date_in(cell) for cell in cells}
        unordered = [date for date in self._dates.values() if date and "first" in date]
        self._day_is = {
            key for one in unordered for key in ("first", "second") if int(one[key]) > 12
        }

    def days(self, typed: str, where: str) -> float:
        if date := self._dates[typed]:
            kind = "zoned" if "zone" in date or "offset" in date else "date"
            days = self._days_of(date, typed, where)
        else:
            kind, days = self._number(typed, where)
        self._first = self._first if self._first[0] else (kind, typed)
        if kind != self._first[0]:
            raise BadInput(
                "{}: {!r} cannot be set beside {!r}. Write every time in one way.",
                where,
                typed,
                self._first[1],
            )
        return days

    def _number(self, typed: str, where: str) -> tuple[str, float]:
        if not re.fullmatch(r"[+-]?[\d.,\s']+([eE][+-]?\d\d?)?", typed):
            raise _no_time(typed, where)
        number = parse_number(typed, where, self._mark)
        if abs(number) < _UNIX_SECONDS_FROM:
            return "days", number
        if not 0 < number < _UNIX_MILLISECONDS_TO:
            raise _no_time(typed, where)
        return "zoned", number / _DAY_SECONDS / (1000 if number > _UNIX_MILLISECONDS_FROM else 1)

    def _days_of(self, date: dict[str, str], typed: str, where: str) -> float:
        if "first" in date:
            if len(self._day_is) != 1:
                raise BadInput(
                    "{}: {!r} may have its day or its month first. Write dates as 2025-03-31.",
                    where,
                    typed,
                )
            day, month = ("first", "second") if "first" in self._day_is else ("second", "first")
            date = {**date, "d": date[day], "m": date[month]}
        hour = int(date.get("h", 0))
        if half := date.get("m12") or date.get("half"):
            hour = hour % 12 + 12 * (half in ("pm", "下午"))
        try:
            number = int(date["m"]) if date["m"].isdigit() else _MONTHS.index(date["m"][:3]) + 1
            year = int(date["y"]) + 2000 * (len(date["y"]) == 2)
            moment = datetime(year, number, int(date["d"]), hour, int(date.get("min", 0)))
        except ValueError:
            raise _no_time(typed, where) from None
        seconds = (moment - datetime(1970, 1, 1)).total_seconds()
        seconds += float(date.get("s", "0").replace(",", "."))
        if zone := re.fullmatch(r"([+-])(\d\d??):?(\d\d)?", date.get("offset", "")):
            seconds -= int(zone[1] + "60") * (60 * int(zone[2]) + int(zone[3] or 0))
        return seconds / _DAY_SECONDS


def duration_days(typed: str, column_unit: str, decimal_mark: str | None, where: str) -> float:
    if clock := re.fullmatch(r"(\d{1,6}):(\d\d):(\d\d)", typed):
        return (int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])) / _DAY_SECONDS
    found = re.fullmatch(r"([-\d.,\s]+)(\D*)", typed.lower())
    if not found or not (seconds := UNIT_SECONDS.get(found[2] or column_unit)):
        raise BadInput(
            "{}: the duration {!r} has no known unit. Write it as 20 h, or name its column "
            "duration_hours.",
            where,
            typed,
        )
    return parse_number(found[1], where, decimal_mark) * seconds / _DAY_SECONDS


def _date_in(cell: str) -> dict[str, str] | None:
    found = next(filter(None, (form.fullmatch(cell.lower()) for form in _DATES)), None)
    return {key: part for key, part in found.groupdict().items() if part} if found else None


def _no_time(typed: str, where: str) -> BadInput:
    return BadInput(
        "{}: {!r} is not a time. Write it as 2025-03-31 14:05, or as a number of days.",
        where,
        typed,
    )
