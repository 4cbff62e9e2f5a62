"""The card of one adapter in the stack panel."""

import itertools
from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtGui import QKeySequence, QMouseEvent, QShortcut
from PySide6.QtWidgets import QDoubleSpinBox, QFrame, QHBoxLayout, QVBoxLayout

from timbrel.library.adapters import resolve_adapter_reference
from timbrel.types.request import MAX_STRENGTH
from timbrel.types.stack import StackEntry
from timbrel.worker.messages import AdapterLoadedEvent, AdapterSelection
from timbrel_app.gui.adapters.actions import AdapterAction
from timbrel_app.gui.adapters.strength_slider import STEPS_PER_UNIT, StrengthSlider
from timbrel_app.gui.widgets.controls import (
    Button,
    ElidedLabel,
    Label,
    MenuButton,
    ToggleSwitch,
    add_to_layout,
    escape_tooltip,
    set_drag_highlight,
)

MENU_TEXTS_BY_ACTION = {
    AdapterAction.INSPECT: "&Is it doing anything?",
    AdapterAction.PREVIEW: "&Hear it alone",
    AdapterAction.COPY_TO_LIBRARY: "&Copy it to the library",
    AdapterAction.EXPORT: "&Share it as one file…",
}

_adapter_ids = itertools.count()


class AdapterWidget(QFrame):
    """Edits one stack entry: whether it is enabled, and its strength. Dragging the card reorders the stack."""

    changed = Signal()
    action_requested = Signal(AdapterAction, Path)
    remove_requested = Signal()
    move_requested = Signal(int)  # the offset in the stack
    dragged_to = Signal(QPoint)  # in global coordinates

    def __init__(self, entry: StackEntry) -> None:
        super().__init__()
        self.adapter_id = next(_adapter_ids)  # the worker reads the file once for each id
        self.path = resolve_adapter_reference(entry.path)
        self.has_voice = False
        self.digest: str | None = None  # None until the worker has read the file
        self._reference = entry.path
        self._is_dragging = False
        self.setObjectName("card")
        self.setToolTip(escape_tooltip(f"{self.path}\nDrag, or press Alt+Up and Alt+Down, to reorder."))
        self._create_widgets()
        self._set_name(self.path.stem)
        self._build_layout()
        self._connect_signals()
        self.set_entry(entry)

    @property
    def entry(self) -> StackEntry:
        return StackEntry(self._reference, self.strength_spin_box.value(), self.switch.isChecked())

    @property
    def selection(self) -> AdapterSelection:
        """The adapter for the worker. A disabled one has strength 0, so that enabling it reads no file."""
        strength = self.strength_spin_box.value() if self.switch.isChecked() else 0.0
        return AdapterSelection(self.adapter_id, self.path, strength)

    def set_entry(self, entry: StackEntry) -> None:
        self.switch.setChecked(entry.enabled)
        self.strength_spin_box.setValue(entry.strength)
        self._handle_edit()

    def show_metadata(self, event: AdapterLoadedEvent) -> None:
        self._set_name(event.name)
        self.has_voice = event.has_voice
        self.digest = event.digest
        self.summary_label.setText(event.summary)
        self.notes_label.setText(" ".join(event.notes))
        self.notes_label.setVisible(bool(event.notes))

    def reload_adapter(self) -> None:
        """Enable the adapter under a new id, which makes the worker read its file again."""
        self.adapter_id = next(_adapter_ids)
        self.switch.setChecked(True)
        self.changed.emit()

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self.switch.setFocus()
            self._set_dragging(True)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._is_dragging:
            self.dragged_to.emit(event.globalPosition().toPoint())

    @override
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        self._set_dragging(False)

    def _create_widgets(self) -> None:
        self.name_label = ElidedLabel("", "name")
        self.summary_label = ElidedLabel("Waiting for the engine…", "detail")
        self.notes_label = Label(style="detail", wrap=True)
        self.notes_label.setContentsMargins(8, 0, 0, 0)
        self.notes_label.hide()
        self.switch = ToggleSwitch()
        self.slider = StrengthSlider()
        self.strength_spin_box = QDoubleSpinBox(minimum=-MAX_STRENGTH, maximum=MAX_STRENGTH, singleStep=0.05)
        self.strength_spin_box.setKeyboardTracking(False)
        self.strength_spin_box.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.strength_spin_box.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.strength_spin_box.setFixedWidth(58)
        self.strength_spin_box.lineEdit().setAcceptDrops(False)
        self.remove_button = Button("xmark", tooltip="Remove (Delete)", style="quiet")
        self.menu_button = MenuButton("ellipsis", tooltip="More", style="quiet")
        self.tab_stops = (self.switch, self.slider, self.strength_spin_box, self.menu_button, self.remove_button)

    def _build_layout(self) -> None:
        drag_handle = Button("grip-vertical", style="quiet")
        drag_handle.setEnabled(False)  # decorative: the whole card is draggable
        drag_handle.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        title_column = add_to_layout(QVBoxLayout(), self.name_label, self.summary_label)
        title_column.setSpacing(1)
        header_row = QHBoxLayout()
        add_to_layout(header_row, drag_handle, title_column, self.switch, self.remove_button, stretch=title_column)
        strength_row = QHBoxLayout()
        add_to_layout(strength_row, self.slider, self.strength_spin_box, self.menu_button, stretch=self.slider)
        layout = add_to_layout(QVBoxLayout(self), header_row, strength_row, self.notes_label)
        layout.setContentsMargins(6, 10, 10, 10)

    def _connect_signals(self) -> None:
        for action, text in MENU_TEXTS_BY_ACTION.items():
            self.menu_button.popup_menu.addAction(text, partial(self._request_action, action))
        self.slider.valueChanged.connect(lambda steps: self.strength_spin_box.setValue(steps / STEPS_PER_UNIT))
        self.strength_spin_box.valueChanged.connect(self._handle_edit)
        self.switch.toggled.connect(self._handle_edit)
        self.remove_button.clicked.connect(self.remove_requested)
        handlers_by_shortcut = {
            "Delete": self.remove_requested.emit,
            "Alt+Up": lambda: self.move_requested.emit(-1),
            "Alt+Down": lambda: self.move_requested.emit(1),
        }
        for key_sequence, handler in handlers_by_shortcut.items():
            shortcut = QShortcut(QKeySequence(key_sequence), self, handler)
            shortcut.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)

    def _request_action(self, action: AdapterAction) -> None:
        self.action_requested.emit(action, self.path)

    def _set_dragging(self, is_dragging: bool) -> None:
        self._is_dragging = is_dragging
        set_drag_highlight(self, is_dragging)

    def _set_name(self, name: str) -> None:
        self.name_label.setText(name)
        self.switch.setAccessibleName(f"Use {name}")
        self.slider.setAccessibleName(f"Strength of {name}")
        self.strength_spin_box.setAccessibleName(f"Strength of {name}, as a number")
        self.menu_button.setAccessibleName(f"More for {name}")
        self.remove_button.setAccessibleName(f"Remove {name}")

    def _handle_edit(self) -> None:
        self.slider.setValue(round(self.strength_spin_box.value() * STEPS_PER_UNIT))
        self.slider.is_active = self.switch.isChecked()
        self.slider.update()
        self.changed.emit()
