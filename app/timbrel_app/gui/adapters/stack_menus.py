"""The Stacks and A/B menus: switching, saving, exporting, baking and comparing adapter stacks."""

__lazy_modules__ = ["timbrel.engine"]

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QMenu, QWidget

from timbrel.engine import Engine
from timbrel.errors import Refused
from timbrel.library import stacks
from timbrel.library.stacks import SavedStack
from timbrel.utils.progress import ProgressMonitor
from timbrel.worker.messages import AdapterSelection
from timbrel_app.gui.adapters.stack_panel import AdapterStackPanel
from timbrel_app.gui.engine_controller import EngineController, create_task
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.actions import add_menu_action
from timbrel_app.gui.widgets.controls import escape_mnemonics
from timbrel_app.gui.widgets.status import StatusBar

UNCACHED_ADAPTER_ID = -1  # no adapter widget has this id, so the worker loads the adapter from its path


class StackMenus(QObject):
    """Fills the stack panel's menus each time they open, since another process may have changed the saved stacks."""

    comparison_requested = Signal(object, str)  # the stack to compare with, and its name
    failed = Signal(str)

    def __init__(
        self, parent: QWidget, controller: EngineController, stack_panel: AdapterStackPanel, status_bar: StatusBar
    ) -> None:
        super().__init__(parent)
        self._parent_widget = parent
        self._controller = controller
        self._stack_panel = stack_panel
        self._status_bar = status_bar
        self._last_stack_name = ""  # of the stack that was last saved or switched to

        self.stacks_menu = stack_panel.stacks_button.popup_menu
        self.stacks_menu.setTitle("&Stacks")
        self.stacks_menu.aboutToShow.connect(self._populate_stacks_menu)
        self.compare_menu = stack_panel.compare_button.popup_menu
        self.compare_menu.setTitle("&Compare with")
        self.compare_menu.aboutToShow.connect(self._populate_compare_menu)
        for shortcut_key in stacks.SHORTCUT_KEYS:
            QShortcut(QKeySequence(f"Ctrl+{shortcut_key}"), parent, partial(self._switch_by_shortcut, shortcut_key))
        QShortcut(QKeySequence("Ctrl+S"), parent, self._open_save_dialog)

    def import_file(self, path: Path) -> None:
        """Import the exported stack at `path`, and switch to it."""
        task = create_task(lambda engine, monitor: stacks.import_stack(path))
        self._controller.submit_foreground_task(task, self._switch_stack)

    def _populate_stacks_menu(self) -> None:
        menu = self.stacks_menu
        for submenu in menu.findChildren(QMenu):
            submenu.deleteLater()
        menu.clear()

        saved_stacks = stacks.list_saved_stacks()
        for stack in saved_stacks:
            shortcut_text = f"\tCtrl+{stack.shortcut_key}" if stack.shortcut_key else ""
            text = escape_mnemonics(stack.name) + shortcut_text
            action = add_menu_action(menu, text, partial(self._switch_stack, stack))
            action.setCheckable(True)
            action.setChecked(stack.entries == self._stack_panel.entries)

        menu.addSeparator()
        add_menu_action(menu, "&Save this rack…\tCtrl+S", self._open_save_dialog)
        _add_stack_submenu(menu, "&Export", saved_stacks, self._open_export_dialog)
        _add_stack_submenu(menu, "&Delete", saved_stacks, self._confirm_deletion)
        add_menu_action(menu, "&Import…", partial(dialogs.choose_stack_file, self._parent_widget, self.import_file))

        menu.addSeparator()
        can_bake = any(selection.strength for selection in self._stack_panel.selections)
        add_menu_action(menu, "Bake into one &adapter…", self._open_bake_adapter_dialog).setEnabled(can_bake)
        add_menu_action(menu, "Bake into a &model folder…", self._open_bake_model_dialog).setEnabled(can_bake)

    def _populate_compare_menu(self) -> None:
        self.compare_menu.clear()
        candidates = [SavedStack("No adapters", ())]
        undo_stack = self._stack_panel.undo_stack
        if undo_stack.can_move(-1):
            candidates.append(SavedStack("The rack before its last change", undo_stack.peek_snapshot(-1)))
        candidates.extend(stacks.list_saved_stacks())
        for stack in candidates:
            add_menu_action(self.compare_menu, escape_mnemonics(stack.name), partial(self._request_comparison, stack))

    def _request_comparison(self, stack: SavedStack) -> None:
        try:
            adapters = stack.adapters
        except Refused as error:
            self.failed.emit(str(error))
            return
        selections = tuple(AdapterSelection(UNCACHED_ADAPTER_ID, path, strength) for path, strength in adapters)
        self.comparison_requested.emit(selections, stack.name)

    def _switch_by_shortcut(self, shortcut_key: int) -> None:
        for stack in stacks.list_saved_stacks():
            if stack.shortcut_key == shortcut_key:
                self._switch_stack(stack)
                return

    def _switch_stack(self, stack: SavedStack) -> None:
        """Switch to `stack`. If an adapter of it has changed, say so: the user can then save the stack again."""
        try:
            stack.require_unchanged()
        except Refused as error:
            self.failed.emit(str(error))
        self._last_stack_name = stack.name
        self._stack_panel.switch_stack(stack.entries)
        self._status_bar.show_status(f"Switched to {stack.name}")

    def _open_save_dialog(self) -> None:
        label_text = "A stack of the same name is replaced."
        dialogs.prompt_for_text(
            self._parent_widget, "Save this rack", label_text, self._last_stack_name, self._save_stack
        )

    def _save_stack(self, name: str) -> None:
        try:
            stack = stacks.save_stack(name, self._stack_panel.entries)
        except Refused as error:
            self.failed.emit(str(error))
            return
        self._last_stack_name = stack.name
        shortcut_text = f", on Ctrl+{stack.shortcut_key}" if stack.shortcut_key else ""
        self._status_bar.show_status(f"Saved {stack.name}{shortcut_text}")

    def _confirm_deletion(self, stack: SavedStack) -> None:
        question = f"Delete the stack “{stack.name}”? Its adapters stay where they are."
        dialogs.prompt_for_confirmation(self._parent_widget, question, partial(self._delete_stack, stack))

    def _delete_stack(self, stack: SavedStack) -> None:
        try:
            stacks.remove_stack(stack.name)
        except Refused as error:
            self.failed.emit(str(error))

    def _open_export_dialog(self, stack: SavedStack) -> None:
        on_selected = partial(self._export_stack, stack)
        dialogs.choose_zip_output(self._parent_widget, "Export the stack", stack.name, on_selected)

    def _export_stack(self, stack: SavedStack, output_path: Path) -> None:
        def write_archive(engine: Engine, monitor: ProgressMonitor) -> str:
            stacks.export_stack(stack, output_path)
            return f"Exported {output_path.name}"

        self._controller.submit_foreground_task(create_task(write_archive), self._status_bar.show_status)

    def _open_bake_adapter_dialog(self) -> None:
        default_name = self._last_stack_name or "baked"
        dialogs.choose_zip_output(self._parent_widget, "Bake an adapter", default_name, self._bake_stack)

    def _open_bake_model_dialog(self) -> None:
        dialogs.choose_new_directory(self._parent_widget, "Bake a model", partial(self._bake_stack, into_model=True))

    def _bake_stack(self, output_path: Path, into_model: bool = False) -> None:
        def write_output(engine: Engine, monitor: ProgressMonitor) -> str:
            engine.bake(output_path, into_model=into_model, on_progress=monitor.on_progress, stop=monitor.cancel_event)
            return f"Baked {output_path.name}"

        self._controller.submit_foreground_task(create_task(write_output), self._status_bar.show_status)


def _add_stack_submenu(
    menu: QMenu, title: str, saved_stacks: list[SavedStack], handler: Callable[[SavedStack], None]
) -> None:
    """Add a submenu that calls `handler` with the stack that the user picks."""
    submenu = menu.addMenu(title)
    submenu.setEnabled(bool(saved_stacks))
    for stack in saved_stacks:
        add_menu_action(submenu, escape_mnemonics(stack.name), partial(handler, stack))
