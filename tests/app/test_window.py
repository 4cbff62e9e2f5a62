"""Synthesis, playback, export, error handling and saved state in the main window."""

import gc
import os
import shutil
import threading

import numpy as np
import pytest
import soundfile
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QApplication, QComboBox, QFileDialog

from support.window import (
    CONTROL_MODIFIER,
    LEFT_BUTTON,
    TEXT,
    accept_save_dialog,
    drop_paths,
    get_active_adapters,
    get_adapter_names,
    press_key,
    read_track_samples,
)
from timbrel.errors import TimbrelError
from timbrel_app.audio.player import NO_OUTPUT_DEVICE_MESSAGE, AudioPlayer, PlaybackBuffer
from timbrel_app.gui.state import WindowState, load_state

SAMPLE_RATE = 24_000


def test_typed_text_is_synthesized_with_selected_voice(open_window, qtbot, qt_wait_until, engine):
    window = open_window(state=WindowState())
    qtbot.keyClicks(QApplication.focusWidget(), TEXT)
    window.synthesis_form.voice_combo_box.setCurrentText("John")
    press_key(qtbot, Qt.Key.Key_Return, CONTROL_MODIFIER)
    qt_wait_until(window.player.export_button.isEnabled)
    assert np.array_equal(read_track_samples(window.player.current_track), engine.say(TEXT, "john", seed=1).samples)
    assert window.status_bar.device_label.text() == engine.placement.description
    assert window.status_bar.memory_label.text().endswith("B memory")
    assert window.status_bar.speed_label.text().endswith("× real time")


def test_selected_quality_is_used_and_saved(window, generate_take, engine):
    window.synthesis_form.quality_combo_box.setCurrentText("Draft")
    assert np.array_equal(generate_take(window), engine.say(TEXT, seed=1, quality="draft").samples)
    window.close()
    assert load_state(WindowState()).quality == "draft"


def test_escape_cancels_synthesis_and_keeps_partial_take(window, qtbot, qt_wait_until, generate_take):
    window.synthesis_form.text_edit.setPlainText(f"{TEXT} " * 300)
    qtbot.mouseClick(window.synthesis_form.generate_button, LEFT_BUTTON)
    qt_wait_until(lambda: window.player.playback)
    press_key(qtbot, Qt.Key.Key_Escape)
    qt_wait_until(lambda: window.status_bar.status_label.text() == "Stopped")
    assert window.player.playback is None
    assert window.player.export_button.isEnabled()

    window.synthesis_form.text_edit.setPlainText("Hello.")
    assert len(generate_take(window)) < 2 * SAMPLE_RATE


def test_buffering_error_cancels_take_with_message(window, generate_take, monkeypatch):
    def raise_disk_full(buffer, chunk):
        raise TimbrelError("The disk is full.")

    monkeypatch.setattr(PlaybackBuffer, "append", raise_disk_full)
    window.synthesis_form.text_edit.setPlainText(f"{TEXT} " * 300)
    generate_take(window)
    assert window.message_bar.label.text() == "The disk is full."
    assert window.player.playback is None


def test_playhead_follows_clicks_and_arrow_keys(window, qtbot, generate_take):
    sample_count = len(generate_take(window))
    waveform = window.player.waveform
    qtbot.mouseClick(window.player.play_button, LEFT_BUTTON)
    qtbot.mouseClick(waveform, LEFT_BUTTON, pos=QPoint(waveform.width() // 4, 10))
    clicked_position = waveform.position
    assert clicked_position == pytest.approx(sample_count / 4, rel=0.02)

    qtbot.keyClick(waveform, Qt.Key.Key_Right)
    qtbot.mouseClick(window.player.play_button, LEFT_BUTTON)
    assert window.player.playback.position == clicked_position + SAMPLE_RATE


@pytest.mark.parametrize(
    ("filter_index", "file_name", "expected_format"),
    [(0, "a.wav", "WAV"), (1, "a.flac", "FLAC"), (2, "a.mp3", "MP3"), (3, "a.ogg", "OGG")],
)
def test_export_works_without_output_device(
    window, qtbot, generate_take, qt_wait_until, tmp_path, monkeypatch, filter_index, file_name, expected_format
):
    def fail_playback(playback):
        playback.error_message = NO_OUTPUT_DEVICE_MESSAGE

    monkeypatch.setattr(AudioPlayer, "_run", fail_playback)
    samples = generate_take(window)
    qt_wait_until(lambda: NO_OUTPUT_DEVICE_MESSAGE in window.message_bar.label.text())

    qtbot.mouseClick(window.player.export_button, LEFT_BUTTON)
    filter_combo_box = window.findChild(QFileDialog).findChild(QComboBox, "fileTypeCombo")
    for _ in range(filter_index):
        qtbot.keyClick(filter_combo_box, Qt.Key.Key_Down)
    accept_save_dialog(window, tmp_path / "a")
    qt_wait_until(lambda: window.status_bar.status_label.text() == f"Exported {file_name}")
    file_info = soundfile.info(tmp_path / file_name)
    assert file_info.format == expected_format
    assert file_info.frames == pytest.approx(len(samples), abs=2000)


def test_invalid_input_shows_message_and_changes_nothing(window, generate_take, qt_wait_until, flow_adapter, tmp_path):
    message_label = window.message_bar.label
    drop_paths(window, flow_adapter)
    expected_samples = generate_take(window)

    invalid_adapter_path = tmp_path / "<b>invalid.safetensors"
    invalid_adapter_path.write_bytes(b"not tensors")
    drop_paths(window, invalid_adapter_path)
    qt_wait_until(lambda: invalid_adapter_path.name in message_label.text())
    assert get_adapter_names(window) == [flow_adapter.name]
    assert message_label.textFormat() == Qt.TextFormat.PlainText

    window.player.export_track(tmp_path / "missing" / "take.wav")
    qt_wait_until(lambda: "folder does not exist" in message_label.text())

    invalid_clip_path = shutil.copy(invalid_adapter_path, tmp_path / "clip.wav")
    drop_paths(window, invalid_clip_path)
    dialog = window.voice_actions.dialog
    qt_wait_until(dialog.message_bar.isVisible)
    expected_message = f"Cannot read {invalid_clip_path}: it is not a sound file, or it is damaged."
    assert dialog.message_bar.label.text() == expected_message
    assert not dialog.save_button.isEnabled()
    dialog.reject()

    window.synthesis_form.text_edit.clear()
    generate_take(window)
    assert "nothing to say" in message_label.text()

    window.synthesis_form.text_edit.setPlainText(TEXT)
    assert np.array_equal(generate_take(window), expected_samples)
    assert not window.message_bar.isVisible()


def test_model_load_failure_offers_starter_model(
    open_window, qtbot, qt_wait_until, generate_take, starter_copy, flow_adapter
):
    os.truncate(starter_copy / "vocoder" / "model.safetensors", 999)
    window = open_window(starter_copy)
    drop_paths(window, flow_adapter)
    qt_wait_until(window.message_bar.use_starter_button.isVisible)
    assert "cut short" in window.message_bar.label.text()

    qtbot.mouseClick(window.message_bar.use_starter_button, LEFT_BUTTON)
    assert len(generate_take(window)) > SAMPLE_RATE
    assert get_active_adapters(window) == [(flow_adapter.name, 1)]


def test_dropped_text_file_fills_editor(window, tmp_path):
    text_path = tmp_path / "line.txt"
    text_path.write_text("Good night.")
    drop_paths(window, text_path)
    assert window.current_page == "say"
    assert window.synthesis_form.text_edit.toPlainText() == "Good night."


def test_tab_key_reaches_every_control(window, qtbot, generate_take, flow_adapter):
    drop_paths(window, flow_adapter)
    generate_take(window)
    focused_widgets = set()
    for _ in range(50):
        press_key(qtbot, Qt.Key.Key_Tab)
        focused_widgets.add(QApplication.focusWidget())

    form = window.synthesis_form
    player = window.player
    adapter_widget = window.stack_panel.adapter_widgets[0]
    assert focused_widgets >= {
        form.text_edit,
        form.voice_combo_box,
        form.voices_button,
        form.seed_spin_box,
        form.generate_button,
        form.stop_button,
        player.play_button,
        player.waveform,
        player.export_button,
        window.stack_panel.add_button,
        window.stack_panel.regenerate_switch,
        adapter_widget.switch,
        adapter_widget.slider,
        adapter_widget.strength_spin_box,
        adapter_widget.remove_button,
    }


def test_theme_sets_background_lightness(window):
    def measure_lightness(theme_name):
        window.set_theme(theme_name)
        return window.grab().toImage().pixelColor(200, 250).lightness()

    assert measure_lightness("light") > 230
    assert measure_lightness("dark") < 60


def test_next_window_restores_request_and_stack(window, open_window, flow_adapter):
    drop_paths(window, flow_adapter)
    window.synthesis_form.voice_combo_box.select_value("john")
    adapter_widget = window.stack_panel.adapter_widgets[0]
    adapter_widget.strength_spin_box.setValue(-0.4)
    adapter_widget.switch.setChecked(False)
    window.close()

    next_window = open_window(state=load_state(WindowState()))
    assert next_window.synthesis_form.build_request() == window.synthesis_form.build_request()
    assert next_window.stack_panel.adapter_widgets[0].entry == adapter_widget.entry


def test_garbage_is_collected_only_on_gui_thread(window, generate_take, qt_wait_until):
    collecting_threads = set()

    def record_thread(phase, info):
        collecting_threads.add(threading.current_thread())

    gc.callbacks.append(record_thread)
    try:
        generate_take(window)
        qt_wait_until(lambda: collecting_threads)
    finally:
        gc.callbacks.remove(record_thread)
    assert collecting_threads == {threading.main_thread()}
