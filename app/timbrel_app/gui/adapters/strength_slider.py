"""The slider for an adapter's strength."""

from typing import override

from PySide6.QtCore import QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QMouseEvent, QPaintEvent, QPen, QWheelEvent
from PySide6.QtWidgets import QSlider

from timbrel.types.request import MAX_STRENGTH
from timbrel_app.gui.widgets.controls import ColorRole, create_antialiased_painter, get_palette_color

STEPS_PER_UNIT = 100
MARGIN_PIXELS = 10
HANDLE_RADIUS_PIXELS = 7.5


class StrengthSlider(QSlider):
    """A slider over [-MAX_STRENGTH, MAX_STRENGTH] that fills from zero. Its value is strength * STEPS_PER_UNIT."""

    def __init__(self) -> None:
        super().__init__(Qt.Orientation.Horizontal)
        max_value = round(MAX_STRENGTH * STEPS_PER_UNIT)
        self.setRange(-max_value, max_value)
        self.setSingleStep(5)
        self.setPageStep(25)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.is_active = True  # if False, it is drawn faint but still accepts input

    @property
    def _groove_width(self) -> int:
        return self.width() - 2 * MARGIN_PIXELS

    def value_to_x(self, value: int) -> float:
        """Return the x coordinate of the handle's center at `value`."""
        return MARGIN_PIXELS + self._groove_width * (value - self.minimum()) / (self.maximum() - self.minimum())

    @override
    def minimumSizeHint(self) -> QSize:
        return QSize(100, 22)

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self.setSliderDown(True)
            self.mouseMoveEvent(event)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.isSliderDown():
            fraction = (event.position().x() - MARGIN_PIXELS) / self._groove_width
            value = self.minimum() + fraction * (self.maximum() - self.minimum())
            self.setValue(round(value / self.singleStep()) * self.singleStep())

    @override
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        self.setSliderDown(False)

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # the wheel scrolls the stack panel

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        center_y = self.height() / 2
        zero_x = self.value_to_x(0)
        handle_x = self.value_to_x(self.value())
        groove_rect = QRectF(MARGIN_PIXELS, center_y - 2, self._groove_width, 4)
        zero_tick_rect = QRectF(zero_x - 1, center_y - 5, 2, 10)
        fill_rect = QRectF(min(zero_x, handle_x), center_y - 2, abs(handle_x - zero_x), 4)
        fill_color = get_palette_color(ColorRole.Accent if self.is_active else ColorRole.Mid)
        with create_antialiased_painter(self) as painter:
            painter.setBrush(get_palette_color(ColorRole.Midlight))
            painter.drawRoundedRect(groove_rect, 2, 2)
            painter.fillRect(zero_tick_rect, get_palette_color(ColorRole.Mid))
            painter.fillRect(fill_rect, fill_color)
            painter.setBrush(fill_color)
            if self.hasFocus():
                painter.setPen(QPen(get_palette_color(ColorRole.Text), 1.5))
            painter.drawEllipse(QPointF(handle_x, center_y), HANDLE_RADIUS_PIXELS, HANDLE_RADIUS_PIXELS)
