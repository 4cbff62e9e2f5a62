"""File, text and confirmation dialogs.

Each function returns immediately and calls its callback if the user accepts, so playback and progress continue.
"""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QInputDialog, QMessageBox, QWidget

from timbrel.audio import AUDIO_SUFFIXES
from timbrel.library.adapter_files import WEIGHTS_SUFFIXES
from timbrel.projects import SCRIPT_SUFFIXES
from timbrel.utils.files import sanitize_file_stem

type PathCallback = Callable[[Path], None]

FileMode = QFileDialog.FileMode

TEXT_SUFFIXES = (".txt", *SCRIPT_SUFFIXES)
EXPORT_FORMATS_BY_FILTER = {
    "WAV (*.wav)": "wav",
    "FLAC (*.flac)": "flac",
    "MP3 (*.mp3)": "mp3",
    "Ogg Vorbis (*.ogg)": "ogg",
}


def choose_text_file(parent: QWidget, on_selected: PathCallback) -> None:
    name_filters = _build_name_filters("Text", TEXT_SUFFIXES)
    _create_file_dialog(parent, "Open a text", FileMode.ExistingFile, name_filters, on_selected).open()


def choose_audio_file(parent: QWidget, title: str, on_selected: PathCallback) -> None:
    name_filters = _build_name_filters("Sound", AUDIO_SUFFIXES)
    _create_file_dialog(parent, title, FileMode.ExistingFile, name_filters, on_selected).open()


def choose_adapter_files(parent: QWidget, on_selected: PathCallback) -> None:
    name_filters = _build_name_filters("LoRA", (*WEIGHTS_SUFFIXES, ".zip"))
    _create_file_dialog(parent, "Add adapters", FileMode.ExistingFiles, name_filters, on_selected).open()


def choose_model_file(parent: QWidget, on_selected: PathCallback) -> None:
    name_filters = _build_name_filters("GGUF", (".gguf",))
    _create_file_dialog(parent, "Choose a model", FileMode.ExistingFile, name_filters, on_selected).open()


def choose_stack_file(parent: QWidget, on_selected: PathCallback) -> None:
    name_filters = _build_name_filters("Stacks", (".zip",))
    _create_file_dialog(parent, "Import a stack", FileMode.ExistingFile, name_filters, on_selected).open()


def choose_directory(parent: QWidget, title: str, on_selected: PathCallback) -> None:
    _create_file_dialog(parent, title, FileMode.Directory, [], on_selected).open()


def choose_new_directory(parent: QWidget, title: str, on_selected: PathCallback) -> None:
    _create_save_dialog(parent, title, [], on_selected, default_name="baked-model", default_suffix="").open()


def choose_zip_output(parent: QWidget, title: str, default_name: str, on_selected: PathCallback) -> None:
    stem = sanitize_file_stem(default_name)
    _create_save_dialog(parent, title, ["Zip (*.zip)"], on_selected, default_name=stem, default_suffix="zip").open()


def choose_audio_output(
    parent: QWidget, on_selected: PathCallback, default_name: str = "speech", required_format: str | None = None
) -> None:
    """Ask for an audio file to write, in `required_format` (such as "wav") or else in any export format."""
    name_filters = [
        name_filter
        for name_filter, audio_format in EXPORT_FORMATS_BY_FILTER.items()
        if required_format in (None, audio_format)
    ]
    dialog = _create_save_dialog(
        parent, "Export", name_filters, on_selected, default_name=default_name, default_suffix=required_format or "wav"
    )
    dialog.filterSelected.connect(lambda name_filter: dialog.setDefaultSuffix(EXPORT_FORMATS_BY_FILTER[name_filter]))
    dialog.open()


def prompt_for_text(
    parent: QWidget, title: str, label_text: str, default_text: str, on_accepted: Callable[[str], None]
) -> None:
    dialog = QInputDialog(parent)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setWindowTitle(title)
    dialog.setLabelText(label_text)
    dialog.setTextValue(default_text)
    dialog.textValueSelected.connect(on_accepted)
    dialog.open()


def prompt_for_confirmation(parent: QWidget, question: str, on_confirmed: Callable[[], None]) -> None:
    buttons = QMessageBox.StandardButton.Yes | QMessageBox.StandardButton.Cancel
    message_box = QMessageBox(QMessageBox.Icon.Question, "Timbrel", question, buttons, parent)
    message_box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    message_box.setTextFormat(Qt.TextFormat.PlainText)
    message_box.button(QMessageBox.StandardButton.Yes).clicked.connect(on_confirmed)
    message_box.open()


def _build_name_filters(description: str, suffixes: tuple[str, ...]) -> list[str]:
    patterns = " ".join(f"*{suffix}" for suffix in suffixes)
    return [f"{description} ({patterns})", "All files (*)"]


def _create_save_dialog(
    parent: QWidget,
    title: str,
    name_filters: list[str],
    on_selected: PathCallback,
    *,
    default_name: str,
    default_suffix: str,
) -> QFileDialog:
    dialog = _create_file_dialog(parent, title, FileMode.AnyFile, name_filters, on_selected)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(default_suffix)
    dialog.selectFile(default_name)
    return dialog


def _create_file_dialog(
    parent: QWidget, title: str, file_mode: FileMode, name_filters: list[str], on_selected: PathCallback
) -> QFileDialog:
    """Create a file dialog that calls `on_selected` once for each selected path."""

    def handle_selection(file_names: list[str]) -> None:
        for file_name in file_names:
            on_selected(Path(file_name))

    dialog = QFileDialog(parent, title)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setFileMode(file_mode)
    dialog.setNameFilters(name_filters)
    dialog.filesSelected.connect(handle_selection)
    return dialog
