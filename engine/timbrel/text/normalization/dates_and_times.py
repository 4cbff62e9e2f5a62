"""Dates, times of day and durations."""

import re

from timbrel.text.normalization.grammar import get_final_period, is_plural_noun
from timbrel.text.normalization.number_words import (
    ORDINAL_SUFFIX,
    YEAR,
    spell_digit_pair,
    spell_integer,
    spell_ordinal,
    spell_year,
)
from timbrel.text.normalization.rules import (
    Rule,
    build_alternation,
    get_next_word,
    get_previous_word,
    get_right_context,
    pad_words,
)

MONTHS = "January February March April May June July August September October November December".split()
MONTH_NUMBERS = {month[:3].lower(): number for number, month in enumerate(MONTHS, 1)}
MONTH_HOMOGRAPHS = ("may", "march", "mar")
WEEKDAYS = {
    "Mon": "Monday", "Tue": "Tuesday", "Tues": "Tuesday", "Wed": "Wednesday", "Thu": "Thursday", "Thur": "Thursday",
    "Thurs": "Thursday", "Fri": "Friday", "Sat": "Saturday", "Sun": "Sunday",
}  # fmt: skip

# Regular expression fragments.
MONTH = rf"(?=[JFMASONDjfmasond])(?i:(?:{'|'.join(MONTHS)})\b|(?:{'|'.join(MONTH_NUMBERS)}|sept)\b\.?)"
MONTH_NUMBER = r"(?:1[0-2]|0?[1-9])"
DAY = r"(?:[12]\d|3[01]|0?[1-9])"
DAY_RANGE = rf"(?P<day>{DAY})(?P<suffix>{ORDINAL_SUFFIX})?(?:[-–](?P<last_day>{DAY}){ORDINAL_SUFFIX}?)?"
OPTIONAL_YEAR = rf"(?:(?:, ?|[ -])(?P<year>{YEAR})\b)?"
WEEKDAY = build_alternation(WEEKDAYS)
TIME_ZONE = r"(?:[ECMP][SD]?T|GMT|UTC|BST|CES?T|IST|JST|AE[SD]T)"
HOUR = r"(?:[01]?\d|2[0-4])"


def _get_month_name(month: str) -> str:
    return MONTHS[MONTH_NUMBERS[month[:3].lower()] - 1]


def _spell_date(month: str, day: str, year: str) -> str:
    return f"{MONTHS[int(month) - 1]} {spell_ordinal(day)}, {spell_year(year)}"


def _expand_iso_date(match: re.Match[str]) -> str:
    date = _spell_date(match["month"], match["day"], match["year"])
    return f"{date} at " if match[0].endswith("T") else date


def _expand_numeric_date(match: re.Match[str]) -> str:
    """Name the month only if it is unambiguous: 3/4/2031 is in March or April, depending on the locale."""
    first_field, second_field, year = match.group("first", "second", "year")
    month, day = sorted((first_field, second_field), key=int)
    if int(month) <= len(MONTHS) and (int(day) > len(MONTHS) or int(day) == int(month)):
        return _spell_date(month, day, year)
    return f"{spell_integer(int(first_field))}, {spell_integer(int(second_field))}, {spell_year(year)}"


def _is_date(match: re.Match[str]) -> bool:
    """Return False for a verb or a count: "5 may fail", "in March 20 people left"."""
    if match["year"] or match["suffix"]:
        return match["month"] != "may" or get_next_word(match) not in ("be", "have", "not")
    is_count = get_previous_word(match).lower() in ("in", "last") and is_plural_noun(get_next_word(match))
    return not is_count and match["month"].rstrip(".") not in MONTH_HOMOGRAPHS


def _expand_named_date(match: re.Match[str]) -> str:
    if not _is_date(match):
        return match[0]
    month = _get_month_name(match["month"])
    days = [spell_ordinal(day) for day in match.group("day", "last_day") if day]
    if match.start("month") < match.start("day"):
        date = f"{month} {' to '.join(days)}"
    else:
        date = f"{match['article'] or 'the '}{' to the '.join(days)} of {month}"
    if match["year"]:
        return f"{date}, {spell_year(match['year'])}"
    is_abbreviated = match["month"].lower() != "may."
    return date + (get_final_period(match) if is_abbreviated else ".")


def _expand_meridiem(match: re.Match[str]) -> str:
    zone = (match["zone"] or "").replace(".", "").upper()
    return f" {' '.join(f'{match["letter"].upper()}M{zone}')}{get_final_period(match)}"


def _spell_count(digits: str, noun: str) -> str:
    return f"{spell_integer(int(digits))} {noun}{'' if int(digits) == 1 else 's'}"


def _expand_time(match: re.Match[str]) -> str:
    hour, minute, second = match.group("hour", "minute", "second")
    has_meridiem = get_right_context(match).startswith((" A M", " P M"))
    if second == "00" and len(hour) == 2:
        second = None
    if second and not has_meridiem:
        words = f"{_spell_count(hour, 'hour')}, {_spell_count(minute, 'minute')}"
    elif int(minute):
        words = f"{spell_integer(int(hour))} {spell_digit_pair(minute)}"
    elif has_meridiem:
        words = spell_integer(int(hour))
    else:
        words = spell_integer(int(hour)) + (" o'clock" if 0 < int(hour) <= 12 else " hundred")
    return pad_words(match, f"{words} and {_spell_count(second, 'second')}" if second else words)


# These run before abbreviations, which would read "p.m." as initials.
MERIDIEM_RULES: list[Rule] = [
    (
        r"(?<=\d) ?(?P<letter>[aApP])(?:\. ?)?[mM]"
        rf"(?:\.? ?(?P<zone>{TIME_ZONE}|(?i:[ecmp]\.?[sd]\.?t)))?\b(?!['’]\w)\.?(?!\.)",
        _expand_meridiem,
    ),
]
DATE_RULES: list[Rule] = [
    (  # Tue., Jan. 3
        rf"\b({WEEKDAY})\b\.?(?=,? (?:{MONTH} \d|{DAY}{ORDINAL_SUFFIX}? {MONTH}))",
        lambda match: WEEKDAYS[match[1]],
    ),
    (  # 2031-03-04
        rf"\b(?P<year>{YEAR})([-/.])(?P<month>{MONTH_NUMBER})\2(?P<day>{DAY})(?:T(?=\d)|\b(?![-/.]\d))",
        _expand_iso_date,
    ),
    (  # 25/12/2020, 11/17/05
        rf"\b(?<!\d[-/.])(?P<first>{DAY})([-/.])(?P<second>{DAY})\2(?P<year>{YEAR}|(?<=/)\d\d)\b(?![-/.]\d)",
        _expand_numeric_date,
    ),
    (  # 5 May 2031
        rf"\b(?P<article>[Tt]he )?(?<![$£€])(?<!\d[.,:]){DAY_RANGE}(?: of |[ -])(?P<month>{MONTH})"
        rf"(?! {DAY}\b(?!:)){OPTIONAL_YEAR}",
        _expand_named_date,
    ),
    (rf"\b(?P<month>{MONTH})(?:[ -]|(?<=\.)){DAY_RANGE}\b(?![:.]\d|,\d{{3}}\b|%){OPTIONAL_YEAR}", _expand_named_date),
    (  # Jan. 2031
        rf"\b(?!ma[ry])({MONTH})(?= {YEAR}\b)",
        lambda match: _get_month_name(match[1]),
    ),
    (r"(?<=\d) ?(AD|BCE?|CE)\b", lambda match: f" {' '.join(match[1])}"),
    (r"\bAD(?= \d)", "A D"),
]
TIME_RULES: list[Rule] = [
    (r"(?:(?<=\d [AP] M)|(?<=\d:\d\d)) ?[-–] ?(?=\d)", " to "),  # 10am-2pm
    (r"(?<=\d)[-–](?=\d\d?:\d\d|\d\d? [AP] M\b)", " to "),  # 9-5:30
    (r"(?<=\d:\d\d)Z\b", " UTC"),
    (rf"(?<=\d:\d\d) ?({TIME_ZONE})\b", lambda match: f" {' '.join(match[1])}"),  # 11:30EST
    (  # 9:05
        rf"(?<!\d)(?<!\d[:.])(?P<hour>{HOUR})(?::|\.(?=\d\d [AP] M\b))(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?"
        r"(?!\d|:\d)",
        _expand_time,
    ),
    (r":(?<=\d:)(?=\d)", ", "),  # a verse, a score or a ratio
]
