"""The base model and view of the history, script and training clip tables."""

from collections.abc import Sequence
from typing import Any, override

from PySide6.QtCore import QAbstractTableModel, QItemSelectionModel, QModelIndex, QPersistentModelIndex, Qt
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QTableView

type ModelIndex = QModelIndex | QPersistentModelIndex

DataRole = Qt.ItemDataRole

ROOT_INDEX = QModelIndex()
ROW_PADDING_PIXELS = 11


class ListTableModel[Row](QAbstractTableModel):
    """A table model with one row for each item of `rows`. Subclasses implement `data`."""

    def __init__(self, column_titles: Sequence[str]) -> None:
        super().__init__()
        self._column_titles = column_titles
        self.rows: list[Row] = []

    def replace_rows(self, rows: list[Row]) -> None:
        self.beginResetModel()
        self.rows = rows
        self.endResetModel()

    def replace_row(self, row_index: int, row: Row) -> None:
        self.rows[row_index] = row
        self.dataChanged.emit(self.index(row_index, 0), self.index(row_index, self.columnCount() - 1))

    @override
    def rowCount(self, parent: ModelIndex = ROOT_INDEX) -> int:
        return 0 if parent.isValid() else len(self.rows)

    @override
    def columnCount(self, parent: ModelIndex = ROOT_INDEX) -> int:
        return 0 if parent.isValid() else len(self._column_titles)

    @override
    def headerData(self, section: int, orientation: Qt.Orientation, role: int = DataRole.DisplayRole) -> Any:
        if role == DataRole.DisplayRole and orientation == Qt.Orientation.Horizontal:
            return self._column_titles[section]
        return None


class ListTableView[Row](QTableView):
    """A view of a `ListTableModel`. All rows have one height, so layout cost does not grow with the row count.

    `column_widths` are in pixels; a column whose width is None stretches.
    """

    def __init__(
        self, accessible_name: str, model: ListTableModel[Row], column_widths: Sequence[int | None], lines_per_row: int
    ) -> None:
        super().__init__(showGrid=False, wordWrap=lines_per_row > 1)
        self.setTabKeyNavigation(False)
        self.setAccessibleName(accessible_name)
        self.setModel(model)
        self._model = model
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

        row_height = lines_per_row * self.fontMetrics().lineSpacing() + ROW_PADDING_PIXELS
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(row_height)

        header = self.horizontalHeader()
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        header.setHighlightSections(False)
        header.setMinimumSectionSize(20)
        for column, width in enumerate(column_widths):
            if width is None:
                header.setSectionResizeMode(column, QHeaderView.ResizeMode.Stretch)
            else:
                header.resizeSection(column, width)

    @property
    def selected_rows(self) -> list[Row]:
        """The selected items, in row order."""
        row_indices: set[int] = set()
        for selection_range in self.selectionModel().selection().toList():
            row_indices.update(range(selection_range.top(), selection_range.bottom() + 1))
        return [self._model.rows[row_index] for row_index in sorted(row_indices)]

    def select_single_row(self, row_index: int) -> None:
        """Select only the row at `row_index`. Unlike `selectRow`, this ignores the modifier keys."""
        flags = QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows
        self.selectionModel().setCurrentIndex(self._model.index(row_index, 0), flags)
