"""Digit strings that are no quantities: telephone numbers, codes, IP addresses and versions."""

import re

from timbrel.text.normalization.grammar import is_plural_noun
from timbrel.text.normalization.number_words import spell_digits, spell_label, spell_number
from timbrel.text.normalization.rules import Rule, get_left_context, get_next_word, pad_words

CODE_LABELS = "pin|otp|ending in|code|passcode|zip|extension|serial number|call|called|dial|dialed"
TELEPHONE_CONTEXT = re.compile(r"(?i)\b(?:call|dial|phone|tel|fax|number|text)")


def _spell_group(group: str) -> str:
    if not group.isdecimal():
        return group
    return spell_number(group) if re.fullmatch(r"[1-9]00", group) else spell_digits(group)


def _expand_groups(match: re.Match[str]) -> str:
    words = ", ".join(_spell_group(group) for group in re.findall(r"\d+|[A-Z][A-Z-]*", match[0])).replace("-", " ")
    words = words.replace("one, eight hundred", "one eight hundred")
    return pad_words(match, f"plus {words}" if match[0].startswith("+") else words)


def _expand_local_number(match: re.Match[str]) -> str:
    """Read seven digits as a telephone number, unless they look like a range: 500-1500."""
    is_range = match[0].endswith("0") and match[0][2] == "0" and match[0][4] != "0"
    return match[0] if is_range and not TELEPHONE_CONTEXT.search(get_left_context(match)) else _expand_groups(match)


def _expand_code(match: re.Match[str]) -> str:
    is_year = match[1] == "ending in " and re.fullmatch(r"(?:19|20)\d\d", match[2])
    return match[0] if is_year or is_plural_noun(get_next_word(match)) else match[1] + spell_digits(match[2])


def _expand_serial_number(match: re.Match[str]) -> str:
    """Spell the fields of a code such as "AB-12/345678", but not those of "3-year-old" or "5-10/day"."""
    fields = re.split("[-/]", match[0])
    has_long_number = any(re.fullmatch(r"\d{5,}(?<!000)", field) for field in fields)
    has_inner_letters = re.search(r"\d[-/]\d+-[A-Za-z]{1,2}-", match[0])
    if not (has_long_number or has_inner_letters):
        return match[0]
    words = re.sub(r"\d+", lambda digits: f" {spell_digits(digits[0])} ", match[0])
    return words.replace("-", " dash ").replace("/", " slash ")


def _expand_dotted_number(match: re.Match[str]) -> str:
    fields = match[0].split(".")
    if len(fields) == 4:
        return pad_words(match, " dot ".join(spell_digits(field) for field in fields))
    return pad_words(match, " point ".join(spell_number(field) for field in fields))


RULES: list[Rule] = [
    (r"(?<![\w-])1-8\d\d-(?:\d{3}-)?[A-Z][A-Z\d-]{2,12}\b", _expand_groups),  # 1-800-FLOWERS
    (  # +44 20 7946 0958
        r"\+(?<![\w)]\+)(?=(?:[ ().-]{0,2}\d){8})\d{1,3}(?:[ .-]?\(\d{1,4}\) ?\d{1,4})?(?:[ .-]?\d{1,10}+){1,5}\b",
        _expand_groups,
    ),
    (r"(?:\b1[-. ])?(?:\(\d{3}\)[ -]?|\b\d{3}[-. ])\d{3}[-. ]\d{4}(?:-\d{1,5})?\b", _expand_groups),  # (555) 555-0142
    (r"\b0\d{2,4} \d{3,6}(?: \d{3,4})?\b", _expand_groups),  # 020 7946 0958
    (r"\b(?<![\d.,]-)(?=(?:-?\d){8})\d{1,8}(?:-\d{1,8}){2,6}\b", _expand_groups),  # 123-45-6789
    (r"\b\d{4}(?: \d{4}){3}\b(?<! (?:19|20)\d\d)", _expand_groups),  # a card number
    (r"\b(?<![$£€.,])\d{3}-\d{4}\b", _expand_local_number),  # 555-0142
    (
        rf"\b((?i:{CODE_LABELS})(?: is|:)? )(\d{{3,}}+)\b(?![-.,:/]\d)",
        _expand_code,
    ),
    (
        r"\b((?i:room|flight|route|highway|boeing|suite) )(\d{3,4})\b(?![-.,:]\d)",
        lambda match: match[1] + spell_label(match[2]),
    ),
    (r"\b(\d{3})\(([a-z])\)", lambda match: pad_words(match, f"{spell_label(match[1])} {match[2].upper()}")),  # 401(k)
    (r"(?<![\w/.,-])[A-Za-z\d]{1,12}(?:[-/][A-Za-z\d]{1,12}){2,8}(?![\w/]|[.,]\d)", _expand_serial_number),
    (r"\bv(?=\d+\.\d)", "version "),
    (r"(\.\d{1,3}\.\d{1,3}\.\d{1,3}):(\d{2,5})\b", lambda match: f"{match[1]} colon {spell_label(match[2])}"),
    (r"(?<![\d.])\d++(?:\.\d++){2,}", _expand_dotted_number),  # 1.2.3
    (r"#(?=\d)", " number "),
]
