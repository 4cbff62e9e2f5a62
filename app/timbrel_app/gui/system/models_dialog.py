"""The dialog that selects a model, downloads Vevo2 and runs the self-check."""

import threading
from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QDialog, QFrame, QHBoxLayout, QLayout, QPushButton, QVBoxLayout, QWidget

from timbrel.errors import TimbrelError
from timbrel.library import models
from timbrel.utils.progress import Progress, ProgressMonitor
from timbrel_app.gui.engine_controller import EngineController, TaskCallbacks, create_task
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import Button, Label, ToggleSwitch, add_to_layout
from timbrel_app.gui.widgets.status import LabeledProgressBar


class ModelsDialog(QDialog):
    """Lists the catalog's models. A download continues while the dialog is closed."""

    def __init__(self, parent: QWidget, controller: EngineController, executor: BackgroundExecutor) -> None:
        super().__init__(parent)
        self.setWindowTitle("Models")
        self._controller = controller
        self._executor = executor
        self._cancel_event: threading.Event | None = None  # None unless a download is running

        self.use_buttons = {model_name: QPushButton() for model_name in models.MODEL_DESCRIPTIONS}
        self.license_label = Label(models.VEVO2_TERMS, "muted", wrap=True)
        self.license_switch = ToggleSwitch("I accept the licence")
        self.download_button = Button("download", "Download", style="primary")
        self.stop_button = Button("stop", "Stop")
        self.status_label = Label("", wrap=True)
        self.progress_bar = LabeledProgressBar(self.status_label)
        self.directory_button = Button("folder-open", "Use a folder…")
        self.file_button = Button("file", "Use a GGUF file…")
        self.self_check_button = Button("stethoscope", "Check this model")
        self._build_layout()

        for model_name, button in self.use_buttons.items():
            button.clicked.connect(lambda _checked=False, model_name=model_name: self._load_model(model_name))
        self.directory_button.clicked.connect(
            partial(dialogs.choose_directory, self, "Choose a model's folder", self._load_model)
        )
        self.file_button.clicked.connect(partial(dialogs.choose_model_file, self, self._load_model))
        self.license_switch.toggled.connect(self._update_controls)
        self.download_button.clicked.connect(self._start_download)
        self.stop_button.clicked.connect(self.cancel_download)
        self.self_check_button.clicked.connect(self._start_self_check)

    def cancel_download(self) -> None:
        if self._cancel_event:
            self._cancel_event.set()

    @override
    def showEvent(self, event: QShowEvent) -> None:
        self._update_controls()
        super().showEvent(event)

    def _build_layout(self) -> None:
        download_row = add_to_layout(
            QHBoxLayout(), self.license_switch, self.progress_bar, None, self.stop_button, self.download_button
        )
        starter_frame = self._create_model_frame("starter")
        vevo2_frame = self._create_model_frame("vevo2", self.license_label, download_row)
        actions_row = add_to_layout(
            QHBoxLayout(), self.directory_button, self.file_button, None, self.self_check_button
        )
        layout = add_to_layout(QVBoxLayout(self), starter_frame, vevo2_frame, self.status_label, None, actions_row)
        layout.setContentsMargins(18, 16, 18, 16)
        layout.setSpacing(12)
        self.resize(560, 400)

    def _create_model_frame(self, model_name: str, *extra_rows: Label | QLayout) -> QFrame:
        """Create a frame with a model's name, description and Use button, followed by `extra_rows`."""
        frame = QFrame()
        frame.setObjectName("card")
        name_label = Label(model_name.capitalize(), "name")
        description_label = Label(models.MODEL_DESCRIPTIONS[model_name], "muted", wrap=True)
        text_column = add_to_layout(QVBoxLayout(), name_label, description_label)
        header_row = add_to_layout(QHBoxLayout(), text_column, self.use_buttons[model_name], stretch=text_column)
        layout = add_to_layout(QVBoxLayout(frame), header_row, *extra_rows)
        layout.setContentsMargins(14, 12, 14, 12)
        return frame

    def _update_controls(self) -> None:
        for model_name, button in self.use_buttons.items():
            is_current = model_name == self._controller.model
            button.setVisible(models.is_model_available(model_name))
            button.setText("In use" if is_current else "Use")
            button.setEnabled(not is_current)
        is_missing = not models.is_model_available("vevo2")
        is_downloading = self._cancel_event is not None
        self.license_switch.setVisible(is_missing and not is_downloading)
        self.download_button.setVisible(is_missing and not is_downloading)
        self.progress_bar.setVisible(is_downloading)
        self.stop_button.setVisible(is_downloading)
        self.license_label.setVisible(is_missing)
        self.download_button.setEnabled(self.license_switch.isChecked())

    def _load_model(self, model: Path | str) -> None:
        self._controller.load_model(model)
        self.status_label.setText(f"Using {model}" if isinstance(model, Path) else "")
        self._update_controls()

    def _start_download(self) -> None:
        """Download Vevo2 in the background, then load it and run the self-check."""
        cancel_event = threading.Event()
        on_progress = partial(self._executor.post_callback, self.progress_bar.show_progress)

        def download_model() -> str | None:
            """Return an error message, or None on success."""
            try:
                models.download_vevo2(ProgressMonitor(on_progress, cancel_event))
            except TimbrelError as error:
                return "Stopped. Download carries on from here." if cancel_event.is_set() else str(error)
            return None

        def on_finished() -> None:
            self._cancel_event = None
            self._update_controls()

        def on_result(error_message: str | None) -> None:
            if not error_message:
                self._load_model("vevo2")
                self._start_self_check()
            self.status_label.setText(error_message or "Checking that it works…")

        self._cancel_event = cancel_event
        self._executor.submit(download_model, on_result, on_finished)
        self._update_controls()

    def _start_self_check(self) -> None:
        """Run the current model's self-check, and show the dialog with the result."""

        def on_output(output: object) -> None:
            if isinstance(output, Progress):
                self.progress_bar.show_progress(output)
            else:
                self.status_label.setText(str(output))

        def on_finished(error_message: str | None) -> None:
            self.self_check_button.setEnabled(True)
            if error_message:
                self.status_label.setText(error_message)
            self.show()

        self.self_check_button.setEnabled(False)
        task = create_task(
            lambda engine, monitor: engine.self_check(on_progress=monitor.on_progress, stop=monitor.cancel_event)
        )
        self._controller.submit_task(task, TaskCallbacks(on_output, on_finished))
