"""Training a voice from the main window, end to end."""

import shutil

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLineEdit

from support.window import LEFT_BUTTON, drop_paths, get_active_adapters, trigger_menu_action
from timbrel.library.adapters import list_adapters
from timbrel.library.datasets import list_interrupted_runs
from timbrel_app.gui.training.clip_table import CLIP_COLUMN, TRANSCRIPT_COLUMN

CORRECTED_TRANSCRIPT = "The kettle sang, while the bread was in the oven."


@pytest.mark.network
def test_training_interrupted_by_close_resumes_and_gives_usable_voice(
    open_window, qtbot, qt_wait_until, recordings_directory, tmp_path
):
    # Preprocess recordings that have no transcripts, and one of which is invalid.
    source_directory = shutil.copytree(recordings_directory, tmp_path / "Zoë", ignore=shutil.ignore_patterns("*.csv"))
    (source_directory / "invalid.wav").touch()
    window = open_window()
    drop_paths(window, source_directory)
    dialog = window.training_dialog
    clip_model = dialog.table.clip_model
    qt_wait_until(lambda: not dialog.task)
    assert len(clip_model.rows) == 10
    assert dialog.excluded_list.count() == 1
    assert not dialog.train_button.isEnabled()

    # Correct one transcript and exclude one clip.
    dialog.table.edit(clip_model.index(0, TRANSCRIPT_COLUMN))
    editor = dialog.table.findChild(QLineEdit)
    editor.setText(CORRECTED_TRANSCRIPT)
    qtbot.keyClick(editor, Qt.Key.Key_Return)
    qt_wait_until(lambda: clip_model.rows[0].text == CORRECTED_TRANSCRIPT)
    clip_model.setData(clip_model.index(9, CLIP_COLUMN), Qt.CheckState.Unchecked, Qt.ItemDataRole.CheckStateRole)

    # Train, preview a sample and synthesize a take meanwhile, then close the window.
    dialog.consent_switch.click()
    qtbot.mouseClick(dialog.train_button, LEFT_BUTTON)
    qt_wait_until(lambda: dialog.sample_list.count() and len(dialog.loss_plots["flow"].evaluations) > 1)
    assert dialog.status_label.text().endswith(" left")
    dialog.sample_list.itemClicked.emit(dialog.sample_list.item(0))
    assert window.player.preview_playback
    window.synthesis_form.submit_request()
    qt_wait_until(lambda: window.player.current_track)
    window.close()
    window.shut_down()
    assert [run.name for run in list_interrupted_runs()] == ["Zoë"]

    # Resume in a new window, with the corrections and the consent restored.
    window = open_window()
    trigger_menu_action(window.menus.resume_training_menu.parent(), "Carry on training", "Zoë")
    dialog = window.training_dialog
    qt_wait_until(dialog.train_button.isEnabled)
    assert dialog.table.clip_model.rows[0].text == CORRECTED_TRANSCRIPT
    assert dialog.train_button.text().strip() == "Resume"
    assert dialog.summary_label.text().startswith("9 clips")
    assert not dialog.consent_switch.isVisible()
    dialog.minutes_spin_box.setValue(0.1)
    qtbot.mouseClick(dialog.train_button, LEFT_BUTTON)
    qt_wait_until(dialog.use_button.isVisible)
    assert len(dialog.loss_plots["flow"].evaluations) > 1

    qtbot.mouseClick(dialog.use_button, LEFT_BUTTON)
    voice_combo_box = window.synthesis_form.voice_combo_box
    qt_wait_until(lambda: voice_combo_box.currentText() == "Zoë (automatic)")
    library_entry = list_adapters()[0]
    assert library_entry.name == "Zoë"
    assert get_active_adapters(window) == [("Zoë", 1)]
    assert list_interrupted_runs() == []

    # Dropping the adapter does not override a voice that the user selected.
    voice_combo_box.setCurrentText("John")
    drop_paths(window, library_entry.path)
    assert window.synthesis_form.build_request().voice == "john"
