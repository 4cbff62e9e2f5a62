"""Synthesizing, editing and exporting a project."""

import shutil
import threading

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from support.sound import find_speech_ranges
from timbrel import Project, Refused, Stopped
from timbrel.audio.loudness import LIMITER_CEILING, apply_limiter
from timbrel.library.voices import remove_voice
from timbrel.projects.project import list_projects
from timbrel.projects.schema import ProjectSettings
from timbrel.projects.subtitles import read_cues

SCENE = """[cast Cole: voice john, stack deeper]
# One
Linda: Did you shut the gate?
John: I thought you did. [pause 1.5]
# Two
Cole: The goats are on the road.
"""
SUBTITLES = """1
00:00:01,000 --> 00:00:04,000
Hello.

2
00:00:05,000 --> 00:00:06,600
This line is rather too long for its time.

3
00:00:06,700 --> 00:00:09,000
Goodbye.
"""


def open_draft_project(path, text):
    path.write_text(text, encoding="utf-8")
    project = Project.open(path)
    project.configure(quality="draft")
    return project


def list_states(project):
    return [str(line.state) for line in project.lines]


def count_takes(project):
    return [len(line.takes) for line in project.lines]


@pytest.fixture
def open_project(tmp_path):
    """A function that writes a script file, and opens or updates its project."""
    return lambda text=SCENE, file_name="scene.txt": open_draft_project(tmp_path / file_name, text)


@pytest.fixture(scope="module")
def scene_directory(shared_engine, tmp_path_factory):
    """The directory of a project of SCENE with one take per line. Tests use a copy, through `scene`."""
    directory = tmp_path_factory.mktemp("scene")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TIMBREL_HOME", str(directory))
        project = open_draft_project(directory / "scene.txt", SCENE)
        shared_engine.narrate(project)
    return project.directory


@pytest.fixture
def scene(scene_directory, tmp_path):
    return Project.open(shutil.copytree(scene_directory, tmp_path / "project"))


def test_lines_use_their_speakers_voice_and_stack_instead_of_the_active_stack(engine, open_project):
    dialogue = "".join(f"{speaker}: We are all going home now.\n" for speaker in ("Linda", "John", "Cole"))
    project = open_project(f"[cast Cole: voice john, stack deeper]\n{dialogue}")
    engine.set_adapters([("brighter", 2)])
    engine.narrate(project)
    assert [adapter.name for adapter, _ in engine.stack.entries] == ["Brighter"]

    expected_settings = [("linda", []), ("john", []), ("john", ["deeper"])]
    for line, (voice, stack) in zip(project.lines, expected_settings, strict=True):
        engine.set_adapters(stack)
        expected_take = engine.say(line.text, voice, seed=line.take.seed, quality="draft")
        samples, _ = soundfile.read(line.take.file)
        assert np.allclose(samples, expected_take.samples, atol=1e-3)


def test_redo_adds_a_take_with_a_new_seed_to_one_line(engine, scene):
    first_take = scene.get_line(2).take
    engine.narrate(scene, redo=[2])
    assert count_takes(scene) == [1, 2, 1, 1, 1]
    assert scene.get_line(2).take.seed != first_take.seed


def test_only_lines_whose_inputs_changed_are_regenerated(engine, scene):
    scene.pronounce("goats", "sheep")
    scene.cast("john", speed=1.3)
    assert list_states(scene) == ["done", "done", "changed", "done", "changed"]
    scene.cast("John", speed=1)
    engine.narrate(scene)
    assert count_takes(scene) == [1, 1, 1, 1, 2]


def test_discard_keeps_only_the_selected_take_of_each_line(engine, scene):
    first_take = scene.get_line(2).take
    engine.narrate(scene, redo=[2])
    scene.choose_take(2, 1)
    scene.pronounce("goats", "sheep")
    engine.narrate(scene)

    assert scene.discard_unused_takes() == 2
    assert scene.get_line(2).take == first_take
    assert count_takes(scene) == [1] * 5
    assert len(list(scene.takes_directory.iterdir())) == 5


def test_take_is_outdated_by_replacing_its_voice_but_not_by_deleting_it(engine, open_project):
    engine.save_voice("Anna", "linda")
    project = open_project("Anna: Hello.\nJohn: Hi.")
    engine.narrate(project)
    engine.save_voice("Anna", "john", replace=True)
    assert list_states(project) == ["changed", "done"]
    assert project.discard_unused_takes() == 0
    remove_voice("Anna")
    assert list_states(project) == ["done", "done"]


def test_reimporting_a_changed_file_keeps_takes_and_edits(engine, open_project):
    project = open_project()
    project.change_line(2, text="Did you lock the gate?", pause=3)
    project.add_line(2, "Tell me.")
    project.cast("Cole", stack="")
    engine.narrate(project)

    changed_scene = SCENE.replace("# One\n", "# One\nJohn: Wait.\n")
    changed_scene = changed_scene.replace("John: I thought you did. [pause 1.5]\n", "")
    project = open_project(changed_scene)
    expected_texts = ["One", "Wait.", "Did you lock the gate?", "Tell me.", "Two", "The goats are on the road."]
    assert [line.text for line in project.lines] == expected_texts
    assert count_takes(project) == [1, 0, 1, 1, 1, 1]

    project = open_project(SCENE)
    assert list_states(project) == ["done"] * 6
    assert project.get_line(2).pause == 3
    assert len(list_projects()) == 1


def test_removing_a_heading_passes_its_chapter_to_the_next_line(open_project):
    project = open_project()
    project.remove_line(4)
    assert [line.chapter for line in project.lines] == ["One", None, None, "Two"]


def test_cancelled_synthesis_resumes_without_repeating_lines(engine, open_project):
    project = open_project()
    cancel_event = threading.Event()

    def cancel_after_first_line(progress):
        if progress.fraction:
            cancel_event.set()

    with pytest.raises(Stopped):
        engine.narrate(project, stop=cancel_event, on_progress=cancel_after_first_line)
    assert list_states(project) == ["done"] + ["waiting"] * 4
    engine.narrate(open_project())
    assert count_takes(project) == [1] * 5


def test_unsupported_line_fails_alone_until_it_is_corrected(engine, open_project, tmp_path):
    project = open_project("Good night.\n\nΚαλημέρα.")
    engine.narrate(project)
    assert list_states(project) == ["done", "failed"]
    assert "cannot speak these characters" in project.get_line(2).status_message
    _, subtitle_path = project.export(tmp_path / "output.wav", subtitles=True)
    assert [cue.text for cue in read_cues(subtitle_path)] == ["Good night."]

    project.pronounce("Καλημέρα", "kalimera")
    engine.narrate(project)
    assert list_states(project) == ["done", "done"]


@pytest.mark.network
def test_verification_flags_a_take_with_other_words(engine, open_project):
    project = open_project("We meet at the station at 6:15.\n\nPlease bring the blue folder.")
    engine.narrate(project)
    engine.say("Please bring the red wagon.", seed=1).save(project.get_line(2).take.file)
    engine.narrate(project, proof=True)
    assert list_states(project) == ["done", "differs"]
    assert "red" in project.get_line(2).status_message


@pytest.mark.parametrize("loudness_lufs", [-23, -14])
def test_export_reaches_the_target_loudness_without_clipping(scene, tmp_path, loudness_lufs):
    import pyloudnorm

    (audio_path,) = scene.export(tmp_path / "scene.flac", loudness=loudness_lufs)
    samples, sample_rate = soundfile.read(audio_path)
    assert pyloudnorm.Meter(sample_rate).integrated_loudness(samples) == pytest.approx(loudness_lufs, abs=0.5)
    assert np.abs(samples).max() <= LIMITER_CEILING + 1e-4


def test_exported_subtitles_match_the_lines_and_pauses(scene, tmp_path):
    audio_path, subtitle_path = scene.export(tmp_path / "scene.flac", subtitles=True)
    cues = read_cues(subtitle_path)
    assert [cue.text for cue in cues] == [line.text for line in scene.lines]
    assert cues[3].start - cues[2].end == pytest.approx(1.5, abs=2e-3)
    assert cues[-1].end == pytest.approx(soundfile.info(audio_path).duration, abs=2e-3)


def test_exported_lines_start_without_clicks(scene, tmp_path):
    audio_path, subtitle_path = scene.export(tmp_path / "scene.flac", loudness=-14, subtitles=True)
    samples, sample_rate = soundfile.read(audio_path)
    for cue in read_cues(subtitle_path):
        window_start = max(0, round(cue.start * sample_rate) - 20)
        assert np.abs(samples[window_start : window_start + 22]).max() < 0.01


@pytest.mark.parametrize("file_format", ["wav", "flac", "mp3", "ogg"])
def test_export_by_chapter_names_and_tags_each_file(scene, tmp_path, file_format):
    paths = scene.export(tmp_path / "chapters", split="chapter", kind=file_format)
    assert [path.name for path in paths] == [f"01-One.{file_format}", f"02-Two.{file_format}"]
    with soundfile.SoundFile(paths[1]) as file:
        assert file.comment == "Synthetic speech"
        assert file.title == "Two"


def test_export_by_line_adds_no_pauses(scene, tmp_path):
    paths = scene.export(tmp_path / "lines", split="line")
    expected_durations = [line.take.duration_seconds for line in scene.lines]
    assert [soundfile.info(path).duration for path in paths] == pytest.approx(expected_durations)


def test_subtitles_are_synthesized_at_their_times(engine, open_project, tmp_path):
    project = open_project(SUBTITLES, "film.srt")
    engine.narrate(project)
    (audio_path,) = project.export(tmp_path / "film.wav")
    samples, sample_rate = soundfile.read(audio_path, dtype="float32")
    assert list_states(project) == ["done"] * 3
    assert find_speech_ranges(samples, sample_rate)[:, 0] == pytest.approx([1, 5], abs=0.15)
    assert len(samples) / sample_rate == 9
    assert project.get_line(2).take.duration_seconds == pytest.approx(1.65, abs=0.01)


def test_export_does_not_overwrite_the_source_subtitles(engine, open_project, tmp_path):
    first_cue, _, _ = SUBTITLES.partition("\n\n")
    project = open_project(first_cue, "film.srt")
    engine.narrate(project)
    _, subtitle_path = project.export(tmp_path / "film.wav", subtitles=True)
    assert subtitle_path.name == "film.spoken.srt"
    assert (tmp_path / "film.srt").read_text() == first_cue


def test_subtitle_that_cannot_fit_its_time_is_flagged(engine, open_project):
    project = open_project(SUBTITLES, "film.srt")
    project.change_line(2, text="This line is far too long for its time, however fast anyone may try to say it.")
    engine.narrate(project, redo=[2])
    line = project.get_line(2)
    assert line.state == "flawed"
    assert "Shorten it" in line.status_message


def test_script_with_an_unknown_voice_creates_no_project(open_project):
    with pytest.raises(Refused, match="no voice “nobody”"):
        open_project("[cast Anna: nobody]\nAnna: Hello.")
    assert list_projects() == []


def test_pronunciations_replace_whole_words_literally():
    pronunciations = {"Siobhan": "shiv awn", "US": "you ess", "C++": r"see \1", "New York": "noo york", "new": "nyoo"}
    settings = ProjectSettings("", pronunciations=pronunciations)
    text = settings.apply_pronunciations("SIOBHAN's US told us of C++ in New York, renewed.")
    assert text == r"shiv awn's you ess told us of see \1 in noo york, renewed."


@given(st.integers(0, 2**32), st.integers(1, 3000), st.floats(0.1, 20))
def test_limiter_bounds_every_peak_with_a_smooth_gain(seed, sample_count, amplitude):
    noise = np.random.default_rng(seed).laplace(0, 0.1, sample_count)
    samples = (amplitude * noise).astype(np.float32) + np.float32(1e-6)
    gains = apply_limiter(samples, 24_000) / samples
    assert np.abs(gains * samples).max() <= LIMITER_CEILING * 1.001
    assert np.abs(np.diff(gains)).max(initial=0) < 0.004
