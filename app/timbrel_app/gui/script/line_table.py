"""The model, delegate and view of the table of script lines."""

from collections.abc import Iterable
from typing import Any, NamedTuple, override

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFont
from PySide6.QtWidgets import QCompleter, QLineEdit, QStyledItemDelegate, QStyleOptionViewItem, QWidget

from timbrel.projects.parser import MAX_EXPLICIT_PAUSE_SECONDS
from timbrel.projects.schema import LineStatus, ScriptLine
from timbrel.utils.formatting import format_duration
from timbrel_app.gui.widgets.controls import ColorRole, escape_tooltip, get_icon, get_palette_color
from timbrel_app.gui.widgets.inputs import NumberSpinBox, create_speed_spin_box
from timbrel_app.gui.widgets.tables import DataRole, ListTableModel, ListTableView, ModelIndex

STATUS_COLUMN, SPEAKER_COLUMN, TEXT_COLUMN, SPEED_COLUMN, PAUSE_COLUMN = range(5)
COLUMN_WIDTHS_PIXELS = (68, 84, None, 56, 66)  # None stretches
TEXT_LINES_PER_ROW = 2
MAX_EDITOR_CHARS = 2**20

# Each name is both an attribute of `ScriptLine` and a keyword of `Project.change_line`.
EDITABLE_FIELDS_BY_COLUMN = {
    SPEAKER_COLUMN: "speaker",
    TEXT_COLUMN: "text",
    SPEED_COLUMN: "speed",
    PAUSE_COLUMN: "pause",
}


class StatusStyle(NamedTuple):
    """How the status column displays a `LineStatus`."""

    icon_name: str
    color: str | None  # None uses the theme's icon color
    description: str


STATUS_STYLES = {
    LineStatus.WAITING: StatusStyle("minus", None, "Not made yet"),
    LineStatus.CHANGED: StatusStyle("pen", None, "Changed since it was made"),
    LineStatus.DONE: StatusStyle("check", "#46a758", "Made"),
    LineStatus.DIFFERS: StatusStyle("ear-listen", "#d9930d", "The proof pass heard other words"),
    LineStatus.FLAWED: StatusStyle("triangle-exclamation", "#d9930d", "Flawed"),
    LineStatus.FAILED: StatusStyle("circle-xmark", "#e5484d", "It cannot be spoken"),
}


class ScriptTableModel(ListTableModel[ScriptLine]):
    """A snapshot of a project's lines. An edit changes no row: it only emits `edited`."""

    edited = Signal(int, str, object)  # line number, field name, new value

    def __init__(self) -> None:
        super().__init__(["Line", "Speaker", "Text", "Speed", "Pause"])
        self.speakers: list[str] = []

    def update_lines(self, lines: Iterable[ScriptLine]) -> None:
        """Replace the row of each of `lines`, skipping any line that has since been removed or renumbered."""
        for line in lines:
            row_index = line.number - 1
            if row_index < len(self.rows) and self.rows[row_index].id == line.id:
                self.replace_row(row_index, line)

    @override
    def flags(self, index: ModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        column = index.column()
        is_subtitle = index.isValid() and self.rows[index.row()].start is not None
        if column not in EDITABLE_FIELDS_BY_COLUMN or (is_subtitle and column == PAUSE_COLUMN):
            return flags
        return flags | Qt.ItemFlag.ItemIsEditable

    @override
    def data(self, index: ModelIndex, role: int = DataRole.DisplayRole) -> Any:
        line = self.rows[index.row()]
        column = index.column()
        style = STATUS_STYLES[line.state]
        match role:
            case DataRole.DisplayRole:
                timing = f"{line.pause:g} s" if line.start is None else f"at {format_duration(line.start)}"
                cell_texts = (str(line.number), line.speaker, line.text, f"{line.speed:g}×", timing)
                return cell_texts[column]
            case DataRole.EditRole if column in EDITABLE_FIELDS_BY_COLUMN:
                return getattr(line, EDITABLE_FIELDS_BY_COLUMN[column])
            case DataRole.DecorationRole if column == STATUS_COLUMN:
                return get_icon(style.icon_name, color=style.color)
            case DataRole.ToolTipRole | DataRole.AccessibleDescriptionRole if column in (STATUS_COLUMN, TEXT_COLUMN):
                description = f"{style.description}. {line.status_message}" if column == STATUS_COLUMN else line.text
                return escape_tooltip(description) if role == DataRole.ToolTipRole else description
            case DataRole.ForegroundRole if column in (STATUS_COLUMN, SPEED_COLUMN, PAUSE_COLUMN):
                return get_palette_color(ColorRole.PlaceholderText)
            case DataRole.FontRole if column == TEXT_COLUMN and line.chapter is not None:
                font = QFont()
                font.setBold(True)
                return font
        return None

    @override
    def setData(self, index: ModelIndex, value: Any, role: int = DataRole.EditRole) -> bool:
        if value != self.data(index, DataRole.EditRole):
            self.edited.emit(index.row() + 1, EDITABLE_FIELDS_BY_COLUMN[index.column()], value)
        return True


class ScriptItemDelegate(QStyledItemDelegate):
    """Edits speeds and pauses in spin boxes, and completes speaker names."""

    @override
    def createEditor(self, parent: QWidget, option: QStyleOptionViewItem, index: ModelIndex) -> QWidget:
        editor = _create_editor(index)
        editor.setParent(parent)
        return editor


def _create_editor(index: ModelIndex) -> QWidget:
    column = index.column()
    if column == SPEED_COLUMN:
        return create_speed_spin_box()
    if column == PAUSE_COLUMN:
        return NumberSpinBox("Pause", 0, MAX_EXPLICIT_PAUSE_SECONDS, 2)
    editor = QLineEdit(maxLength=MAX_EDITOR_CHARS)
    model = index.model()
    if column == SPEAKER_COLUMN and isinstance(model, ScriptTableModel):
        editor.setCompleter(QCompleter(model.speakers, editor, caseSensitivity=Qt.CaseSensitivity.CaseInsensitive))
    return editor


def create_line_table(model: ScriptTableModel) -> ListTableView[ScriptLine]:
    """Create a view of `model` whose cells are edited by a double click or the edit key."""
    table = ListTableView("Lines", model, COLUMN_WIDTHS_PIXELS, TEXT_LINES_PER_ROW)
    table.setItemDelegate(ScriptItemDelegate(table))
    table.setEditTriggers(ListTableView.EditTrigger.DoubleClicked | ListTableView.EditTrigger.EditKeyPressed)
    return table
