"""The tasks that take source audio: voice conversion, singing and speech editing."""

import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from support.sound import SPEECH_TRANSCRIPT, find_speech_ranges, measure_pitch_semitones
from timbrel import Engine, Refused, Stopped
from timbrel.audio.reader import read_audio
from timbrel.library.voices import BuiltInVoice
from timbrel.take import Take
from timbrel.tasks.dispatch import NO_SINGING_WARNING
from timbrel.tasks.guided_synthesis import GuidedSynthesisTask
from timbrel.tasks.transcription import Clause

SAMPLE_RATE = 24_000
JOHN = BuiltInVoice("john")
GOLDEN_SOURCE_PATH = Path(__file__).parents[1] / "golden/data/audio/source.wav"
PROSODY_CODES_PER_SECOND = 6.25
CONTENT_CODES_PER_SECOND = 12.5


def find_speech_bounds(samples, sample_rate):
    """Return the times in seconds at which speech first starts and last ends."""
    ranges = find_speech_ranges(samples, sample_rate)
    return ranges[0, 0], ranges[-1, 1]


@pytest.fixture
def melody_path(tmp_path):
    """A 5.5 s melody of sine tones: two phrases of 2 s with a rest between them."""
    frequencies_hz = np.repeat([196, 220, 247, 220, 0, 0, 0, 220, 196, 175, 196], SAMPLE_RATE // 2)
    phase = np.cumsum(frequencies_hz) * np.pi / (SAMPLE_RATE // 2)
    path = tmp_path / "melody.wav"
    soundfile.write(path, 0.2 * np.sin(phase) * (frequencies_hz > 0), SAMPLE_RATE)
    return path


@pytest.mark.network
def test_conversion_changes_voice_and_preserves_words_and_timing(engine, asr_evaluator, speech_path):
    source_samples, source_rate = soundfile.read(speech_path, dtype="float32")
    take = engine.convert(speech_path, "linda", seed=1)
    assert take.seconds == pytest.approx(len(source_samples) / source_rate, abs=1e-3)
    expected_bounds = find_speech_bounds(source_samples, source_rate)
    assert find_speech_bounds(take.samples, take.rate) == pytest.approx(expected_bounds, abs=0.15)
    assert measure_pitch_semitones(take.samples, take.rate) - measure_pitch_semitones(source_samples, source_rate) > 4
    assert asr_evaluator.compute_wer([SPEECH_TRANSCRIPT], [asr_evaluator.transcribe(take)]) <= 0.3


@pytest.mark.network
def test_long_conversion_streams_chunks_aligned_to_source(engine, tmp_path):
    clip_samples = read_audio(JOHN.audio_path, SAMPLE_RATE, 30)
    silence = np.zeros(50 * SAMPLE_RATE, np.float32)
    source_samples = np.concatenate([np.tile(clip_samples, 4), silence, clip_samples])
    source_path = tmp_path / "long.flac"
    soundfile.write(source_path, source_samples, SAMPLE_RATE)

    chunks = list(engine.stream(route="convert", source=source_path, voice="john", speed=2, steps=1, seed=1))
    take = Take.concatenate(chunks)
    assert len(take.samples) == len(source_samples) // 2
    assert [chunk.last for chunk in chunks].index(True) == len(chunks) - 1
    assert max(chunk.seconds for chunk in chunks) < 25
    expected_ranges = find_speech_ranges(source_samples, SAMPLE_RATE) / 2
    assert find_speech_ranges(take.samples, SAMPLE_RATE) == pytest.approx(expected_ranges, abs=0.15)


@pytest.mark.network
def test_conversion_bisects_segment_on_out_of_memory(engine, speech_path, monkeypatch):
    runner = engine._context.runner
    decode_audio = runner.decode_audio

    def decode_with_memory_limit(inputs, *args):
        if len(inputs[0].codes) > 80:
            raise torch.OutOfMemoryError
        return decode_audio(inputs, *args)

    monkeypatch.setattr(runner, "decode_audio", decode_with_memory_limit)
    take = engine.convert(speech_path, steps=1, seed=1)
    source_samples, source_rate = soundfile.read(speech_path, dtype="float32")
    expected_bounds = find_speech_bounds(source_samples, source_rate)
    assert find_speech_bounds(take.samples, take.rate) == pytest.approx(expected_bounds, abs=0.2)


@pytest.mark.network
def test_style_conversion_preserves_words_and_timing(engine, asr_evaluator, speech_path):
    take = engine.convert(speech_path, "linda", with_style=True, seed=1)
    assert take.seconds == pytest.approx(soundfile.info(speech_path).duration, abs=1e-3)
    assert take.warnings == ()
    start_seconds, _ = find_speech_bounds(take.samples, take.rate)
    assert start_seconds == pytest.approx(1.05, abs=0.2)
    assert asr_evaluator.compute_wer([SPEECH_TRANSCRIPT], [asr_evaluator.transcribe(take)]) <= 0.3


@pytest.mark.network
def test_starter_speaks_lyrics_in_time_with_melody_and_warns(engine, asr_evaluator, melody_path):
    take = engine.sing("[Verse]\nThe river runs down to the sea\nAnd we are going home again", melody_path, seed=1)
    assert take.seconds == 5.5
    assert take.warnings[0] == NO_SINGING_WARNING
    melody_samples, melody_rate = soundfile.read(melody_path, dtype="float32")
    expected_ranges = find_speech_ranges(melody_samples, melody_rate)
    assert find_speech_ranges(take.samples, take.rate) == pytest.approx(expected_ranges, abs=0.35)
    assert "river" in asr_evaluator.transcribe(take).lower()


@pytest.mark.network
def test_lyrics_too_long_for_melody_are_rejected(engine, melody_path):
    with pytest.raises(Refused, match="too many for 4 s of melody"):
        engine.sing("la la la la " * 50, melody_path)


@pytest.mark.parametrize("task_name", ["sing", "style"])
def test_melody_guided_task_builds_upstream_prompt(tiny_model_directory, monkeypatch, task_name):
    """tests/golden compares these prompts with the upstream code's. This test checks that the tasks use them."""
    engine = Engine(tiny_model_directory, "cpu")
    runner = engine._context.runner
    generate_tokens = runner.generate_tokens
    token_requests = []

    def record_requests(requests, *args):
        token_requests.extend(requests)
        return generate_tokens(requests, *args)

    def transcribe_clauses(task):
        return [Clause(task._source.find_speech_ranges(9)[0], "La la.")]

    monkeypatch.setattr(runner, "generate_tokens", record_requests)
    monkeypatch.setattr(GuidedSynthesisTask, "_transcribe_clauses", transcribe_clauses)
    if task_name == "sing":
        take = engine.sing("La la.", GOLDEN_SOURCE_PATH, "john", steps=1, seed=1)
    else:
        take = engine.convert(GOLDEN_SOURCE_PATH, style="john", singing=True, steps=1, seed=1)

    vocabulary = engine.model.vocabulary
    prompt_ids = list(token_requests[0].prompt_ids)
    prosody_start = prompt_ids.index(vocabulary.special_token_ids["prosody_start"])
    prosody_end = prompt_ids.index(vocabulary.special_token_ids["prosody_end"])
    prosody_ids = prompt_ids[prosody_start + 1 : prosody_end]
    content_ids = prompt_ids[prosody_end + 2 :]
    reference_seconds = soundfile.info(JOHN.audio_path).duration
    assert prompt_ids[:prosody_start] == vocabulary.prompt(f"{JOHN.transcript} La la.", (), ())[:prosody_start]
    assert len(prosody_ids) == pytest.approx(PROSODY_CODES_PER_SECOND * (reference_seconds + take.seconds), abs=2.5)
    assert len(content_ids) == pytest.approx(CONTENT_CODES_PER_SECOND * reference_seconds, abs=1)
    assert NO_SINGING_WARNING not in take.warnings


@pytest.mark.network
def test_edit_replaces_one_clause_and_keeps_other_samples_identical(engine, asr_evaluator, speech_path, tmp_path):
    new_text = SPEECH_TRANSCRIPT.replace("blue", "yellow")
    take = engine.edit(speech_path, new_text, seed=1)
    (change,) = take.changes
    assert "yellow" in change.new
    assert asr_evaluator.compute_wer([new_text], [asr_evaluator.transcribe(take)]) <= 0.15

    output_path = tmp_path / "edited.wav"
    take.save(output_path)
    source_samples, _ = soundfile.read(speech_path, dtype="int32")
    edited_samples, sample_rate = soundfile.read(output_path, dtype="int32")
    assert sample_rate == 44_100
    assert soundfile.info(output_path).subtype == "PCM_24"

    prefix_length = round(change.start * sample_rate)
    suffix_length = len(edited_samples) - round(change.end * sample_rate)
    assert prefix_length > 2 * sample_rate
    assert suffix_length > 0.8 * sample_rate
    assert np.array_equal(edited_samples[:prefix_length], source_samples[:prefix_length])
    assert np.array_equal(edited_samples[-suffix_length:], source_samples[-suffix_length:])
    left_level, right_level = edited_samples[prefix_length:-suffix_length].std(axis=0)
    assert right_level / left_level == pytest.approx(0.5, abs=0.02)  # the source's stereo balance


@pytest.mark.network
def test_edit_can_delete_clause(engine, speech_path):
    first_sentence, second_sentence = SPEECH_TRANSCRIPT.split("\n\n")
    take = engine.edit(speech_path, second_sentence, source_text=SPEECH_TRANSCRIPT, seed=1)
    assert " ".join(change.old + change.new for change in take.changes) == first_sentence
    assert take.seconds < soundfile.info(speech_path).duration - 1.5


@pytest.mark.network
def test_edit_that_changes_no_word_is_rejected(engine, speech_path):
    with pytest.raises(Refused, match="No word of the new text differs"):
        engine.edit(speech_path, SPEECH_TRANSCRIPT.upper().replace(".", ""), source_text=SPEECH_TRANSCRIPT)


@pytest.mark.network
@pytest.mark.parametrize(
    "options", [{"route": "convert"}, {"route": "edit", "text": "No."}, {"route": "sing", "text": "La"}]
)
def test_task_stops_reporting_progress_once_cancelled(engine, speech_path, options):
    cancel_event = threading.Event()
    activities = []

    def cancel_on_second_report(progress):
        activities.append(progress.activity)
        if len(activities) == 2:
            cancel_event.set()

    with pytest.raises(Stopped):
        list(engine.stream(source=speech_path, stop=cancel_event, on_progress=cancel_on_second_report, **options))
    assert activities[0] == "Reading the recording"
    assert len(activities) == 2


@pytest.mark.parametrize(
    ("samples", "message"), [(np.zeros(2 * SAMPLE_RATE), "silent"), (np.ones(100), "too short"), ([], "too short")]
)
def test_silent_or_short_source_is_rejected(engine, tmp_path, samples, message):
    source_path = tmp_path / "source.wav"
    soundfile.write(source_path, samples, SAMPLE_RATE)
    with pytest.raises(Refused, match=message):
        engine.convert(source_path)


@pytest.mark.cuda
def test_tasks_are_reproducible_on_cuda(tiny_model_directory, speech_path):
    engine = Engine(tiny_model_directory, "cuda")
    tts_take = engine.say("The ferry leaves at dawn. Pack your bag tonight.", "john", speed=1.2, pitch=2, keep=True)
    converted_take = engine.convert(speech_path, "linda", keep=True)
    singing_take = engine.sing("La la la\nLa la", speech_path, "john", keep=True)
    for take in (converted_take, singing_take):
        assert take.seconds == pytest.approx(soundfile.info(speech_path).duration, abs=1e-3)
    for take in (tts_take, converted_take, singing_take):
        assert np.array_equal(engine.again(take.number).samples, take.samples)
