"""The waveform display."""

__lazy_modules__ = ["numpy"]

from typing import override

import numpy as np
from PySide6.QtCore import QRectF, Qt, Signal
from PySide6.QtGui import QKeyEvent, QMouseEvent, QPaintEvent
from PySide6.QtWidgets import QWidget

from timbrel.audio import Samples
from timbrel_app.audio.player import PlaybackBuffer
from timbrel_app.gui.widgets.controls import ColorRole, create_antialiased_painter, get_palette_color

BAR_STRIDE_PIXELS = 4
BAR_WIDTH_PIXELS = 2.5
PLAYHEAD_WIDTH_PIXELS = 2
VERTICAL_MARGIN_PIXELS = 4
MIN_NORMALIZATION_PEAK = 1e-3  # keeps silence from being scaled to full height
# Home and End overshoot any track; the receiver of `seek_requested` clamps the position.
SEEK_SECONDS_BY_KEY = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1, Qt.Key.Key_Home: -(10**9), Qt.Key.Key_End: 10**9}


class Waveform(QWidget):
    """A track's waveform, with a playhead that follows clicks, drags and the arrow keys."""

    seek_requested = Signal(float)  # a sample index; Qt's int would overflow on a day of audio

    def __init__(self, placeholder: str) -> None:
        super().__init__()
        self.track: PlaybackBuffer | None = None
        self.position = 0  # the playhead's sample index
        self._placeholder = placeholder
        self._cached_bar_levels: Samples | None = None
        self.setAccessibleName("Waveform. Left and Right move the playhead.")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumHeight(76)

    def set_track(self, track: PlaybackBuffer) -> None:
        """Display `track`. Call this again whenever the track has grown."""
        self.track = track
        self._cached_bar_levels = None
        self.update()

    def move_playhead(self, position: int) -> None:
        self.position = position
        self.update()

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self.track:
            self.seek_requested.emit(event.position().x() / self.width() * len(self.track))

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)

    @override
    def keyPressEvent(self, event: QKeyEvent) -> None:
        offset_seconds = SEEK_SECONDS_BY_KEY.get(Qt.Key(event.key()))
        if self.track and offset_seconds:
            self.seek_requested.emit(float(self.position + offset_seconds * self.track.sample_rate))
        else:
            super().keyPressEvent(event)

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with create_antialiased_painter(self) as painter:
            if self.hasFocus():
                painter.setBrush(get_palette_color(ColorRole.Button))
                painter.drawRoundedRect(self.rect(), 6, 6)
            if not self.track:
                painter.setPen(get_palette_color(ColorRole.PlaceholderText))
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, self._placeholder)
                return

            playhead_x = (self.width() - PLAYHEAD_WIDTH_PIXELS) * self.position / len(self.track)
            center_y = self.height() / 2
            played_color = get_palette_color(ColorRole.Accent)
            unplayed_color = get_palette_color(ColorRole.Mid)
            for bar_index, level in enumerate(self._get_bar_levels(self.track).tolist()):
                bar_x = bar_index * BAR_STRIDE_PIXELS
                half_height = max(1, level * (center_y - VERTICAL_MARGIN_PIXELS))
                painter.setBrush(played_color if bar_x < playhead_x else unplayed_color)
                painter.drawRoundedRect(QRectF(bar_x, center_y - half_height, BAR_WIDTH_PIXELS, 2 * half_height), 1, 1)
            playhead_rect = QRectF(playhead_x, 0, PLAYHEAD_WIDTH_PIXELS, self.height())
            painter.fillRect(playhead_rect, get_palette_color(ColorRole.Text))

    def _get_bar_levels(self, track: PlaybackBuffer) -> Samples:
        """Return the peak level in [0, 1] of each bar that fits the current width."""
        bar_count = max(1, self.width() // BAR_STRIDE_PIXELS)
        if self._cached_bar_levels is None or len(self._cached_bar_levels) != bar_count:
            peaks = np.pad(track.peaks, (0, 1))
            start_indices = np.arange(bar_count) * len(peaks) // bar_count
            bar_peaks = np.maximum.reduceat(peaks, start_indices)
            self._cached_bar_levels = bar_peaks / max(float(bar_peaks.max()), MIN_NORMALIZATION_PEAK)
        return self._cached_bar_levels
