"""Replaces words by their pronunciations, in time that does not depend on the number of entries."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from timbrel.text.language import CJK_RANGES

WORD_CHARACTER = re.compile(rf"[^\W{CJK_RANGES}]")
WORD_START = re.compile(rf"(?<!{WORD_CHARACTER.pattern})\S")


@dataclass(slots=True)
class _TrieNode:
    children: dict[str, "_TrieNode"] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)  # the entries that end here, as they are written


class PronunciationTrie:
    """A case-insensitive prefix tree of a project's pronunciations."""

    def __init__(self, pronunciations: Mapping[str, str]) -> None:
        self._pronunciations = pronunciations
        self._root = _TrieNode()
        for word in pronunciations:
            node = self._root
            for character in _fold_case(word):
                if character not in node.children:
                    node.children[character] = _TrieNode()
                node = node.children[character]
            node.words.append(word)

    def replace_words(self, text: str) -> str:
        """Replace whole words in any case, longest first. An entry in capitals matches only capitals."""
        folded_text = _fold_case(text)
        fragments = []
        offset = 0
        for match in WORD_START.finditer(text):
            start = match.start()
            if start >= offset and (word := self._find_longest_word(text, folded_text, start)):
                fragments += [text[offset:start], self._pronunciations[word]]
                offset = start + len(word)
        return "".join(fragments) + text[offset:]

    def _find_longest_word(self, text: str, folded_text: str, start: int) -> str | None:
        longest_word = None
        node = self._root
        for end in range(start + 1, len(text) + 1):
            child = node.children.get(folded_text[end - 1])
            if child is None:
                break
            node = child
            if node.words and not WORD_CHARACTER.match(text, end):
                matches = (word for word in node.words if _matches_case(word, text[start:end]))
                longest_word = next(matches, longest_word)
        return longest_word


def _matches_case(word: str, text: str) -> bool:
    return not word.isupper() or word.replace("’", "'") == text.replace("’", "'")


def _fold_case(text: str) -> str:
    """Fold case and apostrophes. Unlike `str.casefold`, this preserves the length of `text`."""
    return text.replace("İ", "i").lower().replace("ς", "σ").replace("ı", "i").replace("’", "'")
