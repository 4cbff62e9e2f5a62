"""The table of training clips, in which a clip can be excluded or have its transcript corrected."""

from dataclasses import replace
from typing import Any, override

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFont

from timbrel.library.datasets import TrainingClip
from timbrel_app.gui.widgets.controls import escape_tooltip
from timbrel_app.gui.widgets.tables import DataRole, ListTableModel, ListTableView, ModelIndex

CLIP_COLUMN, DURATION_COLUMN, TRANSCRIPT_COLUMN = range(3)
COLUMN_WIDTHS_PIXELS = (200, 64, None)  # None stretches
ROW_HEIGHT_PIXELS = 40
TEXT_LINES_PER_ROW = 2
EDIT_FLAGS_BY_COLUMN = {CLIP_COLUMN: Qt.ItemFlag.ItemIsUserCheckable, TRANSCRIPT_COLUMN: Qt.ItemFlag.ItemIsEditable}


class ClipTableModel(ListTableModel[TrainingClip]):
    """One row for each clip. The first column's check box includes the clip in training."""

    edited = Signal(object)  # the updated clip

    def __init__(self) -> None:
        super().__init__(["Clip", "Length", "Words (Whisper's are in italics)"])
        self.is_read_only = False

    @override
    def flags(self, index: ModelIndex) -> Qt.ItemFlag:
        flags = Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable
        if not self.is_read_only:
            flags |= EDIT_FLAGS_BY_COLUMN.get(index.column(), Qt.ItemFlag.NoItemFlags)
        return flags

    @override
    def data(self, index: ModelIndex, role: int = DataRole.DisplayRole) -> Any:
        clip = self.rows[index.row()]
        column = index.column()
        cell_texts = (clip.label, f"{clip.duration_seconds:.1f} s", clip.text)
        match role:
            case DataRole.DisplayRole | DataRole.EditRole:
                return cell_texts[column]
            case DataRole.ToolTipRole:
                return escape_tooltip(cell_texts[column])
            case DataRole.CheckStateRole if column == CLIP_COLUMN:
                return Qt.CheckState.Checked if clip.is_included else Qt.CheckState.Unchecked
            case DataRole.FontRole if column == TRANSCRIPT_COLUMN:
                font = QFont()
                font.setItalic(clip.is_auto_transcribed)
                return font
        return None

    @override
    def setData(self, index: ModelIndex, value: Any, role: int = DataRole.EditRole) -> bool:
        clip = self.rows[index.row()]
        if role == DataRole.CheckStateRole:
            updated_clip = replace(clip, is_included=Qt.CheckState(value) == Qt.CheckState.Checked)
        else:
            updated_clip = _apply_transcript(clip, value)
        if updated_clip != clip:
            self.replace_row(index.row(), updated_clip)
            self.edited.emit(updated_clip)
        return True


def _apply_transcript(clip: TrainingClip, text: str) -> TrainingClip:
    """Return `clip` with `text` as its transcript. Blank text excludes the clip: training needs a transcript."""
    transcript = " ".join(text.split())
    if not transcript:
        return replace(clip, is_included=False)
    if transcript == clip.text:
        return clip
    return replace(clip, text=transcript, is_auto_transcribed=False)


class ClipTableView(ListTableView[TrainingClip]):
    """A single-selection view that owns its `ClipTableModel`."""

    def __init__(self) -> None:
        clip_model = ClipTableModel()
        super().__init__("Clips", clip_model, COLUMN_WIDTHS_PIXELS, TEXT_LINES_PER_ROW)
        self.clip_model = clip_model
        self.setSelectionMode(ListTableView.SelectionMode.SingleSelection)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAsNeeded)
        self.verticalHeader().setDefaultSectionSize(ROW_HEIGHT_PIXELS)

    @property
    def current_clip(self) -> TrainingClip | None:
        """The clip in the current row, which defaults to the first. None if the table is empty."""
        clips = self.clip_model.rows
        return clips[max(0, self.currentIndex().row())] if clips else None
