"""Combo boxes, spin boxes and the text editor that several pages share."""

from collections.abc import Sequence
from typing import override

from PySide6.QtCore import QMimeData, QSignalBlocker
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QComboBox, QDoubleSpinBox, QPlainTextEdit

from timbrel.library.voices import list_built_in_voices, list_saved_voice_names
from timbrel.types.request import MAX_SPEED, MIN_SPEED, QUALITIES
from timbrel_app.gui.widgets.controls import get_local_paths

MAX_VISIBLE_ITEMS = 30
POPUP_MARGIN_PIXELS = 24


class ComboBox(QComboBox):
    """A combo box that is `width_chars` wide regardless of its items, and that ignores the mouse wheel."""

    def __init__(self, accessible_name: str, width_chars: int) -> None:
        super().__init__(minimumContentsLength=width_chars, maxVisibleItems=MAX_VISIBLE_ITEMS)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setAccessibleName(accessible_name)

    @override
    def showPopup(self) -> None:
        view = self.view()
        view.setMinimumWidth(view.sizeHintForColumn(0) + POPUP_MARGIN_PIXELS)  # or long items would be elided
        super().showPopup()

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # scrolling past a field must not change it


class VoiceComboBox(ComboBox):
    """Lists `fixed_items` (text and value pairs) and then every voice. The voices are reloaded when it opens."""

    def __init__(self, accessible_name: str, width_chars: int, fixed_items: Sequence[tuple[str, object]]) -> None:
        super().__init__(accessible_name, width_chars)
        for text, value in fixed_items:
            self.addItem(text, value)
        self._fixed_item_count = len(fixed_items)
        self.reload_voices()

    def reload_voices(self) -> None:
        """Reload the voices, keeping the selection and emitting no signal."""
        selected_value = self.currentData()
        selected_text = self.currentText()
        with QSignalBlocker(self):
            while self.count() > self._fixed_item_count:
                self.removeItem(self._fixed_item_count)
            for voice in list_built_in_voices():
                self.addItem(voice.name.capitalize(), voice.name)
            for name in list_saved_voice_names():
                self.addItem(name, name)
            self.select_value(selected_value, selected_text)

    def select_value(self, value: object, text: str = "") -> None:
        """Select the item that has `value`.

        An unlisted value, such as a clip's path, is added if `text` is given; otherwise the first item is selected.
        """
        if self.findData(value) < 0 and text:
            self.addItem(text, value)
        self.setCurrentIndex(max(0, self.findData(value)))

    @override
    def showPopup(self) -> None:
        self.reload_voices()
        super().showPopup()


class NumberSpinBox(QDoubleSpinBox):
    """A compact spin box without buttons. With `none_text`, the minimum displays as that text and means None."""

    def __init__(
        self, accessible_name: str, minimum: float, maximum: float, decimals: int, suffix: str = "", none_text: str = ""
    ) -> None:
        super().__init__(decimals=decimals, minimum=minimum, maximum=maximum, suffix=suffix)
        self.setSpecialValueText(none_text)
        self.setAccessibleName(accessible_name)
        self.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.setKeyboardTracking(False)
        self.setCorrectionMode(QDoubleSpinBox.CorrectionMode.CorrectToNearestValue)
        self.setFixedWidth(76)
        self.lineEdit().setAcceptDrops(False)

    @property
    def committed_value(self) -> float | None:
        """The value after committing any text that is still being typed."""
        self.interpretText()
        if self.specialValueText() and self.value() == self.minimum():
            return None
        return self.value()

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class PromptTextEdit(QPlainTextEdit):
    """A plain-text editor that leaves the Tab key and dropped files to its window."""

    def __init__(self, accessible_name: str, placeholder: str, text: str = "") -> None:
        super().__init__(plainText=text, tabChangesFocus=True, placeholderText=placeholder)
        self.setAccessibleName(accessible_name)

    @override
    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        return not get_local_paths(source) and super().canInsertFromMimeData(source)

    def replace_text(self, text: str) -> None:
        """Replace the whole text. Unlike `setPlainText`, this can be undone."""
        self.selectAll()
        self.insertPlainText(text)


def create_speed_spin_box(speed: float = 1) -> NumberSpinBox:
    spin_box = NumberSpinBox("Speed", MIN_SPEED, MAX_SPEED, decimals=2, suffix="×")
    spin_box.setSingleStep(0.05)
    spin_box.setValue(speed)
    return spin_box


def create_quality_combo_box(quality: str) -> ComboBox:
    """Create a combo box of the quality presets, with `quality` selected. "" is the model's default."""
    combo_box = ComboBox("Quality", width_chars=7)
    combo_box.setToolTip("Draft is the quickest. Best takes the most flow steps.")
    combo_box.addItem("Default", "")
    for name in QUALITIES:
        combo_box.addItem(name.capitalize(), name)
    combo_box.setCurrentIndex(max(0, combo_box.findData(quality)))
    return combo_box
