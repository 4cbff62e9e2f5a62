"""The Script page's side panel: each speaker's voice, adapter stack and speed, and the pronunciation table."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, override

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import (
    QFrame,
    QHBoxLayout,
    QHeaderView,
    QTableWidget,
    QTableWidgetItem,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from timbrel.library.adapters import list_adapters, to_adapter_reference
from timbrel.library.stacks import list_saved_stacks
from timbrel.projects.schema import ProjectSettings, SpeakerConfig
from timbrel.types.stack import StackEntry
from timbrel_app.gui.widgets.controls import CardColumn, ElidedLabel, Label, add_to_layout
from timbrel_app.gui.widgets.inputs import ComboBox, VoiceComboBox, create_speed_spin_box
from timbrel_app.gui.widgets.stack_labels import filter_active_entries, format_stack_label

PANEL_WIDTH_PIXELS = 340
WORD_COLUMN, PRONUNCIATION_COLUMN = range(2)

type StackGetter = Callable[[], Sequence[StackEntry]]


class StackOption(NamedTuple):
    """One item of a `StackComboBox`."""

    name: str  # empty for the empty stack
    entries: tuple[StackEntry, ...]


class StackComboBox(ComboBox):
    """Lists the saved stacks, the current stack and each library adapter. The list is refreshed when it opens.

    A speaker stores a copy of the selected entries, so later changes to those stacks do not affect it.
    """

    def __init__(self, config: SpeakerConfig, get_stack_entries: StackGetter) -> None:
        super().__init__("Adapters", 8)
        self._get_stack_entries = get_stack_entries
        self.options = [StackOption(config.stack_name, config.stack)]
        self.addItem(config.stack_name or "No adapters")

    @override
    def showPopup(self) -> None:
        self.reload_stacks()
        super().showPopup()

    def reload_stacks(self) -> None:
        """Rebuild the list and keep the selection, even if its stack no longer exists."""
        selected_option = self.options[self.currentIndex()]
        active_entries = filter_active_entries(self._get_stack_entries())
        active_option = StackOption(format_stack_label(active_entries), active_entries)

        options = [StackOption("", ())]
        options += [StackOption(stack.name, stack.entries) for stack in list_saved_stacks()]
        if active_entries:
            options.append(active_option)
        for adapter in list_adapters():
            entry = StackEntry(to_adapter_reference(adapter.path))
            options.append(StackOption(adapter.name, (entry,)))
        options.append(selected_option)
        self.options = list(dict.fromkeys(options))

        self.clear()
        for option in self.options:
            self.addItem(f"The rack: {option.name}" if option is active_option else option.name or "No adapters")
        self.setCurrentIndex(self.options.index(selected_option))


class SpeakerWidget(QFrame):
    """Edits one speaker's voice, adapter stack and speed."""

    changed = Signal(str, object)  # the speaker, and keywords for `Project.cast`

    def __init__(self, speaker: str, config: SpeakerConfig, get_stack_entries: StackGetter) -> None:
        super().__init__()
        self.setObjectName("card")
        self._speaker = speaker
        name_label = ElidedLabel(speaker, "name")
        self.voice_combo_box = VoiceComboBox(f"{speaker}'s voice", 8, [("Automatic", "")])
        self.voice_combo_box.select_value(config.voice, Path(config.voice).name)
        self.stack_combo_box = StackComboBox(config, get_stack_entries)
        self.speed_spin_box = create_speed_spin_box(config.speed)

        header_row = add_to_layout(
            QHBoxLayout(), name_label, Label("Speed", "detail"), self.speed_spin_box, stretch=name_label
        )
        voice_row = add_to_layout(QHBoxLayout(), self.voice_combo_box, self.stack_combo_box)
        layout = add_to_layout(QVBoxLayout(self), header_row, voice_row)
        layout.setContentsMargins(12, 10, 12, 12)

        self.voice_combo_box.activated.connect(self._on_voice_selected)
        self.stack_combo_box.activated.connect(self._on_stack_selected)
        self.speed_spin_box.valueChanged.connect(self._on_speed_changed)

    def _on_voice_selected(self) -> None:
        self.changed.emit(self._speaker, {"voice": self.voice_combo_box.currentData()})

    def _on_stack_selected(self, index: int) -> None:
        option = self.stack_combo_box.options[index]
        self.changed.emit(self._speaker, {"stack": option.entries, "stack_name": option.name})

    def _on_speed_changed(self, speed: float) -> None:
        self.changed.emit(self._speaker, {"speed": speed})


class PronunciationTable(QTableWidget):
    """An editable table of words and their pronunciations. It ends with an empty row for a new entry."""

    edited = Signal(object)  # all pronunciations, by word

    def __init__(self) -> None:
        super().__init__(0, 2)
        self.setObjectName("grid")
        self.setAccessibleName("Pronunciations")
        self.setHorizontalHeaderLabels(["Written", "Spoken as"])
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.verticalHeader().hide()
        self.setEditTriggers(QTableWidget.EditTrigger.AllEditTriggers)
        self.itemChanged.connect(self._on_item_changed)

    def set_pronunciations(self, pronunciations: Mapping[str, str]) -> None:
        """Replace the contents without emitting `edited`."""
        with QSignalBlocker(self):
            self.setRowCount(0)
            self.setRowCount(len(pronunciations) + 1)
            for row, (word, pronunciation) in enumerate(pronunciations.items()):
                self.setItem(row, WORD_COLUMN, QTableWidgetItem(word))
                self.setItem(row, PRONUNCIATION_COLUMN, QTableWidgetItem(pronunciation))

    def _get_cell_text(self, row: int, column: int) -> str:
        item = self.item(row, column)
        return item.text() if item else ""

    def _on_item_changed(self) -> None:
        row_count = self.rowCount()
        pronunciations = {
            self._get_cell_text(row, WORD_COLUMN): self._get_cell_text(row, PRONUNCIATION_COLUMN)
            for row in range(row_count)
        }
        self.edited.emit(pronunciations)
        if self._get_cell_text(row_count - 1, WORD_COLUMN):
            self.setRowCount(row_count + 1)


class SpeakerPanel(QTabWidget):
    """Holds a tab of `SpeakerWidget`s and a tab with the `PronunciationTable`, and forwards their signals."""

    speaker_changed = Signal(str, object)
    pronunciations_changed = Signal(object)

    def __init__(self, get_stack_entries: StackGetter) -> None:
        super().__init__()
        self.setFixedWidth(PANEL_WIDTH_PIXELS)
        self._get_stack_entries = get_stack_entries
        self.speaker_widgets: dict[str, SpeakerWidget] = {}
        self._speaker_column = CardColumn(QWidget())
        self.pronunciation_table = PronunciationTable()
        self.pronunciation_table.edited.connect(self.pronunciations_changed)

        hint = Label("Click the empty row, and spell a word as it sounds: Siobhan, shiv awn.", "detail", wrap=True)
        pronunciation_tab = QWidget()
        layout = add_to_layout(QVBoxLayout(pronunciation_tab), hint, self.pronunciation_table)
        layout.setContentsMargins(0, 0, 0, 0)
        self.addTab(self._speaker_column, "Cast")
        self.addTab(pronunciation_tab, "Pronunciation")

    def show_settings(self, settings: ProjectSettings | None, speakers: Sequence[str]) -> None:
        """Rebuild both tabs from `settings`. If it is None, clear and disable them."""
        for widget in self.speaker_widgets.values():
            self._speaker_column.delete_card(widget)
        self.speaker_widgets = {}
        if settings:
            for index, speaker in enumerate(speakers):
                widget = SpeakerWidget(speaker, settings.get_speaker_config(speaker), self._get_stack_entries)
                widget.changed.connect(self.speaker_changed)
                self._speaker_column.insert_card(widget, index)
                self.speaker_widgets[speaker] = widget
        self.pronunciation_table.set_pronunciations(settings.pronunciations if settings else {})
        self.setEnabled(settings is not None)
