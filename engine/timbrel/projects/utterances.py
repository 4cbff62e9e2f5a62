"""Converts subtitle cues into utterances, without sound descriptions or the repetitions of rolling captions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import regex

from timbrel.projects.blocks import SENTENCE_END_PATTERN, SPEAKER_LABEL_PATTERN, SPEAKER_NAME
from timbrel.projects.subtitles import Cue, read_cues
from timbrel.text.segmentation import has_words

SECOND_SPEAKER = "Speaker 2"  # of a cue whose utterances start with dashes
MAX_ROLLING_GAP_SECONDS = 0.1
MAX_TRANSITION_SECONDS = 0.1  # a cue this short only scrolls rolling captions
MIN_ROLLING_RATIO = 0.25  # of the cues that continue their predecessor
MAX_ROLLING_ROW_COUNT = 4
MAX_DESCRIPTION_WORD_COUNT = 4

SOUND_WORD_PATTERN = re.compile(
    r"\b(?:applau[sd]|bang|bark|beep|breath|buzz|chatter|cheer|chuckl|clap|clear|click|cough|crash|creak|cr[iy]"
    r"|crosstalk|exhal|explosion|footstep|gasp|giggl|groan|growl|grunt|gunfire|gunshot|honk|hum|inaudible|indistinct"
    r"|inhal|knock|laugh|laughter|moan|mumbl|murmur|music|mutter|noise|pant|pause|ring|roar|scoff|scream|shout|sigh"
    r"|silence|sing|siren|slam|sneez|sniff|sniffl|snor|snort|sob|stammer|static|thud|thunder|unintelligible|whimper"
    r"|whisper|whistl|yawn|yell|m[uú]si(?:ca|que|k)|risa|rire|lachen|aplauso)(?:e?s|e|ed|[bmp]?ing)?\b",
    re.IGNORECASE,
)
DESCRIPTION_PATTERN = re.compile(r"\[[^\[\]]*\]|［[^［］]*］|\([^()]*\)|（[^（）]*）|\*[^*\n]+\*")
SPEAKER_NAME_PATTERN = regex.compile(SPEAKER_NAME)
MUSIC_NOTE_PATTERN = re.compile(r"[♩-♬]|^# | #$", re.MULTILINE)
UTTERANCE_MARKER_PATTERN = re.compile(r"(?:[-‐–—]+|>>+) ?")
INLINE_UTTERANCE_PATTERN = re.compile(r"(?<=[.!?…]) (?=[-‐–—] ?[^\W\d]|>>)")
NEGATIVE_NUMBER_PATTERN = re.compile(r"[-–][$€£.]?\d")


@dataclass(frozen=True)
class Utterance:
    """The words of one speaker in one cue. Its times are in seconds."""

    text: str
    speaker: str  # empty for the default speaker
    start: float
    end: float


def read_utterances(path: Path) -> tuple[list[Utterance], list[str]]:
    """Return the utterances of a subtitle file, which divide each cue's duration by length, and its warnings."""
    warnings: list[str] = []
    cues = _remove_repetitions([cue for cue in read_cues(path, warnings.append) if cue.text])
    cues = [replace(cue, text=_remove_descriptions(cue.text)) for cue in cues]
    speaker_names = _find_speaker_names(cues)
    utterances = []
    for cue in cues:
        speaker_texts = _split_utterances(cue, speaker_names)
        if speaker_texts and cue.start == cue.end:
            text = " ".join(text for _, text in speaker_texts)
            warnings.append(f"The subtitle at {cue.start:g} s has no duration, and is skipped: “{text}”")
            continue
        char_count = sum(len(text) for _, text in speaker_texts)
        start_seconds = cue.start
        for speaker, text in speaker_texts:
            end_seconds = start_seconds + (cue.end - cue.start) * len(text) / char_count
            utterances.append(Utterance(text, speaker, round(start_seconds, 3), round(end_seconds, 3)))
            start_seconds = end_seconds
    return utterances, warnings


def _remove_repetitions(cues: Sequence[Cue]) -> list[Cue]:
    """Remove the text that rolling captions carry over from the previous cue. Repeated dialogue is kept."""
    repeated_lengths = [_measure_repeated_prefix(previous, cue) for previous, cue in pairwise(cues)]
    continuation_count = sum(
        0 < length < len(cue.text) or (length > 0 and cue.end - cue.start <= MAX_TRANSITION_SECONDS)
        for cue, length in zip(cues[1:], repeated_lengths, strict=True)
    )
    is_rolling = continuation_count >= MIN_ROLLING_RATIO * len(cues)
    unique_cues = list(cues[:1])
    for (previous, cue), length in zip(pairwise(cues), repeated_lengths, strict=True):
        if cue == previous:
            continue
        if not is_rolling or not length:
            unique_cues.append(cue)
        elif text := cue.text[length:].strip():
            row_count = text.count("\n") + 1
            unique_cues.append(replace(cue, text=text, voices=cue.voices[-row_count:]))
        else:
            unique_cues[-1] = replace(unique_cues[-1], end=max(cue.end, unique_cues[-1].end))
    return unique_cues


def _measure_repeated_prefix(previous: Cue, cue: Cue) -> int:
    """Return the length of the prefix of `cue.text` that repeats the last rows of `previous`."""
    is_same_voice = not cue.voices or cue.voices[0] in previous.voices
    if cue.start - previous.end > MAX_ROLLING_GAP_SECONDS or not is_same_voice:
        return 0
    rows = previous.text.split("\n")[-MAX_ROLLING_ROW_COUNT:]
    text = cue.text.replace("\n", " ") + " "
    for index in range(len(rows)):
        suffix = " ".join(rows[index:])
        # A finished sentence does not grow within its row: "No." and then "No. Never." is dialogue.
        extends_sentence = SENTENCE_END_PATTERN.search(suffix) and cue.text[len(suffix) : len(suffix) + 1] == " "
        if text.startswith(f"{suffix} ") and not extends_sentence:
            return len(suffix)
    return 0


def _remove_descriptions(text: str) -> str:
    """Remove sound descriptions from `text`, keeping its row count and the speaker labels in brackets."""
    text = MUSIC_NOTE_PATTERN.sub("", text)

    def replace_description(match: re.Match[str]) -> str:
        return "\n" * match[0].count("\n") if _is_description(match) else match[0]

    return DESCRIPTION_PATTERN.sub(replace_description, text)


def _is_description(match: re.Match[str]) -> bool:
    content = match[0][1:-1].strip()
    words = content.split()
    preceding_text = match.string[max(0, match.start() - 8) : match.start()].rstrip(" -‐–—>")
    following_text = match.string[match.end() : match.end() + 8].lstrip(" ")
    starts_row = preceding_text[-1:] in ("", "\n")
    has_sound_word = bool(SOUND_WORD_PATTERN.search(content))
    is_short = len(words) <= MAX_DESCRIPTION_WORD_COUNT
    if match[0].startswith(("[", "［")):
        is_capitalized = not any(word[0].islower() for word in words)
        is_uppercase_phrase = content.isupper() and len(words) > 1 and not words[-1][-1].isdigit()
        is_name = is_capitalized and not has_sound_word and not is_uppercase_phrase
        is_label = starts_row and SPEAKER_NAME_PATTERN.fullmatch(match[0][1:-1])
        return not (is_label and (is_name or following_text.startswith(":")))
    if match[0].startswith("*"):
        return has_sound_word and starts_row
    if not any(char.isalpha() for char in content) or SENTENCE_END_PATTERN.search(content):
        return has_sound_word and is_short
    starts_sentence = not preceding_text.strip() or bool(SENTENCE_END_PATTERN.search(preceding_text.strip()))
    if starts_sentence or preceding_text.endswith(":") or (starts_row and following_text[:1] in ("", "\n")):
        return is_short or has_sound_word or content.isupper() or not following_text
    return (has_sound_word and is_short) or (content.isupper() and len(words) > 1)


def _find_speaker_names(cues: Sequence[Cue]) -> set[str]:
    """Return the names of the labels that are speakers. In most files, "Note: …" is ordinary text."""
    names = []
    bracketed_names = set()
    passage_count = 0
    for cue in cues:
        for previous_row, row in pairwise([".", *cue.text.split("\n")]):
            label = SPEAKER_LABEL_PATTERN.match(_remove_utterance_marker(row.strip()))
            if label:
                names.append(label["name"])
                if label[0].startswith("["):
                    bracketed_names.add(label["name"])
            if label or (has_words(row) and SENTENCE_END_PATTERN.search(previous_row)):
                passage_count += 1
    if len(names) >= max(2, passage_count / 2):
        return set(names)
    uppercase_names = [name for name in names if name.isupper()]
    return bracketed_names.union(uppercase_names if len(uppercase_names) > 1 else ())


def _remove_utterance_marker(row: str) -> str:
    marker = UTTERANCE_MARKER_PATTERN.match(row)
    return row[marker.end() :] if marker else row


def _split_utterances(cue: Cue, speaker_names: set[str]) -> list[tuple[str, str]]:
    """Return the speaker and the text of each utterance of `cue`."""
    rows = [row.strip() for row in cue.text.split("\n")]
    # In "-How many?" and "-5.", the second dash is not a sign.
    has_unspaced_dashes = any(row[:1] == "-" and row[1:2].isalpha() for row in rows)
    utterances: list[tuple[str, list[str]]] = [("", [])]
    previous_voice = ""
    for row, voice in zip(rows, cue.voices or [""] * len(rows), strict=True):
        for text in INLINE_UTTERANCE_PATTERN.split(row) if UTTERANCE_MARKER_PATTERN.match(row) else [row]:
            is_negative_number = NEGATIVE_NUMBER_PATTERN.match(text) and not has_unspaced_dashes
            has_marker = UTTERANCE_MARKER_PATTERN.match(text) and not is_negative_number
            if has_marker:
                text = _remove_utterance_marker(text).strip()
            label = SPEAKER_LABEL_PATTERN.match(text)
            speaker, fragments = utterances[-1]
            if label and (label["name"] in speaker_names or label["name"].casefold() == voice.casefold()):
                utterances.append((voice or label["name"], []))
                text = text[label.end() :]
            elif voice != previous_voice:
                utterances.append((voice, []))
            elif has_marker and not voice and any(map(has_words, fragments)):
                utterances.append(("" if speaker else SECOND_SPEAKER, []))
            utterances[-1][1].append(text)
            previous_voice = voice
    speaker_texts = [(speaker, " ".join(" ".join(fragments).split())) for speaker, fragments in utterances]
    return [(speaker, text) for speaker, text in speaker_texts if has_words(text)]
