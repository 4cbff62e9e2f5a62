"""The stack panel, the library, saved stacks, A/B comparison, inspection and baking, in the main window."""

import shutil
import threading

import numpy as np
import psutil
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QApplication, QInputDialog

from support.waiting import wait_until
from support.window import (
    CONTROL_MODIFIER,
    LEFT_BUTTON,
    TEXT,
    accept_save_dialog,
    drop_paths,
    find_visible_dialog,
    get_active_adapters,
    get_adapter_names,
    press_key,
    read_track_samples,
    trigger_menu_action,
)
from timbrel.core.engine_lock import EngineLock
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY, get_library_directory
from timbrel.library.stacks import remove_stack
from timbrel_app.gui.adapters.actions import AdapterAction
from timbrel_app.gui.adapters.library_panel import RESCAN_DELAY_MS
from timbrel_app.gui.adapters.report_dialog import AdapterReportDialog


@pytest.fixture
def wait_for_stack(window, qt_wait_until):
    """Provide a function that waits until the engine's stack is exactly the given (name, strength) pairs."""
    return lambda *expected_entries: qt_wait_until(lambda: get_active_adapters(window) == list(expected_entries))


def test_sliders_and_switches_swap_adapters_without_model_reload(
    window, qtbot, generate_take, engine, flow_adapter, ar_adapter, monkeypatch
):
    swap_thread_names = set()
    request_swap = EngineLock.request_swap

    def record_swap(*arguments):
        swap_thread_names.add(threading.current_thread().name)
        return request_swap(*arguments)

    monkeypatch.setattr(EngineLock, "request_swap", record_swap)
    base_samples = generate_take(window)
    model = window.controller.worker.engine.model

    drop_paths(window, flow_adapter, ar_adapter / "adapter_model.safetensors")
    adapter_widgets = window.stack_panel.adapter_widgets
    for widget, slider_value in zip(adapter_widgets, (70, -40), strict=True):
        slider_x = round(widget.slider.value_to_x(slider_value))
        qtbot.mouseClick(widget.slider, LEFT_BUTTON, pos=QPoint(slider_x, 10))
    adapted_samples = generate_take(window)
    assert adapter_widgets[0].summary_label.text() == "Flow model · rank 16 · 28 matrices"

    for widget in adapter_widgets:
        qtbot.mouseClick(widget.switch, LEFT_BUTTON)
    assert np.array_equal(generate_take(window), base_samples)
    assert window.controller.worker.engine.model is model
    assert swap_thread_names == {"timbrel-engine"}

    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, -0.4)])
    assert np.array_equal(adapted_samples, engine.say(TEXT, seed=1).samples)


def test_stack_is_edited_by_mouse_and_keyboard(window, qtbot, wait_for_stack, flow_adapter, ar_adapter):
    drop_paths(window, flow_adapter, ar_adapter)
    wait_for_stack((flow_adapter.name, 1), (ar_adapter.name, 1))
    flow_widget, ar_widget = window.stack_panel.adapter_widgets

    qtbot.mousePress(flow_widget, LEFT_BUTTON, pos=QPoint(15, 25))
    qtbot.mouseMove(flow_widget, QPoint(15, flow_widget.height() + ar_widget.height()))
    qtbot.mouseRelease(flow_widget, LEFT_BUTTON)
    wait_for_stack((ar_adapter.name, 1), (flow_adapter.name, 1))

    press_key(qtbot, Qt.Key.Key_Up, Qt.KeyboardModifier.AltModifier)
    press_key(qtbot, Qt.Key.Key_Tab)
    press_key(qtbot, Qt.Key.Key_Left)
    wait_for_stack((flow_adapter.name, 0.95), (ar_adapter.name, 1))

    press_key(qtbot, Qt.Key.Key_Delete)
    wait_for_stack((ar_adapter.name, 1))
    qtbot.mouseClick(ar_widget.remove_button, LEFT_BUTTON)
    wait_for_stack()


def test_adapter_dropped_during_model_load_applies_to_first_take(window, generate_take, flow_adapter):
    drop_paths(window, flow_adapter)
    assert window.controller.worker.engine is None
    first_samples = generate_take(window)
    assert get_active_adapters(window) == [(flow_adapter.name, 1)]
    assert np.array_equal(generate_take(window), first_samples)


def test_slider_changes_during_streaming_coalesce_into_one_later_swap(
    window, qtbot, qt_wait_until, engine, flow_adapter
):
    text = f"{TEXT} " * 5
    window.synthesis_form.text_edit.setPlainText(text)
    qtbot.mouseClick(window.synthesis_form.generate_button, LEFT_BUTTON)
    qt_wait_until(lambda: window.player.playback)
    assert window.controller.is_synthesizing

    drop_paths(window, flow_adapter)
    for slider_value in range(100, 151):
        window.stack_panel.adapter_widgets[0].slider.setValue(slider_value)
    qt_wait_until(lambda: window.controller.active_stack)
    assert get_active_adapters(window) == [(flow_adapter.name, 1.5)]
    assert window.controller.worker.engine.counters.merges == 1
    assert np.array_equal(read_track_samples(window.player.current_track), engine.say(text, seed=1).samples)


def test_stack_change_regenerates_take_when_enabled(window, qtbot, generate_take, qt_wait_until, flow_adapter):
    base_samples = generate_take(window)
    base_track = window.player.current_track
    qtbot.mouseClick(window.stack_panel.regenerate_switch, LEFT_BUTTON)
    drop_paths(window, flow_adapter)
    qt_wait_until(lambda: window.player.current_track is not base_track)
    assert not np.array_equal(read_track_samples(window.player.current_track), base_samples)


def test_adapter_stays_usable_after_its_file_is_deleted(window, wait_for_stack, flow_adapter, tmp_path):
    adapter_directory = shutil.copytree(flow_adapter, tmp_path / "copy")
    drop_paths(window, adapter_directory)
    wait_for_stack(("copy", 1))
    shutil.rmtree(adapter_directory)
    window.stack_panel.adapter_widgets[0].strength_spin_box.setValue(-2)
    wait_for_stack(("copy", -2))


def test_undo_does_not_restore_rejected_adapter(window, qtbot, qt_wait_until, flow_adapter, tmp_path):
    invalid_path = tmp_path / "invalid.safetensors"
    invalid_path.write_bytes(b"not tensors")
    drop_paths(window, flow_adapter, invalid_path)
    undo_button = window.stack_panel.undo_button
    qt_wait_until(lambda: get_adapter_names(window) == [flow_adapter.name] and undo_button.isEnabled())
    qtbot.mouseClick(undo_button, LEFT_BUTTON)
    assert get_adapter_names(window) == []


def test_repeated_swaps_do_not_grow_memory(window, qtbot, flow_adapter):
    swap_count = 1100
    warm_up_swap_count = 100

    def swap_strength(slider_value):
        window.stack_panel.adapter_widgets[0].slider.setValue(slider_value)
        # `qtbot.waitUntil` polls every 10 ms, which is too slow for this many swaps.
        wait_until(
            lambda: [selection.strength for selection in window.controller.active_stack] == [slider_value / 100],
            sleep=lambda _: qtbot.wait(1),
        )

    drop_paths(window, flow_adapter)
    rss_bytes = []
    for swap_index in range(swap_count):
        swap_strength(1 + swap_index % 200)
        rss_bytes.append(psutil.Process().memory_info().rss)
    assert window.controller.worker.engine.counters.merges >= swap_count
    assert rss_bytes[-1] - rss_bytes[warm_up_swap_count] < 8 * 2**20


def test_library_match_is_previewed_without_side_effects_then_added(
    window, qtbot, qt_wait_until, wait_for_stack, generate_take, engine
):
    take_samples = generate_take(window)
    press_key(qtbot, Qt.Key.Key_K, CONTROL_MODIFIER)
    qtbot.keyClicks(QApplication.focusWidget(), "slow")
    (entry_widget,) = window.library_panel.entry_widgets

    qtbot.mouseClick(entry_widget.buttons[AdapterAction.PREVIEW], LEFT_BUTTON)
    qt_wait_until(lambda: window.player.preview_playback)
    engine.set_adapters(["storyteller"])
    expected_samples = engine.say("The ferry leaves at dawn, so pack your bag tonight.", seed=1).samples
    assert np.array_equal(read_track_samples(window.player.preview_playback._buffer), expected_samples)
    assert get_active_adapters(window) == []
    assert np.array_equal(read_track_samples(window.player.current_track), take_samples)

    qtbot.mouseClick(entry_widget.buttons[AdapterAction.ADD_TO_STACK], LEFT_BUTTON)
    wait_for_stack(("Storyteller", 1))


def test_library_rescans_when_its_directories_change(window, qtbot, qt_wait_until, flow_adapter, ar_adapter):
    library_panel = window.library_panel
    library_panel.show()
    # Simulate a slow copy: the directory is still empty at the first rescan.
    copy_directory = get_library_directory() / "copy"
    copy_directory.mkdir()
    qtbot.wait(2 * RESCAN_DELAY_MS)
    shutil.copytree(flow_adapter, copy_directory, dirs_exist_ok=True)
    qt_wait_until(lambda: "copy" in [widget.entry.name for widget in library_panel.entry_widgets])

    library_panel.set_watched_directory(ar_adapter.parent)
    assert len(library_panel.entry_widgets) == 6


def save_stack_from_menu(window, stack_name, adapter_path):
    window.stack_panel.switch_stack([])
    drop_paths(window, adapter_path)
    trigger_menu_action(window.stack_menus.stacks_menu, "Save this rack")
    dialog = find_visible_dialog(window, QInputDialog)
    dialog.setTextValue(stack_name)
    dialog.accept()


def test_saved_stacks_switch_by_shortcut_with_undo_and_redo(
    window, qtbot, qt_wait_until, wait_for_stack, flow_adapter, ar_adapter
):
    save_stack_from_menu(window, "Warm & low", flow_adapter)
    save_stack_from_menu(window, "Brisk", ar_adapter)
    window.activateWindow()
    qt_wait_until(window.isActiveWindow)
    window.stack_panel.adapter_widgets[0].slider.setFocus()
    press_key(qtbot, Qt.Key.Key_End)

    press_key(qtbot, Qt.Key.Key_1, CONTROL_MODIFIER)
    wait_for_stack((flow_adapter.name, 1))
    window.stack_panel.add_button.setFocus()
    press_key(qtbot, Qt.Key.Key_Z, CONTROL_MODIFIER)
    wait_for_stack((ar_adapter.name, 2))
    press_key(qtbot, Qt.Key.Key_Y, CONTROL_MODIFIER)
    wait_for_stack((flow_adapter.name, 1))
    press_key(qtbot, Qt.Key.Key_2, CONTROL_MODIFIER)
    wait_for_stack((ar_adapter.name, 1))


def test_exported_stack_is_imported_on_drop(window, qt_wait_until, flow_adapter, tmp_path):
    save_stack_from_menu(window, "Warm & low", flow_adapter)
    trigger_menu_action(window.stack_menus.stacks_menu, "Export", "Warm")
    accept_save_dialog(window, tmp_path / "stack")
    qt_wait_until(lambda: window.status_bar.status_label.text() == "Exported stack.zip")

    remove_stack("Warm & low")
    drop_paths(window, tmp_path / "stack.zip")
    qt_wait_until(lambda: [entry.path for entry in window.stack_panel.entries] == [f"library:{flow_adapter.name}"])


def test_comparison_uses_same_request_and_switches_at_same_relative_position(window, qtbot, qt_wait_until, engine):
    drop_paths(window, BUILT_IN_ADAPTERS_DIRECTORY / "storyteller")
    trigger_menu_action(window.stack_menus.compare_menu, "No adapters")
    qt_wait_until(lambda: not window.controller.is_synthesizing)
    base_samples = engine.say(TEXT, seed=1).samples
    engine.set_adapters(["storyteller"])
    adapted_samples = engine.say(TEXT, seed=1).samples
    player = window.player
    assert np.array_equal(read_track_samples(player.current_track), adapted_samples)

    player.waveform.seek_requested.emit(len(adapted_samples) / 2)
    press_key(qtbot, Qt.Key.Key_B, CONTROL_MODIFIER)
    assert np.array_equal(read_track_samples(player.current_track), base_samples)
    assert player.playback.position == pytest.approx(len(base_samples) / 2, abs=2)
    assert player.switch_track_button.text().strip() == "B"
    assert get_active_adapters(window) == [("Storyteller", 1)]


def test_report_dialog_shows_heat_map(window, qt_wait_until, engine, ar_adapter):
    drop_paths(window, ar_adapter)
    trigger_menu_action(window.stack_panel.adapter_widgets[0].menu_button.popup_menu, "Is it doing anything")
    qt_wait_until(lambda: window.findChild(AdapterReportDialog))
    table = window.findChild(AdapterReportDialog).component_tabs.widget(0)
    (heat_map,) = engine.inspect(ar_adapter).heat_maps
    expected_texts = [f"{100 * effect:.1f}" for effect in heat_map.block_effects["v_proj"]]
    assert [table.item(1, block_index).text() for block_index in range(7)] == expected_texts


def test_stack_is_baked_into_one_adapter(window, qt_wait_until, engine, ar_adapter, tmp_path):
    drop_paths(window, ar_adapter)
    trigger_menu_action(window.stack_menus.stacks_menu, "Bake into one")
    accept_save_dialog(window, tmp_path / "merged")
    qt_wait_until(lambda: window.status_bar.status_label.text() == "Baked merged.zip")
    assert engine.load_adapter(tmp_path / "merged.zip").summary == engine.load_adapter(ar_adapter).summary
