"""The doctor dialog, which shows diagnostics and reports unexpected errors."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from PySide6.QtCore import QUrl, Signal
from PySide6.QtGui import QDesktopServices, QGuiApplication
from PySide6.QtWidgets import QDialog, QGridLayout, QHBoxLayout, QVBoxLayout, QWidget

from timbrel.utils.files import create_directory
from timbrel.utils.progress import ProgressMonitor
from timbrel_app import doctor, logs
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets.controls import Button, Label, add_to_layout, get_icon

log = logging.getLogger(__name__)

PACKAGE_LOGGER_NAMES = ("timbrel", "timbrel_app")
ICON_COLUMN, SUBJECT_COLUMN, MESSAGE_COLUMN = range(3)
ICON_SIZE_PIXELS = 18
ICONS_BY_LEVEL = {  # icon name and color
    "fine": ("circle-check", "#3a9a5c"),
    "note": ("circle-info", None),
    "fault": ("triangle-exclamation", "#d2452f"),
}


class DoctorDialog(QDialog):
    """Runs the diagnostics in the background, and shows each result as it arrives."""

    error_occurred = Signal()  # an unexpected error is about to be shown

    def __init__(self, parent: QWidget, controller: EngineController, executor: BackgroundExecutor) -> None:
        super().__init__(parent)
        self.setWindowTitle("Doctor")
        self._controller = controller
        self._executor = executor
        self._is_running = False
        self.results: list[doctor.DiagnosticResult] = []
        self._result_labels: list[Label] = []
        self.status_label = Label(wrap=True)
        self.rerun_button = Button("rotate", "Check again")
        self.logs_button = Button("folder-open", "Show the logs")
        self.copy_button = Button(
            "copy", "Copy the report", tooltip="It holds none of your text or audio", style="primary"
        )

        self._results_grid = QGridLayout()
        self._results_grid.setColumnStretch(MESSAGE_COLUMN, 1)
        actions_row = add_to_layout(QHBoxLayout(), self.rerun_button, self.logs_button, None, self.copy_button)
        layout = add_to_layout(QVBoxLayout(self), self.status_label, self._results_grid, None, actions_row)
        layout.setContentsMargins(18, 16, 18, 16)
        layout.setSpacing(12)
        self.resize(640, 460)

        self.rerun_button.clicked.connect(lambda: self.run_diagnostics())
        self.logs_button.clicked.connect(self._open_log_directory)
        self.copy_button.clicked.connect(self._copy_report)

    def run_diagnostics(self, message: str = "") -> None:
        """Show the dialog, and start the diagnostics unless they are running. `message` replaces the status text."""
        self.show()
        self.status_label.setText(message or "Checking…")
        if self._is_running:
            return
        model = self._controller.model

        def post_results() -> None:
            monitor = ProgressMonitor(cancel_event=self._executor.shutdown_event)
            for result in doctor.run_diagnostics(model, monitor):
                self._executor.post_callback(self._add_result, result)

        def on_finished() -> None:
            failure_count = sum(result.level == "fault" for result in self.results)
            summary = f"{failure_count} of these need mending." if failure_count else "Nothing needs mending."
            self.status_label.setText(message or summary)
            self._set_running(False)

        self._clear_results()
        self._set_running(True)
        self._executor.submit(post_results, lambda _: None, on_finished)

    def post_error(self, error_type: type[BaseException]) -> None:
        """Show an unexpected error of `error_type`. May be called from any thread."""
        self._executor.post_callback(self._show_error, error_type.__name__)

    def _show_error(self, error_name: str) -> None:
        self.error_occurred.emit()
        if not self.isVisible():  # an error may repeat many times a second
            self.run_diagnostics(
                f"Something went wrong inside Timbrel ({error_name}). Your text, rack, takes and projects are saved, "
                "and you can carry on. If it happens again, copy this report and send it with a note of what you were "
                "doing."
            )

    def _set_running(self, is_running: bool) -> None:
        self._is_running = is_running
        self.rerun_button.setEnabled(not is_running)
        self.copy_button.setEnabled(not is_running)

    def _clear_results(self) -> None:
        while self._result_labels:
            self._result_labels.pop().deleteLater()
        self.results = []

    def _add_result(self, result: doctor.DiagnosticResult) -> None:
        icon_name, color = ICONS_BY_LEVEL[result.level]
        icon_label = Label()
        icon_label.setPixmap(get_icon(icon_name, color=color).pixmap(ICON_SIZE_PIXELS))
        icon_label.setAccessibleName(result.level)
        labels_by_column = {
            ICON_COLUMN: icon_label,
            SUBJECT_COLUMN: Label(result.subject, "name"),
            MESSAGE_COLUMN: Label(f"{result.message}\n{result.suggested_fix}".strip(), wrap=True),
        }
        row_index = len(self.results)
        for column, label in labels_by_column.items():
            self._results_grid.addWidget(label, row_index, column)
            self._result_labels.append(label)
        self.results.append(result)

    def _open_log_directory(self) -> None:
        log_directory = create_directory(logs.get_log_directory())
        QDesktopServices.openUrl(QUrl.fromLocalFile(log_directory))

    def _copy_report(self) -> None:
        QGuiApplication.clipboard().setText(doctor.format_report(self.results))


class _ErrorDialogHandler(logging.Handler):
    """Forwards the type of each logged exception to a `DoctorDialog`."""

    def __init__(self, dialog: DoctorDialog) -> None:
        super().__init__(logging.ERROR)
        self._dialog = dialog

    @override
    def emit(self, record: logging.LogRecord) -> None:
        error_type = record.exc_info[0] if record.exc_info else None
        if error_type:
            self._dialog.post_error(error_type)


@contextmanager
def report_unexpected_errors(dialog: DoctorDialog) -> Iterator[None]:
    """Log the uncaught exceptions of all threads, and open `dialog` for each exception that Timbrel logs."""
    original_sys_hook = sys.excepthook
    original_threading_hook = threading.excepthook
    handler = _ErrorDialogHandler(dialog)
    sys.excepthook = lambda _type, error, _traceback: log.error("Unexpected error", exc_info=error)
    threading.excepthook = lambda args: log.error("Unexpected error", exc_info=args.exc_value)
    for logger_name in PACKAGE_LOGGER_NAMES:
        logging.getLogger(logger_name).addHandler(handler)
    try:
        yield
    finally:
        sys.excepthook = original_sys_hook
        threading.excepthook = original_threading_hook
        for logger_name in PACKAGE_LOGGER_NAMES:
            logging.getLogger(logger_name).removeHandler(handler)
