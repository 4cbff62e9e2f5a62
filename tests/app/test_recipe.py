"""The starter's training recipe, from its building blocks to a short run with real teachers and recordings."""

import multiprocessing
import shutil
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from recipe import codes, muon
from recipe.codes import Pronunciation
from recipe.data.augmentation import scale_frequencies
from recipe.data.corpus import SAMPLE_RATE, SAMPLES_PER_CODE, Utterance, UtteranceStore
from recipe.data.crop_sampler import CropSampler
from recipe.data.forced_alignment import compute_viterbi_path, find_transcribed_clips
from recipe.data.teachers import TeacherClient
from recipe.data.text_dataset import TextExample, repeat_words
from recipe.pipeline import STAGE_COMPONENTS, TrainingPipeline
from recipe.processes import run_in_processes
from timbrel import Engine, Refused
from timbrel.audio.stft import compute_magnitudes
from timbrel.errors import TimbrelError
from timbrel.library.models import STARTER_DIRECTORY

TEXTS_PATH = Path(__file__).parents[2] / "packaging/lines.txt"


@given(st.lists(st.floats(0, 9), min_size=1, max_size=60))
def test_rounded_durations_are_positive_and_do_not_drift(durations):
    code_counts = codes.round_durations(np.array(durations))
    assert code_counts.min() >= 1
    assert (code_counts.cumsum() >= np.cumsum(durations) - 0.5).all()
    if min(durations) >= 1:
        assert (code_counts.cumsum() <= np.cumsum(durations) + 1.5).all()


def test_pronunciation_marks_word_starts_and_pauses():
    phone_ids = Pronunciation.from_phonemes("ðə sˈiː, nˈəʊ").phone_features[:, 0]
    symbols = []
    for phone_id in phone_ids:
        if phone_id % 2:
            symbols.append(" ")
        symbols.append(codes.PHONES[phone_id // 2])
    assert "".join(symbols) == "_ ðə si_ nəʊ_"


def test_pronunciation_records_stress_and_length():
    _, stress, punctuation, is_long = Pronunciation.from_phonemes("ðə sˈiː, nˈəʊ").phone_features[4]
    assert (stress, punctuation, is_long) == (1, 0, 1)


def test_phones_align_to_the_right_occurrence_of_a_repeated_word():
    text = "Though the person, the person coughed."
    phone_ids = Pronunciation.from_phonemes("ðˌəʊ ðə pˈɜːsən, ðə pˈɜːsən kˈɒft.").phone_features[:, 0].repeat(3)
    word_start_indices = codes.align_phones_to_text(text, phone_ids)[phone_ids % 2 == 1]
    assert [text[:index].count(" ") for index in word_start_indices[::3]] == [0, 1, 2, 3, 4, 5]


def create_phone_log_probs(phone_ids):
    return np.log(np.eye(len(codes.PHONES))[np.array(phone_ids) // 2] * 0.6 + 0.01)


def test_viterbi_recovers_phones_and_pauses():
    expected_path = [0, 3, 3, 4, 0, 0, 7, 8, 8, 11]
    path = compute_viterbi_path(create_phone_log_probs(expected_path), np.array([3, 4, 7, 8, 11]))
    assert path.tolist() == expected_path


def test_viterbi_returns_none_for_too_few_frames():
    assert compute_viterbi_path(create_phone_log_probs([0, 3, 3]), np.array([3, 4, 7, 8, 11])) is None


def add_librispeech_clip(directory, speaker_id, audio_path):
    (directory / f"{speaker_id}-7.trans.txt").write_text(f"{speaker_id}-7-0001 WE MEET\n")
    return shutil.copy(audio_path, directory / f"{speaker_id}-7-0001.wav")


def test_test_speakers_are_excluded_from_training(tmp_path, speech_path):
    add_librispeech_clip(tmp_path, "1089", speech_path)
    train_clip_path = add_librispeech_clip(tmp_path, "61", speech_path)
    assert find_transcribed_clips(tmp_path) == [(train_clip_path, "we meet")]


def test_directory_with_only_test_speakers_is_rejected(tmp_path, speech_path):
    add_librispeech_clip(tmp_path, "1089", speech_path)
    with pytest.raises(Refused, match="held-out test speakers"):
        find_transcribed_clips(tmp_path)


def test_utterance_store_preserves_the_stored_keys(tmp_path):
    arrays = {"voice": "john", "text": "Hi.", "stored": 1, "sounds": 2, "semitones": 3, "rows": 4, "lengths": 5}
    np.savez(tmp_path / "existing.npz", **arrays)
    store = UtteranceStore(tmp_path)
    (utterance,) = store.load_new_utterances()
    assert vars(utterance) == {
        "speaker": "john",
        "text": "Hi.",
        "samples_fp16": 1,
        "phone_ids": 2,
        "semitones": 3,
        "phone_features": 4,
        "durations": 5,
    }
    store.save_utterance("copy", utterance)
    with np.load(tmp_path / "copy.npz") as saved_arrays:
        assert dict(saved_arrays) == arrays


def test_muon_matches_torch_muon_for_matrices_and_adam_for_vectors():
    generator = torch.Generator().manual_seed(0)
    shapes = [(48, 16), (16,)]
    parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    references = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    optimizers = [
        muon.Muon(parameters, matrices=parameters[:1]),
        torch.optim.Muon(
            references[:1], momentum=muon.MOMENTUM, weight_decay=muon.WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(references[1:], betas=(muon.MOMENTUM, 0.99), weight_decay=0),
    ]
    for _ in range(3):
        for parameter, reference in zip(parameters, references, strict=True):
            reference.grad = torch.randn(parameter.shape, generator=generator)
            parameter.grad = reference.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 1.0
            optimizer.step()
    torch.testing.assert_close(parameters, references, atol=0.04, rtol=0)


def test_frequency_scaling_reports_the_pitch_shift_that_it_applies(shared_engine):
    tone_hz = 4000
    bin_width_hz = 25
    mask = np.array([True, True, True, False])
    tone = torch.sin(2 * torch.pi * tone_hz * torch.arange(4800) / SAMPLE_RATE)
    magnitudes = compute_magnitudes(tone.expand(len(mask), -1), shared_engine.model.config.mel)
    scaled_magnitudes, shifts_semitones = scale_frequencies(magnitudes, mask, np.random.default_rng(0))
    assert (shifts_semitones != 0).tolist() == mask.tolist()
    peaks_hz = bin_width_hz * scaled_magnitudes[:, 10].argmax(1)
    assert peaks_hz.tolist() == pytest.approx(tone_hz * 2 ** (shifts_semitones / 12), abs=bin_width_hz)


def test_crops_are_contiguous_within_one_speaker_and_match_their_labels():
    sampler = CropSampler(torch.device("cpu"), (1, 1, 1))
    for first_value, speaker in [(0, "john"), (100, "61"), (10, "john")]:
        values = np.arange(first_value, first_value + 10)
        samples = values.repeat(SAMPLES_PER_CODE).astype(np.float16)
        sampler.add_utterances([Utterance(speaker, "", samples, values, values / 2, values, values)])
    crops = sampler.sample_batch(50, 6, np.random.default_rng(0))
    assert crops.waveforms[:, ::SAMPLES_PER_CODE].tolist() == crops.phone_ids.tolist()
    assert (2 * crops.semitones).tolist() == crops.phone_ids.tolist()
    assert (np.diff(crops.phone_ids) == 1).all()
    assert set(crops.phone_ids.ravel()) == {*range(20), *range(100, 110)}


@given(st.integers(0, 999))
def test_repeated_words_keep_their_phones(seed):
    lexicon = {"We": "wiː", "rowed": "ɹˈəʊd", "out,": "ˈaʊt,", "past": "pˈast", "eight": "ˈeɪt", "yachts.": "jˈɒts."}

    def lookup_phone_features(text):
        return Pronunciation.from_phonemes(" ".join(lexicon[word] for word in text.split())).phone_features

    text = " ".join(lexicon)
    result = repeat_words(TextExample(text, lookup_phone_features(text)), np.random.default_rng(seed))
    assert len(result.text) > len(text)
    assert result.phone_features.tolist() == lookup_phone_features(result.text).tolist()


def test_killed_process_raises_and_terminates_the_others():
    foreground_jobs = {"flow": partial(time.sleep, 900)}
    background_jobs = {"aligner": partial(signal.raise_signal, signal.SIGKILL)}
    with pytest.raises(TimbrelError, match="The aligner process was killed"):
        run_in_processes(foreground_jobs, background_jobs)
    assert not [process for process in multiprocessing.active_children() if process.name.startswith("SpawnProcess")]


@pytest.mark.network
def test_phone_set_covers_the_phonemizer_output():
    with TeacherClient() as client:
        phonemes = client.phonemize_text("The cat and her brother go over the water, better off.")
    assert set(phonemes) <= set(f"{codes.PHONES}{codes.STRESS_MARKS}{codes.PUNCTUATION_MARKS}{codes.LENGTH_MARK} ")


def parse_validation_losses(log, stage_name):
    rows = [line.split() for line in log.splitlines()]
    return [float(row[-1]) for row in rows if row[2] == stage_name]


def compare_components(model_directory, other_directory):
    """Return, for each weights file under `model_directory`, whether `other_directory` has equal tensors."""
    results = []
    for path in model_directory.rglob("*.safetensors"):
        other_weights = load_file(other_directory / path.relative_to(model_directory))
        results.append(all(tensor.equal(other_weights[name]) for name, tensor in load_file(path).items()))
    return results


@pytest.mark.network
def test_pipeline_end_to_end(tmp_path, recordings_directory, capfd, subtests):
    """The subtests share one training run, which is too slow to repeat."""
    text_directory = tmp_path / "text"
    text_directory.mkdir()
    (text_directory / "lines.txt").write_text(TEXTS_PATH.read_text().replace("\n", "\n\n"))
    pipeline = TrainingPipeline(
        text_directory=text_directory,
        speech_directory=recordings_directory,
        work_directory=tmp_path / "work",
        base_model_path=STARTER_DIRECTORY,
        from_scratch=False,
        duration_seconds=0.01,
        stage_names=list(STAGE_COMPONENTS),
    )
    pipeline.run(tmp_path / "tuned")
    tuned_directory = tmp_path / "tuned/model"
    fine_tuning_log = capfd.readouterr().out

    with subtests.test("every stage updates its weights"):
        assert compare_components(tuned_directory, STARTER_DIRECTORY) == [False] * 5
        trained_stages = {line.split()[2] for line in fine_tuning_log.splitlines() if " step      3 " in line}
        assert trained_stages >= set(STAGE_COMPONENTS)

    with subtests.test("the exported model is intelligible"):
        engine = Engine(tuned_directory, "cpu")
        engine.say("Please open the window.", tmp_path / "tuned/voices/cori.flac", seed=1).save(tmp_path / "take.wav")
        assert "please open the window" in engine.transcribe(tmp_path / "take.wav").lower()

    with subtests.test("a finished stage is exported from its checkpoint without training"):
        replace(pipeline, stage_names=["flow"]).run(tmp_path / "resumed")
        assert sum(compare_components(tmp_path / "resumed/model", tuned_directory)) == 1
        assert sum(compare_components(tmp_path / "resumed/model", STARTER_DIRECTORY)) == 4
        assert capfd.readouterr().out == ""

    with subtests.test("the work directory rejects another model"), pytest.raises(Refused, match="different --model"):
        replace(pipeline, base_model_path=tuned_directory).run(tmp_path / "other")

    with subtests.test("every recording is aligned"):
        pipeline.align_recordings()
        speakers = [utterance.speaker for utterance in UtteranceStore(tmp_path / "work/speech").load_new_utterances()]
        assert speakers.count(recordings_directory.name) == 10

    for stage_name in STAGE_COMPONENTS:
        with subtests.test("training from scratch starts worse and improves", stage=stage_name):
            (tmp_path / f"work/{stage_name}.safetensors").unlink()
            replace(pipeline, from_scratch=True).train_stage(stage_name)
            first_loss, *_, last_loss = parse_validation_losses(capfd.readouterr().out, stage_name)
            assert 1.5 * max(parse_validation_losses(fine_tuning_log, stage_name)) < last_loss < first_loss
