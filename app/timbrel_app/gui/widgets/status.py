"""Widgets that display messages, progress and the engine's status."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QHBoxLayout, QProgressBar, QPushButton, QSizePolicy, QStatusBar

from timbrel.utils.progress import Progress
from timbrel_app.gui.widgets.controls import Button, Label, add_to_layout, escape_tooltip, format_size

MAX_MESSAGE_LINES = 6
MAX_MESSAGE_CHARS = 900
MAX_TOOLTIP_CHARS = 6000
MAX_STATUS_WIDTH_PIXELS = 320
PROGRESS_STEPS = 1000


class MessageBar(QFrame):
    """A non-modal bar that accumulates errors and warnings until it is cleared."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("banner")
        self._messages: list[str] = []
        self.label = Label(wrap=True)
        self.label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.use_starter_button = QPushButton("Use the starter model")
        self.dismiss_button = Button("xmark", tooltip="Dismiss (Esc)", style="quiet")
        self.dismiss_button.clicked.connect(self.clear)
        layout = QHBoxLayout(self)
        add_to_layout(layout, self.label, self.use_starter_button, self.dismiss_button, stretch=self.label)
        layout.setContentsMargins(14, 8, 8, 8)
        self.use_starter_button.hide()
        self.hide()

    def show_message(self, message: str) -> None:
        """Append `message` unless it is a duplicate. Text that does not fit is shown in the tooltip."""
        if message not in self._messages:
            self._messages.append(message)
        full_text = "\n".join(self._messages)
        visible_lines = full_text.splitlines()[:MAX_MESSAGE_LINES]
        visible_text = "\n".join(visible_lines)[:MAX_MESSAGE_CHARS]
        is_truncated = visible_text != full_text
        self.label.setText(f"{visible_text}…" if is_truncated else visible_text)
        self.label.setToolTip(escape_tooltip(full_text[:MAX_TOOLTIP_CHARS]) if is_truncated else "")
        self.show()

    def clear(self) -> None:
        self._messages.clear()
        self.label.clear()
        self.hide()


class LabeledProgressBar(QProgressBar):
    """A progress bar that writes its text to a separate `label`, which may show other text in between."""

    def __init__(self, label: Label) -> None:
        super().__init__(textVisible=False, maximum=PROGRESS_STEPS)
        self._label = label

    def show_progress(self, progress: Progress) -> None:
        self.setValue(_to_progress_steps(progress))
        self._label.setText(progress.text)


class StatusBar(QStatusBar):
    """Shows the current progress or status, the last take's speed, the memory in use and the device."""

    def __init__(self) -> None:
        super().__init__()
        self.setSizeGripEnabled(False)
        self.setContentsMargins(8, 0, 10, 0)
        self.status_label = Label()
        self.progress_bar = QProgressBar(textVisible=False)
        self.speed_label = Label()
        self.memory_label = Label()
        self.device_label = Label()
        self.addWidget(self.status_label)
        self.addWidget(self.progress_bar)
        for label in (self.speed_label, self.memory_label, self.device_label):
            self.addPermanentWidget(label)
        self.show_progress(Progress("Starting the engine"))

    def show_progress(self, progress: Progress) -> None:
        """Show `progress`. The bar is indeterminate while the fraction is None or zero."""
        self.status_label.setText(f"{progress.activity}…")
        self.progress_bar.setRange(0, PROGRESS_STEPS if progress.fraction else 0)
        self.progress_bar.setValue(_to_progress_steps(progress))
        self.progress_bar.show()

    def show_status(self, status: str) -> None:
        """Show `status` in place of the progress display."""
        elided_status = self.fontMetrics().elidedText(status, Qt.TextElideMode.ElideMiddle, MAX_STATUS_WIDTH_PIXELS)
        self.status_label.setText(elided_status)
        self.progress_bar.hide()

    def end_progress(self) -> None:
        """Replace the progress display, if there is one, with "Ready"."""
        if not self.progress_bar.isHidden():
            self.show_status("Ready")

    def show_memory(self, size_bytes: int) -> None:
        self.memory_label.setText(f"{format_size(size_bytes)} memory")

    def show_speed(self, audio_seconds: float, elapsed_seconds: float) -> None:
        self.speed_label.setText(f"{audio_seconds / elapsed_seconds:.1f}× real time")


def _to_progress_steps(progress: Progress) -> int:
    return round(PROGRESS_STEPS * (progress.fraction or 0))
