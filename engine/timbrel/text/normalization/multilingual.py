"""Normalization of a sentence that is not English. What no rule can expand safely is left for the model to read."""

import unicodedata
from functools import partial

import regex

from timbrel.text.language import CJK_LANGUAGES

DIGIT_GROUP_SPACE = regex.compile(r"(?<=\d)[\u00a0\u202f\u2009](?=\d{3}(?!\d))")
# By language: the characters that separate the groups of "12 500" or "12.500", besides `DIGIT_GROUP_SPACE`.
GROUP_SEPARATORS = {"de": " .", "fr": " .", "ru": " ", "es": ".", "it": ".", "pt": ".", "nl": "."}
GROUPED_NUMBER = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}([ .])\d{3}(?:\1\d{3}){0,4}(?!\.?\d)")

SYMBOLS = ("°C", "°F", "°", "%", "€", "$", "£", "&", "+", "=", "−")
SYMBOL_NAMES = {
    "de": "Grad Celsius|Grad Fahrenheit|Grad|Prozent|Euro|Dollar|Pfund|und|plus|gleich|minus",
    "fr": "degrés Celsius|degrés Fahrenheit|degrés|pour cent|euros|dollars|livres|et|plus|égale|moins",
    "es": "grados Celsius|grados Fahrenheit|grados|por ciento|euros|dólares|libras|y|más|igual a|menos",
    "it": "gradi Celsius|gradi Fahrenheit|gradi|per cento|euro|dollari|sterline|e|più|uguale a|meno",
    "pt": "graus Celsius|graus Fahrenheit|graus|por cento|euros|dólares|libras|e|mais|igual a|menos",
    "nl": "graden Celsius|graden Fahrenheit|graden|procent|euro|dollar|pond|en|plus|is|min",
}
# For any other language, if the model has no symbols.
INTERNATIONAL_SYMBOL_NAMES = "Celsius|Fahrenheit|grad|procent|euro|dollar|pound|et|plus|equal|minus"
CJK_DEGREE_TEMPLATES = {
    "zh": {"°C": "{}摄氏度", "°F": "{}华氏度", "°": "{}度"},
    "ja": {"°C": "{}度", "°F": "華氏{}度", "°": "{}度"},
    "ko": {"°C": "{}도", "°F": "화씨 {}도", "°": "{}도"},
}
UNIT_NAMES = {
    "de": {
        "km/h": "Kilometer pro Stunde", "km²": "Quadratkilometer", "m²": "Quadratmeter", "m³": "Kubikmeter",
        "km": "Kilometer", "cm": "Zentimeter", "mm": "Millimeter", "m": "Meter", "kg": "Kilogramm", "g": "Gramm",
        "ml": "Milliliter", "l": "Liter",
    },
    "fr": {
        "km/h": "kilomètres par heure", "km²": "kilomètres carrés", "m²": "mètres carrés", "m³": "mètres cubes",
        "km": "kilomètres", "cm": "centimètres", "mm": "millimètres", "m": "mètres", "kg": "kilogrammes",
        "g": "grammes", "ml": "millilitres", "l": "litres", "h": "heures",
    },
}  # fmt: skip
# A key has no spaces, and matches with or without one after each inner period.
ABBREVIATIONS = {
    "de": {
        "z.B.": "zum Beispiel", "Z.B.": "Zum Beispiel", "d.h.": "das heißt", "u.a.": "unter anderem",
        "bzw.": "beziehungsweise", "ca.": "circa", "usw.": "und so weiter", "ggf.": "gegebenenfalls",
        "evtl.": "eventuell", "vgl.": "vergleiche", "Dr.": "Doktor", "Prof.": "Professor", "Nr.": "Nummer",
        "Mio.": "Millionen", "Mrd.": "Milliarden",
    },
    "fr": {
        "M.": "Monsieur", "MM.": "Messieurs", "Mme.": "Madame", "Mme": "Madame", "Mlle.": "Mademoiselle",
        "Mlle": "Mademoiselle", "Dr.": "Docteur", "Dr": "Docteur", "p.ex.": "par exemple", "c.-à-d.": "c'est-à-dire",
        "etc.": "et cetera", "n°": "numéro", "N°": "Numéro", "1er": "premier", "1re": "première",
    },
    "es": {"Sr.": "Señor", "Sra.": "Señora", "Srta.": "Señorita", "Dr.": "Doctor", "Dra.": "Doctora", "n°": "número"},
}  # fmt: skip
ABBREVIATION = regex.compile(r"(?<![\w.-])(?:\p{L}\. ?(?:\p{L}|ex)\.|c\.-à-d\.|[nN]°|\w{1,4}+\.?+(?!\w))")
# Only in these does a cardinal other than 1 keep its form in any case and gender.
UNINFLECTED_LANGUAGES = ("de", "fr")
# Longer numbers are read digit by digit.
MAX_CARDINAL_DIGITS = 12
MAX_FRACTION_CARDINAL_DIGITS = 2
DECIMAL_SEPARATOR_NAMES = {"de": "Komma", "fr": "virgule", "es": "coma", "it": "virgola", "pt": "vírgula"}
GERMAN_YEARS = range(1100, 2000)  # read in hundreds
GERMAN_MONTHS = "Januar|Jänner|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
# The word before an ordinal gives its ending. The named group that matches is the ending.
GERMAN_ORDINAL = regex.compile(
    r"(?:(?P<n>(?<=\b(?i:am|im|vom|zum|zur|beim|de[mns]|(?:sein|ihr|mein)e[mn]|(?:in|an|auf|mit|von|bei|nach) der) ))"
    r"|(?P<none>(?<=\b(?i:der|die|das|ins) ))"
    rf"|(?P<r>(?<![\w.,])(?=\d\d?\. (?:{GERMAN_MONTHS})\b)))(?P<value>[1-9]\d?)\.(?= \p{{L}})"
)

AMOUNT = r"\d{1,20}+(?:[.,]\d{1,20}+){0,6}+"
CURRENCY_PREFIX = regex.compile(rf"(?<!\d ?)([€$£]) ?({AMOUNT})")
NEGATIVE_SIGN = regex.compile(r"(?<![^\s(])(?<!\d )[-–](?=\d)")
SYMBOL = regex.compile(r"° ?[CF](?!\p{L})|[°%€$£&+=−]")
CJK_DEGREES = regex.compile(rf"([-−]?{AMOUNT})? ?(°[CF]?)")
UNIT = regex.compile(r"(?<=\d) ?(km/h|[a-z]{1,2}[²³]?)(?![\p{L}'’/²³-])")
# Not a part of a time, a date, a version or a name such as "A4".
STANDALONE_NUMBER = regex.compile(r"(?<!\w|\d[.,:/-])\d++(?:,\d++)?+(?!\w|[.,:/-]\d)")
ANY_NUMBER = regex.compile(r"(?<!\d[.,])\d++[.,]\d++(?![.,]\d)|\d++")
BEFORE_WORD = regex.compile(r" \p{L}")
BEFORE_GERMAN_NOUN = regex.compile(r" \p{Lu}")
SPACE_BEFORE_PUNCTUATION = regex.compile(r" (?=[,.](?:\s|$))")


def normalize_sentence(sentence: str, language: str, expand_all: bool = False) -> str:
    """Expand the abbreviations, symbols and numbers of `sentence` in `language`.

    `expand_all` is for a model that cannot read digits or symbols. It also expands those whose form is uncertain.
    """
    text = " ".join(DIGIT_GROUP_SPACE.sub("", sentence).split())
    text = text.replace("℃", "°C").replace("℉", "°F")
    if language in CJK_LANGUAGES:
        return CJK_DEGREES.sub(lambda match: CJK_DEGREE_TEMPLATES[language][match[2]].format(match[1] or ""), text)
    text = GROUPED_NUMBER.sub(partial(_join_digit_groups, language), text)
    text = ABBREVIATION.sub(partial(_expand_abbreviation, language), text)
    text = UNIT.sub(partial(_expand_unit, language), text)
    if language in SYMBOL_NAMES or expand_all:
        text = _expand_symbols(text, language)
    if language == "de":
        text = GERMAN_ORDINAL.sub(_expand_german_ordinal, text)
    if language in UNINFLECTED_LANGUAGES:
        text = STANDALONE_NUMBER.sub(partial(_expand_uninflected_number, language), text)
    if expand_all:
        text = ANY_NUMBER.sub(lambda match: f" {_spell_number(match[0], language)} ", text)
    return SPACE_BEFORE_PUNCTUATION.sub("", " ".join(text.split()))


def _join_digit_groups(language: str, match: regex.Match[str]) -> str:
    return match[0].replace(match[1], "") if match[1] in GROUP_SEPARATORS.get(language, "") else match[0]


def _expand_abbreviation(language: str, match: regex.Match[str]) -> str:
    expansion = ABBREVIATIONS.get(language, {}).get(match[0].replace(" ", ""))
    following_text = match.string[match.end() : match.end() + 3]
    # "M." is a title only before a name, and not among initials.
    if expansion is None or (match[0] == "M." and not regex.match(r" \p{L}\p{L}", following_text)):
        return match[0]
    ends_sentence = match[0].endswith(".") and not following_text
    return f"{expansion}." if ends_sentence else f"{expansion} "


def _expand_unit(language: str, match: regex.Match[str]) -> str:
    name = UNIT_NAMES.get(language, {}).get(match[1])
    return f" {name} " if name else match[0]


def _expand_symbols(text: str, language: str) -> str:
    names = dict(zip(SYMBOLS, SYMBOL_NAMES.get(language, INTERNATIONAL_SYMBOL_NAMES).split("|"), strict=True))
    text = CURRENCY_PREFIX.sub(r"\2 \1", text)
    text = NEGATIVE_SIGN.sub("−", text)
    text = SYMBOL.sub(lambda match: f" {names[match[0].replace(' ', '')]} ", text)
    return " ".join(text.split())


def _expand_german_ordinal(match: regex.Match[str]) -> str:
    from num2words import num2words

    ending = next((name for name in ("n", "r") if match[name] is not None), "")
    return f"{num2words(int(match['value']), lang='de', to='ordinal')}{ending}"


def _expand_uninflected_number(language: str, match: regex.Match[str]) -> str:
    number = match[0]
    if number == "1" and BEFORE_WORD.match(match.string, match.end()):
        return number  # it agrees with the gender of its noun
    is_year = language == "de" and len(number) == 4 and number.isdecimal() and int(number) in GERMAN_YEARS
    if is_year and not BEFORE_GERMAN_NOUN.match(match.string, match.end()):
        return _spell_number(number, language, "year")
    return _spell_number(number, language)


def _spell_number(number: str, language: str, form: str = "cardinal") -> str:
    """Return an integer or decimal `number` in words, or unchanged if num2words lacks `language`."""
    from num2words import CONVERTER_CLASSES, num2words

    if language not in CONVERTER_CLASSES:
        return number

    def spell_digits(digits: str, max_digits: int) -> str:
        if unicodedata.digit(digits[0]) == 0 or len(digits) > max_digits:
            return " ".join(num2words(int(digit), lang=language) for digit in digits)
        return str(num2words(int(digits), lang=language, to=form))

    # num2words drops the fractional part in some languages, so it gets only integers.
    integer, _, fraction = number.replace(".", ",").partition(",")
    words = [spell_digits(integer, MAX_CARDINAL_DIGITS)]
    if fraction:
        words += [DECIMAL_SEPARATOR_NAMES.get(language, "komma"), spell_digits(fraction, MAX_FRACTION_CARDINAL_DIGITS)]
    return " ".join(words)
