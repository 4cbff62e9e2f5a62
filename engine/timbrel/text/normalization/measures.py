"""Quantities with units, rates and percentages."""

import re

from timbrel.text.normalization.grammar import FUNCTION_WORDS, get_final_period, is_attributive
from timbrel.text.normalization.number_words import NUMBER, spell_number
from timbrel.text.normalization.numbers import FRACTION, spell_fraction
from timbrel.text.normalization.rules import (
    Rule,
    build_alternation,
    build_word_set,
    get_left_context,
    get_next_word,
    get_previous_word,
    get_right_context,
    pad_words,
)

SI_PREFIXES = {
    "n": "nano", "\u00b5": "micro", "\u03bc": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo",
    "K": "kilo", "M": "mega", "G": "giga", "T": "tera", "P": "peta",
}  # fmt: skip
# The name of each unit and the prefixes that it takes.
SI_UNITS = {
    "m": ("meter", "nµμmckK"), "g": ("gram", "nµμmkK"), "l": ("liter", "µμmcd"), "L": ("liter", "µμmcd"),
    "s": ("second", "nµμm"), "Hz": ("hertz", "kKMGT"), "W": ("watt", "mkKMGT"), "Wh": ("watt hour", "kKMGT"),
    "V": ("volt", "mk"), "A": ("amp", "µμm"), "Ah": ("amp hour", "m"), "J": ("joule", "kM"), "N": ("newton", "k"),
    "Pa": ("pascal", "kMG"), "B": ("byte", "kKMGTP"), "bps": ("bit per second", "kKMG"), "Ω": ("ohm", "kM"),
    "F": ("farad", "nµμ"), "mol": ("mole", "µμm"), "cal": ("calorie", "k"), "bar": ("bar", "m"),
}  # fmt: skip
# These are also written in capitals, and with a period.
CUSTOMARY_UNITS = {
    "ft": "foot", "yd": "yard", "yds": "yard", "mi": "mile", "lb": "pound", "lbs": "pound", "oz": "ounce",
    "fl oz": "fluid ounce", "fl. oz": "fluid ounce", "gal": "gallon", "qt": "quart", "tsp": "teaspoon",
    "tbsp": "tablespoon", "sec": "second", "secs": "second", "min": "minute", "mins": "minute", "hr": "hour",
    "hrs": "hour", "wk": "week", "wks": "week", "mo": "month", "mos": "month", "yr": "year", "yrs": "year",
    "mph": "mile per hour", "kph": "kilometer per hour", "mpg": "mile per gallon", "rpm": "revolution per minute",
    "fps": "frame per second", "bpm": "beat per minute", "kg": "kilogram", "kgs": "kilogram", "km": "kilometer",
    "deg": "degree", "Tbsp": "tablespoon",
}  # fmt: skip
UNITS = {
    **{
        prefix + symbol: SI_PREFIXES[prefix] + name
        for symbol, (name, prefixes) in SI_UNITS.items()
        for prefix in prefixes
    },
    # Without a prefix, the excluded symbols are more often labels: "seat 4A".
    **{symbol: name for symbol, (name, _) in SI_UNITS.items() if symbol not in ("A", "B", "F", "J", "N", "bar", "bps")},
    **CUSTOMARY_UNITS,
    **{symbol.upper(): name for symbol, name in CUSTOMARY_UNITS.items() if symbol not in ("mo", "mi")},
    "kbps": "kilobit per second", "mbps": "megabit per second", "gbps": "gigabit per second", "kwh": "kilowatt hour",
    "hz": "hertz", "khz": "kilohertz", "mhz": "megahertz", "ghz": "gigahertz", "gb": "gigabyte", "mb": "megabyte",
    "pts": "point",
    "°C": "degree Celsius", "° C": "degree Celsius", "°F": "degree Fahrenheit", "° F": "degree Fahrenheit",
    "°": "degree", "in": "inch", "h": "hour", "ha": "hectare", "dB": "decibel", "hp": "horsepower",
    "psi": "pound per square inch", "ppm": "part per million", "dpi": "dot per inch", "px": "pixel", "¢": "cent",
    "Nm": "newton meter", "mmHg": "millimeter of mercury", "mcg": "microgram", "cc": "cubic centimeter",
    "KiB": "kibibyte", "MiB": "mebibyte", "GiB": "gibibyte", "Mb": "megabit", "Gb": "gigabit", "%": "percent",
    "ft-lb": "foot pound", "ft-lbs": "foot pound", "lb-ft": "foot pound", "‰": "part per thousand",
    "′": "foot", "″": "inch",
}  # fmt: skip
RATE_UNITS = UNITS | {"d": "day", "ea": "each"}
RATE_NOUNS = build_word_set("""
    second minute hour day night week month quarter year person head user seat share unit item piece gallon liter litre
    pound ounce ton tonne barrel mile acre dozen
""")
IRREGULAR_PLURALS = {"foot": "feet", "inch": "inches", "percent": "percent", "horsepower": "horsepower"}
POWERS = {"2": "square", "²": "square", "sq": "square", "3": "cubic", "³": "cubic", "cu": "cubic"}
COMPASS_POINTS = {"N": "north", "S": "south", "E": "east", "W": "west"}
DIMENSION_WORDS = build_word_set("long wide tall high deep thick apart by x")
DURATION_WORDS = build_word_set("for after every wait within takes took than")
MEASURED_NOUNS = build_word_set("tablets capsules bottles cans bags screws bolts batteries bulbs cables jack")
COUNTED_NOUNS = build_word_set("""
    people users viewers customers voters workers residents visitors subscribers children households homes jobs copies
    shares units tonnes tons barrels dollars euros pounds years
""")
LABEL_WORDS = build_word_set("seat row room apartment flat gate size suite unit figure table section")
ELECTRICAL_CONTEXT = re.compile(r"\d ?(?:V|Hz)\b|(?i:\b(?:fuse|breaker|circuit|charger|draws|current of))")
QUOTATION_MARK = re.compile(r"[\"“”'‘’]")
POSSIBLE_PRIME = re.compile(r"[\"”'’](?<=\d.)")

# Regular expression fragments.
UNIT = build_alternation(UNITS)
POWER = r"(?:[²³]|(?:(?<=m)|(?<=ft)|(?<=in)|(?<=mi)|(?<=s))[23])"
AMOUNT = rf"(?:{FRACTION}|{NUMBER})"
RATE_UNIT = build_alternation([*RATE_UNITS, *RATE_NOUNS])
RATE = rf"(?:/(?P<rate>{RATE_UNIT})(?P<rate_power>{POWER})?(?:/(?P<second_rate>{RATE_UNIT}))?(?!\w))"


def convert_primes(text: str) -> str:
    """Replace each quotation mark that follows a digit and closes no quotation with a prime, as in `a 12" pipe`."""
    if not POSSIBLE_PRIME.search(text):
        return text
    open_quotations: set[str] = set()

    def convert_mark(match: re.Match[str]) -> str:
        prime = "″" if match[0] in '"“”' else "′"
        previous_char = get_left_context(match)[-1:]
        right_context = get_right_context(match)
        if match[0] in "“‘" or (previous_char in " ([—" and match[0] not in "”’"):
            open_quotations.add(prime)
        elif (previous_char.isdecimal() and re.match(r"\d|(?<!s) \d\d?[\"”]", right_context) and prime == "′") or (
            re.search(r"\d['’′] ?\d\d?$", get_left_context(match)) and prime == "″"
        ):
            return prime
        elif not right_context[:1].isalpha():
            if previous_char.isdecimal() and prime not in open_quotations:
                return prime
            open_quotations.discard(prime)
        return match[0]

    return QUOTATION_MARK.sub(convert_mark, text)


def spell_rate(match: re.Match[str]) -> str:
    """Return the words for the `RATE` in `match` after a space, or "" if it has none."""
    if not match["rate"]:
        return ""
    name = RATE_UNITS.get(match["rate"], match["rate"])
    if match["rate_power"]:
        name = "second squared" if name == "second" else f"{POWERS[match['rate_power']]} {name}"
    if second_rate := match["second_rate"]:
        name = f"{name} per {RATE_UNITS.get(second_rate, second_rate)}"
    return " each" if name == "each" else f" per {name}"


def _pluralize_unit(name: str) -> str:
    words = name.split()
    index = 0 if {"per", "of", "degree"}.intersection(words) else -1  # "miles per hour", but "kilowatt hours"
    if not words[index].endswith("hertz"):
        words[index] = IRREGULAR_PLURALS.get(words[index], f"{words[index]}s")
    return " ".join(words)


def _is_unit(match: re.Match[str]) -> bool:
    """Return False for a symbol that is a word or a suffix in this context: "5 in all", "her 30s", "seat 4L"."""
    symbol = match["unit"]
    if match["rate"] or match["power"] or match["power_word"]:
        return True
    if symbol == "in":
        if match["period"] and not get_final_period(match):
            return True
        return not match["separator"] or get_next_word(match) in DIMENSION_WORDS
    previous_word = get_previous_word(match).lower()
    if symbol == "s":
        is_duration = match["separator"] or "." in match["amount"] or previous_word in DURATION_WORDS
        return bool(is_duration) and not re.fullmatch(r"19[1-9]0", match["amount"])
    return len(symbol) > 1 or not symbol.isalpha() or previous_word not in LABEL_WORDS


def _expand_measure(match: re.Match[str]) -> str:
    if not _is_unit(match):
        return match[0]
    amount = match["amount"]
    name = UNITS[match["unit"]]
    if match[0] == f"{amount}m" and get_next_word(match) in COUNTED_NOUNS:
        return f"{amount} million"
    if power := match["power"] or match["power_word"]:
        name = f"{POWERS[power]} {name}"
    is_compound = match["separator"] == "-" or bool(re.match(r"-[a-z]", get_right_context(match)))
    precedes_noun = not match["period"] and get_next_word(match) in MEASURED_NOUNS
    is_singular = is_compound or precedes_noun or is_attributive(match)
    words = spell_fraction(amount) if "/" in amount else spell_number(amount)
    if match["start"]:
        words = f"{spell_number(match['start'])} to {words}"
    elif re.fullmatch(r"\d+/\d+", amount) and not is_singular:
        article = "an" if re.match(r"[aeio]|hour", name) else "a"
        words = f"half {article}" if amount == "1/2" else f"{words} of {article}"
        is_singular = True
    elif amount == "1/2":
        words = "half"
    if not is_singular and (amount != "1" or match["start"]):
        name = _pluralize_unit(name)
    is_abbreviation = match["unit"].lower() in CUSTOMARY_UNITS or match["unit"] == "in"
    is_continued = is_abbreviation or get_next_word(match) in FUNCTION_WORDS
    period = get_final_period(match) if is_continued else match["period"] or ""
    return pad_words(match, f"{words} {name}{spell_rate(match)}{period}")


def _expand_current(match: re.Match[str]) -> str:
    """Read "A" as amps only in an electrical context, because it is more often part of a label."""
    if not ELECTRICAL_CONTEXT.search(f"{get_left_context(match)} {get_right_context(match)}"):
        return match[0]
    return f"{match[1]} amp" if match[1] == "1" or is_attributive(match) else f"{match[1]} amps"


def _expand_coordinate(match: re.Match[str]) -> str:
    fields = zip(match.groups(), ("degree", "minute", "second"), strict=False)
    words = [f"{spell_number(value)} {noun}{'' if value == '1' else 's'}" for value, noun in fields if value]
    return " ".join([*words, COMPASS_POINTS[match[4]]] if match[4] else words)


RULES: list[Rule] = [
    (r"º(?<=\dº)", "°"),
    (  # 51°30′N
        rf"(?<![\d.])(\d{{1,3}}(?:\.\d{{1,8}})?)°(?= ?(?:\d\d?′|[NSEW]\b))(?: ?(\d\d?)′)?(?: ?({NUMBER})″)?"
        r"(?: ?([NSEW])\b)?",
        _expand_coordinate,
    ),
    (r"\b(\d{1,3}) ?h ?([0-5]?\d)m\b", r"\1 h \2 min"),  # 7h 30m
    (r"\b([0-5]?\d)m ?([0-5]?\d)s\b", r"\1 min \2 sec"),
    (r"\b(50|100|110|120|220)/(60|[12][1-4]0)(?= ?(?:Hz|V)\b)", r"\1 or \2"),  # mains ratings
    (rf"(?=\d)({NUMBER}) ?A\b(?!-)", _expand_current),
    (r"\b(\d)′ ?(\d\d?)\b″?", r"\1 foot \2"),  # 6′2″
    (rf"(?<![\d,.])(\d{{1,3}}),(\d\d?)(?= ?(?!in\b|s\b){UNIT}(?!\w))", r"\1.\2"),  # 1,5 kg
    (r"(?<=\d)(?<!\d{4})(?= ?[CF]\b(?![-+#])(?: (?:for|until|degrees)\b))", "°"),  # 350F for an hour
    (r"(?<=degrees )[CF]\b", lambda match: UNITS[f"°{match[0]}"].removeprefix("degree ")),
    (  # 2-5 kg/m²
        rf"(?=[\d.])(?<![A-Za-z])(?:(?<![\d.,-])(?P<start>{NUMBER})[-–](?!\d+/))?"
        rf"(?P<amount>{AMOUNT})(?P<separator>[ -]?)"
        rf"(?:(?P<power_word>sq|cu)\.? ?)?(?P<unit>{UNIT})(?P<power>{POWER})?{RATE}?"
        r"(?:(?<=[%°′″])|(?![\w]|['’]\w|-\d))(?P<period>\.(?![\w.]))?",
        _expand_measure,
    ),
    (  # 3 million kg
        rf"(\d (?:thousand|[mb]illion|trillion)) (?!in\b)({UNIT})(?![\w'’-])",
        lambda match: f"{match[1]} {_pluralize_unit(UNITS[match[2]])}",
    ),
    (rf"(?<=\d){RATE}", spell_rate),  # 12/kg
]
