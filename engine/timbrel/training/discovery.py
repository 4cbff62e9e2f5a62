"""Finds audio files and their transcripts. This module does not import torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from timbrel.audio import AUDIO_SUFFIXES
from timbrel.errors import Refused
from timbrel.library.adapter_metadata import CARD_FILE_NAME
from timbrel.library.datasets import ExcludedClip
from timbrel.text.files import read_text
from timbrel.training.metadata import read_metadata

MAX_ENTRY_COUNT = 50_000
METADATA_FILE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.txt", "metadata.csv.txt", "metadata.csv.csv")
SIDECAR_SUFFIXES = (".txt", ".normalized.txt", ".lab")


@dataclass(frozen=True)
class AudioFileEntry:
    """One recording of a dataset."""

    path: Path
    name: str  # its POSIX path relative to the dataset's directory
    transcript: str | None


def list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, without hidden files and the files of adapters."""
    paths: list[Path] = []
    entry_count = 0
    for parent, directory_names, file_names in os.walk(directory):
        entry_count += len(directory_names) + len(file_names)
        if entry_count > MAX_ENTRY_COUNT:
            raise Refused(f"{directory} holds more than {MAX_ENTRY_COUNT:,} files. Choose the one with the recordings.")
        directory_names[:] = [name for name in directory_names if not name.startswith((".", "__MACOSX"))]
        if CARD_FILE_NAME not in file_names:  # an adapter's reference clip is not a recording
            paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(filter(Path.is_file, paths))


def is_audio_file(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def find_audio_files(source: Path) -> tuple[list[AudioFileEntry], list[ExcludedClip]]:
    """Return the recordings at `source`, a directory or one file, and the missing files that a metadata table lists.

    A sidecar transcript takes precedence over a metadata table.
    """
    if not source.exists():
        raise Refused(f"There is no directory {source}.")
    is_directory = source.is_dir()
    directory = source if is_directory else source.parent
    paths = list_files(source) if is_directory else sorted(directory.iterdir())
    audio_paths = list(filter(is_audio_file, paths)) if is_directory else [source]
    if not audio_paths:
        raise Refused(f"{source} holds no recordings ({', '.join(AUDIO_SUFFIXES[:7])} and the like).")

    table_transcripts, missing_clips = _read_metadata_tables(paths)
    path_by_folded_name = {str(path).casefold(): path for path in paths}
    entries = []
    for audio_path in audio_paths:
        transcript = _read_sidecar(audio_path, path_by_folded_name) or table_transcripts.get(audio_path)
        entries.append(AudioFileEntry(audio_path, audio_path.relative_to(directory).as_posix(), transcript))
    return entries, missing_clips if is_directory else []


def _read_metadata_tables(paths: list[Path]) -> tuple[dict[Path, str], list[ExcludedClip]]:
    transcripts: dict[Path, str] = {}
    missing_clips: list[ExcludedClip] = []
    for table_path in paths:
        if table_path.name.lower() not in METADATA_FILE_NAMES:
            continue
        audio_paths = [path for path in paths if is_audio_file(path) and path.is_relative_to(table_path.parent)]
        table_transcripts, missing_names = read_metadata(table_path, audio_paths)
        transcripts |= table_transcripts
        reason = f"{table_path.name} lists it, but there is no such file"
        missing_clips += [ExcludedClip(name, reason) for name in missing_names]
    return transcripts, missing_clips


def _read_sidecar(audio_path: Path, path_by_folded_name: dict[str, Path]) -> str:
    """Return the transcript in the text file that is named after `audio_path`, or "" if there is none."""
    for stem in (audio_path.with_suffix(""), audio_path):
        for suffix in SIDECAR_SUFFIXES:
            if sidecar_path := path_by_folded_name.get(f"{stem}{suffix}".casefold()):
                return read_text(sidecar_path).strip()
    return ""
