"""Mixes a project's takes into audio files at a target loudness, with one line in memory at a time."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from timbrel.audio import Samples
from timbrel.audio.loudness import apply_limiter, compute_block_energies, compute_integrated_loudness
from timbrel.audio.mixer import OverlapAddMixer
from timbrel.audio.reader import open_audio, read_audio
from timbrel.audio.source import MAX_SOURCE_SECONDS
from timbrel.audio.writer import AudioFormat, open_audio_writer, validate_file_format, validate_output_path
from timbrel.errors import Refused, format_truncated_list
from timbrel.projects import MAX_LOUDNESS_LUFS, MIN_LOUDNESS_LUFS, SPLIT_MODES
from timbrel.projects.export_manifest import ExportManifest
from timbrel.projects.schema import LineTake, ProjectSettings, ScriptLine
from timbrel.projects.subtitles import Cue, split_cue, write_cues
from timbrel.types.request import validate_number
from timbrel.utils.files import create_directory, require_distinct_output, require_writable, sanitize_file_stem
from timbrel.utils.progress import ProgressMonitor

MAX_MEASURED_LINES = 150
MAX_GAIN_ITERATIONS = 4
LOUDNESS_TOLERANCE_LU = 0.1
ASSUMED_CUE_GAP_SECONDS = 1  # between timed lines, when measuring loudness
MAX_LINES_IN_ERROR = 5
MAX_TITLE_TEXT_CHARS = 30


@dataclass(frozen=True)
class OutputFile:
    """One audio file of an export, and the lines that it holds."""

    path: Path
    title: str
    lines: Sequence[tuple[ScriptLine, LineTake]]


def validate_export_options(output_path: Path, split: str | None, file_format: str, loudness_lufs: float) -> None:
    """Raise `Refused` if an export would. Call it before synthesis, so that a mistake costs no time."""
    validate_number("loudness (in LUFS)", loudness_lufs, MIN_LOUDNESS_LUFS, MAX_LOUDNESS_LUFS)
    if split is None:
        validate_output_path(output_path)
        return
    if split not in SPLIT_MODES:
        raise Refused(f"split must be {' or '.join(SPLIT_MODES)}, got {split!r}.")
    validate_file_format(file_format)
    if output_path.exists() and not output_path.is_dir():
        raise Refused(f"Cannot write a file per {split} in {output_path}: it is not a directory.")
    require_writable(output_path / "any")


def list_input_paths(settings: ProjectSettings) -> list[Path]:
    """List the script file and the speakers' clips, which an export must not replace."""
    clip_paths = [config.clip_path for config in settings.speakers.values() if config.clip_path]
    return [Path(settings.source), *clip_paths] if settings.source else clip_paths


def raise_on_failed_lines(lines: Sequence[ScriptLine]) -> None:
    """Raise `Refused` with the first few error messages if a line has an error and no take, and is not skipped."""
    _raise_line_errors([line for line in lines if not line.is_skipped])


def _raise_line_errors(lines: Sequence[ScriptLine]) -> None:
    messages = [f"Line {line.number}: {line.error_message}" for line in lines if not line.take and line.error_message]
    if messages:
        raise Refused("\n".join([f"{len(messages)} of the lines cannot be spoken.", *messages[:MAX_LINES_IN_ERROR]]))


def require_takes(lines: Sequence[ScriptLine]) -> None:
    """Raise `Refused` unless some line has an up-to-date take, and every other line has one or is skipped."""
    if all(line.is_skipped for line in lines):
        _raise_line_errors(lines)
    raise_on_failed_lines(lines)
    if pending_numbers := [str(line.number) for line in lines if not (line.take or line.is_skipped)]:
        numbers = format_truncated_list(pending_numbers, MAX_LINES_IN_ERROR)
        raise Refused(f"Some lines have not been made yet: {numbers}.")


class ProjectExporter:
    """Writes the selected takes of a project as one file, or as a directory with a file per chapter or line."""

    def __init__(
        self,
        project_name: str,
        settings: ProjectSettings,
        lines: Sequence[ScriptLine],
        output_path: Path,
        *,
        split: str | None,
        file_format: str,
        loudness_lufs: float,
        write_subtitles: bool,
        monitor: ProgressMonitor,
    ) -> None:
        validate_export_options(output_path, split, file_format, loudness_lufs)
        self._input_paths = list_input_paths(settings)
        require_distinct_output(output_path, self._input_paths)
        require_distinct_output(output_path, [take.file for line in lines for take in line.takes])
        require_takes(lines)
        self._settings = settings
        self._split = split
        self._loudness_lufs = loudness_lufs
        self._write_subtitles = write_subtitles
        self._monitor = monitor
        self._line_count = len(lines)
        takes = [(line, line.take) for line in lines if line.take]
        if split:
            self._manifest = ExportManifest(output_path, f"{project_name} {split} {file_format}")
            self._output_files = list(self._plan_split_files(lines, output_path, file_format))
        else:
            self._manifest = ExportManifest(output_path.parent, project_name)
            self._output_files = [OutputFile(output_path, settings.title, takes)]
        _, first_take = takes[0]
        with open_audio(first_take.file, 0) as file:
            self._sample_rate: int = file.samplerate

    def run(self) -> list[Path]:
        """Write the files, and return their paths. A subtitle file follows its audio file."""
        try:
            paths = self._write_files()
            if self._split:
                for stale_path in self._manifest.list_stale_files(paths):
                    if not self._is_input(stale_path):
                        self._manifest.remove_file(stale_path)
        finally:
            self._manifest.save()
        return paths

    def _write_files(self) -> list[Path]:
        paths = []
        for track_number, output_file in enumerate(self._output_files, 1):
            cues = self._write_audio_file(output_file, track_number)
            paths.append(output_file.path)
            if self._split:
                self._manifest.add_file(output_file.path)
            if self._write_subtitles:
                subtitle_path = self._choose_subtitle_path(output_file.path)
                write_cues(subtitle_path, cues)
                self._manifest.add_file(subtitle_path)
                paths.append(subtitle_path)
        return paths

    def _plan_split_files(
        self, lines: Sequence[ScriptLine], output_directory: Path, file_format: str
    ) -> Iterator[OutputFile]:
        groups: list[list[ScriptLine]] = []
        for line in lines:
            if not groups or self._split == "line" or line.chapter is not None:
                groups.append([])
            groups[-1].append(line)
        digit_count = max(2, len(str(len(groups))))
        for number, group in enumerate(groups, 1):
            takes = [(line, line.take) for line in group if line.take]
            if not takes:
                continue
            first_line = group[0]
            if self._split == "line":
                title = f"{first_line.speaker} {first_line.text[:MAX_TITLE_TEXT_CHARS]}"
            else:
                title = first_line.chapter or self._settings.title
            file_name = f"{number:0{digit_count}}-{sanitize_file_stem(title)}.{file_format}"
            path = self._choose_writable_path(_iter_numbered_paths(output_directory / file_name))
            yield OutputFile(path, title, takes)

    def _write_audio_file(self, output_file: OutputFile, track_number: int) -> list[Cue]:
        """Mix the lines of `output_file` into it, and return their subtitles."""
        sample_rate = self._sample_rate
        gain = self._compute_gain(output_file)
        tags = {"title": output_file.title}
        if self._settings.author:
            tags["artist"] = self._settings.author
        if self._split:
            tags |= {"album": self._settings.title, "tracknumber": str(track_number)}
            create_directory(output_file.path.parent)
        uses_cue_times = self._split != "line"
        mixer = OverlapAddMixer()
        cues: list[Cue] = []
        start_seconds = 0.0
        with open_audio_writer(output_file.path, AudioFormat(sample_rate), tags) as write_samples:
            for line, take in output_file.lines:
                self._monitor.report_progress("Exporting", (line.number - 1) / self._line_count)
                if uses_cue_times and line.start is not None:
                    start_seconds = line.start
                start_frame = round(start_seconds * sample_rate)
                for block in mixer.flush_until(start_frame):
                    write_samples(apply_limiter(block, sample_rate))
                mixer.add(start_frame, self._read_take(take, gain))
                end_seconds = start_seconds + take.duration_seconds
                cues += split_cue(Cue(start_seconds, end_seconds, line.text))
                start_seconds = end_seconds + line.pause
            last_line, _ = output_file.lines[-1]
            end_frame = mixer.end
            if uses_cue_times and last_line.end is not None:
                end_frame = max(end_frame, round(last_line.end * sample_rate))
            for block in mixer.flush_until(end_frame):
                write_samples(apply_limiter(block, sample_rate))
        return cues

    def _compute_gain(self, output_file: OutputFile) -> float:
        """Find the linear gain that reaches the target loudness. It iterates, because the limiter reduces loudness."""
        gain = 1.0
        for _ in range(MAX_GAIN_ITERATIONS):
            error_lu = self._loudness_lufs - self._measure_loudness(output_file, gain)
            if not math.isfinite(error_lu):
                break
            gain *= 10 ** (error_lu / 20)
            if abs(error_lu) < LOUDNESS_TOLERANCE_LU:
                break
        return gain

    def _measure_loudness(self, output_file: OutputFile, gain: float) -> float:
        """Return the integrated loudness in LUFS at `gain`. A long file is sampled at evenly spaced lines."""
        stride = math.ceil(len(output_file.lines) / MAX_MEASURED_LINES)
        last_line, _ = output_file.lines[-1]
        energies = []
        for line, take in output_file.lines[::stride]:
            self._monitor.raise_if_cancelled()
            if line is last_line:
                pause_seconds = 0.0
            elif line.start is None:
                pause_seconds = line.pause
            else:
                pause_seconds = ASSUMED_CUE_GAP_SECONDS
            energies.append(compute_block_energies(self._read_take(take, gain), self._sample_rate, pause_seconds))
        return compute_integrated_loudness(energies)

    def _read_take(self, take: LineTake, gain: float) -> Samples:
        """Return the samples of `take` after `gain` and the limiter."""
        samples = read_audio(take.file, self._sample_rate, MAX_SOURCE_SECONDS)
        return apply_limiter(gain * samples, self._sample_rate)

    def _choose_subtitle_path(self, audio_path: Path) -> Path:
        """Return an SRT path beside `audio_path` at which no other file would be lost."""
        fallback_paths = _iter_numbered_paths(audio_path.with_suffix(".spoken.srt"))
        return self._choose_writable_path(itertools.chain([audio_path.with_suffix(".srt")], fallback_paths))

    def _choose_writable_path(self, candidates: Iterable[Path]) -> Path:
        """Return the first of `candidates` that is unused, or holds an unmodified export that is not an input."""
        return next(
            path
            for path in candidates
            if not os.path.lexists(path) or (self._manifest.is_unmodified_export(path) and not self._is_input(path))
        )

    def _is_input(self, path: Path) -> bool:
        try:
            require_distinct_output(path, self._input_paths)
        except Refused:
            return True
        return False


def _iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then `path` with -2, -3 and so on appended to its stem."""
    yield path
    for copy_number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{copy_number}")
