"""Abbreviations and initials. The period of one remains only if it also ends a sentence."""

import re

from timbrel.text.normalization.addresses import STREET_TYPES
from timbrel.text.normalization.dates_and_times import MONTHS, WEEKDAY, WEEKDAYS
from timbrel.text.normalization.grammar import BEFORE_SENTENCE_STARTER, get_final_period, is_content_word
from timbrel.text.normalization.number_words import ORDINAL_SUFFIX
from timbrel.text.normalization.rules import (
    build_alternation,
    build_word_set,
    get_left_context,
    get_next_word,
    get_previous_word,
    get_right_context,
)

# These are expanded with or without a period.
TITLES = {
    "Mr": "Mister", "Mrs": "Missus", "Ms": "Miz", "Dr": "Doctor", "St": "Saint", "Mt": "Mount", "Prof": "Professor",
    "Capt": "Captain", "Lt": "Lieutenant", "Sgt": "Sergeant", "Cpl": "Corporal", "Pvt": "Private", "Cmdr": "Commander",
    "Messrs": "Messieurs", "Mme": "Madame", "Mlle": "Mademoiselle", "Supt": "Superintendent", "Drs": "Doctors",
}  # fmt: skip
# These are expanded only between a period and a name, because most are also words.
AMBIGUOUS_TITLES = {
    "Col": "Colonel", "Gen": "General", "Maj": "Major", "Adm": "Admiral", "Rev": "Reverend", "Fr": "Father",
    "Gov": "Governor", "Sen": "Senator", "Rep": "Representative", "Pres": "President", "Hon": "Honorable",
    "Det": "Detective", "Insp": "Inspector", "Lieut": "Lieutenant", "Ft": "Fort", "Brig": "Brigadier",
    "Wm": "William", "Chas": "Charles", "Thos": "Thomas", "Geo": "George",
}  # fmt: skip
# These are expanded only between a period and a number. The keys are in lowercase.
NUMBER_LABELS = {
    "no": "number", "nos": "numbers", "p": "page", "pp": "pages", "pg": "page", "fig": "figure", "figs": "figures",
    "vol": "volume", "vols": "volumes", "ch": "chapter", "chap": "chapter", "sec": "section", "art": "article",
    "para": "paragraph", "eq": "equation", "apt": "apartment", "ste": "suite", "rm": "room", "ext": "extension",
    "tel": "telephone", "op": "opus", "ver": "version", "ref": "reference", "ca": "circa", "c": "circa", "pt": "part",
    "ep": "episode", "max": "maximum", "min": "minimum", "b": "born", "d": "died",
    "lat": "latitude",
}  # fmt: skip
# These can end a sentence, in which case their period is also the sentence's.
SUFFIXES = {
    "etc": "et cetera", "Jr": "Junior", "Sr": "Senior", "Inc": "Incorporated", "Ltd": "Limited", "Corp": "Corporation",
    "Bros": "Brothers", "Dept": "Department", "dept": "department", "Esq": "Esquire", "Ph.D": "P H D", "PhD": "P H D",
    "et al": "and others", "govt": "government", "Govt": "Government", "Assn": "Association", "Univ": "University",
    "misc": "miscellaneous", "Bldg": "Building", "ibid": "ibid", "tv": "T V", "Calif": "California", "Fla": "Florida",
    "N/A": "N A", "n/a": "N A", "edn": "edition",
    **{name: STREET_TYPES[name] for name in ("Rd", "Blvd", "Hwy", "Pkwy")},
}  # fmt: skip
# These are words or names unless they have a period.
DOTTED_SUFFIXES = {
    "Co": "Company", "avg": "average", "Tues": "Tuesday", "Thurs": "Thursday", "Fri": "Friday", "Sept": "September",
    **{month[:3]: month for month in MONTHS if month[:3] in ("Feb", "Apr", "Aug", "Oct", "Nov", "Dec")},
}  # fmt: skip
# These never end a sentence.
CONNECTIVES = {
    "e.g": "for example", "i.e": "that is", "vs": "versus", "approx": "approximately", "cf": "compare",
    "viz": "namely", "incl": "including", "excl": "excluding", "esp": "especially", "a.k.a": "also known as",
    "w/o": "without", "c/o": "care of", "and/or": "and or", "attn": "attention", "w/": "with",
}  # fmt: skip
STREET_SUFFIXES = ("St", "Dr", "Ave", "Ct", "Ln", "Sq", "Pl")
LETTER_LABELS = build_word_set("""
    a an plan vitamin option exhibit appendix section type grade point letter figure table group class gate model size
    drive block wing building platform column row part
""")
NAME_INTRODUCERS = build_word_set("Ask Call Dear See Visit Meet Tell Thank Thanks Hello Mount Old Poor Good Contact")


def _collect_abbreviations() -> frozenset[str]:
    """Return every written form that `_expand_abbreviation` may replace."""
    lowercase_forms = [*NUMBER_LABELS, *CONNECTIVES]
    return frozenset([
        *TITLES, *map(str.upper, TITLES), *map(str.lower, TITLES), *AMBIGUOUS_TITLES, *SUFFIXES, *DOTTED_SUFFIXES,
        *STREET_SUFFIXES, *lowercase_forms, *map(str.capitalize, lowercase_forms), "NO", "VS", "VOL", "FIG",
        "v", "ed", "Mon", "Wed", "Sat", "Sun",
    ])  # fmt: skip


ABBREVIATIONS = _collect_abbreviations()
# Only forms that may lack a period are listed, because a scan for a long alternation is slow.
UNDOTTED_FORMS = [*TITLES, *SUFFIXES, *STREET_SUFFIXES, *CONNECTIVES, "MR", "MRS", "Approx", "E.g", "I.e"]
ABBREVIATION = re.compile(
    rf"(?<![\w'’.°])(?=[A-Za-z])(?:({build_alternation(UNDOTTED_FORMS)})(?![\w-]|\.[A-Za-z]\.)\.?"
    r"|([A-Za-z]{1,5}+)\.(?=[ \d,]|$))"
)
INITIALS = re.compile(r"(?<![\w.'’])(?:[A-Za-z](?:\.[A-Za-z]){1,7}(?!\w|\.\w)\.?|[A-Z]\.(?= [A-Za-z]))")
BEFORE_LABEL = re.compile(r" ?\d| (?:[A-Z](?![a-z])|one|tw|th[ri]|f[oi][uvf]|six|seven|eight|nine|ten|eleven)")
INITIAL_TRIGGER = re.compile(r"\.(?<=\b[A-Za-z]\.)")
WEEKDAY_RANGE = re.compile(rf"({WEEKDAY})\.? ?[-–] ?({WEEKDAY})\b(?:\.(?= [a-z\d]))?")


def normalize_abbreviations(text: str) -> str:
    text = WEEKDAY_RANGE.sub(lambda match: f"{WEEKDAYS[match[1]]} to {WEEKDAYS[match[2]]}", text)
    text = ABBREVIATION.sub(_expand_abbreviation, text)
    return INITIALS.sub(_expand_initials, text) if INITIAL_TRIGGER.search(text) else text


def _expand_abbreviation(match: re.Match[str]) -> str:
    abbreviation = match[1] or match[2]
    if abbreviation not in ABBREVIATIONS:
        return match[0]
    key = abbreviation.lower()
    has_period = match[0].endswith(".")
    precedes_number = bool(re.match(r" ?\d", get_right_context(match)))
    if key in CONNECTIVES:
        return _copy_capitalization(abbreviation, CONNECTIVES[key])
    if key in NUMBER_LABELS:
        return _expand_number_label(match, abbreviation)
    if abbreviation in STREET_SUFFIXES and _is_street_suffix(match, abbreviation):
        return STREET_TYPES[abbreviation] + get_final_period(match)
    if abbreviation in SUFFIXES:
        return SUFFIXES[abbreviation] + get_final_period(match)
    if abbreviation in DOTTED_SUFFIXES:
        is_date = abbreviation not in ("Co", "avg") and (precedes_number or get_previous_word(match)[:1].isdecimal())
        return match[0] if is_date else DOTTED_SUFFIXES[abbreviation] + get_final_period(match)
    if abbreviation in ("Mon", "Wed", "Sat", "Sun"):
        is_weekday = get_previous_word(match) in ("on", "every", "next", "last", "until")
        return WEEKDAYS[abbreviation] + get_final_period(match) if is_weekday else match[0]
    if key == "ed":
        is_edition = re.fullmatch(rf"\d+{ORDINAL_SUFFIX}|rev\.", get_previous_word(match))
        return f"edition{get_final_period(match)}" if is_edition else match[0]
    if key == "v":
        return "versus" if get_previous_word(match).istitle() and _precedes_name(match) else match[0]
    if abbreviation in AMBIGUOUS_TITLES:
        return AMBIGUOUS_TITLES[abbreviation] if has_period and _precedes_name(match) else match[0]
    title = TITLES.get(abbreviation.capitalize())
    if title and abbreviation.istitle():
        return title if _precedes_name(match) else title + get_final_period(match)
    is_unit = get_previous_word(match)[-1:].isdecimal() or abbreviation in ("ms", "MS", "st", "mt", "MT")
    return title if title and _precedes_name(match) and not is_unit else match[0]


def _copy_capitalization(abbreviation: str, words: str) -> str:
    return words.capitalize() if abbreviation[0].isupper() else words


def _precedes_name(match: re.Match[str]) -> bool:
    return get_next_word(match)[:1].isupper() and not BEFORE_SENTENCE_STARTER.match(match.string, match.end())


def _expand_number_label(match: re.Match[str], abbreviation: str) -> str:
    """Expand a label before its number, unless it is a word, a unit or an initial that ends a sentence."""
    key = abbreviation.lower()
    right_context = get_right_context(match)
    previous_word = get_previous_word(match)
    if key in ("b", "c", "d", "ca"):
        is_label = abbreviation.islower() and bool(re.match(r" ?\d{3,4}\b", right_context))
    elif key in ("vol", "vols", "ch") or abbreviation in ("Apt", "Fig", "Chap"):
        is_label = bool(BEFORE_LABEL.match(right_context))
    elif abbreviation in ("art", "chap", "Max", "P"):
        is_label = False
    else:
        is_label = bool(re.match(r" ?\d| [A-Z]{1,4}-?\d", right_context))
    is_word = abbreviation in ("no", "fig") and previous_word in ("said", "say", "says", "was", "or", "a")
    is_unit = key in ("sec", "min", "pt", "p") and previous_word[-1:].isdecimal()
    if not is_label or is_word or is_unit:
        return match[0]
    words = NUMBER_LABELS[key] if key == "no" else _copy_capitalization(abbreviation, NUMBER_LABELS[key])
    return words if right_context.startswith(" ") else f"{words} "


def _is_street_suffix(match: re.Match[str], abbreviation: str) -> bool:
    """Tell "Baker St." from "St. Paul", and "Elm Dr." from "Dr. Elm"."""
    previous_word = get_previous_word(match)
    if re.fullmatch(r"\d+(?:st|nd|rd|th)", previous_word):
        return True
    if not previous_word.istitle() or not is_content_word(previous_word) or previous_word in NAME_INTRODUCERS:
        return False
    if abbreviation not in TITLES or not _precedes_name(match):
        return True
    return abbreviation == "St" and bool(re.search(r"\b(?:on|down|along|up) \w+ $", get_left_context(match)))


def _expand_initials(match: re.Match[str]) -> str:
    letters = match[0].upper().replace(".", "")
    if len(letters) == 1:
        previous_word = get_previous_word(match)
        is_last_letter = re.search(r"(?:\d ?|° ?|\b[A-Z] |degrees )$", get_left_context(match))
        is_pronoun = letters == "I" and not (previous_word.istitle() or re.match(r" [A-Z]\.", get_right_context(match)))
        is_label = previous_word.lower() in LETTER_LABELS and previous_word != "A"
        if is_last_letter or is_pronoun or (is_label and not re.match(r" [A-Z]\.", get_right_context(match))):
            return match[0]
    return " ".join(letters) + get_final_period(match, BEFORE_SENTENCE_STARTER)
