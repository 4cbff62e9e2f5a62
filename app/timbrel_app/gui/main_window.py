"""The main window: it creates, lays out and connects the panels, and routes opened files to them."""

from pathlib import Path
from typing import override

from PySide6.QtCore import QByteArray, QSize, Qt, QTimer
from PySide6.QtGui import (
    QCloseEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDropEvent,
    QGuiApplication,
    QPaintEvent,
)
from PySide6.QtWidgets import QApplication, QHBoxLayout, QMainWindow, QVBoxLayout, QWidget

from timbrel.audio import AUDIO_SUFFIXES
from timbrel.errors import Refused
from timbrel.library.adapter_files import is_adapter_file_name, is_adapter_path
from timbrel.library.models import is_model_path
from timbrel.library.stacks import is_exported_stack
from timbrel.projects import SCRIPT_SUFFIXES
from timbrel.projects.parser import has_script_markup
from timbrel.text.files import read_text
from timbrel.training.discovery import is_audio_file, list_files
from timbrel.types.request import DEFAULT_MODEL, ROUTES
from timbrel.utils.paths import get_data_directory
from timbrel.worker.messages import LoadModelCommand
from timbrel_app.gui.adapters.actions import AdapterActions
from timbrel_app.gui.adapters.library_panel import LibraryPanel
from timbrel_app.gui.adapters.stack_menus import StackMenus
from timbrel_app.gui.adapters.stack_panel import AdapterStackPanel
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.gc_timer import GarbageCollectionTimer
from timbrel_app.gui.history_page import HistoryPage
from timbrel_app.gui.menus import MainMenus, MenuTargets
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.script.page import ScriptPage
from timbrel_app.gui.server_toggle import ServerToggle
from timbrel_app.gui.state import WindowState, load_state, save_changes
from timbrel_app.gui.synthesis_form import SynthesisForm
from timbrel_app.gui.system.doctor_dialog import DoctorDialog
from timbrel_app.gui.system.models_dialog import ModelsDialog
from timbrel_app.gui.system.setup_panel import SetupPanel
from timbrel_app.gui.training.dialog import TrainingDialog
from timbrel_app.gui.voices.actions import VoiceActions
from timbrel_app.gui.widgets import dialogs, theme
from timbrel_app.gui.widgets.controls import (
    accept_as_copy,
    add_to_layout,
    get_local_paths,
    set_drag_highlight,
    set_widgets_visible,
)
from timbrel_app.gui.widgets.page_tabs import PAGE_TITLES, PageTabBar
from timbrel_app.gui.widgets.status import MessageBar, StatusBar

AUTOSAVE_INTERVAL_MS = 1000
DEFAULT_SIZE = QSize(1080, 740)
SUPPORTED_TYPES_HINT = f"Drop audio, an adapter, a model, or a text ({', '.join(dialogs.TEXT_SUFFIXES)})."
MAX_PLAIN_TEXT_CHARS = 3000  # a longer text opens as a script


class MainWindow(QMainWindow):
    """The application's window. The engine starts after the first paint; call `shut_down` after closing."""

    def __init__(self, load_command: LoadModelCommand, state: WindowState, steps: int | None = None) -> None:
        super().__init__()
        self.restart_requested = False
        self.training_dialog: TrainingDialog | None = None
        self._initial_state = state
        self._saved_state = load_state(state)
        self._width_without_library = DEFAULT_SIZE.width()
        self._has_painted = False
        self._gc_timer = GarbageCollectionTimer(self)
        self._autosave_timer = QTimer(self, singleShot=True, interval=AUTOSAVE_INTERVAL_MS)
        self.executor = BackgroundExecutor()
        self.controller = EngineController(load_command, self._gc_timer.collect_and_wait)

        self.setWindowTitle("Timbrel")
        self.setAcceptDrops(True)
        QApplication.setStyle("Fusion")
        self.set_theme(state.theme)
        self._create_panels(state, steps)
        self._build_layout()
        self.library_panel.setVisible(state.library_visible)
        self.stack_panel.regenerate_switch.setChecked(state.regenerate_on_change)
        self.show_page(state.page if state.page in PAGE_TITLES else "say")
        self._connect_controller()
        self._connect_panels()
        self.menus = self._create_menus()
        self.resize(DEFAULT_SIZE)
        self.restoreGeometry(QByteArray.fromBase64(state.geometry.encode()))
        self.synthesis_form.text_edit.setFocus()

    @property
    def current_page(self) -> str:
        return self.page_tabs.current_page

    def show_page(self, page: str) -> None:
        self.page_tabs.select_page(page)
        if page in ROUTES:
            self.synthesis_form.set_route(page)
        visibility = {
            self.script_page: page == "script",
            self.script_page.speaker_panel: page == "script",
            self.stack_panel: page != "script",
            self.history_page: page == "history",
            self.synthesis_form: page in ROUTES,
        }
        set_widgets_visible(visibility)

    def set_theme(self, theme_name: str) -> None:
        self.theme_name = theme_name
        colors = theme.get_theme_colors(theme_name)
        theme.apply_palette(colors)
        self.setStyleSheet(theme.build_style_sheet(colors))

    def open_path(self, path: Path) -> None:
        """Open audio, a text, a model, a directory of recordings, a stack or an adapter."""
        suffix = "" if path.is_dir() else path.suffix.lower()
        try:
            if suffix in AUDIO_SUFFIXES:
                self._open_audio(path)
            elif suffix in dialogs.TEXT_SUFFIXES:
                self.open_text(path)
            elif path.exists() and is_model_path(path):
                self.controller.load_model(path)
            elif path.is_dir() and not is_adapter_path(path) and any(map(is_audio_file, list_files(path))):
                self.open_training_dialog(path)
            elif path.is_file() and not is_adapter_file_name(path):
                raise Refused(f"{path.name} is not a type of file that Timbrel opens. {SUPPORTED_TYPES_HINT}")
            else:
                self._open_stack_or_adapter(path)
        except (Refused, OSError) as error:
            self.message_bar.show_message(str(error))

    def activate_and_open_path(self, path: Path) -> None:
        self.setWindowState(self.windowState() & ~Qt.WindowState.WindowMinimized)
        self.raise_()
        self.activateWindow()
        self.open_path(path)

    def open_text(self, path: Path) -> None:
        """Open a text in the form's editor, or as a script. The Speak page passes on long or marked-up texts."""
        try:
            if self.current_page in ROUTES and path.suffix.lower() not in SCRIPT_SUFFIXES:
                text = read_text(path)
                if self.current_page != "say" or (len(text) <= MAX_PLAIN_TEXT_CHARS and not has_script_markup(text)):
                    self.synthesis_form.text_edit.replace_text(text)
                    return
            self.show_page("script")
            self.script_page.open_project(path)
        except Refused as error:
            self.message_bar.show_message(str(error))

    def open_training_dialog(self, source_path: Path) -> None:
        """Open a training dialog for the recordings at `source_path`, unless the current one is still working."""
        dialog = self.training_dialog
        if dialog and dialog.isVisible() and dialog.task:
            dialog.message_bar.show_message("One voice is trained at a time. Stop this one first, or let it finish.")
        else:
            if dialog:
                dialog.close()
            dialog = TrainingDialog(self, source_path, self.controller, self.player)
            dialog.voice_selected.connect(self._use_trained_voice)
            self.training_dialog = dialog
        dialog.show()
        dialog.activateWindow()

    def save_state(self) -> None:
        self._autosave_timer.stop()
        form = self.synthesis_form
        project = self.script_page.project
        state = WindowState(
            text=form.text_edits["say"].toPlainText(),
            lyrics=form.text_edits["sing"].toPlainText(),
            page=self.current_page,
            model=self.controller.model,
            project_name=project.directory.name if project else self._initial_state.project_name,
            server_enabled=self.server_toggle.switch.isChecked(),
            allowed_hosts=self.server_toggle.allowed_hosts,
            voice=form.voice_combo_box.currentData(),
            seed=form.seed_spin_box.value(),
            quality=form.quality_combo_box.currentData(),
            stack=list(self.stack_panel.entries),
            inactive_stacks=dict(self.stack_panel.inactive_stacks),
            library_visible=not self.library_panel.isHidden(),
            last_shown_install_plan=self.setup_panel.last_shown_plan,
            regenerate_on_change=self.stack_panel.regenerate_switch.isChecked(),
            theme=self.theme_name,
            geometry=bytes(self.saveGeometry().toBase64().data()).decode(),
        )
        try:
            save_changes(state, self._saved_state)
            self._saved_state = state
        except Refused as error:
            self.message_bar.show_message(f"Your text and rack could not be saved for next time. {error}")

    def shut_down(self) -> None:
        """Stop and join all threads, which must not outlive the widgets that they report to."""
        worker = self.controller.worker
        worker.close()
        self.player.shut_down()
        self.executor.shut_down()
        self.server_toggle.shut_down()
        self.synthesis_form.shut_down()
        if worker.thread.is_alive():
            worker.thread.join()
        self._gc_timer.restore_automatic_gc()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        # Importing torch competes for the GIL, so the engine starts only after the first paint.
        if not self._has_painted:
            self._has_painted = True
            QTimer.singleShot(0, self, self._finish_startup)
        super().paintEvent(event)

    @override
    def closeEvent(self, event: QCloseEvent) -> None:
        if self.training_dialog:
            self.training_dialog.close()
        self.controller.cancel_foreground_work()
        self.setup_panel.cancel_installation()
        self.doctor_dialog.close()
        self.models_dialog.cancel_download()
        self.models_dialog.close()
        self.controller.worker.close()
        self.save_state()
        super().closeEvent(event)

    @override
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if get_local_paths(event.mimeData()) and event.source() is not self.history_page.table:
            accept_as_copy(event)
            set_drag_highlight(self.stack_panel.drop_hint, True)

    @override
    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        set_drag_highlight(self.stack_panel.drop_hint, False)

    @override
    def dropEvent(self, event: QDropEvent) -> None:
        set_drag_highlight(self.stack_panel.drop_hint, False)
        self.message_bar.clear()
        accept_as_copy(event)
        for path in get_local_paths(event.mimeData()):
            self.open_path(path)

    def _create_panels(self, state: WindowState, steps: int | None) -> None:
        controller = self.controller
        executor = self.executor
        self.message_bar = MessageBar()
        self.status_bar = StatusBar()
        self.page_tabs = PageTabBar()
        self.player = PlayerWidget(controller, executor)
        self.synthesis_form = SynthesisForm(controller, executor, self.player, state, steps)
        self.stack_panel = AdapterStackPanel(controller, state.stack, state.inactive_stacks)
        self.library_panel = LibraryPanel()
        self.history_page = HistoryPage(controller, self.player, executor)
        self.script_page = ScriptPage(
            controller,
            executor,
            self.player,
            message_bar=self.message_bar,
            status_bar=self.status_bar,
            get_stack_entries=lambda: self.stack_panel.entries,
            get_speech_text=self.synthesis_form.text_edits["say"].toPlainText,
        )
        self.server_toggle = ServerToggle(controller.worker, executor, state.allowed_hosts)
        self.setup_panel = SetupPanel(executor, state.last_shown_install_plan)
        self.models_dialog = ModelsDialog(self, controller, executor)
        self.doctor_dialog = DoctorDialog(self, controller, executor)
        self.stack_menus = StackMenus(self, controller, self.stack_panel, self.status_bar)
        self.voice_actions = VoiceActions(
            self, controller, self.player, self.synthesis_form.voice_combo_box, lambda: self.stack_panel.entries
        )
        self._adapter_actions = AdapterActions(
            self, controller, self.player, self.status_bar, self.stack_panel.add_adapter
        )

    def _build_layout(self) -> None:
        main_column = add_to_layout(QVBoxLayout(), self.page_tabs)
        for page_widget in (self.synthesis_form, self.script_page, self.history_page):
            main_column.addWidget(page_widget, stretch=1)
        main_column.addWidget(self.player)
        main_column.setSpacing(12)
        columns = add_to_layout(QHBoxLayout(), main_column, stretch=main_column)
        add_to_layout(columns, self.stack_panel, self.script_page.speaker_panel, self.library_panel)
        columns.setSpacing(20)
        central_widget = QWidget()
        layout = QVBoxLayout(central_widget)
        add_to_layout(layout, self.setup_panel, self.message_bar, columns, stretch=columns)
        layout.setContentsMargins(18, 10, 18, 16)
        layout.setSpacing(12)
        self._central_layout = layout
        self.setCentralWidget(central_widget)
        self.status_bar.addPermanentWidget(self.server_toggle)
        self.setStatusBar(self.status_bar)

    def _connect_controller(self) -> None:
        """Show the controller's messages and status. The panels connect to its other signals themselves."""
        controller = self.controller
        controller.message_posted.connect(self.message_bar.show_message)
        controller.messages_expired.connect(self.message_bar.clear)
        controller.model_load_failed.connect(self.message_bar.use_starter_button.show)
        controller.model_changed.connect(self.message_bar.use_starter_button.hide)
        self.message_bar.use_starter_button.clicked.connect(lambda: controller.load_model(DEFAULT_MODEL, device="auto"))
        controller.progress_reported.connect(self.status_bar.show_progress)
        controller.progress_ended.connect(self.status_bar.end_progress)
        controller.status_reported.connect(self.status_bar.show_status)
        controller.memory_measured.connect(self.status_bar.show_memory)
        controller.speed_measured.connect(self.status_bar.show_speed)
        controller.model_loaded.connect(lambda event: self.status_bar.device_label.setText(event.device))

    def _connect_panels(self) -> None:
        for error_source in (
            self.executor,
            self.player,
            self.synthesis_form,
            self.history_page,
            self.stack_panel,
            self.stack_menus,
            self.library_panel,
            self.voice_actions,
        ):
            error_source.failed.connect(self.message_bar.show_message)
        for panel in (self.synthesis_form, self.stack_panel, self.script_page, self.server_toggle):
            panel.changed.connect(self._schedule_autosave)
        self.page_tabs.currentChanged.connect(lambda: self.show_page(self.current_page))
        self.page_tabs.currentChanged.connect(self._schedule_autosave)
        self._autosave_timer.timeout.connect(self.save_state)
        self.doctor_dialog.error_occurred.connect(self.save_state)

        self.stack_panel.editing_finished.connect(self._regenerate_if_stack_changed)
        self.stack_panel.action_requested.connect(self._adapter_actions.handle_action)
        self.library_panel.action_requested.connect(self._adapter_actions.handle_action)
        self.stack_menus.comparison_requested.connect(self.synthesis_form.submit_request)
        self.voice_actions.voices_changed.connect(self.synthesis_form.refresh_voices)
        self.voice_actions.voices_changed.connect(self.script_page.reload_lines)
        self.player.exported.connect(lambda file_name: self.status_bar.show_status(f"Exported {file_name}"))
        self.setup_panel.torch_ready.connect(self._start_engine)
        self.setup_panel.restart_requested.connect(self._close_for_restart)
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._reapply_theme)

    def _create_menus(self) -> MainMenus:
        targets = MenuTargets(
            synthesis_form=self.synthesis_form,
            player=self.player,
            stack_panel=self.stack_panel,
            library_panel=self.library_panel,
            stack_menus=self.stack_menus,
            voice_actions=self.voice_actions,
            script_page=self.script_page,
            history_page=self.history_page,
            models_dialog=self.models_dialog,
            doctor_dialog=self.doctor_dialog,
            setup_panel=self.setup_panel,
            message_bar=self.message_bar,
            page_tabs=self.page_tabs,
            server_toggle=self.server_toggle,
        )
        menus = MainMenus(self, self.controller, targets, self.theme_name)
        menus.library_toggled.connect(self._set_library_visible)
        menus.open_path_requested.connect(self.open_path)
        menus.open_text_requested.connect(self.open_text)
        menus.training_requested.connect(self.open_training_dialog)
        menus.theme_selected.connect(self.set_theme)
        return menus

    def _set_library_visible(self, is_visible: bool) -> None:
        """Show or hide the library. If showing it widened the window, hiding it restores the width."""
        was_widened = not is_visible and self.width() <= self.minimumSizeHint().width()
        if is_visible:
            self._width_without_library = self.width()
        self.library_panel.setVisible(is_visible)
        if was_widened:
            for layout in (self._central_layout, self.layout()):
                assert layout
                layout.activate()  # lowers the minimum width now, and not at the next layout event
            self.resize(min(self.width(), self._width_without_library), self.height())

    def _regenerate_if_stack_changed(self) -> None:
        is_enabled = self.stack_panel.regenerate_switch.isChecked() and self.synthesis_form.isVisible()
        if is_enabled and self.player.current_track and self.controller.stack_differs_from_take:
            self.synthesis_form.submit_request()

    def _finish_startup(self) -> None:
        self.status_bar.show_status("Waiting for set-up")
        self.setup_panel.check_installation()
        self.server_toggle.switch.setChecked(self._initial_state.server_enabled)
        if project_name := self._initial_state.project_name:
            project_directory = get_data_directory() / "projects" / project_name
            if project_directory.is_dir():
                self.script_page.open_project(project_directory)

    def _open_audio(self, path: Path) -> None:
        """Use `path` as the current page's source audio. On a page without one, create a voice from it."""
        if source_input := self.synthesis_form.source_inputs.get(self.current_page):
            source_input.set_path(path)
        else:
            self.voice_actions.create_voice(path)

    def _open_stack_or_adapter(self, path: Path) -> None:
        if self.current_page == "script":  # the only page that hides the stack panel
            self.show_page("say")
        if is_exported_stack(path):
            self.stack_menus.import_file(path)
        else:
            self.stack_panel.add_adapter(path)

    def _use_trained_voice(self, adapter_path: Path) -> None:
        """Add the trained adapter in place of the other voice adapters, which would otherwise be mixed into it."""
        self.stack_panel.disable_voice_adapters()
        self.stack_panel.add_adapter(adapter_path)
        self.synthesis_form.voice_combo_box.setCurrentIndex(0)

    def _start_engine(self) -> None:
        self.controller.worker.thread.start()

    def _close_for_restart(self) -> None:
        self.restart_requested = True
        self.close()

    def _schedule_autosave(self) -> None:
        if not self._autosave_timer.isActive():  # restarting it would postpone the save for as long as the user types
            self._autosave_timer.start()

    def _reapply_theme(self) -> None:
        self.set_theme(self.theme_name)
