"""The menu bar, its shortcuts, and the panel buttons that trigger the same actions."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QActionGroup
from PySide6.QtWidgets import QMainWindow, QMenu

from timbrel.library.datasets import list_interrupted_runs
from timbrel_app.gui.adapters.library_panel import LibraryPanel
from timbrel_app.gui.adapters.stack_menus import StackMenus
from timbrel_app.gui.adapters.stack_panel import AdapterStackPanel
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.history_page import HistoryPage
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.script.page import ScriptPage
from timbrel_app.gui.server_toggle import ServerToggle
from timbrel_app.gui.synthesis_form import SynthesisForm
from timbrel_app.gui.system.doctor_dialog import DoctorDialog
from timbrel_app.gui.system.models_dialog import ModelsDialog
from timbrel_app.gui.system.setup_panel import SetupPanel
from timbrel_app.gui.voices.actions import VoiceActions
from timbrel_app.gui.widgets import dialogs, theme
from timbrel_app.gui.widgets.actions import add_menu_action
from timbrel_app.gui.widgets.controls import escape_mnemonics
from timbrel_app.gui.widgets.page_tabs import PageTabBar
from timbrel_app.gui.widgets.status import MessageBar
from timbrel_app.installer.runtime import load_runtimes


@dataclass(frozen=True, kw_only=True)
class MenuTargets:
    """The panels, dialogs and action handlers that menu commands operate on."""

    synthesis_form: SynthesisForm
    player: PlayerWidget
    stack_panel: AdapterStackPanel
    library_panel: LibraryPanel
    stack_menus: StackMenus
    voice_actions: VoiceActions
    script_page: ScriptPage
    history_page: HistoryPage
    models_dialog: ModelsDialog
    doctor_dialog: DoctorDialog
    setup_panel: SetupPanel
    message_bar: MessageBar
    page_tabs: PageTabBar
    server_toggle: ServerToggle


class MainMenus(QObject):
    """Builds the menu bar and keeps its actions enabled as appropriate. Window-level commands become signals."""

    library_toggled = Signal(bool)  # whether to show it
    open_path_requested = Signal(Path)
    open_text_requested = Signal(Path)
    training_requested = Signal(Path)
    theme_selected = Signal(str)

    def __init__(
        self, window: QMainWindow, controller: EngineController, targets: MenuTargets, theme_name: str
    ) -> None:
        super().__init__(window)
        self._window = window
        self._controller = controller
        self._targets = targets

        menu_bar = window.menuBar()
        self._populate_file_menu(menu_bar.addMenu("&File"))
        self._populate_speech_menu(menu_bar.addMenu("&Speech"))
        self._populate_voices_menu(menu_bar.addMenu("V&oices"))
        self._populate_adapters_menu(menu_bar.addMenu("&Adapters"))
        self._populate_view_menu(menu_bar.addMenu("&View"), theme_name)
        self._populate_help_menu(menu_bar.addMenu("&Help"))

        controller.busy_changed.connect(self._update_enabled_state)
        targets.player.state_changed.connect(self._update_enabled_state)
        targets.script_page.changed.connect(self._update_enabled_state)
        targets.page_tabs.currentChanged.connect(self._update_enabled_state)
        targets.stack_panel.editing_finished.connect(self._update_enabled_state)
        self._update_enabled_state()

    def _populate_file_menu(self, menu: QMenu) -> None:
        targets = self._targets
        choose_text = partial(dialogs.choose_text_file, self._window, self.open_text_requested.emit)
        add_menu_action(menu, "&Open a text or script…", choose_text, "Ctrl+O")
        self._export_action = add_menu_action(menu, "&Export…", self._export_current_page, "Ctrl+E")
        targets.player.export_button.clicked.connect(self._export_take)
        menu.addSeparator()
        models_button = targets.synthesis_form.singing_model_button
        add_menu_action(menu, "&Models…", targets.models_dialog.show, "Ctrl+M", models_button)
        add_menu_action(menu, "Local API &host names…", targets.server_toggle.prompt_for_allowed_hosts)
        menu.addSeparator()
        add_menu_action(menu, "&Quit", self._window.close, "Ctrl+Q")

    def _populate_speech_menu(self, menu: QMenu) -> None:
        form = self._targets.synthesis_form
        player = self._targets.player
        add_menu_action(menu, "&Generate", self._generate_speech, "Ctrl+Return; Ctrl+Enter", form.generate_button)
        add_menu_action(menu, "&Another take", self._regenerate_with_new_seed, "Ctrl+R", form.reseed_button)
        stop_action = add_menu_action(menu, "&Stop", self._cancel_or_dismiss, "Esc", form.stop_button)
        self._targets.script_page.stop_button.clicked.connect(stop_action.trigger)
        self._play_action = add_menu_action(
            menu, "&Play or pause", player.toggle_playback, "Ctrl+P", player.play_button
        )
        menu.addSeparator()
        menu.addMenu(self._targets.stack_menus.compare_menu)
        add_menu_action(menu, "&Flip between A and B", player.switch_track, "Ctrl+B", player.switch_track_button)

    def _populate_voices_menu(self, menu: QMenu) -> None:
        voice_actions = self._targets.voice_actions
        add_menu_action(menu, "&New voice…", voice_actions.create_voice, "Ctrl+L")
        edit_action = add_menu_action(menu, "&Change this voice…", voice_actions.edit_voice)
        delete_action = add_menu_action(menu, "&Delete this voice…", voice_actions.delete_voice)

        def update_actions() -> None:
            is_saved_voice = voice_actions.selected_voice is not None
            edit_action.setEnabled(is_saved_voice)
            delete_action.setEnabled(is_saved_voice)

        button_menu = self._targets.synthesis_form.voices_button.popup_menu
        button_menu.addActions(menu.actions())
        button_menu.aboutToShow.connect(update_actions)
        menu.aboutToShow.connect(update_actions)

    def _populate_adapters_menu(self, menu: QMenu) -> None:
        window = self._window
        stack_panel = self._targets.stack_panel
        request_training = self.training_requested.emit
        add_files = partial(dialogs.choose_adapter_files, window, self.open_path_requested.emit)
        add_directory = partial(dialogs.choose_directory, window, "Add an adapter", stack_panel.add_adapter)
        train_on_directory = partial(dialogs.choose_directory, window, "Train on a folder", request_training)
        train_on_file = partial(dialogs.choose_audio_file, window, "Train on a recording", request_training)
        add_menu_action(menu, "Add &adapter files…", add_files, "Ctrl+D")
        add_menu_action(menu, "Add an adapter &folder…", add_directory, "Ctrl+Shift+D")
        add_menu_action(menu, "&Train on a folder of recordings…", train_on_directory, "Ctrl+T")
        add_menu_action(menu, "Train on &one long recording…", train_on_file)
        stack_panel.add_button.popup_menu.addActions(menu.actions())

        self.resume_training_menu = menu.addMenu("&Carry on training")
        menu.aboutToShow.connect(self._populate_resume_training_menu)
        menu.addSeparator()
        add_menu_action(menu, "&Library", self._toggle_library, "Ctrl+K", stack_panel.library_button)
        menu.addMenu(self._targets.stack_menus.stacks_menu)
        menu.addSeparator()
        undo = partial(stack_panel.move_in_undo_stack, -1)
        redo = partial(stack_panel.move_in_undo_stack, 1)
        self._undo_action = add_menu_action(menu, "&Undo in the rack", undo, "Ctrl+Z", stack_panel.undo_button)
        self._redo_action = add_menu_action(menu, "&Redo in the rack", redo, "Ctrl+Shift+Z; Ctrl+Y")

    def _populate_resume_training_menu(self) -> None:
        menu = self.resume_training_menu
        menu.clear()
        for run in list_interrupted_runs():
            add_menu_action(menu, escape_mnemonics(run.name), partial(self.training_requested.emit, run.source))
        menu.setEnabled(not menu.isEmpty())

    def _populate_view_menu(self, menu: QMenu, current_theme_name: str) -> None:
        page_tabs = self._targets.page_tabs
        for index in range(page_tabs.count()):
            select_page = partial(page_tabs.setCurrentIndex, index)
            add_menu_action(menu, page_tabs.tabText(index), select_page, f"Alt+{index + 1}")
        menu.addSeparator()
        theme_group = QActionGroup(self._window)
        for theme_name in theme.THEME_NAMES:
            select_theme = partial(self.theme_selected.emit, theme_name)
            action = add_menu_action(menu, f"&{theme_name.capitalize()} theme", select_theme)
            theme_group.addAction(action)
            action.setCheckable(True)
            action.setChecked(theme_name == current_theme_name)

    def _populate_help_menu(self, menu: QMenu) -> None:
        add_menu_action(menu, "&Doctor…", self._targets.doctor_dialog.run_diagnostics, "F1")
        setup_action = add_menu_action(menu, "&Set up or repair…", self._targets.setup_panel.show_install_plan)
        setup_action.setVisible(bool(load_runtimes()))

    def _update_enabled_state(self) -> None:
        targets = self._targets
        player = targets.player
        script_page = targets.script_page
        is_busy = self._controller.is_synthesizing or self._controller.has_foreground_tasks or script_page.is_busy
        is_playing = bool(player.playback or player.preview_playback)
        targets.synthesis_form.stop_button.setEnabled(is_busy or is_playing)
        script_page.stop_button.setEnabled(is_busy or is_playing)

        track = player.current_track
        self._play_action.setEnabled(bool(track))
        player.play_button.setEnabled(bool(track))
        player.export_button.setEnabled(bool(track and track.is_complete))
        is_script_page = targets.page_tabs.current_page == "script"
        export_button = script_page.export_button if is_script_page else player.export_button
        self._export_action.setEnabled(export_button.isEnabled())
        self._undo_action.setEnabled(not is_script_page)  # that page hides the stack panel
        self._redo_action.setEnabled(not is_script_page)
        targets.stack_panel.undo_button.setEnabled(targets.stack_panel.undo_stack.can_move(-1))

    def _toggle_library(self) -> None:
        library_panel = self._targets.library_panel
        self.library_toggled.emit(library_panel.isHidden())
        if library_panel.isVisible():
            library_panel.search_edit.setFocus()
        else:
            self._targets.synthesis_form.text_edit.setFocus()

    def _generate_speech(self) -> None:
        targets = self._targets
        match targets.page_tabs.current_page:
            case "script":
                targets.script_page.generate_pending_lines()
            case "history":
                targets.history_page.reproduce_selected_take()
            case _:
                targets.synthesis_form.submit_request()

    def _regenerate_with_new_seed(self) -> None:
        targets = self._targets
        page = targets.page_tabs.current_page
        if page == "script":
            targets.script_page.regenerate_selected_lines()
        elif page != "history":
            targets.synthesis_form.randomize_seed()
            targets.synthesis_form.submit_request()

    def _export_current_page(self) -> None:
        if self._targets.page_tabs.current_page == "script":
            self._targets.script_page.open_export_dialog()
        else:
            self._export_take()

    def _export_take(self) -> None:
        input_paths = self._targets.synthesis_form.input_paths
        dialogs.choose_audio_output(self._window, partial(self._targets.player.export_track, input_paths=input_paths))

    def _cancel_or_dismiss(self) -> None:
        """Cancel the current work and playback if there is any, and otherwise dismiss the message bar."""
        if self._targets.synthesis_form.stop_button.isEnabled():
            self._controller.cancel_foreground_work()
        else:
            self._targets.message_bar.clear()
