"""Spelling of digit strings as English words."""

from functools import lru_cache

MAX_CARDINAL_DIGITS = 15  # a longer number without separators is read digit by digit
SPELLING_CACHE_SIZE = 4096
DIGIT_NAMES = "zero one two three four five six seven eight nine".split()

# Regular expression fragments.
NUMBER = r"(?:(?<!\d)(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
YEAR = r"(?:1[1-9]|20)\d\d"
ORDINAL_SUFFIX = r"(?i:st|nd|rd|th)"


@lru_cache(SPELLING_CACHE_SIZE)
def spell_integer(value: int, form: str = "cardinal") -> str:
    from num2words import num2words  # deferred: it imports every language, and most texts have no numbers

    return str(num2words(value, to=form)).replace(",", "")


def spell_ordinal(digits: str) -> str:
    return spell_integer(int(digits.replace(",", "")), "ordinal")


def spell_digits(digits: str) -> str:
    """Spell each digit of `digits`, ignoring other characters."""
    return " ".join(DIGIT_NAMES[int(digit)] for digit in digits if digit.isdecimal())


def spell_number(numeral: str) -> str:
    """Spell a match of `NUMBER` as a quantity."""
    integer_digits, _, decimal_digits = numeral.replace(",", "").partition(".")
    has_leading_zero = len(integer_digits) > 1 and integer_digits.startswith("0")
    is_too_long = len(integer_digits) > MAX_CARDINAL_DIGITS and "," not in numeral
    if not integer_digits or has_leading_zero or is_too_long:
        words = spell_digits(integer_digits)
    else:
        words = spell_integer(int(integer_digits))
    return f"{words} point {spell_digits(decimal_digits)}".strip() if decimal_digits else words


def spell_digit_pair(digits: str) -> str:
    """Spell two digits as the end of a year or a time: "05" is "oh five"."""
    return f"oh {spell_digits(digits[1])}" if digits.startswith("0") else spell_integer(int(digits))


def spell_year(digits: str) -> str:
    if len(digits) == 2:
        return spell_digit_pair(digits)
    return spell_integer(int(digits), "year").replace("oh-", "oh ")


def spell_label(digits: str) -> str:
    """Spell a house or model number: "708" is "seven oh eight". More than four digits are read one by one."""
    if len(digits) > 4 or digits.startswith("0"):
        return spell_digits(digits)
    if len(digits) < 3 or digits.endswith("000"):
        return spell_number(digits)
    if digits.endswith("00"):
        return f"{spell_number(digits[:-2])} hundred"
    return f"{spell_number(digits[:-2])} {spell_digit_pair(digits[-2:])}"
