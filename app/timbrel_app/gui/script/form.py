"""The Script page's widgets and layout."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QHBoxLayout, QVBoxLayout, QWidget

from timbrel_app.gui.script.line_table import ScriptTableModel, create_line_table
from timbrel_app.gui.widgets.controls import Button, ElidedLabel, Label, MenuButton, ToggleSwitch, add_to_layout
from timbrel_app.gui.widgets.inputs import ComboBox, create_quality_combo_box

DROP_HINT_TEXT = (
    "Drop a book, a scene or subtitles here: .txt, .md, .epub or .srt\n\n"
    "In a scene, each line starts with its speaker:\n"
    "Anna: Did you shut the gate?\nBob: I thought you did. [pause 1] No, wait."
)


class ScriptForm(QWidget):
    """Creates and lays out the widgets. `ScriptPage` adds the behavior."""

    def __init__(self) -> None:
        super().__init__()
        self.title_label = ElidedLabel("", "heading")
        self.summary_label = Label("", "muted")
        self.open_button = MenuButton("folder-open", "Scripts")
        self.drop_hint = Label(DROP_HINT_TEXT, "dropHint", wrap=True)
        self.drop_hint.setAlignment(Qt.AlignmentFlag.AlignCenter)

        self.editor_widget = QWidget()  # shown instead of `drop_hint` while a project is open
        self.model = ScriptTableModel()
        self.table = create_line_table(self.model)
        self.line_status_label = Label("", "muted", wrap=True)

        self.play_button = Button("play", "Play from here", "The selected line, and those after it")
        self.regenerate_button = Button("dice", "Redo", "Another take of the selected lines alone (Ctrl+R)")
        self.take_combo_box = ComboBox("The line's takes", 12)
        self.next_flagged_button = Button("arrow-down", tooltip="Go to the next line that needs a look")
        self.line_menu_button = MenuButton("ellipsis", tooltip="Add or remove a line")

        self.quality_combo_box = create_quality_combo_box("")
        self.verify_switch = ToggleSwitch("Proof")
        self.verify_switch.setToolTip("Transcribe each take with Whisper, and mark the lines that differ")
        self.stop_button = Button("stop", "Stop", "Esc")
        self.export_button = Button("arrow-up-from-bracket", "Export…", "Ctrl+E")
        self.generate_button = Button("wave-square", "Make", "The lines that have no take yet (Ctrl+Enter)", "primary")
        self._build_layout()

    def _build_layout(self) -> None:
        header_row = add_to_layout(
            QHBoxLayout(), self.title_label, self.summary_label, self.open_button, stretch=self.title_label
        )
        line_actions_row = add_to_layout(
            QHBoxLayout(),
            self.play_button,
            self.regenerate_button,
            self.take_combo_box,
            None,
            self.next_flagged_button,
            self.line_menu_button,
        )
        project_actions_row = add_to_layout(
            QHBoxLayout(),
            self.quality_combo_box,
            self.verify_switch,
            None,
            self.stop_button,
            self.export_button,
            self.generate_button,
        )
        editor_layout = add_to_layout(
            QVBoxLayout(self.editor_widget),
            self.table,
            self.line_status_label,
            line_actions_row,
            project_actions_row,
            stretch=self.table,
        )
        page_layout = add_to_layout(QVBoxLayout(self), header_row, self.editor_widget, stretch=self.editor_widget)
        page_layout.addWidget(self.drop_hint, stretch=1)
        for layout in (editor_layout, page_layout):
            layout.setContentsMargins(0, 0, 0, 0)
            layout.setSpacing(10)
