"""Audio input from a file or the microphone."""

from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtCore import QRectF, QTimer, Signal
from PySide6.QtGui import QColor, QHideEvent, QPaintEvent
from PySide6.QtWidgets import QFrame, QHBoxLayout, QWidget

from timbrel.utils.formatting import format_duration
from timbrel_app.audio.recorder import MAX_RECORDING_SECONDS, AudioRecorder, make_recording_path
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import (
    Button,
    ColorRole,
    ElidedLabel,
    add_to_layout,
    create_antialiased_painter,
    get_palette_color,
)

POLL_INTERVAL_MS = 33
SHUTDOWN_TIMEOUT_SECONDS = 10
LEVEL_DECAY_PER_POLL = 0.03
CLIPPING_LEVEL = 0.985  # on the meter's scale: within 1 dB of full scale
NORMAL_LEVEL_COLOR = "#46a758"
CLIPPING_LEVEL_COLOR = "#e5484d"


class LevelMeter(QWidget):
    """A bar that shows an input level in [0, 1]. It rises immediately and decays gradually."""

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Microphone level")
        self.setFixedSize(130, 10)
        self.level = 0.0

    def set_level(self, level: float) -> None:
        self.level = max(level, self.level - LEVEL_DECAY_PER_POLL)
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with create_antialiased_painter(self) as painter:
            painter.setBrush(get_palette_color(ColorRole.Midlight))
            painter.drawRoundedRect(self.rect(), 5, 5)
            painter.setBrush(QColor(CLIPPING_LEVEL_COLOR if self.level > CLIPPING_LEVEL else NORMAL_LEVEL_COLOR))
            painter.drawRoundedRect(QRectF(0, 0, self.level * self.width(), self.height()), 5, 5)


class AudioInputWidget(QFrame):
    """Selects an audio file, or records one of up to `max_seconds`. The owner connects `play_button`."""

    path_selected = Signal(Path)
    recording_about_to_start = Signal()
    failed = Signal(str)

    def __init__(self, placeholder: str, max_seconds: float = MAX_RECORDING_SECONDS) -> None:
        super().__init__()
        self.setObjectName("card")
        self.path: Path | None = None
        self.recorder: AudioRecorder | None = None  # only while recording
        self.recorded_paths: list[Path] = []
        self._placeholder = placeholder
        self._max_seconds = max_seconds

        self.play_button = Button("play", tooltip="Hear it", style="quiet")
        self.name_label = ElidedLabel(placeholder, "muted")
        self.level_meter = LevelMeter()
        self.open_button = Button("folder-open", "Open…")
        self.record_button = Button("microphone", "Record")
        layout = add_to_layout(QHBoxLayout(self), self.play_button, self.name_label, stretch=self.name_label)
        add_to_layout(layout, self.level_meter, self.open_button, self.record_button)
        layout.setContentsMargins(8, 8, 8, 8)

        self._poll_timer = QTimer(self, interval=POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self._poll_recorder)
        self.open_button.clicked.connect(partial(dialogs.choose_audio_file, self, "Open a recording", self.set_path))
        self.record_button.clicked.connect(self._toggle_recording)
        self._update_controls()

    def set_path(self, path: Path) -> None:
        self.path = path.absolute()
        self._update_controls()
        self.path_selected.emit(self.path)

    def clear(self) -> None:
        self.path = None
        self._update_controls()

    def shut_down(self) -> None:
        """Stop any recording, and wait for its thread to save the file."""
        if self.recorder:
            self.recorder.stop()
            self.recorder.wait(SHUTDOWN_TIMEOUT_SECONDS)

    @override
    def hideEvent(self, event: QHideEvent) -> None:
        """Stop recording, so that the microphone is never on without a visible indicator."""
        if self.recorder:
            self.recorder.stop()

    def _toggle_recording(self) -> None:
        if self.recorder:
            self.recorder.stop()
            return
        self.recording_about_to_start.emit()
        self.recorder = AudioRecorder(make_recording_path(), self._max_seconds)
        self._poll_timer.start()
        self._update_controls()

    def _poll_recorder(self) -> None:
        recorder = self.recorder
        assert recorder
        if recorder.is_active:
            self.level_meter.set_level(recorder.level)
            self.name_label.setText(f"Recording… {format_duration(recorder.duration_seconds)}")
            return
        self._poll_timer.stop()
        self.recorder = None
        self._update_controls()
        if recorder.path.exists():
            self.recorded_paths.append(recorder.path)
            self.set_path(recorder.path)
        if recorder.error_message:
            self.failed.emit(recorder.error_message)

    def _update_controls(self) -> None:
        is_recording = self.recorder is not None
        self.name_label.setText(self.path.name if self.path else self._placeholder)
        self.level_meter.setVisible(is_recording)
        self.record_button.setText(" Stop" if is_recording else " Record")
        self.record_button.set_icon_name("stop" if is_recording else "microphone")
        self.play_button.setEnabled(self.path is not None and not is_recording)
        self.open_button.setEnabled(not is_recording)
