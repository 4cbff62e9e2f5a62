"""End-to-end tests of the voice dialog, the Convert, Edit, Script and History pages, and the server switch."""

import json
import urllib.request

import numpy as np
import pytest
import soundfile
from PySide6.QtCore import Qt
from PySide6.QtGui import QDrag
from PySide6.QtWidgets import QApplication, QMessageBox

from support.sound import SPEECH_TRANSCRIPT
from support.window import (
    CONTROL_MODIFIER,
    LEFT_BUTTON,
    TEXT,
    accept_save_dialog,
    drop_paths,
    press_key,
    read_track_samples,
)
from timbrel import History
from timbrel.library.voices import load_named_voice
from timbrel_app.audio.player import AudioPlayer
from timbrel_app.gui.script.export_dialog import ExportDialog
from timbrel_app.gui.script.line_table import TEXT_COLUMN
from timbrel_app.gui.state import WindowState, load_state

MODEL_SAMPLE_RATE = 24_000
SPEECH_SAMPLE_RATE = 44_100
SCENE = "Anna: Hello.\nBob: Good night.\nCole: <b>Wait</b>."


@pytest.fixture
def open_script(window, qt_wait_until, tmp_path):
    """A function that drops a script file with the given text on the window, and returns the Script page."""

    def drop_script(text):
        script_path = tmp_path / "script.txt"
        script_path.write_text(text)
        drop_paths(window, script_path)
        qt_wait_until(lambda: window.script_page.project)
        return window.script_page

    return drop_script


@pytest.mark.network
def test_dropped_clip_is_saved_as_voice_with_edited_transcript_and_stack(
    window, qtbot, qt_wait_until, generate_take, engine, speech_path, flow_adapter
):
    drop_paths(window, flow_adapter, speech_path)
    dialog = window.voice_actions.dialog
    qt_wait_until(dialog.save_button.isEnabled)
    assert dialog.name_edit.text() == "Zoë's take"
    assert "station" in dialog.timbre_panel.transcript_edit.toPlainText()

    transcript_edit = dialog.timbre_panel.transcript_edit
    edited_transcript = transcript_edit.toPlainText().replace("station", "Station")
    transcript_edit.setPlainText("Nobody said anything like this sentence in the recording.")
    qtbot.mouseClick(dialog.save_button, LEFT_BUTTON)
    qt_wait_until(dialog.save_button.isEnabled)
    assert "station" in transcript_edit.toPlainText()

    transcript_edit.setPlainText(edited_transcript)
    dialog.stack_combo_box.setCurrentIndex(1)
    with qtbot.waitSignal(dialog.saved, timeout=60_000):
        qtbot.mouseClick(dialog.save_button, LEFT_BUTTON)
    window.stack_panel.remove_adapter(window.stack_panel.adapter_widgets[0])

    voice = load_named_voice(window.synthesis_form.voice_combo_box.currentText())
    assert voice.transcript == edited_transcript
    assert len(voice.stack) == 1
    assert np.array_equal(generate_take(window), engine.say(TEXT, voice.name, seed=1).samples)


@pytest.mark.network
def test_convert_page_requires_source_and_matches_engine(window, generate_take, engine, speech_path):
    window.show_page("convert")
    generate_take(window)
    assert window.message_bar.label.text() == "Choose a recording to convert."

    drop_paths(window, speech_path)
    window.synthesis_form.duration_spin_box.setValue(5)
    assert np.array_equal(generate_take(window), engine.convert(speech_path, seed=1, duration=5).samples)


def test_only_sing_page_offers_singing_model(window, qt_wait_until):
    qt_wait_until(lambda: window.controller.model_fingerprint)
    window.show_page("convert")
    assert not window.synthesis_form.singing_model_button.isVisible()
    window.show_page("sing")
    assert window.synthesis_form.singing_model_button.isVisible()


@pytest.mark.network
def test_edit_page_preserves_audio_before_changed_word(
    window, qtbot, qt_wait_until, generate_take, speech_path, tmp_path
):
    form = window.synthesis_form
    window.show_page("edit")
    drop_paths(window, speech_path)
    qt_wait_until(lambda: form.source_transcript)
    assert form.text_edit.toPlainText().split()[-2:] == SPEECH_TRANSCRIPT.split()[-2:]

    form.text_edit.setPlainText(form.source_transcript.replace("blue", "green"))
    generate_take(window)
    assert "blue folder" in window.status_bar.status_label.text()

    output_path = tmp_path / "edited.wav"
    qtbot.mouseClick(window.player.export_button, LEFT_BUTTON)
    accept_save_dialog(window, output_path)
    qt_wait_until(output_path.exists)
    source_samples, _ = soundfile.read(speech_path, dtype="int32")
    edited_samples, _ = soundfile.read(output_path, dtype="int32")
    prefix_length = 3 * SPEECH_SAMPLE_RATE
    assert np.array_equal(edited_samples[:prefix_length], source_samples[:prefix_length])


def test_dropped_script_opens_with_its_speakers(window, open_script):
    page = open_script(SCENE)
    assert window.current_page == "script"
    assert list(page.speaker_panel.speaker_widgets) == ["Anna", "Bob", "Cole"]
    assert not page.export_button.isEnabled()


def test_pronunciation_edit_is_saved_and_appends_empty_row(open_script):
    page = open_script(SCENE)
    table = page.speaker_panel.pronunciation_table
    table.model().setData(table.model().index(0, 0), "Siobhan")
    table.model().setData(table.model().index(0, 1), "shiv awn")
    assert page.project.settings.pronunciations == {"Siobhan": "shiv awn"}
    assert table.rowCount() == 2


def test_script_workflow_from_synthesis_to_export(
    window, open_window, open_script, qtbot, qt_wait_until, tmp_path, monkeypatch
):
    """The steps share one test because each needs the takes of the previous one."""
    page = open_script(SCENE)

    def wait_for_synthesis():
        qt_wait_until(lambda: page.export_button.isEnabled() and not page.is_busy)

    # A speaker's stack applies only to that speaker's lines.
    stack_combo_box = page.speaker_panel.speaker_widgets["Cole"].stack_combo_box
    stack_combo_box.reload_stacks()
    stack_combo_box.activated.emit(stack_combo_box.findText("Deeper"))
    page.table.setFocus()
    press_key(qtbot, Qt.Key.Key_Return, CONTROL_MODIFIER)
    wait_for_synthesis()
    assert [line.take.stack for line in page.model.rows] == ["", "", "Deeper"]

    # Only a regenerated or edited line gets another take.
    page.table.select_single_row(1)
    press_key(qtbot, Qt.Key.Key_R, CONTROL_MODIFIER)
    qt_wait_until(lambda: page.take_combo_box.count() == 2 and not page.is_busy)
    page.table.edit(page.model.index(0, TEXT_COLUMN))
    qtbot.keyClicks(QApplication.focusWidget(), "Good morning.")
    press_key(qtbot, Qt.Key.Key_Return)
    qt_wait_until(lambda: page.summary_label.text().startswith("2 of 3 lines"))
    qtbot.mouseClick(page.generate_button, LEFT_BUTTON)
    wait_for_synthesis()
    assert [len(line.takes) for line in page.model.rows] == [2, 2, 1]

    # Playback runs through all lines, with their pauses.
    played_seconds = []
    monkeypatch.setattr(
        AudioPlayer, "_run", lambda player: played_seconds.append(len(player._buffer) / MODEL_SAMPLE_RATE)
    )
    page.table.select_single_row(0)
    qtbot.mouseClick(page.play_button, LEFT_BUTTON)
    qt_wait_until(lambda: len(played_seconds) == 3)
    expected_seconds = [line.take.duration_seconds + line.pause for line in page.model.rows]
    assert played_seconds == pytest.approx(expected_seconds, abs=1e-3)

    # The export includes the edited text.
    qtbot.mouseClick(page.export_button, LEFT_BUTTON)
    dialog = page.findChild(ExportDialog)
    dialog.subtitles_switch.setChecked(True)
    qtbot.mouseClick(dialog.export_button, LEFT_BUTTON)
    accept_save_dialog(page, tmp_path / "scene")
    qt_wait_until(lambda: window.status_bar.status_label.text() == "Exported scene.wav")
    assert "Good morning." in (tmp_path / "scene.srt").read_text()

    # The next window restores the project.
    window.close()
    restored_window = open_window(state=load_state(WindowState()))
    qt_wait_until(restored_window.script_page.export_button.isEnabled)
    assert restored_window.current_page == "script"


def test_cancelling_script_synthesis_keeps_completed_lines(open_script, qtbot, qt_wait_until):
    page = open_script(f"{TEXT} " * 300)
    qtbot.mouseClick(page.generate_button, LEFT_BUTTON)
    qt_wait_until(lambda: page.model.rows[0].take)
    qtbot.mouseClick(page.stop_button, LEFT_BUTTON)
    qt_wait_until(page.generate_button.isEnabled)
    completed_count = sum(line.take is not None for line in page.project.lines)
    assert 1 <= completed_count < 100


def test_history_workflow_from_search_to_trim(window, qtbot, qt_wait_until, generate_take, monkeypatch):
    """The steps share one test because each needs the takes of the previous one."""
    expected_samples = generate_take(window)
    window.synthesis_form.text_edit.setPlainText("Good night.")
    generate_take(window)
    window.show_page("history")
    page = window.history_page
    previous_track = window.player.current_track

    # Search ignores case, and its result can be played and reproduced.
    qtbot.keyClicks(page.search_edit, "FERRY")
    qt_wait_until(lambda: [take.title for take in page.model.rows] == [TEXT])
    qtbot.mouseClick(page.play_button, LEFT_BUTTON)
    qt_wait_until(lambda: window.player.current_track is not previous_track)
    assert np.allclose(read_track_samples(window.player.current_track), expected_samples, atol=1e-4)
    qtbot.mouseClick(page.reproduce_button, LEFT_BUTTON)
    qt_wait_until(lambda: len(page.model.rows) == 2)
    assert np.array_equal(read_track_samples(window.player.current_track), expected_samples)

    # A drag copies the take's file, even if a move is requested.
    drags = []
    monkeypatch.setattr(QDrag, "exec", lambda drag, action: drags.append((action, drag.mimeData().urls())))
    page.table.startDrag(Qt.DropAction.MoveAction)
    drop_action, urls = drags[0]
    assert drop_action == Qt.DropAction.CopyAction
    assert soundfile.info(urls[0].toLocalFile()).frames == len(expected_samples)

    # Trimming keeps the starred take and the dragged take.
    page.table.select_single_row(0)
    qtbot.mouseClick(page.star_button, LEFT_BUTTON)
    qt_wait_until(lambda: page.model.rows[0].starred)
    page.trim_button.popup_menu.actions()[-1].trigger()
    qt_wait_until(lambda: page.findChild(QMessageBox))
    page.findChild(QMessageBox).button(QMessageBox.StandardButton.Yes).click()
    qt_wait_until(lambda: [take.title for take in History().takes()] == [TEXT, TEXT])


def test_server_switch_starts_and_stops_speech_api(window, qtbot, qt_wait_until):
    toggle = window.server_toggle
    toggle.port = 0
    qtbot.mouseClick(toggle.switch, LEFT_BUTTON)
    qt_wait_until(toggle.url_label.text)
    request_body = json.dumps({"input": "Oh."}).encode()
    request = urllib.request.Request(f"{toggle.url_label.text()}/audio/speech", request_body)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # ignores the environment's proxy
    with opener.open(request) as response:
        assert response.headers["content-type"] == "audio/mpeg"
        assert len(response.read()) > 1000

    qtbot.mouseClick(toggle.switch, LEFT_BUTTON)
    qt_wait_until(lambda: not toggle.url_label.text())
    with pytest.raises(OSError, match="refused"):
        opener.open(request)
