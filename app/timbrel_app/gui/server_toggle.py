"""The status bar's switch for the local API server."""

__lazy_modules__ = ["timbrel_app.server.hosting"]

from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QHBoxLayout, QWidget

from timbrel.worker.thread import EngineWorker
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import Label, ToggleSwitch, add_to_layout
from timbrel_app.server import DEFAULT_PORT
from timbrel_app.server.hosting import Server


class ServerToggle(QWidget):
    """Starts and stops the server in the background, and shows its URL. Requests run on `worker`."""

    changed = Signal()  # a value that is saved in the window state

    def __init__(self, worker: EngineWorker, executor: BackgroundExecutor, allowed_hosts: str) -> None:
        super().__init__()
        self.allowed_hosts = allowed_hosts  # separated by spaces
        self.port = DEFAULT_PORT
        self._worker = worker
        self._executor = executor
        self._server: Server | None = None
        self.switch = ToggleSwitch("Local API")
        self.switch.setToolTip("Let programs on this computer speak through Timbrel, as they would through OpenAI")
        self.url_label = Label("", "muted")
        self.url_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        layout = add_to_layout(QHBoxLayout(self), self.url_label, self.switch)
        layout.setContentsMargins(0, 0, 0, 0)
        self.switch.toggled.connect(self._handle_toggle)
        self.switch.toggled.connect(self.changed)

    def prompt_for_allowed_hosts(self) -> None:
        prompt = "Other names by which programs may address this computer:"
        dialogs.prompt_for_text(self.window(), "Local API", prompt, self.allowed_hosts, self._set_allowed_hosts)

    def shut_down(self) -> None:
        """Stop the server if it is running. Blocks until it has stopped."""
        server = self._server
        self._server = None
        if server:
            server.close()

    def _handle_toggle(self, is_checked: bool) -> None:
        is_running = self._server is not None
        if is_checked != is_running:
            self._run_in_background(self._restart_server if is_checked else self.shut_down)

    def _set_allowed_hosts(self, text: str) -> None:
        self.allowed_hosts = " ".join(text.replace(",", " ").split())
        self.changed.emit()
        if self._server:
            self._run_in_background(self._restart_server)

    def _run_in_background(self, function: Callable[[], None]) -> None:
        self.switch.setEnabled(False)
        self._executor.submit(function, lambda _: None, on_finished=self._update_controls)

    def _restart_server(self) -> None:
        self.shut_down()
        self._server = Server(port=self.port, allowed_hosts=self.allowed_hosts.split())
        self._server.start(self._worker.submit_task)

    def _update_controls(self) -> None:
        self.switch.setChecked(self._server is not None)
        self.switch.setEnabled(True)
        self.url_label.setText(self._server.url if self._server else "")
