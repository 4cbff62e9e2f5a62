"""The window loses no work, and each command acts on what is visible and selected."""

import shutil
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from PySide6.QtCore import QItemSelectionModel, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QInputDialog, QMessageBox

from support.window import (
    CONTROL_MODIFIER,
    drop_paths,
    find_visible_dialog,
    get_active_adapters,
    get_adapter_names,
    press_key,
    trigger_menu_action,
)
from timbrel.types.stack import StackEntry
from timbrel_app.gui.state import WindowState, load_state, save_state
from timbrel_app.gui.widgets.theme import get_theme_colors


@pytest.mark.parametrize("theme_name", ["light", "dark"])
def test_highlighted_dropdown_row_has_accent_color(window, theme_name):
    window.set_theme(theme_name)
    combo_box = window.synthesis_form.voice_combo_box
    combo_box.showPopup()
    view = combo_box.view()
    row = view.visualRect(view.currentIndex())
    color = view.viewport().grab().toImage().pixelColor(row.right() - 4, row.center().y())
    combo_box.hidePopup()
    assert color.hue() == pytest.approx(QColor(get_theme_colors(theme_name).accent).hue(), abs=3)
    assert color.saturation() > 120


def test_undo_on_script_page_leaves_hidden_stack_unchanged(open_window, qtbot):
    window = open_window(state=WindowState(stack=[StackEntry("built-in:deeper")]))
    window.stack_panel.switch_stack([])
    window.show_page("script")
    window.script_page.open_button.setFocus()
    press_key(qtbot, Qt.Key.Key_Z, CONTROL_MODIFIER)
    assert window.stack_panel.entries == ()

    window.show_page("say")
    window.synthesis_form.generate_button.setFocus()
    press_key(qtbot, Qt.Key.Key_Z, CONTROL_MODIFIER)
    assert len(window.stack_panel.entries) == 1


def test_remove_deletes_every_selected_line(window, qt_wait_until):
    page = window.script_page
    window.show_page("script")
    page.open_text("One.\n\nTwo.\n\nThree.\n\nFour.")
    qt_wait_until(lambda: page.model.rows)
    flags = QItemSelectionModel.SelectionFlag
    page.table.selectionModel().select(page.model.index(2, 0), flags.Select | flags.Rows)

    trigger_menu_action(page.line_menu_button.popup_menu, "Remove")
    find_visible_dialog(page, QMessageBox).button(QMessageBox.StandardButton.Yes).click()

    assert [line.text for line in page.project.lines] == ["Two.", "Four."]


def test_dropped_file_of_unknown_type_is_named_as_such(window, tmp_path):
    path = tmp_path / "budget.xlsx"
    path.write_bytes(b"PK")
    drop_paths(window, path)
    assert "budget.xlsx is not a type of file" in window.message_bar.label.text()
    assert get_adapter_names(window) == []


def test_copy_of_stacked_adapter_is_not_stacked_again(window, qt_wait_until, flow_adapter, tmp_path):
    copy_path = shutil.copytree(flow_adapter, tmp_path / "copy")
    drop_paths(window, flow_adapter, copy_path)
    qt_wait_until(lambda: "already in the rack" in window.message_bar.label.text())
    qt_wait_until(lambda: len(get_active_adapters(window)) == 1)
    assert [widget.path for widget in window.stack_panel.adapter_widgets] == [flow_adapter]


def test_hiding_library_restores_window_width(window, qt_wait_until):
    window.resize(window.minimumSizeHint().width() + 10, window.height())
    initial_width = window.width()
    window.stack_panel.library_button.click()
    qt_wait_until(lambda: window.width() > initial_width)
    window.stack_panel.library_button.click()
    assert window.width() == initial_width


def test_text_is_saved_while_typing_continues(window, qtbot):
    for _ in range(200):
        qtbot.keyClicks(window.synthesis_form.text_edit, "z")
        qtbot.wait(50)
        if "z" in load_state(WindowState()).text:
            break
    assert "z" in load_state(WindowState()).text


def test_closing_idle_window_keeps_text_of_other_window(open_window):
    state = WindowState(text="Old text.")
    save_state(state)
    idle_window = open_window(state=state)
    active_window = open_window(state=state)
    active_window.synthesis_form.text_edit.setPlainText("New text.")
    active_window.save_state()
    idle_window.close()
    assert load_state(WindowState()).text == "New text."


def test_spoken_form_is_shown_only_while_it_differs(window, qt_wait_until):
    form = window.synthesis_form
    form.text_edit.setPlainText("I have 40 sheep.")
    qt_wait_until(form.spoken_form.preview.isVisible)
    assert form.spoken_form.preview.toPlainText() == "I have forty sheep."
    form.text_edit.setPlainText("I have no sheep.")
    qt_wait_until(form.spoken_form.preview.isHidden)


def test_allowed_host_applies_to_running_server_and_is_saved(window, qt_wait_until):
    toggle = window.server_toggle
    toggle.port = 0
    toggle.switch.setChecked(True)
    qt_wait_until(toggle.switch.isEnabled)

    def get_status():
        request = Request(f"{toggle.url_label.text()}/audio/voices", headers={"Host": "studio.test"})
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return response.status
        except HTTPError as error:
            with error:
                return error.code

    assert get_status() == 403
    toggle.prompt_for_allowed_hosts()
    dialog = find_visible_dialog(window, QInputDialog)
    dialog.setTextValue("studio.test, other.test")
    dialog.accept()
    qt_wait_until(toggle.switch.isEnabled)
    assert get_status() == 200
    window.save_state()
    assert load_state(WindowState()).allowed_hosts == "studio.test other.test"
