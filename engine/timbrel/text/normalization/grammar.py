"""English word classes, and the decisions that depend on them: sentence boundaries and singular or plural units."""

import re

from timbrel.text.normalization.rules import build_word_set, get_left_context, get_next_word, get_previous_word

FUNCTION_WORDS = build_word_set("""
    the a an i we you he she it they this that these those there here then but and or so if when what why how who where
    which while in on at by for from to of with without into as my our your his her their its me him us them no not now
    yes please after before nobody everyone everybody someone nothing everything all both each some many most is are was
    were be been has have had do does did can could would should let however although because since yet still also too
    than again today tomorrow yesterday later meanwhile
""")
SENTENCE_STARTERS = "|".join(sorted(word.capitalize() for word in FUNCTION_WORDS))
# Words that usually continue a sentence after an abbreviation: "4 p.m. Friday", "Acme Inc. Chairman Lee".
CAPITALIZED_CONTINUATIONS = (
    "(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|[A-Z]{2,4}|Eastern|Central|Pacific|Chief|Chairman|Day|Boulevard"
)
IRREGULAR_PLURALS = build_word_set("people men women children feet staff")
AFTER_ATTRIBUTIVE_QUANTITY = re.compile(r"\b[Aa]n? \d[\d.,]* ?[a-z]{1,3} \($")  # a 12m (39ft) wall
# Each of these two matches what follows a period, if that period also ends a sentence.
BEFORE_SENTENCE_STARTER = re.compile(rf"[\"”’')]*(?:\s*$|\s+[\"“‘']?(?:{SENTENCE_STARTERS})\b(?!\.))")
BEFORE_CAPITAL = re.compile(rf"[\"”’')]*(?:\s*$|\s+[\"“‘']?(?!(?:{CAPITALIZED_CONTINUATIONS})\b)[A-Z])")


def get_final_period(match: re.Match[str], sentence_boundary: re.Pattern[str] = BEFORE_CAPITAL) -> str:
    """Return "." if `match` ends with a period and `sentence_boundary` follows it, or else ""."""
    return "." if match[0].endswith(".") and sentence_boundary.match(match.string, match.end()) else ""


def is_content_word(word: str) -> bool:
    return word.isalpha() and word.lower() not in FUNCTION_WORDS


def is_plural_noun(word: str) -> bool:
    """Return whether `word` has the form of a lowercase plural noun."""
    has_plural_suffix = word.endswith("s") and not word.endswith(("ss", "us", "wards"))
    return word in IRREGULAR_PLURALS or (has_plural_suffix and word.islower() and is_content_word(word))


def is_attributive(match: re.Match[str]) -> bool:
    """Return whether the quantity in `match` modifies a noun, which makes its unit singular: "a five dollar bill"."""
    if AFTER_ATTRIBUTIVE_QUANTITY.search(get_left_context(match)):
        return True
    previous_word = get_previous_word(match).lower()
    return previous_word in ("a", "an") or (previous_word == "the" and is_content_word(get_next_word(match)))
