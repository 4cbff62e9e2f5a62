"""Roman numerals: ordinals after a person's name, and cardinals after a label or as a heading."""

import re
from itertools import pairwise

from timbrel.text.normalization.grammar import BEFORE_SENTENCE_STARTER, is_content_word
from timbrel.text.normalization.number_words import spell_integer
from timbrel.text.normalization.rules import (
    build_word_set,
    get_left_context,
    get_next_word,
    get_previous_word,
    get_right_context,
)

LETTER_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
LABELS = build_word_set("""
    chapter chapters part parts book books act scene volume volumes vol. ch. war section article title phase type class
    stage level grade tier category canto psalm sonnet episode table figure fig. plate appendix annex schedule bowl
    division round mark series lesson unit stave letter
""")
REGNAL_NAMES = build_word_set("""
    Abdullah Adrian Afonso Ahmed Albert Alexander Alfonso Amenhotep Antiochus Artaxerxes Baldwin Benedict Boniface
    Carlos Casimir Catherine Charles Christian Clement Cleopatra Conrad Constantine Cyrus Darius Edward Elizabeth
    Emmanuel Faisal Felipe Ferdinand Francis Franz Frederick Friedrich George Gregory Gustaf Gustav Haakon Harald Harold
    Hassan Henri Henry Innocent Isabella Ivan James John Joseph Julius Justinian Leo Leopold Louis Ludwig Margrethe Mary
    Maximilian Mehmed Mohammed Murad Napoleon Nebuchadnezzar Nicholas Olaf Otto Paul Pedro Peter Philip Pius Ptolemy
    Rama Rameses Ramesses Ramses Richard Robert Rudolf Selim Seti Sigismund Sixtus Stephen Suleiman Thutmose Umberto
    Urban Victor Vlad Wilhelm William Xerxes
""")
GIVEN_NAMES = REGNAL_NAMES | build_word_set("""
    Andrew Anthony Arthur Ben Benjamin Bill Bob Daniel David Davis Donald Frank Jack Jim Joe Kenneth Malcolm Martin
    Matthew Michael Patrick Sam Samuel Thomas Tom Walter
""")
REGNAL_TITLES = build_word_set("King Queen Pope Emperor Empress Tsar Czar Kaiser Sultan Pharaoh Prince Duke Shah Count")
THIRD_PERSON_CONTINUATION = re.compile(r"['’]s\b| (?:of|and|in|is|who|has|to|on|at|the|from)\b| \(")
PAST_TENSE = re.compile(r" (?:was|had|[a-z]+ed|became|took|came|won|led|built|made|began)\b")
VALID_NUMERAL = re.compile(r"M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})")
NUMERAL = re.compile(r"[IVXLCDM](?<![\w'’.&/].)[IVXLCDM]{0,14}\b(?!['’](?!s\b)\w|\.\w|[&/])(?:[-–][IVXLC]{1,8}\b)?")
LOWERCASE_NUMERAL = re.compile(r"(p(?<!\wp)(?:p?\.|ages?) )([ivx]{2,6}\b(?:[-–][ivxl]{1,6}\b)?)")
HEADING = re.compile(r"(?:(?P<roman>[IVX]|[IVXL]{2,8}|C[IVXL]{3,8})|0(?P<digit>[1-9]))(?=[.:]?$|[.:] [\"“‘]?[A-Z])")


def normalize_roman_numerals(text: str) -> str:
    text = LOWERCASE_NUMERAL.sub(_convert_lowercase_numeral, text)
    return NUMERAL.sub(_expand_numeral, text)


def normalize_heading_number(text: str) -> str:
    """Spell the Roman or zero-padded number that `text` consists of, or that precedes its title."""
    match = HEADING.match(text)
    if not match:
        return text
    if match["digit"]:
        return spell_integer(int(match["digit"])) + text[match.end() :]
    is_initial = len(match[0]) == 1 and re.match(r"\. (?:[A-Z]\.|[A-Z][a-z]+,? [a-z].*[.!?]$)", text[1:])
    value = _parse_numeral(match[0])
    return text if is_initial or not value else spell_integer(value) + text[match.end() :]


def _parse_numeral(numeral: str) -> int:
    """Return the value of `numeral`, or 0 if it is malformed."""
    if not VALID_NUMERAL.fullmatch(numeral):
        return 0
    values = [LETTER_VALUES[letter] for letter in numeral]
    return sum(-value if value < next_value else value for value, next_value in pairwise([*values, 0]))


def _convert_lowercase_numeral(match: re.Match[str]) -> str:
    """Convert a page number to digits, so that its label is then expanded as before any number."""
    values = [_parse_numeral(numeral.upper()) for numeral in re.split("[-–]", match[2])]
    return match[1] + "–".join(map(str, values)) if all(values) else match[0]


def _expand_numeral(match: re.Match[str]) -> str:
    previous_word = get_previous_word(match)
    if match[0] == "I" and previous_word.islower() and previous_word not in LABELS:
        return "I"
    values = [_parse_numeral(numeral) for numeral in re.split("[-–]", match[0])]
    if not all(values) or match[0] in ("L", "C", "D", "M") or get_left_context(match)[-1:] != " ":
        return match[0]
    if previous_word.lower() in LABELS:
        is_number = _is_label_number(match, previous_word)
    elif len(values) == 1 and _is_regnal_number(match, previous_word):
        return f"the {spell_integer(values[0], 'ordinal').title()}"
    elif re.fullmatch(r"[IVX]{2,}", match[0]) and match[0] not in ("XX", "XXX"):
        follows_name = previous_word.istitle() and is_content_word(previous_word)
        is_number = match[0] not in ("IV", "XI") or (follows_name and _has_word_before_name(match))
    else:
        is_number = match[0].startswith(("MCM", "MMX", "MDC"))
        return spell_integer(values[0], "year") if is_number else match[0]
    return " to ".join(spell_integer(value) for value in values) if is_number else match[0]


def _has_word_before_name(match: re.Match[str]) -> bool:
    """Return False for "Start IV fluids", whose first word has a capital only because it starts the sentence."""
    return bool(re.search(r"[\w,] \w+ $", get_left_context(match))) or not is_content_word(get_next_word(match))


def _is_label_number(match: re.Match[str], label: str) -> bool:
    """Return False for the pronoun ("the book I read") and for a letter ("the letter X")."""
    if len(match[0]) > 1:
        return match[0] not in ("MIX", "CD", "DC", "MD", "CV", "XL") or (match[0] == "XL" and not label.islower())
    if label.lower() in ("letter", "mark", "appendix", "series"):
        return False
    if match[0] != "I":
        return not label.islower() or label in ("chapter", "part", "act", "scene", "volume")
    if THIRD_PERSON_CONTINUATION.match(get_right_context(match)):
        return True
    if label.islower():
        return label in ("chapter", "part", "act", "scene", "volume") and get_right_context(match)[:1] in ",.;:)"
    if label.lower() == "war":
        return get_left_context(match).lower().endswith("world war ")
    has_determiner = re.search(r"(?i)\b(?:the|a|this|that|my) \w+ $", get_left_context(match))
    return not (has_determiner and get_next_word(match) and not label.lower().startswith(("phase", "type", "class")))


def _is_regnal_number(match: re.Match[str], name: str) -> bool:
    if not name[:1].isupper() or not is_content_word(name) or not re.fullmatch(r"[IVX]+", match[0]):
        return False
    preceding_words = [word.lstrip("\"“‘'([").title() for word in get_left_context(match).split()[-3:-1]]
    has_title = not REGNAL_TITLES.isdisjoint(preceding_words)
    if len(match[0]) > 1:
        return has_title or not GIVEN_NAMES.isdisjoint([*preceding_words[-1:], name.title()])
    right_context = get_right_context(match)
    is_initial = re.match(r"\. [A-Z]", right_context) and not BEFORE_SENTENCE_STARTER.match(right_context, 1)
    if not (has_title or name.title() in REGNAL_NAMES) or (is_initial and not has_title):
        return False
    if match[0] != "I" or right_context[:1] in ",.;:)" or THIRD_PERSON_CONTINUATION.match(right_context):
        return True
    # "Elizabeth I was queen", but "I told Elizabeth I was leaving".
    words_before_name = [word for word in preceding_words if word not in REGNAL_TITLES]
    governing_word = words_before_name[-1] if words_before_name else "."
    is_subject = governing_word[-1:] in ".!?," or governing_word in ("When", "But", "After", "Under", "While")
    return is_subject and bool(PAST_TENSE.match(right_context))
