"""Cardinals, ordinals, decimals, years, decades and fractions."""

import re
import unicodedata

from timbrel.text.normalization.grammar import is_plural_noun
from timbrel.text.normalization.number_words import (
    NUMBER,
    ORDINAL_SUFFIX,
    YEAR,
    spell_digits,
    spell_integer,
    spell_label,
    spell_number,
    spell_ordinal,
    spell_year,
)
from timbrel.text.normalization.rules import (
    Rule,
    build_word_set,
    get_left_context,
    get_next_word,
    get_previous_word,
    get_right_context,
    pad_words,
)

FRACTION_CHARACTERS = "¼-¾⅐-⅞"
FRACTION = r"(?<![\d/.])(?:\d{1,6}[ -])?\d{1,3}/\d{1,4}(?![\d/]|[.,]\d)"
FRACTION_FIELDS = re.compile(r"(?:(\d+)[ -])?(\d+)/(\d+)")
IRREGULAR_DENOMINATORS = {2: "half", 4: "quarter"}
COMMON_DENOMINATORS = frozenset({2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 100, 1000})
IDIOMATIC_PAIRS = ("24/7", "9/11")
DATE_PREPOSITIONS = build_word_set("on due since until till dated")
RATING_WORDS = build_word_set("rated rating rating: scored score score: page step")
RATED_OBJECT = re.compile(r"\b(?:rated?|g[ai]ve|scored?) (?:it|this|them) (?:a )?$")
YEAR_PREPOSITIONS = build_word_set("in since until year")
QUANTIFIERS = build_word_set("about over nearly almost some only than are were has had have with all least exactly")
MIN_IDENTIFIER_DIGITS = 10


def spell_fraction(numeral: str) -> str:
    """Spell a match of `FRACTION`. An improper fraction is read with "over"."""
    integer_digits, numerator_digits, denominator_digits = FRACTION_FIELDS.findall(numeral)[0]
    numerator = int(numerator_digits)
    denominator = int(denominator_digits)
    noun = IRREGULAR_DENOMINATORS.get(denominator) or spell_ordinal(denominator_digits).removeprefix("one ")
    if not 0 < numerator < denominator:
        words = f"{spell_integer(numerator)} over {spell_integer(denominator)}"
    elif numerator > 1:
        words = f"{spell_integer(numerator)} {noun}s"
    elif integer_digits:
        words = f"an {noun}" if noun.startswith("e") else f"a {noun}"
    else:
        words = f"one {noun}"
    return f"{spell_number(integer_digits)} and {words}" if integer_digits else words


def _decompose_fraction(match: re.Match[str]) -> str:
    fraction = unicodedata.normalize("NFKC", match[1]).replace("⁄", "/")
    return f" {fraction}" if get_left_context(match)[-1:].isalnum() else fraction


def _expand_fraction(match: re.Match[str]) -> str:
    """Spell a fraction, unless the same form could be a date, a rating or a pair of numbers."""
    numeral, suffix = match.groups()
    integer_digits, numerator, denominator = FRACTION_FIELDS.findall(numeral)[0]
    previous_word = get_previous_word(match).lower()
    is_proper = 0 < int(numerator) < int(denominator) and not numerator.startswith("0")
    is_common = int(denominator) in COMMON_DENOMINATORS and previous_word not in DATE_PREPOSITIONS
    is_rating = previous_word in RATING_WORDS or RATED_OBJECT.search(get_left_context(match))
    if is_rating and not integer_digits and get_next_word(match) != "of":
        return f"{numerator} out of {denominator}"
    if integer_digits or suffix or (is_proper and (is_common or get_next_word(match) == "of")):
        return pad_words(match, spell_fraction(numeral))
    if numerator == denominator or numeral in IDIOMATIC_PAIRS:
        return f"{numerator} {denominator}"
    return numeral


def _expand_plural(match: re.Match[str]) -> str:
    digits = match[1]
    words = spell_year(digits) if re.fullmatch(YEAR, digits) else spell_label(digits)
    if words.endswith("y"):
        return f"{words[:-1]}ies"
    return f"{words}es" if words.endswith("x") else f"{words}s"


def _is_year(match: re.Match[str]) -> bool:
    previous_word = get_previous_word(match).lower()
    if previous_word in QUANTIFIERS and is_plural_noun(get_next_word(match)):
        return False
    return bool(re.fullmatch(r"[12]\d{3}" if previous_word in YEAR_PREPOSITIONS else YEAR, match[0]))


def _expand_number(match: re.Match[str]) -> str:
    numeral = match[0]
    if not numeral.isdecimal():
        words = spell_number(numeral)
    elif len(numeral) > 3 and get_left_context(match)[-1:].islower() and not re.fullmatch(rf"{YEAR}|\d000", numeral):
        words = spell_digits(numeral)
    elif get_left_context(match)[-1:].isalpha() or (len(numeral) > 2 and get_right_context(match)[:1] == "p"):
        words = spell_label(numeral)  # A320, 1080p
    elif len(numeral) >= MIN_IDENTIFIER_DIGITS and not numeral.endswith("000"):
        words = spell_digits(numeral)
    elif _is_year(match):
        words = spell_year(numeral)
    else:
        words = spell_number(numeral)
    return pad_words(match, words)


# These rewrite variant notations, so that later rules match only one form.
NOTATION_RULES: list[Rule] = [
    (r"[^\D0-9]", lambda match: str(int(match[0]))),  # digits of other scripts
    (rf"([{FRACTION_CHARACTERS}])", _decompose_fraction),
    (r"⁄", "/"),
    (r" (?<=\d )(?=000\b)", ","),  # 5 000
]
RULES: list[Rule] = [
    (rf"({FRACTION})({ORDINAL_SUFFIX}s?\b)?", _expand_fraction),  # 1 1/2
    (  # 120/80
        rf"(?<![\w/.,-])(?!{YEAR}/)([1-9]\d{{2,5}})/(?!{YEAR}\b)([1-9]\d{{0,5}})(?![\w/]|[.,]\d)",
        r"\1 over \2",
    ),
    (r"/(?:(?<=\d/)|(?=\d))", " slash "),
    (  # 22nd
        rf"(?<!\d)(?<!\d,)(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}}){ORDINAL_SUFFIX}\b",
        lambda match: pad_words(match, spell_ordinal(match[1])),
    ),
    (r"(?:(?<!\w)['’‘])?\b(?<!\d[.,])(\d{1,4}|19[1-9]0(?= ))(?:['’]|(?<=19[1-9]0) )?s\b", _expand_plural),  # 1980s
    (r"(?<!\w)['’](\d\d)\b(?!['’]|[.,]\d)", lambda match: spell_year(match[1])),  # '05
    (r",(?<=\d,)(?=\d)(?!\d{3}(?!\d))", ", "),  # 1,2,3
    (r"-(?<=\d-)(?= (?:to|and|or) \d)", ""),  # 18- to 24-year-olds
    (r"(?<=\b(?i:chapter) )0(?=[1-9]\b)", ""),
    (NUMBER, _expand_number),
]
