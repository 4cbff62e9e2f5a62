"""Symbols that have a spoken name."""

import re

SYMBOL_NAMES = {
    "&": "and", "+": "plus", "=": "equals", "@": "at", "%": "percent", "×": "times", "÷": "divided by",
    "±": "plus or minus", "°": "degrees", "§": "section", "¶": "paragraph", "$": "dollars", "€": "euros", "£": "pounds",
    "¥": "yen", "₩": "won", "₹": "rupees", "¢": "cents", "²": "squared", "³": "cubed", "−": "minus", "≈": "about",
    "≠": "is not", "≤": "at most", "≥": "at least", "π": "pi", "√": "the square root of", "∞": "infinity",
    "©": "copyright", "№": "number",
}  # fmt: skip
# The names of symbols that are spoken only in the context that `SYMBOL` gives them.
CONTEXTUAL_NAMES = {
    "<": "less than", ">": "greater than", "<=": "at most", ">=": "at least", "!=": "is not", "/": "slash",
    "#": "hash", "°C": "degrees Celsius", "°F": "degrees Fahrenheit",
}  # fmt: skip
SYMBOL_TRIGGER = re.compile(f"[{''.join(SYMBOL_NAMES)}<>/#]")
SYMBOL = re.compile(
    rf"(?<= )(?:[<>]=?|!=)(?= )|(?<=[^\W_])/(?=[^\W_])|(?<=[a-z] )/(?= [a-z])"
    r"|(?<=\b[a-zA-Z])(?<![</].)[<>]=?(?= ?\w)|(?<=\b[a-zA-Z] )[<>]=?(?=[a-zA-Z]\b(?!>))"  # beside a variable
    rf"|#(?=\w)|(?<=\w)#|°[CF]\b|[{''.join(SYMBOL_NAMES)}]"
)
SYMBOL_LINE = re.compile(r"[=+]{3,}")
DOLLAR_SIGN_IN_WORD = re.compile(r"\$(?:(?<=[a-z$]\$)|(?=[A-Za-z$]))")
MUSICAL_SHARP = re.compile(r"(?<=\b[A-G])#")


def normalize_symbols(text: str) -> str:
    """Replace each symbol with its name between two spaces."""
    if not SYMBOL_TRIGGER.search(text):
        return text
    text = SYMBOL_LINE.sub(" ", text)
    text = DOLLAR_SIGN_IN_WORD.sub(" dollar sign ", text)
    text = text.replace("§§", " sections ")
    text = MUSICAL_SHARP.sub(" sharp ", text)
    return SYMBOL.sub(lambda match: f" {SYMBOL_NAMES.get(match[0]) or CONTEXTUAL_NAMES[match[0]]} ", text)
