"""The adapter library panel."""

import contextlib
from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtCore import QFileSystemWatcher, Qt, QTimer, QUrl, Signal
from PySide6.QtGui import QDesktopServices, QShowEvent
from PySide6.QtWidgets import QFrame, QHBoxLayout, QLineEdit, QVBoxLayout, QWidget

from timbrel.errors import Refused
from timbrel.library import adapters
from timbrel.library.adapters import AdapterEntry
from timbrel_app.gui.adapters.actions import AdapterAction
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import (
    Button,
    CardColumn,
    ElidedLabel,
    Label,
    MenuButton,
    add_to_layout,
    escape_tooltip,
)

MAX_VISIBLE_ENTRIES = 60
MAX_WATCHED_DIRECTORIES = 500
MAX_DESCRIPTION_CHARS = 300
RESCAN_DELAY_MS = 300


class LibraryEntryWidget(QFrame):
    """The card of one adapter in the library: its name, its description and a button for each action."""

    action_requested = Signal(AdapterAction, Path)

    def __init__(self, entry: AdapterEntry) -> None:
        super().__init__()
        self.entry = entry
        self.setObjectName("card")
        self.setToolTip(escape_tooltip(str(entry.path)))
        self.buttons = {
            AdapterAction.PREVIEW: Button("play", tooltip="Hear it", style="quiet"),
            AdapterAction.INSPECT: Button("table-cells", tooltip="See what it does", style="quiet"),
            AdapterAction.EXPORT: Button("share-nodes", tooltip="Share it as one file", style="quiet"),
            AdapterAction.ADD_TO_STACK: Button("plus", tooltip="Add it to the rack", style="quiet"),
        }
        for action, button in self.buttons.items():
            button.setAccessibleName(f"{button.toolTip()}: {entry.name}")
            button.clicked.connect(partial(self._request_action, action))

        name_label = ElidedLabel(entry.name, "name")
        header_row = add_to_layout(QHBoxLayout(), name_label, *self.buttons.values(), stretch=name_label)
        header_row.setSpacing(0)
        description = entry.description or entry.path.name
        description_label = Label(description[:MAX_DESCRIPTION_CHARS], "detail", wrap=True)
        description_label.setMinimumWidth(1)
        layout = add_to_layout(QVBoxLayout(self), header_row, description_label)
        layout.setContentsMargins(14, 6, 6, 10)

    def _request_action(self, action: AdapterAction) -> None:
        self.action_requested.emit(action, self.entry.path)


class LibraryPanel(QWidget):
    """A searchable list of the library's adapters. While visible, it rescans when their directories change."""

    action_requested = Signal(AdapterAction, Path)
    failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.setFixedWidth(270)
        self.entry_widgets: list[LibraryEntryWidget] = []
        self._entries: list[AdapterEntry] = []

        self.search_edit = QLineEdit(placeholderText="Search", clearButtonEnabled=True)
        self.search_edit.setAccessibleName("Search the library")
        self.search_edit.setAcceptDrops(False)
        self.directories_button = MenuButton("folder-open", "Folders")
        menu = self.directories_button.popup_menu
        menu.addAction("&Open the library's folder", self._open_library_directory)
        menu.addAction("&Watch another folder…", self._choose_watched_directory)
        self._unwatch_action = menu.addAction("&Stop watching it", lambda: self.set_watched_directory(None))
        self._footer_label = Label(style="muted", wrap=True)
        self._footer_label.setAlignment(Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignHCenter)
        self._column = CardColumn(self._footer_label)

        header_row = add_to_layout(QHBoxLayout(), Label("Library", "heading"), None, self.directories_button)
        layout = add_to_layout(QVBoxLayout(self), header_row, self.search_edit, self._column, stretch=self._column)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(10)

        self._watcher = QFileSystemWatcher(self)
        self._rescan_timer = QTimer(self, singleShot=True, interval=RESCAN_DELAY_MS)
        self._watcher.directoryChanged.connect(lambda: self._rescan_timer.start())
        self._rescan_timer.timeout.connect(self._rescan_directories)
        self.search_edit.textChanged.connect(self._show_matches)

    def set_watched_directory(self, directory: Path | None) -> None:
        """Set the one extra directory whose adapters are listed, or remove it if `directory` is None."""
        try:
            adapters.set_watched_directory(directory)
        except Refused as error:
            self.failed.emit(str(error))
        self._rescan_directories()

    @override
    def showEvent(self, event: QShowEvent) -> None:
        self._rescan_directories()
        super().showEvent(event)

    def _rescan_directories(self) -> None:
        if not self.isVisible():
            return
        with contextlib.suppress(OSError):
            adapters.get_library_directory().mkdir(parents=True, exist_ok=True)
        try:
            entries = adapters.list_adapters()
            search_directories = adapters.list_search_directories()
            self._unwatch_action.setEnabled(bool(adapters.get_watched_directory()))
        except Refused as error:
            self.failed.emit(str(error))
            return
        self._update_watcher_paths(search_directories)
        if entries != self._entries:
            self._entries = entries
            self._show_matches()

    def _update_watcher_paths(self, root_directories: list[Path]) -> None:
        """Watch `root_directories` and two levels below, since a directory that is being copied starts empty."""
        directories = list(root_directories)
        for pattern in ("*/", "*/*/"):
            for root_directory in root_directories:
                directories.extend(root_directory.glob(pattern))
        if previous_directories := self._watcher.directories():
            self._watcher.removePaths(previous_directories)
        self._watcher.addPaths([str(path) for path in directories[:MAX_WATCHED_DIRECTORIES] if path.is_dir()])

    def _show_matches(self) -> None:
        """Show the entries that match the search text, reusing their existing widgets."""
        matches = [entry for entry in self._entries if entry.matches_query(self.search_edit.text())]
        unused_widgets = {widget.entry: widget for widget in self.entry_widgets}
        self.entry_widgets = [
            unused_widgets.pop(entry) if entry in unused_widgets else self._create_entry_widget(entry)
            for entry in matches[:MAX_VISIBLE_ENTRIES]
        ]
        for widget in unused_widgets.values():
            self._column.delete_card(widget)
        for index, widget in enumerate(self.entry_widgets):
            self._column.insert_card(widget, index)

        hidden_count = len(matches) - MAX_VISIBLE_ENTRIES
        if hidden_count > 0:
            self._footer_label.setText(f"Search to see {hidden_count} more.")
        else:
            self._footer_label.setText("" if matches else "No adapter matches.")

    def _create_entry_widget(self, entry: AdapterEntry) -> LibraryEntryWidget:
        widget = LibraryEntryWidget(entry)
        widget.action_requested.connect(self.action_requested)
        return widget

    def _choose_watched_directory(self) -> None:
        dialogs.choose_directory(self, "Watch a folder", self.set_watched_directory)

    def _open_library_directory(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(adapters.get_library_directory()))
