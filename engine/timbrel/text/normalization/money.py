"""Amounts of money."""

import re
from typing import NamedTuple

from timbrel.text.normalization.grammar import get_final_period, is_attributive
from timbrel.text.normalization.measures import RATE, spell_rate
from timbrel.text.normalization.number_words import NUMBER, spell_integer, spell_number
from timbrel.text.normalization.rules import Rule, build_alternation, pad_words


class Currency(NamedTuple):
    """The spoken names of a currency's unit and of its hundredth, if that is in use."""

    unit: str
    unit_plural: str
    subunit: str = ""
    subunit_plural: str = ""


DOLLAR_REGIONS = {
    "US$": "U S", "US $": "U S", "USD": "U S", "C$": "Canadian", "CA$": "Canadian", "CAD": "Canadian",
    "A$": "Australian", "AU$": "Australian", "AUD": "Australian", "NZ$": "New Zealand", "NZD": "New Zealand",
    "HK$": "Hong Kong", "HKD": "Hong Kong", "S$": "Singapore", "SGD": "Singapore",
}  # fmt: skip
CURRENCIES = {
    "$": Currency("dollar", "dollars", "cent", "cents"),
    **{sign: Currency(f"{name} dollar", f"{name} dollars", "cent", "cents") for sign, name in DOLLAR_REGIONS.items()},
    **dict.fromkeys(["€", "EUR"], Currency("euro", "euros", "cent", "cents")),
    **dict.fromkeys(["£", "GBP"], Currency("pound", "pounds", "penny", "pence")),
    **dict.fromkeys(["₹", "INR", "Rs", "Rs."], Currency("rupee", "rupees", "paisa", "paise")),
    **dict.fromkeys(["¥", "JPY"], Currency("yen", "yen")),
    **dict.fromkeys(["₩", "KRW"], Currency("won", "won")),
    **dict.fromkeys(["CN¥", "CNY", "RMB"], Currency("yuan", "yuan")),
    "CHF": Currency("Swiss franc", "Swiss francs"),
    "R$": Currency("real", "reais"),
    "₽": Currency("ruble", "rubles"),
    "₺": Currency("lira", "lira"),
    "₪": Currency("shekel", "shekels"),
    "₦": Currency("naira", "naira"),
    "₿": Currency("bitcoin", "bitcoins"),
}
SCALES = {
    "k": "thousand", "m": "million", "mm": "million", "mn": "million", "b": "billion", "bn": "billion",
    "t": "trillion", "tn": "trillion",
}  # fmt: skip

# Regular expression fragments.
CURRENCY_SIGN = f"[{''.join(sign for sign in CURRENCIES if len(sign) == 1)}]"
CURRENCY = rf"(?:{CURRENCY_SIGN}|\b{build_alternation(sign for sign in CURRENCIES if len(sign) > 1)})"
SCALE = (
    rf"(?i:[ -](?:thousand|[mb]illion|trillion|lakh|crore)|(?: (?![kt]\b|b/c))?{build_alternation(SCALES)})(?![\w'’])"
)


def _spell_amount(amount: str, currency: Currency, is_singular: bool) -> str:
    """Spell `amount` in units and subunits, or as a decimal if it is no whole number of subunits."""
    integer_digits, _, decimal_digits = amount.partition(".")
    if currency.unit.endswith(("dollar", "pound")):  # in "€2.500", the period may separate thousands
        decimal_digits = decimal_digits.rstrip("0")
    if len(decimal_digits) > 2 or (decimal_digits and not currency.subunit):
        return f"{spell_number(amount)} {currency.unit_plural}"
    subunit_count = int(decimal_digits.ljust(2, "0"))
    phrases = []
    if integer_digits.strip("0") or not subunit_count:
        unit = currency.unit if is_singular or integer_digits == "1" else currency.unit_plural
        phrases.append(f"{spell_number(integer_digits or '0')} {unit}")
    if subunit_count:
        subunit = currency.subunit if is_singular or subunit_count == 1 else currency.subunit_plural
        phrases.append(f"{spell_integer(subunit_count)} {subunit}")
    return " and ".join(phrases)


def _spell_scale(scale: str) -> str:
    name = scale.strip(" -").lower()
    return SCALES.get(name, name)


def _expand_money(match: re.Match[str]) -> str:
    currency = CURRENCIES[match["sign"]]
    is_singular = is_attributive(match)
    if match["scale"]:
        unit = currency.unit if is_singular else currency.unit_plural
        words = f"{spell_number(match['amount'])} {_spell_scale(match['scale'])} {unit}"
    else:
        words = _spell_amount(match["amount"], currency, is_singular)
    if start := match["start"]:
        if match["start_scale"]:
            words = f"{spell_number(start)} {_spell_scale(match['start_scale'])} to {words}"
        elif "." in start and not match["scale"]:
            words = f"{_spell_amount(start, currency, is_singular)} to {words}"
        else:
            words = f"{spell_number(start)} to {words}"
    return pad_words(match, words + spell_rate(match))


def _expand_shillings(match: re.Match[str]) -> str:
    shillings = "shilling" if match[1] == "1" else "shillings"
    pence = "penny" if match[2] == "1" else "pence"
    return f"{match[1]} {shillings} and {match[2]} {pence}{get_final_period(match)}"


RULES: list[Rule] = [
    (r"\b(\d\d?)s\.? (\d\d?)d\b\.?", _expand_shillings),  # 3s. 6d.
    (r"(?<![\d,.])(\d{1,3}),(\d\d?)(?= ?€)", r"\1.\2"),  # 1,50 €
    (r"€(\d{1,3}),(\d\d)(?!\d)", r"€\1.\2"),
    (rf"(?=\d)(?<!{CURRENCY_SIGN})({NUMBER}(?:{SCALE})?) ?({CURRENCY})(?!\w| ?\.?\d)", r"\2\1"),  # 20€
    (  # $2-2.5 billion/year
        rf"(?P<sign>{CURRENCY}) ?(?:(?P<start>{NUMBER})(?P<start_scale>{SCALE})?[-–](?P=sign)?)?(?P<amount>{NUMBER})"
        rf"(?P<scale>{SCALE})?(?:(?<=illion) dollars\b)?{RATE}?",
        _expand_money,
    ),
]
