"""Text to speech: output, options, streaming, batching, cancellation and retries."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support.sound import measure_pitch_semitones
from timbrel import Engine, Refused, Stopped, TimbrelError
from timbrel.audio.loudness import OUTPUT_RMS, compute_rms
from timbrel.audio.stft import compute_mel
from timbrel.audio.vad import compute_frame_levels
from timbrel.library.voices import BuiltInVoice
from timbrel.loader.device import BatchLimits
from timbrel.models.vevo2.config import GenerationConfig
from timbrel.models.vevo2.solver_config import SolverConfig, select_solver_config
from timbrel.take import Take
from timbrel.tasks import token_generation
from timbrel.tasks.segments import split_first_segment
from timbrel.text.segmentation import TextSegment
from timbrel.types.request import QUALITIES, BatchRequest, Request
from timbrel.utils.progress import NULL_MONITOR

GOLDEN_SOURCE_PATH = Path(__file__).parents[1] / "golden/data/audio/source.wav"
TWO_SENTENCES = "The ferry leaves at dawn. Pack your bag tonight."
LONG_SENTENCE = "The children built a fort out of blankets and chairs, and then they slept in it."
VEVO2_SAMPLES_PER_CODE = 1920


def run_unbatched(engine, batch_request):
    return Take.concatenate(list(engine.run_request(batch_request.request, NULL_MONITOR, batch_request.adapters)))


def limit_decoder_memory(engine, monkeypatch, max_code_count):
    """Make audio decoding run out of memory for a batch of more than `max_code_count` codes."""
    runner = engine._context.runner
    decode_audio = runner.decode_audio

    def decode_with_memory_limit(inputs, *args):
        if sum(len(acoustic_input.codes) for acoustic_input in inputs) > max_code_count:
            raise torch.OutOfMemoryError
        return decode_audio(inputs, *args)

    monkeypatch.setattr(runner, "decode_audio", decode_with_memory_limit)
    monkeypatch.setattr(engine.scheduler, "limits", BatchLimits(8, 10_000))


@pytest.mark.network
@pytest.mark.parametrize("voice", ["linda", "john", "cori"])
def test_speech_is_intelligible(engine, asr_evaluator, voice):
    text = "Please read 2 chapters before Thursday. We meet at the station."
    hypothesis = asr_evaluator.transcribe(engine.say(text, voice, seed=1))
    assert asr_evaluator.compute_wer([text], [hypothesis]) <= 0.1


@pytest.mark.parametrize("voice", ["linda", "john"])
@pytest.mark.parametrize("text", ["Oh.", "Q", "8"])
def test_single_word_is_short_and_audible(engine, text, voice):
    take = engine.say(text, voice, seed=1)
    assert 0.2 < take.seconds < 1.3
    assert compute_rms(take.samples) > 0.01
    assert take.warnings == ()


def test_model_with_vevo2_config_and_bundled_whisper_synthesizes(tiny_model_directory):
    engine = Engine(tiny_model_directory, "cpu")
    for voice in ("john", GOLDEN_SOURCE_PATH):
        take = engine.say("你好，世界。", voice, seed=1, steps=2)
        assert len(take.samples) % VEVO2_SAMPLES_PER_CODE == 0
        assert compute_rms(take.samples) > 0.001


def test_streamed_chunks_concatenate_to_take(engine):
    text = f"{LONG_SENTENCE} Good night."
    take = engine.say(text, seed=7)
    assert take.rate == 24_000
    assert take.samples.dtype == np.float32
    assert take.warnings == ()
    assert compute_rms(take.samples) == pytest.approx(OUTPUT_RMS, rel=0.2)

    chunks = list(engine.stream(text, seed=7))
    assert len(chunks) == 3
    assert np.array_equal(Take.concatenate(chunks).samples, take.samples)
    for chunk in chunks:
        assert chunk.samples[0] == chunk.samples[-1] == 0


@pytest.mark.parametrize(
    "expected_texts",
    [
        ["The ferry leaves at dawn, so pack your bag tonight."],
        ["When the last of the lamps had gone out,", "we walked down to the harbour and waited."],
        ["We walked down to the harbour in the dark,", "and the ferry was already there at the quay."],
        ["Well, the long grey road wound over the top of the hill towards the distant northern sea."],
    ],
)
def test_long_first_segment_is_split_only_at_clause_boundary(expected_texts):
    text = " ".join(expected_texts).replace(", and", " and")  # a split before a conjunction adds the comma
    segments = split_first_segment(TextSegment(text, 0.2))
    assert [segment.text for segment in segments] == expected_texts
    assert segments[-1].pause_seconds == 0.2


def test_reported_seed_reproduces_take_without_global_rng(engine):
    rng_state = torch.get_rng_state()
    take = engine.say("Hello.")
    assert np.array_equal(engine.say("Hello.", seed=take.seed).samples, take.samples)
    assert not np.array_equal(engine.say("Hello.", seed=take.seed + 1).samples, take.samples)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_speed_duration_and_pitch_are_independent(engine):
    baseline = engine.say(TWO_SENTENCES, "john", seed=1)
    baseline_semitones = measure_pitch_semitones(baseline.samples, baseline.rate)

    def measure_pitch_shift(take):
        return measure_pitch_semitones(take.samples, take.rate) - baseline_semitones

    fast_take = engine.say(TWO_SENTENCES, "john", seed=1, speed=1.5)
    assert fast_take.seconds == pytest.approx(baseline.seconds / 1.5, abs=1e-3)
    assert measure_pitch_shift(fast_take) == pytest.approx(0, abs=0.8)

    stretched_take = engine.say(TWO_SENTENCES, "john", seed=1, duration=6)
    assert stretched_take.seconds == 6
    assert measure_pitch_shift(stretched_take) == pytest.approx(0, abs=0.8)

    shifted_take = engine.say(TWO_SENTENCES, "john", seed=1, pitch=3)
    assert len(shifted_take.samples) == len(baseline.samples)
    assert measure_pitch_shift(shifted_take) == pytest.approx(3, abs=0.8)


def test_unreachable_duration_is_rejected_with_valid_range(engine):
    with pytest.raises(Refused, match=r"can last from \d\.\d to \d+\.\d seconds, not 100"):
        engine.say(TWO_SENTENCES, duration=100)


def test_style_sets_codes_and_voice_sets_decoder_reference(engine, monkeypatch):
    runner = engine._context.runner
    decode_audio = runner.decode_audio
    decoder_inputs = []

    def record_inputs(inputs, *args):
        decoder_inputs.extend(inputs)
        return decode_audio(inputs, *args)

    monkeypatch.setattr(runner, "decode_audio", record_inputs)
    engine.say("Good night.", "john", seed=1, steps=1)
    engine.say("Good night.", "linda", style="john", seed=1, steps=1)
    john_input, linda_input = decoder_inputs
    assert john_input.codes == linda_input.codes
    assert john_input.reference.transcript == BuiltInVoice("john").transcript
    assert linda_input.reference.transcript == BuiltInVoice("linda").transcript


def test_higher_quality_is_closer_to_upstream_solver(engine):
    def synthesize_mel(**options):
        take = engine.say("The ferry leaves at dawn.", seed=1, **options)
        return compute_mel(torch.from_numpy(take.samples), engine.model.config.mel)

    def compute_error(mel):
        return float((mel - upstream_mel).abs().mean())

    upstream_mel = synthesize_mel(steps=32)
    mels_by_quality = {quality: synthesize_mel(quality=quality) for quality in QUALITIES}
    draft_error, standard_error, best_error = map(compute_error, mels_by_quality.values())
    assert 0.3 > draft_error > standard_error > best_error == 0
    assert standard_error < compute_error(synthesize_mel(steps=5))
    assert torch.equal(synthesize_mel(), mels_by_quality["standard"])


def test_vevo2_defaults_to_upstream_solver():
    expected = SolverConfig(32, cfg_scale=1, second_order=False, timestep_offset=0.5)
    assert select_solver_config(None, None, GenerationConfig()) == expected


def test_batched_requests_keep_their_own_voices_stacks_and_errors(engine, flow_adapter):
    cancel_event = threading.Event()
    cancel_event.set()
    requests = [
        BatchRequest(Request(TWO_SENTENCES, "john", seed=1)),
        BatchRequest(Request("Καλημέρα")),
        BatchRequest(Request("Good night.", "linda", seed=2), [(flow_adapter, 1)]),
        BatchRequest(Request("Good night.", "linda", seed=2)),
        BatchRequest(Request(TWO_SENTENCES), cancel_event=cancel_event),
    ]
    outputs = [[] for _ in requests]
    for index, output in engine.generate_batch(requests, NULL_MONITOR):
        outputs[index].append(output)

    assert type(outputs[1][0]) is Refused
    assert type(outputs[4][0]) is Stopped
    for index in (0, 2, 3):
        chunks = outputs[index]
        expected_take = run_unbatched(engine, requests[index])
        assert [chunk.last for chunk in chunks].index(True) == len(chunks) - 1
        assert np.allclose(Take.concatenate(chunks).samples, expected_take.samples, atol=1e-4)


@pytest.mark.cuda
def test_batch_of_several_voices_matches_unbatched_on_cuda():
    engine = Engine("starter", "cuda", "float32")
    voices = ["john", "linda"] * 3
    requests = [BatchRequest(Request("Good night.", voice, seed=seed)) for seed, voice in enumerate(voices)]
    takes_by_index = dict(engine.generate_batch(requests, NULL_MONITOR))
    for index, request in enumerate(requests):
        expected_levels = compute_frame_levels(run_unbatched(engine, request).samples, hop_size=240)
        levels = compute_frame_levels(takes_by_index[index].samples, hop_size=240)
        assert np.corrcoef(expected_levels, levels)[0, 1] > 0.98


@pytest.mark.parametrize("stage", ["ar", "flow"])
def test_cancellation_takes_effect_within_one_forward_pass(engine, stage):
    network = engine.model.ar if stage == "ar" else engine.model.flow.diff_estimator
    cancel_event = threading.Event()
    forward_count = 0

    def cancel_on_third_forward(*_):
        nonlocal forward_count
        forward_count += 1
        if forward_count == 3:
            cancel_event.set()

    with network.blocks[0].register_forward_hook(cancel_on_third_forward), pytest.raises(Stopped):
        engine.say(LONG_SENTENCE, stop=cancel_event)
    assert forward_count == 3
    assert engine.say("Hello.", seed=1).seconds > 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": " \n"}, "nothing to say"),
        ({"text": "a" * 5_000_001}, "the limit is 5,000,000"),
        ({"voice": "nobody"}, "no voice “nobody”.*cori, john, linda"),
        ({"voice": __file__}, "not a sound file"),
        ({"seed": -1}, "seed must be"),
        ({"steps": 0}, "steps must be"),
        ({"quality": "superb"}, "one of draft, standard, best"),
    ],
)
def test_invalid_request_is_rejected_without_affecting_later_takes(engine, arguments, message):
    expected_samples = engine.say("Hello.", seed=1, steps=1).samples
    with pytest.raises(Refused, match=message):
        engine.say(**{"text": "Hello.", **arguments})
    assert np.array_equal(engine.say("Hello.", seed=1, steps=1).samples, expected_samples)


@pytest.mark.parametrize(
    ("silent_attempt_count", "expected_warnings"), [(2, ()), (3, ("“Good night.” came out silent. Try another seed.",))]
)
def test_silent_segment_is_retried_twice_before_warning(engine, monkeypatch, silent_attempt_count, expected_warnings):
    runner = engine._context.runner
    decode_audio = runner.decode_audio
    gains = iter([0] * silent_attempt_count + [1])
    monkeypatch.setattr(runner, "decode_audio", lambda *args: [decode_audio(*args)[0] * next(gains)])
    take = engine.say("Good night.", seed=1, steps=1)
    assert take.warnings == expected_warnings
    assert take.samples.any() == (not expected_warnings)


def test_segment_that_reaches_length_limit_gives_warning(engine, monkeypatch):
    monkeypatch.setattr(token_generation, "MAX_SECONDS_PER_CHAR", 0)
    text = "The ferry leaves at dawn tonight."
    take = engine.say(text, seed=1, steps=1)
    assert take.warnings == (f"“{text}” reached the length limit and was truncated. Try another seed.",)


@pytest.mark.parametrize(
    "corrupted_text",
    ["We all sat until we all slept.", "We all sat by the old fire, by the old fire, until we all slept."],
    ids=["skip", "repeat"],
)
@pytest.mark.parametrize(("corrupted_attempt_count", "expects_warning"), [(2, False), (3, True)])
def test_misaligned_segment_is_retried_twice_before_warning(
    engine, monkeypatch, corrupted_text, corrupted_attempt_count, expects_warning
):
    text = "We all sat by the old fire until we all slept."
    build_code_request = token_generation.TokenGenerator._build_code_request

    def build_corrupted_request(generator, segment, attempt_index):
        if attempt_index < corrupted_attempt_count:
            segment = replace(segment, text_segment=replace(segment.text_segment, text=corrupted_text))
        return build_code_request(generator, segment, attempt_index)

    monkeypatch.setattr(token_generation.TokenGenerator, "_build_code_request", build_corrupted_request)
    monkeypatch.setattr(token_generation, "MAX_SECONDS_PER_CHAR", 0.2)
    warning = f"“{text}” seems to skip or repeat words. Try another seed."
    assert engine.say(text, seed=1, steps=1).warnings == ((warning,) if expects_warning else ())


def test_attempt_with_lowest_alignment_error_is_kept(engine, monkeypatch):
    first_attempt = engine.say("Hello there.", seed=1, steps=1)
    alignment_errors = iter([6, 9, 7])
    monkeypatch.setattr("timbrel.models.vevo2.runner.compute_alignment_error", lambda *_: next(alignment_errors))
    take = engine.say("Hello there.", seed=1, steps=1)
    assert list(alignment_errors) == []
    assert len(take.warnings) == 1
    assert np.array_equal(take.samples, first_attempt.samples)


@pytest.mark.parametrize("text", ["Who could have thought it?", "Though the knight's daughters laughed.", "I"])
def test_silent_letters_are_not_alignment_errors(engine, text):
    assert engine.say(text, seed=1, steps=1).warnings == ()


def test_out_of_memory_is_retried_with_smaller_segments(engine, monkeypatch):
    limit_decoder_memory(engine, monkeypatch, max_code_count=85)
    text = "We all sat by the fire. " * 6 + LONG_SENTENCE
    chunks = list(engine.stream(text, seed=1, steps=1))
    assert len(chunks) > 7


def test_persistent_out_of_memory_raises_and_leaves_engine_usable(engine, monkeypatch):
    with monkeypatch.context() as scoped_monkeypatch:
        limit_decoder_memory(engine, scoped_monkeypatch, max_code_count=0)
        with pytest.raises(TimbrelError, match="ran out of memory"):
            engine.say(LONG_SENTENCE)
    assert engine.say("Hello.", seed=1).seconds > 0.3
