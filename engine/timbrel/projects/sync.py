"""Merges a parsed script into its project, preserving the user's takes and edits."""

import json
import math
import sqlite3
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from timbrel.library.voices import find_voice, list_voice_names, load_named_voice
from timbrel.projects.parser import DEFAULT_SPEAKER, ParsedLine, Script
from timbrel.projects.schema import ProjectSettings, SpeakerConfig, resolve_stack_entries
from timbrel.projects.store import ProjectTransaction, serialize_parsed_line
from timbrel.text.segmentation import count_characters
from timbrel.types.request import DEFAULT_VOICE, MIN_DURATION_SECONDS

# A subtitle extends into the gap after it, rather than be spoken faster than this.
MIN_SECONDS_PER_CHAR = 0.052
MIN_CUE_GAP_SECONDS = 0.05


def sync_script(transaction: ProjectTransaction, settings: ProjectSettings, script: Script) -> None:
    """Update the project's lines and settings to match `script`."""
    # Each line that the user added in the project, with the id of the line before it.
    user_lines = transaction.execute(
        "SELECT id, (SELECT id FROM lines WHERE number = added.number - 1) FROM lines added "
        "WHERE written = '' AND number IS NOT NULL ORDER BY number"
    ).fetchall()
    imported_ids = _merge_lines(transaction, script.lines, settings.removed_line_ids)
    removed_ids = set(settings.removed_line_ids)
    line_ids = [line_id for line_id in imported_ids if line_id not in removed_ids]
    if not line_ids and not user_lines:  # a project needs at least one line
        line_ids = imported_ids
        settings = replace(settings, removed_line_ids=())
    for line_id, previous_id in user_lines:
        index = line_ids.index(previous_id) + 1 if previous_id in line_ids else len(line_ids)
        line_ids.insert(index, line_id)
    transaction.execute("UPDATE lines SET number = NULL")
    for number, line_id in enumerate(line_ids, 1):
        transaction.update_row("lines", line_id, number=number)
    transaction.save_settings(_apply_directives(settings, script))


def assign_default_voices(configs: dict[str, SpeakerConfig], speakers: Sequence[str]) -> dict[str, SpeakerConfig]:
    """Return `configs` with an entry for each new speaker.

    A speaker gets the voice of the same name or else the next voice, unused ones first. A narrator who is the only
    speaker gets no explicit voice.
    """
    new_speakers = [speaker for speaker in dict.fromkeys(speakers) if speaker not in configs]
    if not new_speakers:
        return dict(configs)
    if new_speakers == [DEFAULT_SPEAKER] and not configs:
        return {DEFAULT_SPEAKER: SpeakerConfig()}
    matching_voices = {}
    for speaker in new_speakers:
        if voice := load_named_voice(speaker):
            matching_voices[speaker] = voice.name
    assigned_voices = {config.voice or DEFAULT_VOICE for config in configs.values()} | set(matching_voices.values())
    fallback_voices = cycle(
        sorted(list_voice_names(), key=lambda name: (name in assigned_voices, name != DEFAULT_VOICE))
    )
    return configs | {
        speaker: SpeakerConfig(matching_voices.get(speaker) or next(fallback_voices)) for speaker in new_speakers
    }


def to_voice_reference(voice: str, base_directory: Path = Path()) -> str:
    """Return the canonical name of a voice, or the absolute path of an audio file, tried in `base_directory` first."""
    if named_voice := load_named_voice(voice):
        return named_voice.name
    sibling_path = base_directory / voice
    resolved_voice = find_voice(str(sibling_path) if sibling_path.is_file() else voice)
    if isinstance(resolved_voice, Path):
        return str(resolved_voice.absolute())
    return getattr(resolved_voice, "name", voice)


def _merge_lines(
    transaction: ProjectTransaction, lines: Sequence[ParsedLine], removed_line_ids: Sequence[int]
) -> list[int]:
    """Insert or update a row for each of `lines`, and return the row ids in order.

    A row is matched by its original speaker and text. The columns that the user has edited are left unchanged.
    """
    rows_by_key = defaultdict[tuple[str, str], deque[tuple[sqlite3.Row, Mapping[str, object]]]](deque)
    for row, imported_values in transaction.load_imported_lines(removed_line_ids):
        rows_by_key[imported_values["speaker"], imported_values["text"]].append((row, imported_values))
    line_ids = []
    for index, line in enumerate(lines):
        values = serialize_parsed_line(line)
        derived_columns = {"written": json.dumps(values), "within": _compute_max_duration(lines, index)}
        if matching_rows := rows_by_key[line.speaker, line.text]:
            row, original_values = matching_rows.popleft()
            unedited_columns = {name: value for name, value in values.items() if row[name] == original_values[name]}
            transaction.update_row("lines", row["id"], **unedited_columns, **derived_columns)
            line_ids.append(row["id"])
        else:
            line_ids.append(transaction.insert_row("lines", **values, **derived_columns))
    return line_ids


def _apply_directives(settings: ProjectSettings, script: Script) -> ProjectSettings:
    """Apply only the directives that are new or changed, so that the others do not undo the user's later settings."""
    directives = {f"cast {name}": json.dumps(options) for name, options in script.cast.items()}
    directives |= {f"pronounce {word}": pronunciation for word, pronunciation in script.pronunciations.items()}
    changed_keys = {key for key, value in directives.items() if settings.applied_directives.get(key) != value}
    removed_keys = settings.applied_directives.keys() - directives.keys()

    configs = dict(settings.speakers)
    for name, options in script.cast.items():
        if f"cast {name}" in changed_keys:
            configs[name] = _build_speaker_config(options, Path(settings.source).parent)
    configs = assign_default_voices(configs, [line.speaker for line in script.lines])

    pronunciations = {
        word: pronunciation
        for word, pronunciation in settings.pronunciations.items()
        if f"pronounce {word}" not in removed_keys
    }
    for word, pronunciation in script.pronunciations.items():
        if f"pronounce {word}" in changed_keys:
            pronunciations[word] = pronunciation
    return replace(settings, applied_directives=directives, speakers=configs, pronunciations=pronunciations)


def _build_speaker_config(options: Mapping[str, str], script_directory: Path) -> SpeakerConfig:
    voice = options.get("voice", "")
    stack_name = options.get("stack", "")
    return SpeakerConfig(
        voice=to_voice_reference(voice, script_directory) if voice else "",
        stack=resolve_stack_entries(stack_name) if stack_name else (),
        stack_name=stack_name,
        speed=float(options.get("speed", 1)),
    )


def _compute_max_duration(lines: Sequence[ParsedLine], index: int) -> float | None:
    """Return the seconds that the take of `lines[index]` may last, or None if the line has no times."""
    line = lines[index]
    if line.start is None or line.end is None:
        return None
    next_start = lines[index + 1].start if index + 1 < len(lines) else None
    available_seconds = math.inf if next_start is None else next_start - MIN_CUE_GAP_SECONDS - line.start
    extended_seconds = min(MIN_SECONDS_PER_CHAR * count_characters(line.text), available_seconds)
    return round(max(line.end - line.start, extended_seconds, MIN_DURATION_SECONDS), 3)
