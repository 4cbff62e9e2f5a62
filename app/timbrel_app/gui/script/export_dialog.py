"""The dialog that collects a project's export options."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QFormLayout, QHBoxLayout, QPushButton, QWidget

from timbrel.projects import DEFAULT_LOUDNESS_LUFS, MAX_LOUDNESS_LUFS, MIN_LOUDNESS_LUFS
from timbrel.utils.files import find_unused_path, sanitize_file_stem
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import Button, Label, ToggleSwitch, add_to_layout
from timbrel_app.gui.widgets.inputs import ComboBox, NumberSpinBox

SPLIT_MODES_BY_LABEL = {"One file": None, "A file for each chapter": "chapter", "A file for each line": "line"}

type ExportCallback = Callable[[Path, dict[str, Any]], None]


class ExportDialog(QDialog):
    """Asks for the options and the output path, then passes the path and `Project.export`'s keywords to `on_export`."""

    def __init__(self, parent: QWidget, project_title: str, on_export: ExportCallback) -> None:
        super().__init__(parent)
        self.setWindowTitle("Export the script")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._parent_widget = parent
        self._project_title = project_title
        self._on_export = on_export

        self.split_combo_box = ComboBox("Files", 22)
        for label, split_mode in SPLIT_MODES_BY_LABEL.items():
            self.split_combo_box.addItem(label, split_mode)
        self.format_combo_box = ComboBox("Format", 22)
        for name_filter, audio_format in dialogs.EXPORT_FORMATS_BY_FILTER.items():
            label, _, _ = name_filter.partition(" (")
            self.format_combo_box.addItem(label, audio_format)
        self.loudness_spin_box = NumberSpinBox("Loudness", MIN_LOUDNESS_LUFS, MAX_LOUDNESS_LUFS, 0)
        self.loudness_spin_box.setValue(DEFAULT_LOUDNESS_LUFS)
        self.subtitles_switch = ToggleSwitch("Subtitles (.srt)")
        self.export_button = Button("arrow-up-from-bracket", "Export…", style="primary")
        self.export_button.setDefault(True)
        self.cancel_button = QPushButton("Cancel")
        self._build_layout()

        self.export_button.clicked.connect(self._choose_output_path)
        self.cancel_button.clicked.connect(self.reject)

    def _build_layout(self) -> None:
        loudness_hint = Label("LUFS: −23 for broadcast, −19 for books, −16 for video", "detail")
        layout = QFormLayout(self)
        layout.setSpacing(12)
        layout.setContentsMargins(18, 16, 18, 16)
        layout.addRow(Label("Files", "muted"), self.split_combo_box)
        layout.addRow(Label("Format", "muted"), self.format_combo_box)
        layout.addRow(Label("Loudness", "muted"), add_to_layout(QHBoxLayout(), self.loudness_spin_box, loudness_hint))
        layout.addRow("", self.subtitles_switch)
        layout.addRow(add_to_layout(QHBoxLayout(), None, self.cancel_button, self.export_button))

    def _choose_output_path(self) -> None:
        split_mode = self.split_combo_box.currentData()
        audio_format = self.format_combo_box.currentData()
        options = {
            "split": split_mode,
            "kind": audio_format,
            "loudness": self.loudness_spin_box.committed_value,
            "subtitles": self.subtitles_switch.isChecked(),
        }
        file_stem = sanitize_file_stem(self._project_title)
        on_export = self._on_export  # the callbacks outlive this dialog, which is deleted on close

        def export_to_file(path: Path) -> None:
            on_export(path, options)

        def export_to_subdirectory(parent_directory: Path) -> None:
            on_export(find_unused_path(parent_directory, file_stem), options)

        self.accept()
        if split_mode:
            dialogs.choose_directory(self._parent_widget, "Export into a new folder in", export_to_subdirectory)
        else:
            dialogs.choose_audio_output(self._parent_widget, export_to_file, file_stem, audio_format)
