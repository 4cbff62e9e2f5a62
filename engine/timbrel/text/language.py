"""Language detection for a document, and for a paragraph or sentence within one."""

from functools import cache
from typing import Any

import regex

HAN_RANGES = "\u3005\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
KANA_RANGES = "\u3040-\u30ff\uff66-\uff9f"
HANGUL_RANGES = "\uac00-\ud7af"
CJK_RANGES = HAN_RANGES + KANA_RANGES + HANGUL_RANGES
CJK_LANGUAGES = ("zh", "ja", "ko")

# The classifier also knows regional languages, such as Walloon, which it confuses with these in a short text.
CLASSIFIER_LANGUAGES = (
    "ar bg bn ca cs da de el en es fa fi fr he hi hr hu id it lt lv nl no pl pt ro ru sk sl sr sv th tr uk vi".split()
)
# The classifier takes a second to load, so it runs only if these words cast doubt on the expected language.
# A word that is also common in English must be in the English list too.
FUNCTION_WORDS = {
    "en": "the and of to is it you that for on with at by this are we i be not was were he she they his her from have "
    "has had will would can my your our their there what which who or but if up out about please said than then",
    "de": "der das und ist nicht ich ein eine einen einem einer mit sie zu für er es wir ihr nach von auf im um aus "
    "bei dem des sind wurde wurden habe haben hatte sich auch noch nur aber oder wie seit vom zum zur uhr kostet sein "
    "gibt heute mein meine bitte kam jahre über waren wird z bzw kein keine kann muss werden als dass diese dieser "
    "vor unter ohne mehr dann wenn",
    "fr": "le la les et est une un je tu vous nous pas du à il elle ils elles de des en au aux dans sur avec qui que "
    "ce cette ces sont était ont mon mes ses ans fait où ça ne mais l j qu voici",
    "es": "el la los las un una de del en es y que por para con se su al está tengo tiene años muy pero fue cuesta",
    "it": "il lo la le gli un una di del della che è sono nel nella con anni alle dei più e ho",
    "pt": "os um uma de da dos em na não que para por é tem tenho foi anos ele ela eu custa e",
    "nl": "de het een en ik niet zijn dat op voor hij zij wij naar heeft jaar uur kost van geen worden wordt "
    "deze dit is we",
}
FUNCTION_WORD_SETS = {language: frozenset(words.split()) for language, words in FUNCTION_WORDS.items()}

MIN_PROBABILITY_RATIO = 8  # by which another language must beat the expected one
MIN_ACCENTED_TEXT_TOKENS = 3  # "Nice café." is too short for its accent to be evidence
MAX_WORDS_PER_FUNCTION_WORD = 8  # a text with fewer function words of the expected language is classified
EXCERPT_COUNT = 20
EXCERPT_CHARS = 200

WORD = regex.compile(rf"[^\W\d_{CJK_RANGES}]+")
HAN_CHARACTER = regex.compile(f"[{HAN_RANGES}。，、！？]")
KANA_CHARACTER = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
HANGUL_CHARACTER = regex.compile(f"[{HANGUL_RANGES}]")
MIN_KANA_FRACTION = 0.1  # of the CJK characters in Japanese text; Chinese text may quote a few


def detect_language(text: str, default: str = "en") -> str:
    """Return the ISO 639-1 code of the language of `text`, which is `default` unless it is plainly another."""
    sample = _sample_text(text)
    words = WORD.findall(sample)
    if cjk_language := _detect_cjk_language(sample, words, default):
        return cjk_language
    if not _may_be_other_language(sample, words, default):
        return default
    probabilities: dict[str, float] = dict(_load_classifier().rank(sample))
    language = max(probabilities, key=probabilities.__getitem__)
    default_probability = probabilities.get(default, probabilities["en"])
    if default in CJK_LANGUAGES and probabilities[language] < MIN_PROBABILITY_RATIO * default_probability:
        return "en"
    return language if probabilities[language] >= MIN_PROBABILITY_RATIO * default_probability else default


def _sample_text(text: str) -> str:
    """Return `text` or, if it is long, evenly spaced excerpts, so that a preface does not decide for a whole book."""
    if len(text) <= EXCERPT_COUNT * EXCERPT_CHARS:
        return text
    offsets = range(0, len(text), len(text) // EXCERPT_COUNT)
    return " ".join(text[offset : offset + EXCERPT_CHARS] for offset in offsets)


def _detect_cjk_language(text: str, words: list[str], default: str) -> str | None:
    """Return the language that the CJK characters indicate, or None if lowercase `words` outnumber them."""
    if text.isascii():
        return None
    kana_count = len(KANA_CHARACTER.findall(text))
    hangul_count = len(HANGUL_CHARACTER.findall(text))
    cjk_count = len(HAN_CHARACTER.findall(text)) + kana_count + hangul_count
    if cjk_count <= sum(word.islower() for word in words):  # a capitalized word is probably a name
        return None
    if hangul_count > kana_count and hangul_count >= MIN_KANA_FRACTION * cjk_count:
        return "ko"
    if kana_count >= MIN_KANA_FRACTION * cjk_count:
        return "ja"
    return default if default in CJK_LANGUAGES else "zh"


def _may_be_other_language(text: str, words: list[str], default: str) -> bool:
    """Return whether `words` give more evidence for some other language than for `default`."""
    if text.isupper():
        words = [word.lower() for word in words]
    # A capitalized word after the first is probably part of a name, as in "Des Moines".
    common_words = [word.lower() for word in words[:1]] + [word for word in words[1:] if word.islower()]
    counts = {language: sum(word in known for word in common_words) for language, known in FUNCTION_WORD_SETS.items()}
    default_count = counts.pop(default, 0)
    if max(counts.values()) > default_count:
        return True
    accented_count = sum(not word.isascii() for word in common_words)
    if default == "en" and accented_count > default_count and len(text.split()) >= MIN_ACCENTED_TEXT_TOKENS:
        return True
    return len(words) >= MAX_WORDS_PER_FUNCTION_WORD * (default_count + 1)


@cache
def _load_classifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    classifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    classifier.set_languages(CLASSIFIER_LANGUAGES)
    return classifier
