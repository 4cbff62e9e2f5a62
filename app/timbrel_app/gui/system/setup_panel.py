"""The panel that installs or repairs the PyTorch runtime of an installed copy."""

__lazy_modules__ = ["timbrel_app.installer.wheels", "timbrel_app.installer.plan"]

import threading
import time
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFrame, QHBoxLayout, QLineEdit, QVBoxLayout

from timbrel.errors import TimbrelError
from timbrel.utils.progress import Progress, ProgressMonitor
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import Button, Label, MenuButton, add_to_layout
from timbrel_app.gui.widgets.status import LabeledProgressBar
from timbrel_app.installer.gpu import detect_gpu
from timbrel_app.installer.plan import InstallPlan
from timbrel_app.installer.runtime import RuntimeDirectory, activate_runtime, has_torch, load_runtimes
from timbrel_app.installer.wheels import install_runtime

MIN_PROGRESS_INTERVAL_SECONDS = 0.05


class SetupPanel(QFrame):
    """Shows the install plan and runs it in the background. It is not modal, so the window stays usable."""

    torch_ready = Signal()  # emitted at most once
    restart_requested = Signal()

    def __init__(self, executor: BackgroundExecutor, last_shown_plan: str) -> None:
        """`last_shown_plan` is the text of the plan that the user last saw, so that it is not shown on every start."""
        super().__init__()
        self.setObjectName("card")
        self._executor = executor
        self.last_shown_plan = last_shown_plan
        self._is_engine_started = False
        self._plan: InstallPlan | None = None
        self._cancel_event: threading.Event | None = None  # None unless an installation is running

        self.description_label = Label(wrap=True)
        self.status_label = Label("", "muted", wrap=True)
        self.progress_bar = LabeledProgressBar(self.status_label)
        self.mirror_edit = QLineEdit(placeholderText="A mirror's address (optional)")
        self.mirror_edit.setAccessibleName("Mirror")
        self.mirror_edit.setMinimumWidth(320)
        self.offline_button = MenuButton("folder-open", "Offline")
        self.repair_button = Button("wrench", "Repair")
        self.stop_button = Button("stop", "Stop")
        self.install_button = Button("download", "Download and install", style="primary")
        self.restart_button = Button("rotate", "Restart Timbrel", style="primary")
        self.dismiss_button = Button("xmark", tooltip="Close", style="quiet")
        self._build_layout()

        self.offline_button.popup_menu.addAction("Copy the files' addresses", self._copy_wheel_urls)
        self.offline_button.popup_menu.addAction(
            "Install from a folder…", partial(dialogs.choose_directory, self, "Install from", self.start_installation)
        )
        self.install_button.clicked.connect(lambda: self.start_installation(self.mirror_edit.text()))
        self.repair_button.clicked.connect(lambda: self.start_installation(self.mirror_edit.text(), repair=True))
        self.stop_button.clicked.connect(self.cancel_installation)
        self.restart_button.clicked.connect(self.restart_requested)
        self.dismiss_button.clicked.connect(self.hide)
        self.restart_button.hide()
        self.hide()

    def check_installation(self) -> None:
        """Start the engine if torch is available, and show the install plan: once, or on every start without torch."""
        self._start_engine_if_possible()
        if load_runtimes():
            self.show_install_plan(only_if_new=self._is_engine_started)

    def show_install_plan(self, only_if_new: bool = False) -> None:
        """Detect the GPU in the background, and show the plan for it.

        With `only_if_new`, stay hidden if the user has seen that plan or its runtime is installed.
        """

        def on_plan_ready(plan: InstallPlan) -> None:
            plan_text = plan.hardware_summary + plan.download_summary
            is_new = plan_text != self.last_shown_plan
            self._plan = plan
            self.last_shown_plan = plan_text
            self.description_label.setText(f"{plan.hardware_summary} {plan.download_summary}")
            self._update_controls()
            if not only_if_new or (is_new and not (plan.runtime and plan.is_installed)):
                self.show()
            if not self._is_engine_started:
                self.install_button.setFocus()

        self._executor.submit(lambda: InstallPlan.from_gpu(detect_gpu()), on_plan_ready)

    def start_installation(self, source: Path | str, repair: bool = False) -> None:
        """Install the plan's runtime from `source`: a directory of wheels, a mirror's URL, or "" for the default."""
        plan = self._plan
        assert plan
        cancel_event = threading.Event()
        last_progress_time = 0.0

        def on_progress(progress: Progress) -> None:
            nonlocal last_progress_time
            now = time.monotonic()
            if progress.fraction is None or now > last_progress_time + MIN_PROGRESS_INTERVAL_SECONDS:
                last_progress_time = now
                self._executor.post_callback(self.progress_bar.show_progress, progress)

        def run_installer() -> tuple[bool, str]:
            """Return whether the installation succeeded, and the message to show."""
            assert plan.runtime
            try:
                probe_result = install_runtime(plan.runtime, source, ProgressMonitor(on_progress, cancel_event), repair)
                return True, plan.describe_result(probe_result)
            except TimbrelError as error:
                message = "Stopped. It will carry on from here." if cancel_event.is_set() else str(error)
                return False, message

        def on_result(result: tuple[bool, str]) -> None:
            succeeded, message = result
            if succeeded:
                self._complete_installation(message)
            else:
                self.status_label.setText(message)
                self.install_button.setText("Try again")

        def on_finished() -> None:
            self._cancel_event = None
            self._update_controls()

        self._cancel_event = cancel_event
        self._executor.submit(run_installer, on_result, on_finished)
        self._update_controls()

    def cancel_installation(self) -> None:
        if self._cancel_event:
            self._cancel_event.set()

    def _build_layout(self) -> None:
        header_row = add_to_layout(QHBoxLayout(), Label("Set up", "heading"), None, self.dismiss_button)
        actions_row = add_to_layout(
            QHBoxLayout(),
            self.mirror_edit,
            self.progress_bar,
            None,
            self.offline_button,
            self.repair_button,
            self.stop_button,
            self.install_button,
            self.restart_button,
        )
        layout = add_to_layout(QVBoxLayout(self), header_row, self.description_label, self.status_label, actions_row)
        layout.setContentsMargins(14, 8, 10, 12)

    def _complete_installation(self, message: str) -> None:
        """Start the engine on the new runtime, or offer a restart: a process can import torch only once."""
        assert self._plan
        self._plan = InstallPlan.from_gpu(self._plan.gpu)
        self.description_label.setText(message)
        self.status_label.setText("Restart to use it." if self._is_engine_started else "")
        self.restart_button.setVisible(self._is_engine_started)
        if not self._is_engine_started:
            activate_runtime()
            self._start_engine_if_possible()
        self._update_controls()

    def _start_engine_if_possible(self) -> None:
        if has_torch() or not load_runtimes():
            self._is_engine_started = True
            self.torch_ready.emit()

    def _update_controls(self) -> None:
        plan = self._plan
        is_installing = self._cancel_event is not None
        can_install = bool(plan and plan.runtime) and not is_installing
        self.install_button.setVisible(can_install and not (plan and plan.is_installed))
        self.repair_button.setVisible(can_install and RuntimeDirectory().receipt_directory.is_dir())
        self.offline_button.setVisible(can_install)
        self.stop_button.setVisible(is_installing)
        self.dismiss_button.setVisible(self._is_engine_started and not is_installing)
        self.mirror_edit.setVisible(can_install)
        self.progress_bar.setVisible(is_installing)

    def _copy_wheel_urls(self) -> None:
        wheels = self._plan.runtime.wheels if self._plan and self._plan.runtime else ()
        QGuiApplication.clipboard().setText("\n".join(wheel.url for wheel in wheels))
        self.status_label.setText(f"Copied {len(wheels)} addresses. Download them into one folder, on any computer.")
