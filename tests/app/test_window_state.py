"""The schema of `window.json`."""

import json

import pytest

from timbrel.types.stack import StackEntry
from timbrel_app.gui.state import WindowState, load_state, save_state

STORED_KEYS = """
    format text voice lyrics model page project serving seed quality rack other_racks speak_on_change library_shown
    setup_seen theme geometry allowed_hosts
""".split()


@pytest.fixture
def state_path(data_directory):
    data_directory.mkdir()
    return data_directory / "window.json"


def test_saved_state_uses_released_keys(state_path):
    save_state(WindowState(stack=[StackEntry("built-in:deeper", 0.5, enabled=False)]))
    record = json.loads(state_path.read_bytes())
    assert list(record) == STORED_KEYS
    assert record["rack"] == [{"path": "built-in:deeper", "strength": 0.5, "enabled": False}]


def test_state_survives_round_trip():
    state = WindowState(text="Zoë", seed=7, server_enabled=True, inactive_stacks={"vevo2": [StackEntry("a", -1.5)]})
    save_state(state)
    assert load_state(WindowState()) == state


def test_missing_file_gives_default_state():
    default_state = WindowState(text="Default")
    assert load_state(default_state) is default_state


def test_unknown_keys_are_ignored_and_missing_keys_get_defaults(state_path):
    state_path.write_text(json.dumps({"format": 1, "rack": [{"path": "a"}], "unknown": 1}))
    assert load_state(WindowState(text="Default")) == WindowState(stack=[StackEntry("a")])


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "[]",
        '{"format": 2}',
        '{"format": 1}',
        '{"format": 1, "rack": [], "seed": "x"}',
        '{"format": 1, "rack": [{"path": "a", "strength": "1"}]}',
        '{"format": 1, "rack": [], "other_racks": {"vevo2": [{"path": "a", "unknown": 1}]}}',
    ],
)
def test_invalid_file_is_renamed_and_defaults_are_used(state_path, content):
    state_path.write_text(content)
    assert load_state(WindowState()) == WindowState()
    assert state_path.with_name("window.unreadable.json").read_text() == content
