"""Signs and operators between numbers, where a hyphen is a minus sign, a range, a score or part of a label."""

import re

from timbrel.text.normalization.measures import UNIT
from timbrel.text.normalization.money import CURRENCY_SIGN
from timbrel.text.normalization.number_words import NUMBER, ORDINAL_SUFFIX, YEAR, spell_year
from timbrel.text.normalization.rules import (
    Rule,
    build_word_set,
    get_left_context,
    get_previous_word,
    get_right_context,
)

OPERATORS = {"-": "minus", "–": "minus", "*": "times", "x": "times", "×": "times", "/": "over"}
SUPERSCRIPT_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
LABEL_WORDS = build_word_set("table figure form model part number room flight case order code section rule chapter")
OPERATOR = re.compile(r"(?<=[\w)]) ?([-–*x×/]) ?(?=[\d(])")
RATIO_CONTEXT = re.compile(r"(?i)\b(?:ratio|odds|scale|mix|dilut|margin)")
SCORE_CONTEXT = re.compile(
    r"(?i)\b(?:w[oi]n|los[ste]|beat|lead|led\b|score|vot|rul|passed|victory|defeat|decision|majority|trail|from\b)"
)


def _has_context(match: re.Match[str], pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(f"{get_left_context(match)} {get_right_context(match)}"))


def _expand_equation(match: re.Match[str]) -> str:
    if "=" not in match[0]:
        return match[0]
    return OPERATOR.sub(lambda operator: f" {OPERATORS[operator[1]]} ", match[0])


def _expand_exponent(match: re.Match[str]) -> str:
    return f"^{match[0].translate(SUPERSCRIPT_DIGITS)}"


def _expand_ratio(match: re.Match[str]) -> str:
    is_ratio = _has_context(match, RATIO_CONTEXT) and get_previous_word(match) not in ("at", "until")
    return f"{match[1]} to {match[2]}" if is_ratio else match[0]


def _expand_hyphenated_pair(match: re.Match[str]) -> str:
    """Read a range or a score with "to", and any other pair literally."""
    first, separator, second = match.groups()
    if re.fullmatch(YEAR, first) and len(second) == 2 and (first[2:] < second or first.endswith("99")):
        return f"{first} to {spell_year(second)}"
    if get_previous_word(match).lower() == "pages":
        return f"{first} to {second}"
    has_leading_zero = any(re.match(r"0\d", numeral) for numeral in (first, second))
    is_label = has_leading_zero or (get_previous_word(match).lower() in LABEL_WORDS and separator != "–")
    is_ascending = float(first.replace(",", "")) < float(second.replace(",", ""))
    is_similar_length = len(second) - len(first) < 2 or (second.endswith("00") and " " not in separator)
    if get_previous_word(match).lower() == "between" and is_ascending:
        return f"{first} and {second}"
    is_before_era = get_right_context(match).startswith(" B C")
    if not is_label and (separator == "–" or is_before_era or (is_ascending and is_similar_length)):
        return f"{first} to {second}"
    if " " in separator:
        return match[0]
    if is_label or max(len(first), len(second)) > 3:
        return f"{first} dash {second}"
    if first == second:
        return f"{first} {second}"
    is_short_range = is_ascending or _has_context(match, SCORE_CONTEXT)
    return f"{first} to {second}" if is_short_range else f"{first}, {second}"


# These run before times, money and measures.
OPERATOR_RULES: list[Rule] = [
    (r"(?<=\b10)(?![²³](?![⁰¹²³⁴-⁹]))⁻?[⁰¹²³⁴-⁹]{1,3}", _expand_exponent),  # 10⁸
    (r"(?<![\w.])(\d(?:\.\d{1,20})?)[eE]\+?(-?\d{1,3})\b", r"\1 times 10^\2"),  # 1.5e-3
    (r"(?<=\w)\^(?=-?\d)", " to the power of "),  # 10^3
    (r"(?<![\w.])(?:[\d.()]{1,20}|[a-z])(?: ?[-–+*x×/=] ?(?:[\d.()]{1,20}|[a-z]\b)){1,12}", _expand_equation),
    (r"(?<![\d:.])(\d{1,3}):(\d[\d,]{0,8})(?<!,)(?![\d:]| [AP] M)", _expand_ratio),  # 3:1
    (r"(?<=\d)(?:\*| \* )(?=\d)", " times "),
    (r"(?<=\d) ?[x×] ?(?=\d[\d.]{0,8} ?(?:m?g|kg|m[lL]|[MGT]B|W)\b)", " times "),  # 2 x 500mg
    (r"(?<=[\d′″])(?<!\b0) ?[x×] ?(?=\d)(?!10\^|10 to the)", " by "),  # 2x4
    (rf"({CURRENCY_SIGN})[-−](?=\d)", r"-\1"),  # $-5
    (rf"(\d(?:{ORDINAL_SUFFIX}|s|/\d\d?(?=[-–]\d\d?/)))[-–](?=\d)", r"\1 to "),  # 1st–3rd, 1/4-1/2
    (rf"(\d ?({UNIT}))[-–](?=-?[\d.,]{{1,20}} ?\2)", r"\1 to "),  # 5kg-7kg
    (r"(?<!\w)[~≈] ?(?=[$£€]?\d)", "about "),
    (r"(?<=\d)([<>]=?)(?=\d)", r" \1 "),  # 3<4, which `normalize_symbols` then reads
    (r"(?<![\w<-])< ?(?=\d)", "less than "),
    (r"(?<![\w>/-])>(?=\d)", "greater than "),
]
SIGN_RULES: list[Rule] = [
    (rf"[-−–](?<![\w)%°′″.–-].)(?<!\d .)(?={CURRENCY_SIGN}?\.?\d)", " minus "),  # -4
]
# These run after money and measures, which read their own ranges.
RANGE_RULES: list[Rule] = [
    (rf"(?=\d)(?<![\w.,/-])({NUMBER})( ?[-–] ?)({NUMBER})(?![\d/]|-\d)", _expand_hyphenated_pair),
    (r"-(?<=\d-)(?=\d)(?!\d{1,2}/\d)", ", "),  # 4-4-2
]
