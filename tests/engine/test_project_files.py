"""A project's relation to files: its clips and adapters, its takes, its script and its exports. No model is used."""

import json
import random
import re
import secrets
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import soundfile

from timbrel import Project, Refused
from timbrel.library.stacks import find_stack, save_stack
from timbrel.library.voices import find_voice, save_voice
from timbrel.projects.schema import LineTake, ProjectSettings
from timbrel.types.stack import StackEntry
from timbrel.types.voice import VoiceClip

SAMPLE_RATE = 16_000
SCRIPT = "Anna: One.\nBob: Two.\nAnna: Three.\n"


def write_tone(path, frequency=220):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, 0.1 * np.sin(2 * np.pi * frequency * np.arange(SAMPLE_RATE) / SAMPLE_RATE), SAMPLE_RATE)
    return path


def record_takes(project):
    """Give each pending line a tone as its take."""
    for line in project.lines:
        if not line.take:
            path = write_tone(project.takes_directory / f"{secrets.token_hex(8)}.flac")
            take = LineTake(0, path, 1.0, line.text, "", "", 1, line.input_digest, "", None, has_asr_mismatch=False)
            project.record_take(line, take)


def open_script(path, text=SCRIPT):
    path.write_text(text, encoding="utf-8")
    return Project.open(path)


def list_states(project):
    return [str(line.state) for line in project.lines]


@pytest.fixture
def project(tmp_path):
    project = open_script(tmp_path / "scene.txt")
    record_takes(project)
    return project


@pytest.fixture
def adapter_path(tmp_path):
    path = tmp_path / "adapter.safetensors"
    path.write_bytes(b"first")
    return path


def test_subtitle_export_replaces_only_its_own_files(project, tmp_path):
    for name in ("film.srt", "film.spoken.srt"):
        (tmp_path / name).write_text("unrelated")
    for _ in range(2):
        _, subtitle_path = project.export(tmp_path / "film.wav", subtitles=True)
        assert subtitle_path.name == "film.spoken-2.srt"
    subtitle_path.write_text("edited")
    project.export(tmp_path / "film.wav", subtitles=True)
    assert subtitle_path.read_text() == "edited"
    assert (tmp_path / "film.srt").read_text() == (tmp_path / "film.spoken.srt").read_text() == "unrelated"


def test_export_refuses_to_replace_an_input(project, tmp_path):
    clip_path = write_tone(tmp_path / "clip.wav")
    project.cast("Bob", voice=clip_path)
    record_takes(project)
    (tmp_path / "link.wav").hardlink_to(tmp_path / "scene.txt")
    for output_path in (clip_path, tmp_path / "link.wav", project.get_line(1).take.file):
        with pytest.raises(Refused, match="also an input"):
            project.export(output_path)


def test_export_by_line_deletes_only_its_stale_files(project, tmp_path):
    output_directory = tmp_path / "clips"
    *_, edited_path = project.export(output_directory, split="line", subtitles=True)
    foreign_paths = [edited_path, output_directory / "09-Anna-Mine.wav", output_directory / "02-Anna-New.wav"]
    for path in foreign_paths:
        path.write_text("mine")
    project.add_line(1, "New.")
    record_takes(project)
    paths = project.export(output_directory, split="line", subtitles=True)
    assert len(paths) == 8
    assert set(output_directory.iterdir()) == {*paths, *foreign_paths}
    assert [path.read_text() for path in foreign_paths] == ["mine"] * 3


def test_clip_is_identified_by_content(project, tmp_path):
    clip_path = write_tone(tmp_path / "clip.wav")
    project.cast("Bob", voice=clip_path)
    record_takes(project)
    copy_path = shutil.copy(clip_path, tmp_path / "copy.wav")
    write_tone(clip_path, 330)
    assert list_states(project) == ["done", "changed", "done"]
    project.cast("Bob", voice=copy_path)
    assert list_states(project) == ["done"] * 3
    copy_path.unlink()
    assert list_states(project) == ["done"] * 3


def test_replacing_an_adapter_outdates_its_lines(project, adapter_path):
    save_voice("Gruff", VoiceClip(b"", "Hello.", "", ()), stack=[StackEntry(str(adapter_path))])
    project.cast("Anna", stack=str(adapter_path))
    project.cast("Bob", voice="Gruff")
    record_takes(project)
    adapter_path.write_bytes(b"second")
    assert list_states(project) == ["changed"] * 3
    adapter_path.write_bytes(b"first")
    assert list_states(project) == ["done"] * 3


def test_takes_identified_by_path_stay_done_until_the_file_changes(project, tmp_path):
    clip_path = write_tone(tmp_path / "clip.wav")
    project.cast("Bob", voice=clip_path)
    with closing(sqlite3.connect(project.directory / "project.db")) as database, database:
        settings = json.loads(database.execute("SELECT content FROM settings").fetchone()[0])
        del settings["file_digests"]
        database.execute("UPDATE settings SET content = ?", [json.dumps(settings)])
        database.execute(
            "UPDATE takes SET recipe = ? WHERE line = 2",
            [ProjectSettings("", speakers=project.settings.speakers).compute_input_digest("Two.", "Bob", 1.0, None)],
        )
    assert list_states(Project.open(project.directory)) == ["done"] * 3
    write_tone(clip_path, 330)
    assert list_states(project) == ["done", "changed", "done"]


def test_saved_voice_and_stack_refuse_a_replaced_adapter(adapter_path):
    entries = [StackEntry(str(adapter_path))]
    save_voice("Gruff", VoiceClip(b"", "Hello.", "", ()), stack=entries)
    save_stack("Low", entries)
    assert find_voice("Gruff").stack == tuple(entries)
    adapter_path.write_bytes(b"second")
    with pytest.raises(Refused, match="has changed since the voice “Gruff”"):
        find_voice("Gruff")
    with pytest.raises(Refused, match="has changed since the stack “Low”"):
        _ = find_stack("Low").adapters
    save_stack("Low", find_stack("Low").entries)
    assert find_stack("Low").adapters == [(adapter_path, 1.0)]


def test_line_with_a_missing_take_file_is_waiting(project):
    project.get_line(2).take.file.unlink()
    assert list_states(project) == ["done", "waiting", "done"]
    record_takes(project)
    assert list_states(project) == ["done"] * 3


def test_removed_line_stays_removed_after_the_script_changes(tmp_path):
    text = "Anna: Yes.\nBob: No.\nAnna: Yes.\n"
    open_script(tmp_path / "scene.txt", text).remove_line(1)
    for last_line in ("Maybe.", "Never."):
        project = open_script(tmp_path / "scene.txt", f"{text}Bob: {last_line}\n")
        assert [line.text for line in project.lines] == ["No.", "Yes.", last_line]


def test_language_is_detected_and_can_be_overridden(project):
    german_project = Project.of_text("Der Hund läuft über die Straße, und die Kinder spielen im Garten.\n\n42.")
    assert (german_project.settings.script_language, german_project.settings.language) == ("de", None)
    project.configure(language="de")
    assert list_states(project) == ["changed"] * 3
    project.configure(language=None)
    assert list_states(project) == ["done"] * 3


@pytest.mark.parametrize("changes", [{"seed": None}, {"language": "German"}])
def test_configure_refuses_invalid_values(project, changes):
    with pytest.raises(Refused, match=next(iter(changes))):
        project.configure(**changes)


def test_pronunciations_match_a_regular_expression_reference():
    rng = random.Random(0)
    for _ in range(300):
        words = ["".join(rng.choices("abAB+ ", k=rng.randint(1, 4))).strip() or "a" for _ in range(6)]
        pronunciations = {word: f"<{index}>" for index, word in enumerate(words)}
        text = "".join(rng.choices("abAB+  ", k=40))
        ordered_words = sorted(pronunciations, key=len, reverse=True)
        groups = [f"((?{'-' if word.isupper() else ''}i:{re.escape(word)}))" for word in ordered_words]
        replacements = [pronunciations[word] for word in ordered_words]
        pattern = rf"(?<!\w)(?:{'|'.join(groups)})(?!\w)"
        expected = re.sub(pattern, lambda match, replacements=replacements: replacements[match.lastindex - 1], text)
        assert ProjectSettings("", pronunciations=pronunciations).apply_pronunciations(text) == expected
