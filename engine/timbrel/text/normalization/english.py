"""English text normalization. In its output, a period before a space always ends a sentence."""

import re

from timbrel.text.normalization import (
    addresses,
    arithmetic,
    dates_and_times,
    electronic,
    identifiers,
    measures,
    money,
    numbers,
)
from timbrel.text.normalization.abbreviations import normalize_abbreviations
from timbrel.text.normalization.acronyms import normalize_acronyms
from timbrel.text.normalization.roman_numerals import normalize_heading_number, normalize_roman_numerals
from timbrel.text.normalization.rules import RuleSet
from timbrel.text.normalization.symbols import normalize_symbols

DIGIT_GROUP_SPACE = re.compile(r"[\u00a0\u202f\u2009](?<=\d.)(?=\d{3}\b)")
ACCENT_AS_APOSTROPHE = re.compile(r"[´`](?<=[a-zA-Z].)(?=[a-z])")
REDUNDANT_SPACE = re.compile(r" (?:(?=[,.;:!?](?:\s|$)|[)\]”])|(?<=[(\[“] ))")

# These need the periods that `normalize_abbreviations` removes.
EARLY_NUMERIC_RULES = RuleSet(r"\d", [*dates_and_times.MERIDIEM_RULES, *addresses.RULES])
# The most specific forms come first, because each rule replaces the digits that it matches.
NUMERIC_RULES = RuleSet(
    rf"[\d{numbers.FRACTION_CHARACTERS}]",
    [
        *numbers.NOTATION_RULES,
        *dates_and_times.DATE_RULES,
        *identifiers.RULES,
        *arithmetic.OPERATOR_RULES,
        *dates_and_times.TIME_RULES,
        *arithmetic.SIGN_RULES,
        *money.RULES,
        *measures.RULES,
        *arithmetic.RANGE_RULES,
        *numbers.RULES,
    ],
)


def normalize_english(text: str) -> str:
    """Expand the addresses, abbreviations, numbers and symbols of a paragraph to their spoken form."""
    text = DIGIT_GROUP_SPACE.sub(",", text)
    text = " ".join(text.split())  # every rule below expects single ASCII spaces
    text = ACCENT_AS_APOSTROPHE.sub("'", text).replace("℃", "°C").replace("℉", "°F")
    text = normalize_heading_number(text)
    text = electronic.RULES.apply_to(text)
    text = normalize_roman_numerals(text)
    text = measures.convert_primes(text)
    text = EARLY_NUMERIC_RULES.apply_to(text)
    text = normalize_abbreviations(text)
    text = NUMERIC_RULES.apply_to(text)
    text = normalize_acronyms(text)
    text = normalize_symbols(text)
    return REDUNDANT_SPACE.sub("", " ".join(text.split()))
