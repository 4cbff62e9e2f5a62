"""Storing, searching, trimming and regenerating takes in the history."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import soundfile

from timbrel import Engine, History, Refused
from timbrel.library.history import SECONDS_PER_DAY
from timbrel.library.history_writer import HistoryWriter
from timbrel.library.voices import remove_voice
from timbrel.take import Take
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import Request
from timbrel.types.voice import VoiceClip
from timbrel.utils.files import SCRATCH_PREFIX

TEXT = "Good night."
STORED_TEXTS = ["Go to Straße 100%.", "It's a_b.", "Three.", "Four."]
VOICE_CLIP = VoiceClip(b"audio", "A transcript.", "tokenizer", (1, 2, 3))
# The small cache forces the uncommitted change into the database file.
CRASH_IN_TRANSACTION = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("PRAGMA cache_size = 1")
connection.execute("UPDATE takes SET title = zeroblob(500000)")
os._exit(9)
"""


def store_take(request):
    """Add a second of silence to the history, without a model, and return its record."""
    record = GenerationRecord(request, "john", (), (), "digest", "starter", "fingerprint", "CPU", "auto")
    chunk = Take(np.zeros(24_000, np.float32), 24_000, request.seed, last=True)
    list(HistoryWriter().record_stream([chunk], lambda: record))
    return record


def list_titles(search="", **options):
    return [entry.title for entry in History().takes(search, **options)]


def list_take_files():
    return list((History().directory / "takes").iterdir())


def execute_sql(statement):
    with closing(sqlite3.connect(History().directory / "history.db", autocommit=True)) as connection:
        connection.execute(statement)


@pytest.fixture
def history():
    """A history that holds STORED_TEXTS as takes 1 to 4."""
    for text in STORED_TEXTS:
        store_take(Request(text, VOICE_CLIP, seed=7))
    return History()


@pytest.fixture
def protected_history(history):
    """The same history, with take 1 starred and take 2 exported."""
    history.star(1)
    history.hand_out(2)
    return history


def test_take_is_regenerated_identically_after_voice_and_stack_change(engine, flow_adapter, ar_adapter):
    engine.save_voice("Anna", "linda", style="john", adapters=[ar_adapter])
    engine.set_adapters([(flow_adapter, 0.7), ("deeper", 0)])
    take = engine.say(f"{TEXT} Sleep well.", "Anna", speed=1.2, quality="draft", keep=True)
    remove_voice("Anna")
    engine.set_adapters([("announcer", 1)])

    assert np.array_equal(engine.again(take.number).samples, take.samples)
    entry = History().take(take.number)
    assert entry.voice == "Anna"
    assert entry.stack == f"{ar_adapter.name} 1, {flow_adapter.name} 0.7"
    assert entry.seed == take.seed
    stored_samples, _ = soundfile.read(entry.file)
    assert np.allclose(stored_samples, take.samples, atol=1e-4)


@pytest.mark.network
def test_conversion_outlives_its_source_only_within_the_size_limit(engine, speech_path, tmp_path, monkeypatch):
    source_path = shutil.copy(speech_path, tmp_path / "source.wav")
    take_within_limit = engine.convert(source_path, "john", steps=1, keep=True)
    monkeypatch.setattr("timbrel.library.history_store.MAX_STORED_SOURCE_BYTES", 0)
    source_path.write_bytes(source_path.read_bytes()[:500_000])
    take_over_limit = engine.convert(source_path, "john", steps=1, keep=True)
    source_path.unlink()

    assert np.array_equal(engine.again(take_within_limit.number).samples, take_within_limit.samples)
    with pytest.raises(Refused, match=r"source\.wav, which has changed or gone"):
        engine.again(take_over_limit.number)


def test_regeneration_rejects_a_modified_adapter(engine, flow_adapter, ar_adapter, tmp_path):
    adapter_path = shutil.copytree(flow_adapter, tmp_path / "copy")
    engine.set_adapters([adapter_path])
    take = engine.say(TEXT, steps=1, keep=True)
    shutil.copytree(ar_adapter, adapter_path, dirs_exist_ok=True)
    with pytest.raises(Refused, match=r"adapters of this take \(copy 1\) have changed"):
        engine.again(take.number)


def test_regeneration_rejects_another_model(engine, tiny_model_directory):
    take = engine.say(TEXT, steps=1, keep=True)
    with pytest.raises(Refused, match="another model"):
        Engine(tiny_model_directory, "cpu").again(take.number)


def test_record_preserves_every_request_option():
    request = Request(
        text=TEXT,
        voice=VOICE_CLIP,
        voice_text="Voice.",
        seed=2**63 - 1,
        steps=3,
        quality="best",
        source_text="Source.",
        style=VOICE_CLIP,
        style_text="Style.",
        with_style=True,
        singing=True,
        pitch=-2,
        duration=1.5,
        max_duration=2,
        split_first_sentence=False,
    )
    record = store_take(request)
    assert History().recipe(1) == record


def test_damaged_record_is_rejected_with_the_invalid_key(history):
    execute_sql("UPDATE takes SET recipe = json_set(recipe, '$.request.seed', 'many')")
    with pytest.raises(Refused, match=r"Take 1 in the history is damaged: “request\.seed”"):
        history.recipe(1)


@pytest.mark.parametrize(
    ("search", "expected_titles"),
    [("STRASSE john", STORED_TEXTS[:1]), ("%", STORED_TEXTS[:1]), ("_", STORED_TEXTS[1:2]), ("' OR 1 --", [])],
)
def test_search_matches_literal_words_in_any_case(history, search, expected_titles):
    assert list_titles(search) == expected_titles


def test_starred_filter_lists_only_starred_takes(protected_history):
    assert list_titles(starred=True) == STORED_TEXTS[:1]


def test_trim_by_size_removes_the_oldest_unprotected_take(protected_history):
    size_bytes = protected_history.size()
    assert protected_history.trim(megabytes=(size_bytes - 1) / 1e6) == 1
    assert protected_history.size() < size_bytes
    assert [entry.number for entry in protected_history.takes()] == [4, 2, 1]


def test_trim_by_size_counts_the_stored_source_of_a_take(tmp_path):
    source_path = tmp_path / "source.wav"
    source_path.write_bytes(bytes(500_000))
    store_take(Request("", VOICE_CLIP, route="convert", source=source_path, seed=1))
    for text in STORED_TEXTS:
        store_take(Request(text, VOICE_CLIP, seed=1))
    history = History()
    assert history.trim(megabytes=(history.size() - 400_000) / 1e6) == 1
    assert len(history.takes()) == len(STORED_TEXTS)


def test_trim_by_age_keeps_recent_takes(history):
    assert history.trim(days=1) == 0


def test_trim_by_age_keeps_starred_and_exported_takes(protected_history, monkeypatch):
    future_time = time.time() + 3 * SECONDS_PER_DAY
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert protected_history.trim(days=2) == 2
    assert list_titles() == [STORED_TEXTS[1], STORED_TEXTS[0]]


def test_remove_erases_audio_inputs_and_text(history):
    history.remove(1, 2, 3, 4)
    assert [path.name for path in history.directory.rglob("*") if path.is_file()] == ["history.db"]
    assert b"a_b" not in (history.directory / "history.db").read_bytes()


def test_remove_deletes_only_stale_partial_takes(history):
    stale_directory = history.directory / "takes" / f"{SCRATCH_PREFIX}stale"
    active_directory = history.directory / "takes" / f"{SCRATCH_PREFIX}active"
    stale_directory.mkdir()
    active_directory.mkdir()
    os.utime(stale_directory, (0, 0))
    history.remove(1)
    assert not stale_directory.exists()
    assert active_directory.exists()


def test_take_is_not_stored_by_default(engine):
    engine.say(TEXT, steps=1)
    assert History().takes() == []


def test_abandoned_stream_is_not_stored(engine):
    stream = engine.stream(f"{TEXT} {TEXT}", steps=1, keep=True)
    next(stream)
    stream.close()
    assert History().takes() == []
    assert list_take_files() == []


def test_take_is_returned_with_a_warning_if_the_history_is_unwritable(engine, data_directory):
    data_directory.mkdir()
    (data_directory / "history").touch()
    take = engine.say(TEXT, steps=1, keep=True)
    assert take.number is None
    assert take.seconds > 0.3
    assert take.warnings[0].startswith("This take is not in the history.")


def test_take_over_the_wav_size_limit_leaves_no_partial_file(engine, monkeypatch):
    monkeypatch.setattr("timbrel.audio.writer.MAX_WAV_BYTES", 80_000)
    take = engine.say(f"{TEXT} " * 4, steps=1, seed=1, keep=True)
    assert take.number is None
    assert take.seconds > 2
    assert list_take_files() == []


def test_crash_in_a_transaction_is_rolled_back():
    store_take(Request(TEXT, seed=1))
    command = [sys.executable, "-c", CRASH_IN_TRANSACTION, History().directory / "history.db"]
    assert subprocess.run(command, check=False).returncode == 9
    assert list_titles() == [TEXT]


def test_newer_format_is_rejected_and_not_modified(history):
    execute_sql("PRAGMA user_version = 2")
    database_path = history.directory / "history.db"
    original_content = database_path.read_bytes()
    with pytest.raises(Refused, match="later version"):
        history.trim(days=0)
    assert database_path.read_bytes() == original_content
