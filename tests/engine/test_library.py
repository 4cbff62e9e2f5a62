"""The adapter library, adapter archives and saved stacks."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from timbrel import Engine, Refused
from timbrel.audio.pitch import PITCH_SAMPLE_RATE, track_pitch
from timbrel.audio.reader import resample
from timbrel.library import adapters, stacks
from timbrel.library.adapter_metadata import CARD_FILE_NAME
from timbrel.library.catalog.vevo2 import AR_DIRECTORY
from timbrel.types.stack import StackEntry
from timbrel.utils.files import get_directory_size

DEEPER_DIRECTORY = adapters.BUILT_IN_ADAPTERS_DIRECTORY / "deeper"
SENTENCES = [
    "The ferry leaves at dawn, so pack your bag tonight.",
    "She painted the kitchen door a deep shade of green.",
    "We left the keys on the table by the window.",
    "Nobody came to the door when I knocked.",
    "The bread was still warm when he brought it in.",
]


def measure_prosody(engine, stack):
    """Return the median pitch and the duration of each of SENTENCES under `stack`.

    The tests compare the median change, since a single take may jump an octave or pause.
    """
    engine.set_adapters(stack)
    takes = [engine.say(sentence, seed=seed) for seed, sentence in enumerate(SENTENCES)]
    pitches = [np.median(track_pitch(resample(take.samples, take.rate, PITCH_SAMPLE_RATE))) for take in takes]
    return {"pitch": np.array(pitches), "duration": np.array([take.seconds for take in takes])}


@pytest.fixture(scope="module")
def baseline_prosody(shared_engine):
    return measure_prosody(shared_engine, [])


def list_adapter_names():
    return [entry.name for entry in adapters.list_adapters()]


@pytest.fixture
def adapter_archive(ar_adapter, tmp_path):
    """A zip of `ar_adapter` with Windows separators, macOS metadata, and an entry that points outside it."""
    path = tmp_path / "adapter.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for file_path in ar_adapter.iterdir():
            archive.write(file_path, f"my adapter\\{file_path.name}")
        archive.writestr("__MACOSX/._adapter_model.safetensors", "")
        archive.writestr(f"../../../../..{tmp_path}/escaped", "")
    return path


@pytest.fixture
def saved_stack(flow_adapter, ar_adapter, tmp_path):
    """A stack of a directory, a built-in adapter and a disabled single file, under a name that is not a file name."""
    weights_path = shutil.copy(ar_adapter / "adapter_model.safetensors", tmp_path / "single.safetensors")
    entries = [
        StackEntry(adapters.to_adapter_reference(flow_adapter), 0.7),
        StackEntry(adapters.to_adapter_reference(DEEPER_DIRECTORY), -0.4),
        StackEntry(adapters.to_adapter_reference(weights_path), enabled=False),
    ]
    return stacks.save_stack("../Night & day", entries)


@pytest.fixture
def stack_archive(saved_stack, tmp_path, monkeypatch):
    """The export of `saved_stack`. The test continues in an empty data directory."""
    path = tmp_path / "stack.zip"
    stacks.export_stack(saved_stack, path)
    monkeypatch.setenv("TIMBREL_HOME", str(tmp_path / "other"))
    return path


def test_new_library_holds_four_small_built_in_adapters():
    assert list_adapter_names() == ["Announcer", "Brighter", "Deeper", "Storyteller"]
    assert all(get_directory_size(entry.path) < 10**6 for entry in adapters.list_adapters())


def test_search_matches_every_word_in_any_case():
    assert [entry.name for entry in adapters.list_adapters() if entry.matches_query("DELIVERY slow")] == ["Storyteller"]


@pytest.mark.parametrize(
    ("name", "metric", "sign"),
    [("deeper", "pitch", -1), ("brighter", "pitch", 1), ("storyteller", "duration", 1), ("announcer", "duration", -1)],
)
def test_built_in_adapter_effect_grows_with_strength(engine, baseline_prosody, name, metric, sign):
    values = [measure_prosody(engine, [(name, strength)])[metric] for strength in (0.8, 2)]
    log_ratios = sign * np.diff(np.log([baseline_prosody[metric], *values]), axis=0)  # [strength steps, sentences]
    assert np.median(log_ratios, axis=1).min() > 0.05


def test_pitch_and_duration_adapters_combine(engine, baseline_prosody):
    adapted = measure_prosody(engine, ["deeper", "storyteller"])
    assert np.median(adapted["pitch"] / baseline_prosody["pitch"]) < 0.92
    assert np.median(adapted["duration"] / baseline_prosody["duration"]) > 1.15


def test_adapter_for_another_base_model_of_the_same_size_is_rejected(starter_copy):
    weights_path = starter_copy / AR_DIRECTORY / "model.safetensors"
    save_file({name: tensor * 1.05 for name, tensor in load_file(weights_path).items()}, weights_path)
    with pytest.raises(Refused, match=r"another base model, “starter”"):
        Engine(starter_copy, "cpu").load_adapter("deeper")


def test_damaged_card_is_rejected_with_the_invalid_key(engine, tmp_path):
    adapter_directory = shutil.copytree(DEEPER_DIRECTORY, tmp_path / "adapter")
    (adapter_directory / CARD_FILE_NAME).write_text('{"format": 1, "name": 3}')
    with pytest.raises(Refused, match="damaged: “name” is 3"):
        engine.load_adapter(adapter_directory)


def test_exported_archive_loads_as_the_same_adapter(engine, tmp_path):
    adapter_directory = shutil.copytree(DEEPER_DIRECTORY, tmp_path / "adapter")
    adapters.export_adapter_archive(adapter_directory, tmp_path / "output.zip")
    adapter = engine.load_adapter(tmp_path / "output.zip")
    assert adapter.name == "Deeper"
    assert adapter.digest == engine.load_adapter("deeper").digest


def test_exported_archive_omits_unrelated_files(tmp_path):
    adapter_directory = shutil.copytree(DEEPER_DIRECTORY, tmp_path / "adapter")
    (adapter_directory / "diary.txt").write_text("Private.")
    adapters.export_adapter_archive(adapter_directory, tmp_path / "output.zip")
    with zipfile.ZipFile(tmp_path / "output.zip") as archive:
        assert "diary.txt" not in archive.namelist()


def test_archive_loads_without_writing_outside_its_temporary_directory(engine, ar_adapter, adapter_archive, tmp_path):
    assert engine.load_adapter(adapter_archive).digest == engine.load_adapter(ar_adapter).digest
    assert not (tmp_path / "escaped").exists()


def test_truncated_archive_is_rejected(engine, adapter_archive):
    adapter_archive.write_bytes(adapter_archive.read_bytes()[:-500])
    with pytest.raises(Refused, match="cut short"):
        engine.load_adapter(adapter_archive)


def test_oversized_archive_is_rejected(engine, adapter_archive, monkeypatch):
    monkeypatch.setattr("timbrel.utils.archives.MAX_EXTRACTED_BYTES", 1000)
    with pytest.raises(Refused, match="holds more than"):
        engine.load_adapter(adapter_archive)


def test_adapter_is_copied_to_the_library_once(flow_adapter):
    library_path = adapters.add_to_library(flow_adapter / "adapter_model.safetensors")
    assert library_path == adapters.get_library_directory() / flow_adapter.name
    assert adapters.add_to_library(flow_adapter) == library_path


def test_library_adapter_loads_by_name_in_any_case(engine, flow_adapter):
    adapters.add_to_library(flow_adapter)
    assert engine.load_adapter(flow_adapter.name.upper()).digest == engine.load_adapter(flow_adapter).digest


def test_library_includes_a_directory_only_while_it_is_watched(ar_adapter):
    adapters.set_watched_directory(ar_adapter.parent)
    assert adapters.find_adapter(ar_adapter.name) == ar_adapter
    adapters.set_watched_directory(None)
    assert ar_adapter.name not in list_adapter_names()


def test_saved_stack_is_found_by_name_in_any_case(saved_stack):
    assert stacks.find_stack("../night & DAY") == saved_stack


def test_imported_stack_refers_to_library_adapters(stack_archive, flow_adapter):
    references = [entry.path for entry in stacks.import_stack(stack_archive).entries]
    assert references == [f"library:{flow_adapter.name}", "built-in:deeper", "library:single.safetensors"]


def test_imported_stack_is_renamed_once_on_a_name_conflict(saved_stack, stack_archive):
    stacks.save_stack(saved_stack.name, [])
    imported_stack = stacks.import_stack(stack_archive)
    assert imported_stack.name == "../Night & day 2"
    assert imported_stack.shortcut_key == 2
    assert stacks.import_stack(stack_archive) == imported_stack


def test_imported_stack_is_unchanged_after_the_data_directory_moves(
    engine, saved_stack, stack_archive, tmp_path, monkeypatch
):
    engine.set_adapters(saved_stack.adapters)
    expected_digest = engine.stack.digest
    imported_stack = stacks.import_stack(stack_archive)
    moved_directory = (tmp_path / "other").rename(tmp_path / "moved")
    monkeypatch.setenv("TIMBREL_HOME", str(moved_directory))
    engine.set_adapters(stacks.find_stack(imported_stack.name).adapters)
    assert engine.stack.digest == expected_digest


def test_import_rejects_an_adapter_path_outside_the_archive(flow_adapter, tmp_path):
    entry = {"path": str(flow_adapter), "strength": 1, "enabled": True}
    manifest = {"format": 1, "name": "x", "key": None, "entries": [entry]}
    with zipfile.ZipFile(tmp_path / "stack.zip", "w") as archive:
        archive.writestr(stacks.MANIFEST_FILE_NAME, json.dumps(manifest))
    with pytest.raises(Refused, match="does not hold"):
        stacks.import_stack(tmp_path / "stack.zip")


@pytest.mark.parametrize("content", ['{"format": 2}', '{"format": 1, "name": "night", "entries": 3, "key": 1}'])
def test_unreadable_stack_file_is_skipped_and_not_overwritten(data_directory, content):
    path = data_directory / "stacks" / "night.json"
    path.parent.mkdir(parents=True)
    path.write_text(content)
    stacks.save_stack("night", [])
    assert path.read_text() == content
    assert len(stacks.list_saved_stacks()) == 1
