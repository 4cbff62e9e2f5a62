"""Web and email addresses, file names and paths."""

import re

from timbrel.text.normalization.acronyms import is_pronounceable
from timbrel.text.normalization.grammar import FUNCTION_WORDS
from timbrel.text.normalization.number_words import spell_digits, spell_number
from timbrel.text.normalization.rules import RuleSet, build_word_set, pad_words

SEPARATOR_NAMES = {
    ".": "dot", "/": "slash", "\\": "backslash", ":": "colon", "-": "dash", "_": "underscore", "@": "at",
    "?": "question mark", "=": "equals", "&": "ampersand", "#": "hash", "%": "percent", "+": "plus", "~": "tilde",
}  # fmt: skip
SHORT_WORDS = build_word_set("my me go to of on in at by up we is an or do no so be hi")
SUFFIX_WORDS = build_word_set("""
    co com org net edu gov mil biz info dev app blog news shop site tech wiki
    doc docx zip tar bin log bat gif jpeg wav flac epub json yaml toml java
""")
ABBREVIATION_PARTS = build_word_set("sq cu fl ph et op no vs mr mrs ms dr st")
LETTERS_OR_NUMBER = re.compile(r"(?i)(?:[\d.]*[a-z]\.)+(?!com|org|net|io|co)\w+|\d+\.\w+")  # 5p.m.est, 1.then
TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+|.")

# Regular expression fragments.
HOST = r"(?:[^\W_][\w-]{0,62}\.){1,8}"
PATH = r"(?::\d{1,5})?(?:[/?#][\w/.?=&#%+~:@-]{0,300}[\w/])?"


def _spell_token(token: str, is_suffix: bool) -> str:
    if token.isdecimal():
        return spell_number(token) if len(token) < 3 or token[1:] in ("00", "000") else spell_digits(token)
    if not (token.isascii() and token.isalpha()):
        return SEPARATOR_NAMES.get(token, token)
    if token.lower() in SUFFIX_WORDS:
        return token.lower()
    if len(token) <= 2:
        is_word = not is_suffix and token.lower() in SHORT_WORDS
    elif len(token) == 3:
        is_word = is_pronounceable(token.upper())
    else:
        is_word = bool(re.search(r"(?i)[aeiouy]", token))
    return token if is_word else " ".join(token.upper())


def _expand_address(match: re.Match[str]) -> str:
    tokens = TOKEN.findall(match[0].removesuffix("/"))
    words = (_spell_token(token, previous == ".") for previous, token in zip(["", *tokens], tokens, strict=False))
    return pad_words(match, " ".join(words))


def _expand_dotted_name(match: re.Match[str]) -> str:
    """Expand a host or file name, but not an abbreviation or two sentences that lack the space between them."""
    labels = match["name"].lower().split(".")
    is_word = labels[-1] in FUNCTION_WORDS or (len(labels[-1]) > 2 and is_pronounceable(labels[-1].upper()))
    is_prose = is_word and labels[-1] not in SUFFIX_WORDS and len(labels) == 2 and match[0] == match["name"]
    is_abbreviation = labels[0] in ABBREVIATION_PARTS or LETTERS_OR_NUMBER.fullmatch(match[0])
    return match[0] if is_prose or is_abbreviation else _expand_address(match)


RULES = RuleSet(
    r"[.@](?<=\w.)[^\W\d]|@\d|:[/\\]|/(?<![^ ]/)\w+/",
    [
        (rf"(?<![\w.+&-])\w[\w.+&%-]{{0,63}}@{HOST}[A-Za-z]{{2,24}}\b{PATH}", _expand_address),
        (rf"\b(?:[A-Za-z]{{2,8}}:///?|(?i:www)\.)[\w.@-]{{0,200}}\w{PATH}/?", _expand_address),
        (r"(?:\b[A-Z]:\\|(?<![^ (])~?/(?=\w{1,60}/))[\w/\\.-]{0,200}\w", _expand_address),  # /usr/bin
        (
            rf"(?<![\w-])(?<!\w\.)(?P<name>{HOST}(?:[a-z][a-z\d]{{1,3}}|COM|ORG|NET|GOV|EDU))(?![\w'’]){PATH}",
            _expand_dotted_name,
        ),
    ],
)
