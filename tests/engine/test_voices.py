"""Saving, loading and using named voices."""

import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest

from support.sound import SPEECH_TRANSCRIPT
from timbrel import Engine, Refused
from timbrel.library import voices
from timbrel.models.context import MAX_CACHED_REFERENCES
from timbrel.tasks.reference_audio import get_encoded_reference
from timbrel.utils.progress import NULL_MONITOR

TEXT = "Good night."


@pytest.mark.network
def test_saved_voice_needs_neither_its_audio_file_nor_whisper(engine, speech_path, tmp_path, monkeypatch):
    audio_path = shutil.copy(speech_path, tmp_path / "clip.wav")
    expected_samples = engine.say(TEXT, audio_path, seed=1).samples
    voice = engine.save_voice("Zoë / 山田", audio_path)
    audio_path.unlink()
    monkeypatch.setattr("timbrel.models.asr.service.fetch_whisper", lambda *_: pytest.fail("Whisper was loaded"))

    assert voice.transcript.startswith("We meet at the station")
    assert np.array_equal(Engine(device="cpu").say(TEXT, "zoë / 山田", seed=1).samples, expected_samples)


def test_saved_voices_are_listed_after_built_in_voices(engine):
    engine.save_voice("Zoë / 山田", "john")
    assert voices.list_voice_names() == ["cori", "john", "linda", "Zoë / 山田"]


def test_active_stack_overrides_the_stack_of_a_saved_voice(engine, flow_adapter, ar_adapter):
    engine.save_voice("Mix", "linda", style="john", adapters=[(flow_adapter, 0.5), (ar_adapter, 1)])
    engine.set_adapters([(ar_adapter, -1)])
    take = engine.say(TEXT, "Mix", seed=1)
    assert [strength for _, strength in engine.stack.entries] == [-1]

    engine.set_adapters([(flow_adapter, 0.5), (ar_adapter, -1)])
    assert np.array_equal(take.samples, engine.say(TEXT, "linda", style="john", seed=1).samples)


def test_another_model_uses_a_saved_voice_without_its_adapters(engine, flow_adapter, tiny_model_directory):
    engine.save_voice("From the starter", "john", adapters=[flow_adapter])
    tiny_engine = Engine(tiny_model_directory, "cpu")
    take = tiny_engine.say(TEXT, "From the starter", seed=1, steps=1)
    assert take.warnings[0] == "From the starter's adapters were made for another model, and are left out."
    assert np.array_equal(take.samples, tiny_engine.say(TEXT, "john", seed=1, steps=1).samples)


@pytest.mark.network
def test_long_voice_of_another_model_is_truncated_for_the_starter(engine, tiny_model_directory, tmp_path):
    expected_transcript = " ".join(SPEECH_TRANSCRIPT.split())
    text = f"{expected_transcript} The others will come by the evening train if they can find a seat."
    engine.say(text, "john", seed=2).save(tmp_path / "long.wav")
    voice = Engine(tiny_model_directory, "cpu").save_voice("Long", tmp_path / "long.wav", text=text)
    assert voice.transcript == text

    engine.say(TEXT, "Long", seed=1, steps=1)
    with engine.locked() as context:
        reference = context.reference_cache.get_or_create(voice.timbre, lambda: pytest.fail("The voice is not cached"))
    assert reference.transcript == expected_transcript


@pytest.mark.parametrize(
    ("name", "reason"), [("John", "built-in"), ("anna ", "already"), ("", "1 to 100"), ("a\0", "printable")]
)
def test_invalid_or_conflicting_name_is_rejected(engine, name, reason):
    engine.save_voice("Anna", "linda")
    with pytest.raises(Refused, match=reason):
        engine.save_voice(name, "john")


def test_replace_overwrites_a_voice_with_the_same_name_in_any_case(engine):
    engine.save_voice("Anna", "linda")
    assert engine.save_voice("ANNA", "john", replace=True) == voices.load_named_voice("anna")


def test_removed_voice_is_not_listed(engine):
    engine.save_voice("Bob", "john")
    voices.remove_voice("bob")
    assert voices.list_saved_voice_names() == []


def test_damaged_voice_is_rejected_without_affecting_others(engine, data_directory):
    for name in ("Anna", "Bob"):
        engine.save_voice(name, "john")
    (voice_path,) = (data_directory / "voices").glob("anna*")
    voice_path.write_bytes(b"PK")
    assert voices.list_saved_voice_names() == ["Bob"]
    with pytest.raises(Refused, match="is damaged"):
        engine.say(TEXT, "Anna")


def test_reference_cache_frees_voices_beyond_its_capacity(engine):
    clip = engine.save_voice("Mine", "john").timbre
    feature_refs = []
    with engine.locked() as context:
        for index in range(200):
            distinct_clip = replace(clip, transcript=f"{clip.transcript} {index}")
            reference = get_encoded_reference(context, distinct_clip, None, NULL_MONITOR)
            feature_refs.append(weakref.ref(reference.features))
    assert sum(feature_ref() is not None for feature_ref in feature_refs) == MAX_CACHED_REFERENCES
