"""The History page: searching, playing, reproducing, deleting and dragging out earlier takes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, override

from PySide6.QtCore import QMimeData, QModelIndex, Qt, QTimer, QUrl, Signal
from PySide6.QtGui import QDrag, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QAbstractItemView, QHBoxLayout, QLineEdit, QVBoxLayout, QWidget

from timbrel.errors import TimbrelError
from timbrel.library.history import History, HistoryEntry
from timbrel.utils.formatting import format_duration
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import (
    Button,
    Label,
    MenuButton,
    ToggleSwitch,
    add_to_layout,
    escape_tooltip,
    format_size,
    get_icon,
)
from timbrel_app.gui.widgets.tables import DataRole, ListTableModel, ListTableView, ModelIndex

MAX_VISIBLE_ENTRIES = 2000
SEARCH_DELAY_MS = 150
STAR_COLUMN = 0
TITLE_PREFIXES_BY_ROUTE = {"convert": "Converted: ", "edit": "Edited: ", "sing": "Sung: "}
TRIM_LIMITS_BY_MENU_TEXT: dict[str, dict[str, float]] = {
    "Older than a month": {"days": 30},
    "Older than a week": {"days": 7},
    "The oldest, down to 500 MB": {"megabytes": 500},
    "All": {"days": 0},
}


class HistoryTableModel(ListTableModel[HistoryEntry]):
    """A read-only row for each history entry."""

    def __init__(self) -> None:
        super().__init__(["", "Take", "Voice", "Length", "Made"])

    @override
    def flags(self, index: ModelIndex) -> Qt.ItemFlag:
        return super().flags(index) | Qt.ItemFlag.ItemIsDragEnabled

    @override
    def data(self, index: ModelIndex, role: int = DataRole.DisplayRole) -> Any:
        entry = self.rows[index.row()]
        match role:
            case DataRole.DisplayRole:
                return _format_cells(entry)[index.column()]
            case DataRole.DecorationRole if index.column() == STAR_COLUMN:
                return get_icon("star", highlighted=entry.starred)
            case DataRole.ToolTipRole:
                tooltip = f"{entry.title}\n{entry.voice} {entry.stack}\nTake {entry.number}, seed {entry.seed}"
                return escape_tooltip(tooltip)
        return None


def _format_cells(entry: HistoryEntry) -> list[str]:
    title = TITLE_PREFIXES_BY_ROUTE.get(entry.route, "") + entry.title
    voice_name = entry.voice[:1].upper() + entry.voice[1:]
    voice_and_stack = "\n".join(line for line in (voice_name, entry.stack) if line)
    return ["", title, voice_and_stack, format_duration(entry.duration_seconds), _format_timestamp(entry.created_at)]


def _format_timestamp(timestamp: float) -> str:
    """Format a Unix time as the local time of day if it is today, and otherwise as the date."""
    local_time = time.localtime(timestamp)
    is_today = local_time[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%Y-%m-%d", local_time)


class HistoryTableView(ListTableView[HistoryEntry]):
    """The history table. Its takes can be dragged into other programs as files."""

    failed = Signal(str)

    def __init__(self, model: HistoryTableModel) -> None:
        super().__init__("Takes", model, column_widths=[30, None, 130, 62, 88], lines_per_row=2)
        self.setDragDropMode(QAbstractItemView.DragDropMode.DragOnly)

    @override
    def startDrag(self, supportedActions: Qt.DropAction) -> None:
        """Offer only a copy, because a file manager would otherwise move the file out of the history."""
        try:
            paths = [History().hand_out(entry.number) for entry in self.selected_rows]
        except TimbrelError as error:
            self.failed.emit(str(error))
            return
        mime_data = QMimeData()
        mime_data.setUrls([QUrl.fromLocalFile(path) for path in paths])
        drag = QDrag(self)
        drag.setMimeData(mime_data)
        drag.setPixmap(get_icon("file-audio", highlighted=True).pixmap(28))
        drag.exec(Qt.DropAction.CopyAction)


class HistoryPage(QWidget):
    """The history table with its search field and buttons. Queries and updates run in the background."""

    failed = Signal(str)

    def __init__(self, controller: EngineController, player: PlayerWidget, executor: BackgroundExecutor) -> None:
        super().__init__()
        self._controller = controller
        self._player = player
        self._executor = executor
        self._latest_query_id = 0
        self._create_widgets()
        self._build_layout()
        self._connect_signals()
        self._update_enabled_state()

    def reload_entries(self) -> None:
        """Reload the table if the page is visible. Only the latest query's result is shown."""
        if not self.isVisible():
            return
        self._latest_query_id += 1
        query_id = self._latest_query_id
        search_text = self.search_edit.text()
        starred_only = self.starred_switch.isChecked()
        history = History()

        def query_history() -> tuple[list[HistoryEntry], int]:
            return history.takes(search_text, starred=starred_only, limit=MAX_VISIBLE_ENTRIES), history.size()

        def show_result(result: tuple[list[HistoryEntry], int]) -> None:
            entries, size_bytes = result
            if query_id == self._latest_query_id:
                self._show_entries(entries, size_bytes)

        self._executor.submit(query_history, show_result)

    def reproduce_selected_take(self) -> None:
        if entries := self.table.selected_rows:
            self._controller.reproduce_take(entries[0].number)

    @override
    def showEvent(self, event: QShowEvent) -> None:
        self.reload_entries()

    def _create_widgets(self) -> None:
        self.search_edit = QLineEdit(placeholderText="Search words, voices, adapters and seeds")
        self.search_edit.setClearButtonEnabled(True)
        self.search_edit.setAccessibleName("Search the history")
        self.starred_switch = ToggleSwitch("Starred")
        self.model = HistoryTableModel()
        self.table = HistoryTableView(self.model)
        self.summary_label = Label("", "muted")
        self.trim_button = MenuButton("broom", "Trim", "Delete takes that have no star and were never dragged out")
        self.star_button = Button("star", tooltip="Star or unstar")
        self.delete_button = Button("trash", tooltip="Delete")
        self.reproduce_button = Button("rotate-right", "Make again", "In just the same way (Ctrl+Enter)")
        self.play_button = Button("play", "Play", "Double-click a take, or drag it into another program", "primary")
        self._selection_buttons = (self.star_button, self.delete_button, self.reproduce_button, self.play_button)

    def _build_layout(self) -> None:
        search_row = add_to_layout(QHBoxLayout(), self.search_edit, self.starred_switch, stretch=self.search_edit)
        button_row = add_to_layout(QHBoxLayout(), self.trim_button, self.summary_label, None, *self._selection_buttons)
        layout = add_to_layout(QVBoxLayout(self), search_row, self.table, button_row, stretch=self.table)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(10)

    def _connect_signals(self) -> None:
        search_timer = QTimer(self, singleShot=True, interval=SEARCH_DELAY_MS)
        self.search_edit.textChanged.connect(lambda: search_timer.start())
        search_timer.timeout.connect(self.reload_entries)
        self.starred_switch.toggled.connect(self.reload_entries)
        self._controller.take_saved.connect(self.reload_entries)

        self.table.failed.connect(self.failed)
        self.table.selectionModel().selectionChanged.connect(self._update_enabled_state)
        self.table.clicked.connect(self._handle_cell_clicked)
        self.table.activated.connect(self._handle_cell_activated)
        delete_shortcut = QShortcut(QKeySequence.StandardKey.Delete, self.table, self._delete_selected_takes)
        delete_shortcut.setContext(Qt.ShortcutContext.WidgetShortcut)

        for text, limits in TRIM_LIMITS_BY_MENU_TEXT.items():
            self.trim_button.popup_menu.addAction(text, partial(self._trim_history, limits))
        self.star_button.clicked.connect(self._toggle_star)
        self.delete_button.clicked.connect(self._delete_selected_takes)
        self.reproduce_button.clicked.connect(self.reproduce_selected_take)
        self.play_button.clicked.connect(self._play_selected_take)

    def _show_entries(self, entries: list[HistoryEntry], size_bytes: int) -> None:
        """Show `entries`, and select the first that was selected before, or else the first row."""
        selected_numbers = {entry.number for entry in self.table.selected_rows}
        row_index = next((index for index, entry in enumerate(entries) if entry.number in selected_numbers), 0)
        self.model.replace_rows(entries)
        self.table.select_single_row(row_index)
        self.summary_label.setText(f"{format_size(size_bytes)} in all")
        self._update_enabled_state()

    def _update_enabled_state(self) -> None:
        has_selection = bool(self.table.selected_rows)
        for button in self._selection_buttons:
            button.setEnabled(has_selection)

    def _handle_cell_clicked(self, index: QModelIndex) -> None:
        if index.column() == STAR_COLUMN:
            self._toggle_star()

    def _handle_cell_activated(self, index: QModelIndex) -> None:
        if index.column() != STAR_COLUMN:
            self._play_selected_take()

    def _play_selected_take(self) -> None:
        if entries := self.table.selected_rows:
            self._controller.cancel_take()
            self._player.play_file(entries[0].file)

    def _toggle_star(self) -> None:
        """Give every selected take the opposite of the first one's star."""
        entries = self.table.selected_rows

        def write_stars() -> None:
            for entry in entries:
                History().star(entry.number, not entries[0].starred)

        self._submit_update(write_stars)

    def _delete_selected_takes(self) -> None:
        if entries := self.table.selected_rows:
            self._confirm_deletion(entries)

    def _trim_history(self, limits: dict[str, float]) -> None:
        def confirm_trim(entries: list[HistoryEntry]) -> None:
            if entries:
                self._confirm_deletion(entries)
            else:
                self.summary_label.setText("There is nothing to trim")

        self._executor.submit(lambda: History().find_trimmable_takes(**limits), confirm_trim)

    def _confirm_deletion(self, entries: list[HistoryEntry]) -> None:
        take_numbers = [entry.number for entry in entries]
        delete_takes = partial(History().remove, *take_numbers)
        question = "Delete this take?" if len(entries) == 1 else f"Delete {len(entries)} takes?"
        dialogs.prompt_for_confirmation(self, question, partial(self._submit_update, delete_takes))

    def _submit_update(self, update_history: Callable[[], object]) -> None:
        self._executor.submit(update_history, lambda _: None, on_finished=self.reload_entries)
