"""Postal addresses: house numbers, compass points, street types, states and postal codes."""

import re

from timbrel.text.normalization.grammar import SENTENCE_STARTERS, get_final_period
from timbrel.text.normalization.number_words import YEAR, spell_digits, spell_label
from timbrel.text.normalization.rules import Rule, build_alternation, get_next_word, get_previous_word

STREET_TYPES = {
    "St": "Street", "Ave": "Avenue", "Av": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Dr": "Drive", "Ct": "Court",
    "Ln": "Lane", "Pl": "Place", "Sq": "Square", "Ter": "Terrace", "Cir": "Circle", "Hwy": "Highway",
    "Pkwy": "Parkway", "Expy": "Expressway", "Fwy": "Freeway", "Trl": "Trail", "Cres": "Crescent", "Way": "Way",
}  # fmt: skip
COMPASS_POINTS = {
    "N": "North", "S": "South", "E": "East", "W": "West", "NE": "Northeast", "NW": "Northwest", "SE": "Southeast",
    "SW": "Southwest",
}  # fmt: skip
STATES = {
    "AL": "Alabama", "AK": "Alaska", "AZ": "Arizona", "AR": "Arkansas", "CA": "California", "CO": "Colorado",
    "CT": "Connecticut", "DE": "Delaware", "DC": "D C", "FL": "Florida", "GA": "Georgia", "HI": "Hawaii", "ID": "Idaho",
    "IL": "Illinois", "IN": "Indiana", "IA": "Iowa", "KS": "Kansas", "KY": "Kentucky", "LA": "Louisiana", "ME": "Maine",
    "MD": "Maryland", "MA": "Massachusetts", "MI": "Michigan", "MN": "Minnesota", "MS": "Mississippi", "MO": "Missouri",
    "MT": "Montana", "NE": "Nebraska", "NV": "Nevada", "NH": "New Hampshire", "NJ": "New Jersey", "NM": "New Mexico",
    "NY": "New York", "NC": "North Carolina", "ND": "North Dakota", "OH": "Ohio", "OK": "Oklahoma", "OR": "Oregon",
    "PA": "Pennsylvania", "RI": "Rhode Island", "SC": "South Carolina", "SD": "South Dakota", "TN": "Tennessee",
    "TX": "Texas", "UT": "Utah", "VT": "Vermont", "VA": "Virginia", "WA": "Washington", "WV": "West Virginia",
    "WI": "Wisconsin", "WY": "Wyoming",
}  # fmt: skip

# Regular expression fragments.
COMPASS_POINT = build_alternation(COMPASS_POINTS)
STREET_TYPE = rf"(?:(?i:{build_alternation(STREET_TYPES)})|{build_alternation(STREET_TYPES.values())})"
STREET_NAME = rf"(?:(?!(?:{SENTENCE_STARTERS})\b)[A-Z][a-z'’]{{1,20}} |\d{{1,3}}(?:st|nd|rd|th) ){{1,3}}"
CITY = r"(?:[A-Z][a-z]{1,20} ){0,2}[A-Z][a-z]{1,20}"


def _expand_street_address(match: re.Match[str]) -> str:
    street_type = match["type"].capitalize()
    is_year = re.fullmatch(YEAR, match["number"]) and get_previous_word(match).lower() in ("in", "by", "since")
    if is_year or match["type"] in ("way", "ter"):
        return match[0]
    words = [
        spell_label(match["number"]),
        match["letter"],
        COMPASS_POINTS.get(match["prefix"]),
        match["name"].rstrip(),
        STREET_TYPES.get(street_type, street_type),
        COMPASS_POINTS.get(match["suffix"]),
    ]
    is_abbreviation = street_type in STREET_TYPES or match["suffix"]
    period = get_final_period(match) if is_abbreviation else "." * match[0].endswith(".")
    is_continued = get_next_word(match) in ("Apt", "Suite", "Ste", "Unit")
    return " ".join(filter(None, words)) + ("," if is_continued else period)


def _expand_zip_code(match: re.Match[str]) -> str:
    digits = ", ".join(spell_digits(group) for group in match["zip"].split("-"))
    return f"{STATES.get(match['state'], match['state'])} {digits}"


def _expand_postcode(match: re.Match[str]) -> str:
    groups = (re.findall(r"\d+|[A-Z]", group) for group in match[0].split())
    return ", ".join(" ".join(group) for group in groups)


RULES: list[Rule] = [
    (  # Salem, OR 97301
        rf"(?:(?<=[a-z], )|(?<=[a-z] )(?!ID|OR|IN|OK))(?P<state>{build_alternation([*STATES, *STATES.values()])}),? "
        r"(?P<zip>\d{5}(?:-\d{4})?)\b(?![.,]\d| [a-z]+s\b)",
        _expand_zip_code,
    ),
    (  # 12 Oak St, Salem, OR
        rf"(\b{STREET_TYPE}\.?,? {CITY},? )({build_alternation(STATES)})\b",
        lambda match: match[1] + STATES[match[2]],
    ),
    (  # 40 N Oak Ct
        rf"\b(?<![$£€])(?<!\d[.,:])(?P<number>\d{{1,5}})(?P<letter>[A-D])? (?:(?P<prefix>{COMPASS_POINT})\.? )?"
        rf"(?P<name>{STREET_NAME})(?P<type>{STREET_TYPE})\b(?:\.? (?P<suffix>{COMPASS_POINT})\b)?\.?",
        _expand_street_address,
    ),
    (r"\b[A-Z]{1,2}\d[A-Z\d]? \d[ABD-HJLNP-UW-Z]{2}\b(?<![KMGT]B)", _expand_postcode),  # SW1A 2AA
]
