"""Handlers for the actions on one adapter, requested from the stack panel or the library panel."""

__lazy_modules__ = ["timbrel.engine", "timbrel.take"]

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QWidget

from timbrel.engine import Engine
from timbrel.library.adapter_files import get_adapter_name
from timbrel.library.adapters import add_to_library, export_adapter_archive
from timbrel.take import Take
from timbrel.types.request import Request
from timbrel.utils.progress import ProgressMonitor
from timbrel.worker.messages import EngineTask
from timbrel_app.gui.adapters.report_dialog import AdapterReportDialog
from timbrel_app.gui.engine_controller import EngineController, create_task
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.status import StatusBar

PREVIEW_REQUEST = Request("The ferry leaves at dawn, so pack your bag tonight.", seed=1)


class AdapterAction(Enum):
    """What a button or menu item requests for an adapter."""

    ADD_TO_STACK = auto()
    PREVIEW = auto()
    INSPECT = auto()
    COPY_TO_LIBRARY = auto()
    EXPORT = auto()


class AdapterActions:
    """Performs each `AdapterAction`. Slow ones run as foreground tasks on the engine thread."""

    def __init__(
        self,
        parent: QWidget,
        controller: EngineController,
        player: PlayerWidget,
        status_bar: StatusBar,
        add_to_stack: Callable[[Path], None],
    ) -> None:
        self._parent_widget = parent
        self._controller = controller
        self._player = player
        self._status_bar = status_bar
        self._add_to_stack = add_to_stack
        self._preview_task: EngineTask | None = None

    def handle_action(self, action: AdapterAction, adapter_path: Path) -> None:
        match action:
            case AdapterAction.ADD_TO_STACK:
                self._add_to_stack(adapter_path)
            case AdapterAction.PREVIEW:
                self._play_preview(adapter_path)
            case AdapterAction.INSPECT:
                self._show_report(adapter_path)
            case AdapterAction.COPY_TO_LIBRARY:
                self._copy_to_library(adapter_path)
            case AdapterAction.EXPORT:
                default_name = get_adapter_name(adapter_path)
                on_selected = partial(self._export_adapter, adapter_path)
                dialogs.choose_zip_output(self._parent_widget, "Share the adapter", default_name, on_selected)

    def _play_preview(self, adapter_path: Path) -> None:
        def synthesize_preview(engine: Engine, monitor: ProgressMonitor) -> Take:
            chunks = engine.run_request(PREVIEW_REQUEST, monitor, [adapter_path])
            return Take.concatenate(list(chunks))

        if self._preview_task:
            self._preview_task.cancel_event.set()
        self._preview_task = create_task(synthesize_preview)
        self._controller.submit_foreground_task(self._preview_task, self._player.play_preview)

    def _show_report(self, adapter_path: Path) -> None:
        task = create_task(
            lambda engine, monitor: engine.inspect(
                adapter_path, on_progress=monitor.on_progress, stop=monitor.cancel_event
            )
        )
        self._controller.submit_foreground_task(
            task, lambda report: AdapterReportDialog(self._parent_widget, report).show()
        )

    def _copy_to_library(self, adapter_path: Path) -> None:
        task = create_task(lambda engine, monitor: add_to_library(adapter_path))
        self._controller.submit_foreground_task(task, lambda _: self._status_bar.show_status("It is in the library"))

    def _export_adapter(self, adapter_path: Path, output_path: Path) -> None:
        def write_archive(engine: Engine, monitor: ProgressMonitor) -> str:
            export_adapter_archive(adapter_path, output_path)
            return f"Wrote {output_path.name}"

        self._controller.submit_foreground_task(create_task(write_archive), self._status_bar.show_status)
