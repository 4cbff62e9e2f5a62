"""The training dialog's widgets and layout."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QDialog,
    QDoubleSpinBox,
    QHBoxLayout,
    QLineEdit,
    QListWidget,
    QProgressBar,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from timbrel.library.adapter_metadata import MAX_NAME_CHARS
from timbrel.training.news import CONSENT_STATEMENT, DEFAULT_MINUTES, MAX_MINUTES, MIN_MINUTES
from timbrel_app.gui.training.clip_table import ClipTableView
from timbrel_app.gui.training.loss_plot import LossPlot
from timbrel_app.gui.widgets.controls import Button, ElidedLabel, Label, ToggleSwitch, add_to_layout
from timbrel_app.gui.widgets.status import PROGRESS_STEPS, MessageBar

CLIPS_TAB_INDEX, EXCLUDED_TAB_INDEX = range(2)


class TrainingForm(QDialog):
    """Creates and lays out the widgets. `TrainingDialog` adds the behavior."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Train a voice")
        self.message_bar = MessageBar()
        self.name_edit = QLineEdit(maxLength=MAX_NAME_CHARS)
        self.name_edit.setAccessibleName("Name")
        self.minutes_spin_box = QDoubleSpinBox(
            minimum=MIN_MINUTES, maximum=MAX_MINUTES, decimals=1, value=DEFAULT_MINUTES
        )
        self.minutes_spin_box.setAccessibleName("Minutes")
        self.minutes_spin_box.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)

        self.table = ClipTableView()
        self.excluded_list = QListWidget()
        self.excluded_list.setWordWrap(True)
        self.tabs = QTabWidget()
        self.tabs.addTab(self.table, "Clips")
        self.tabs.addTab(self.excluded_list, "Left out")
        self.summary_label = ElidedLabel("", "muted")
        self.preview_button = Button("play", "Hear the clip", "Ctrl+P")
        self.preview_button.setShortcut("Ctrl+P")

        self.results_widget = QWidget()
        self.loss_plots = {"AR": LossPlot("Delivery (AR model)"), "flow": LossPlot("Timbre (flow model)")}
        self.sample_list = QListWidget()
        self.sample_list.setFlow(QListWidget.Flow.LeftToRight)
        self.sample_list.setAccessibleName("Samples")
        self.sample_list.setFixedHeight(36)
        self.sample_list.setSpacing(4)
        self.sample_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

        self.consent_switch = ToggleSwitch(CONSENT_STATEMENT)
        self.progress_bar = QProgressBar(textVisible=False, maximum=PROGRESS_STEPS)
        self.status_label = ElidedLabel("", "")
        self.reset_button = Button("rotate-left", "Start again")
        self.stop_button = Button("stop", "Stop")
        self.use_button = Button("plus", "Use this voice")
        self.train_button = Button("dumbbell", "Train", style="primary")
        for button in (
            self.preview_button,
            self.reset_button,
            self.stop_button,
            self.use_button,
            self.train_button,
            self.message_bar.dismiss_button,
        ):
            button.setAutoDefault(False)  # Enter commits a transcript edit, and must not also click a button
        self._build_layout()

    def _build_layout(self) -> None:
        plots_row = add_to_layout(QHBoxLayout(), *self.loss_plots.values())
        samples_row = add_to_layout(
            QHBoxLayout(), Label("Samples", "muted"), self.sample_list, stretch=self.sample_list
        )
        results_layout = add_to_layout(QVBoxLayout(self.results_widget), plots_row, samples_row)
        results_layout.setContentsMargins(0, 0, 0, 0)
        self.results_widget.hide()

        header_row = add_to_layout(
            QHBoxLayout(),
            Label("Train a voice", "heading"),
            None,
            Label("Name", "muted"),
            self.name_edit,
            Label("Minutes", "muted"),
            self.minutes_spin_box,
        )
        summary_row = add_to_layout(QHBoxLayout(), self.summary_label, self.preview_button, stretch=self.summary_label)
        actions_row = add_to_layout(
            QHBoxLayout(),
            self.progress_bar,
            self.status_label,
            self.reset_button,
            self.stop_button,
            self.use_button,
            self.train_button,
            stretch=self.status_label,
        )
        layout = add_to_layout(
            QVBoxLayout(self),
            self.message_bar,
            header_row,
            self.tabs,
            summary_row,
            self.results_widget,
            self.consent_switch,
            actions_row,
            stretch=self.tabs,
        )
        layout.setContentsMargins(18, 16, 18, 16)
        layout.setSpacing(10)
        self.resize(920, 680)
