"""The adapter stack panel, which the user interface calls the rack."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path

from PySide6.QtCore import QPoint, QSignalBlocker, Qt, QTimer, Signal
from PySide6.QtWidgets import QHBoxLayout, QVBoxLayout, QWidget

from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY, to_adapter_reference
from timbrel.types.stack import StackEntry
from timbrel.worker.messages import AdapterLoadedEvent, AdapterRejectedEvent, AdapterSelection
from timbrel_app.gui.adapters.actions import AdapterAction
from timbrel_app.gui.adapters.adapter_widget import AdapterWidget
from timbrel_app.gui.adapters.undo_stack import UndoStack
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.widgets.controls import Button, CardColumn, Label, MenuButton, ToggleSwitch, add_to_layout

DEBOUNCE_INTERVAL_MS = 350
DROP_HINT_TEXT = "Drop LoRA adapters here,\nor a folder of recordings to train one"


class AdapterStackPanel(QWidget):
    """An ordered list of adapter widgets. It sends every change to the controller, and keeps a stack per model."""

    changed = Signal()
    editing_finished = Signal()  # nothing has changed for DEBOUNCE_INTERVAL_MS, and no slider is held
    action_requested = Signal(AdapterAction, Path)
    failed = Signal(str)

    def __init__(
        self,
        controller: EngineController,
        entries: Sequence[StackEntry],
        inactive_stacks: Mapping[str, list[StackEntry]],
    ) -> None:
        super().__init__()
        self._controller = controller
        self.inactive_stacks = dict(inactive_stacks)  # of the models that are not loaded, by model
        self.adapter_widgets: list[AdapterWidget] = []
        self._added_ids: set[int] = set()  # of the adapters that the user added; a restored stack is kept as it is
        self.setFixedWidth(340)
        self._create_widgets()
        self._build_layout()

        self.changed.connect(lambda: controller.set_stack(self.selections))
        controller.model_changed.connect(self._switch_model)
        controller.adapter_loaded.connect(self._handle_adapter_loaded)
        controller.adapter_rejected.connect(self._handle_adapter_rejected)
        controller.stack_rejected.connect(self._revert_to_active_stack)
        self._set_entries(entries)

        self.undo_stack = UndoStack(self.entries)
        self._debounce_timer = QTimer(self, singleShot=True, interval=DEBOUNCE_INTERVAL_MS)
        self._debounce_timer.timeout.connect(self._finish_editing)
        self.changed.connect(self._debounce_timer.start)

    @property
    def selections(self) -> tuple[AdapterSelection, ...]:
        return tuple(widget.selection for widget in self.adapter_widgets)

    @property
    def entries(self) -> tuple[StackEntry, ...]:
        return tuple(widget.entry for widget in self.adapter_widgets)

    def add_adapter(self, path: Path) -> None:
        """Append the adapter at `path`. One that is already in the stack is reloaded: it may have been retrained."""
        self.undo_stack.push_snapshot(self.entries)
        for widget in self.adapter_widgets:
            if widget.path == path.absolute():
                widget.reload_adapter()
                return
        widget = self._append_widget(StackEntry(to_adapter_reference(path)))
        self._added_ids.add(widget.adapter_id)
        self._move_widget(widget, len(self.adapter_widgets) - 1)

    def remove_adapter(self, widget: AdapterWidget) -> None:
        self.adapter_widgets.remove(widget)
        self._column.delete_card(widget)
        self.changed.emit()

    def disable_voice_adapters(self) -> None:
        """Disable every adapter that comes with a voice."""
        for widget in self.adapter_widgets:
            if widget.has_voice:
                widget.switch.setChecked(False)

    def switch_stack(self, entries: Sequence[StackEntry]) -> None:
        """Replace the whole stack, as one undoable step."""
        self.undo_stack.push_snapshot(self.entries)
        self._set_entries(entries)

    def move_in_undo_stack(self, offset: int) -> None:
        """Undo (`offset` -1) or redo (`offset` 1)."""
        self.undo_stack.push_snapshot(self.entries)
        self._set_entries(self.undo_stack.move_index(offset))

    def _create_widgets(self) -> None:
        self.undo_button = Button("rotate-left", tooltip="Undo the last change to the rack (Ctrl+Z)", style="quiet")
        self.library_button = Button("book-open", "Library", "Ctrl+K")
        self.add_button = MenuButton("plus", "Add")
        self.stacks_button = MenuButton("layer-group", "Stacks", "Save this rack, or switch to a saved one")
        self.compare_button = MenuButton("code-compare", "A/B", "Hear the same line and seed under another stack")
        self.drop_hint = Label(DROP_HINT_TEXT, "dropHint", wrap=True)
        self.drop_hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.regenerate_switch = ToggleSwitch("Speak again after each change")
        self._column = CardColumn(self.drop_hint)

    def _build_layout(self) -> None:
        heading = Label("Adapters", "heading")
        header_row = add_to_layout(QHBoxLayout(), heading, None, self.undo_button, self.library_button, self.add_button)
        menu_row = add_to_layout(QHBoxLayout(), self.stacks_button, self.compare_button)
        layout = QVBoxLayout(self)
        add_to_layout(layout, header_row, self._column, menu_row, self.regenerate_switch, stretch=self._column)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(10)

    def _set_entries(self, entries: Sequence[StackEntry]) -> None:
        """Show `entries` and emit `changed` once. Widgets are reused, so that their files are not read again."""
        unused_widgets = list(self.adapter_widgets)
        with QSignalBlocker(self):
            for index, entry in enumerate(entries):
                widget = next((candidate for candidate in unused_widgets if candidate.entry.path == entry.path), None)
                if widget is None:
                    widget = self._append_widget(entry)
                else:
                    unused_widgets.remove(widget)
                    widget.set_entry(entry)
                self._move_widget(widget, index)
            for widget in unused_widgets:
                self.remove_adapter(widget)
        self.changed.emit()

    def _switch_model(self, previous_model: str, model: str) -> None:
        entries = list(self.entries)
        self.inactive_stacks[previous_model] = entries
        # A model that has no stack yet, such as a quantized copy, keeps the adapters that fit it.
        self._set_entries(self.inactive_stacks.pop(model, entries))

    def _find_widget(self, adapter_id: int) -> AdapterWidget | None:
        return next((widget for widget in self.adapter_widgets if widget.adapter_id == adapter_id), None)

    def _handle_adapter_loaded(self, event: AdapterLoadedEvent) -> None:
        """Show the adapter's metadata. An added copy of an adapter in the stack enables that one instead."""
        widget = self._find_widget(event.adapter_id)
        if widget is None:
            return
        others = (other for other in self.adapter_widgets if other is not widget)
        original = next((other for other in others if other.digest == event.digest), None)
        if original and event.adapter_id in self._added_ids:
            self.remove_adapter(widget)
            original.switch.setChecked(True)
            self.failed.emit(f"{widget.path.name} is already in the rack, as {original.name_label.text()}.")
        else:
            widget.show_metadata(event)
        self._added_ids.discard(event.adapter_id)

    def _handle_adapter_rejected(self, event: AdapterRejectedEvent) -> None:
        widget = self._find_widget(event.adapter_id)
        if widget is None:
            return
        # Built-in adapters fit only the starter model, so a disabled one is removed without a message.
        is_built_in = widget.path.parent == BUILT_IN_ADAPTERS_DIRECTORY
        if not is_built_in or widget.switch.isChecked():
            self.failed.emit(event.message)
        self.undo_stack.purge_adapter(widget.entry.path)
        self.remove_adapter(widget)

    def _revert_to_active_stack(self) -> None:
        """Show the stack that the engine still uses, after it rejected another."""
        strengths_by_id = {selection.adapter_id: selection.strength for selection in self._controller.active_stack}
        for widget in self.adapter_widgets:
            strength = strengths_by_id.get(widget.adapter_id)
            if strength:
                widget.strength_spin_box.setValue(strength)
            widget.switch.setChecked(bool(strength))

    def _append_widget(self, entry: StackEntry) -> AdapterWidget:
        """Create a widget at the end of `adapter_widgets`. `_move_widget` must then add it to the layout."""
        widget = AdapterWidget(entry)
        widget.changed.connect(self.changed)
        widget.action_requested.connect(self.action_requested)
        widget.remove_requested.connect(lambda: self._handle_remove_request(widget))
        widget.move_requested.connect(lambda offset: self._handle_move_request(widget, offset))
        widget.dragged_to.connect(lambda global_position: self._handle_drag(widget, global_position))
        self.adapter_widgets.append(widget)
        return widget

    def _move_widget(self, widget: AdapterWidget, index: int) -> None:
        """Move `widget` to `index`, clamped to the stack, and update the tab order."""
        index = max(0, min(index, len(self.adapter_widgets) - 1))
        self.adapter_widgets.remove(widget)
        self.adapter_widgets.insert(index, widget)
        self._column.insert_card(widget, index)
        if self.isVisible():
            self._column.ensureWidgetVisible(widget, 0, 0)
        tab_stops = chain.from_iterable(adapter_widget.tab_stops for adapter_widget in self.adapter_widgets)
        for previous_stop, next_stop in pairwise([self.add_button, *tab_stops, self.stacks_button]):
            QWidget.setTabOrder(previous_stop, next_stop)
        self.changed.emit()

    def _handle_remove_request(self, widget: AdapterWidget) -> None:
        self.undo_stack.push_snapshot(self.entries)
        self.remove_adapter(widget)

    def _handle_move_request(self, widget: AdapterWidget, offset: int) -> None:
        self._move_widget(widget, self.adapter_widgets.index(widget) + offset)

    def _handle_drag(self, widget: AdapterWidget, global_position: QPoint) -> None:
        """Move `widget` below every other widget whose center is above the pointer."""
        other_widgets = [other for other in self.adapter_widgets if other is not widget]
        target_index = sum(other.mapFromGlobal(global_position).y() > other.height() / 2 for other in other_widgets)
        if target_index != self.adapter_widgets.index(widget):
            self._move_widget(widget, target_index)

    def _finish_editing(self) -> None:
        if any(widget.slider.isSliderDown() for widget in self.adapter_widgets):
            self._debounce_timer.start()
            return
        self.undo_stack.push_snapshot(self.entries)
        self.editing_finished.emit()
