"""Ordered regular expression substitutions, and access to the context of a match."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

type Replacement = str | Callable[[re.Match[str]], str]
type Rule = tuple[str, Replacement]

WINDOW_MARGIN_CHARS = 80  # no rule reads further than this from its trigger
CONTEXT_CHARS = 40
NEXT_WORD = re.compile(r" ([A-Za-z]{1,30})")


class RuleSet:
    """Substitutions that are applied in order, each to the output of the previous one.

    They run only in windows around the matches of `trigger`, and are compiled on first use, so text without a trigger
    costs one scan.
    """

    def __init__(self, trigger: str, rules: Sequence[Rule]) -> None:
        self._trigger = re.compile(trigger)
        self._rules = rules

    @cached_property
    def _compiled_rules(self) -> list[tuple[re.Pattern[str], Replacement]]:
        return [(re.compile(pattern), replacement) for pattern, replacement in self._rules]

    def apply_to(self, text: str) -> str:
        """Return `text`, which must have single spaces, after all substitutions."""
        fragments = []
        offset = 0
        while match := self._trigger.search(text, offset):
            start = max(offset, text.rfind(" ", offset, max(offset, match.start() - WINDOW_MARGIN_CHARS)))
            end = self._find_window_end(text, match.end())
            fragments += [text[offset:start], self._substitute_all(text[start:end])]
            offset = end
        return "".join([*fragments, text[offset:]])

    def _find_window_end(self, text: str, offset: int) -> int:
        """Return the index of a space after `offset` that is at least one margin away from every trigger."""
        while (end := text.find(" ", offset + WINDOW_MARGIN_CHARS)) >= 0:
            if not self._trigger.search(text, offset, end + WINDOW_MARGIN_CHARS):
                return end
            offset = end + WINDOW_MARGIN_CHARS
        return len(text)

    def _substitute_all(self, window: str) -> str:
        for pattern, replacement in self._compiled_rules:
            window, substitution_count = pattern.subn(replacement, window)
            if substitution_count and not self._trigger.search(window):
                break
        return window


def build_alternation(literals: Iterable[str]) -> str:
    """Return a regular expression group that matches the longest of `literals`."""
    return f"(?:{'|'.join(map(re.escape, sorted(literals, key=len, reverse=True)))})"


def build_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def get_left_context(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]


def get_right_context(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + CONTEXT_CHARS]


def get_previous_word(match: re.Match[str]) -> str:
    """Return the token before `match`, with its trailing punctuation but no opening quotation mark, or ""."""
    return get_left_context(match).removesuffix(" ").rpartition(" ")[2].lstrip("\"“‘'([")


def get_next_word(match: re.Match[str]) -> str:
    """Return the word that follows `match` and one space, or ""."""
    word_match = NEXT_WORD.match(match.string, match.end())
    return word_match[1] if word_match else ""


def pad_words(match: re.Match[str], words: str) -> str:
    """Return `words`, the replacement for `match`, with a space on each side that touches a letter or digit."""
    prefix = " " if get_left_context(match)[-1:].isalnum() else ""
    suffix = " " if get_right_context(match)[:1].isalnum() else ""
    return f"{prefix}{words}{suffix}"
