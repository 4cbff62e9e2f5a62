"""A plot of one model component's loss against training time."""

from typing import override

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from timbrel.training.news import Checked
from timbrel_app.gui.widgets.controls import ColorRole, create_antialiased_painter, get_palette_color

MIN_HEIGHT_PIXELS = 140
MARGIN_PIXELS = 12
TITLE_BASELINE_PIXELS = 20
CAPTION_BASELINE_PIXELS = 38
HEADER_HEIGHT_PIXELS = 50
CORNER_RADIUS_PIXELS = 10
MARKER_RADIUS_PIXELS = 4


class LossPlot(QWidget):
    """Draws the training and validation losses, and marks the lowest validation loss."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self._duration_seconds = 1.0
        self.evaluations: list[Checked] = []
        self.setMinimumHeight(MIN_HEIGHT_PIXELS)
        self.setAccessibleName(f"Loss plot: {title}")
        self.setToolTip("Lower is better. The bold line is on held-out clips, and the dot is what will be kept.")

    def add_evaluation(self, evaluation: Checked) -> None:
        self.evaluations.append(evaluation)
        self.setAccessibleDescription(self._format_caption())
        self.update()

    def reset(self, duration_seconds: float) -> None:
        """Remove all evaluations, and make the time axis span at least `duration_seconds`."""
        self.evaluations = []
        self._duration_seconds = duration_seconds
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with create_antialiased_painter(self) as painter:
            painter.setBrush(get_palette_color(ColorRole.Base))
            painter.drawRoundedRect(self.rect(), CORNER_RADIUS_PIXELS, CORNER_RADIUS_PIXELS)
            painter.setPen(get_palette_color(ColorRole.Text))
            painter.drawText(MARGIN_PIXELS, TITLE_BASELINE_PIXELS, self._title)
            if self.evaluations:
                painter.setPen(get_palette_color(ColorRole.PlaceholderText))
                painter.drawText(MARGIN_PIXELS, CAPTION_BASELINE_PIXELS, self._format_caption())
                self._draw_curves(painter)

    def _draw_curves(self, painter: QPainter) -> None:
        validation_curve = [(evaluation.seconds, evaluation.held_out_loss) for evaluation in self.evaluations]
        training_curve = [
            (evaluation.seconds, evaluation.training_loss)
            for evaluation in self.evaluations
            if evaluation.training_loss
        ]
        losses = [loss for _, loss in validation_curve + training_curve]
        min_loss = min(losses)
        loss_range = (max(losses) - min_loss) or 1
        time_range_seconds = max(self._duration_seconds, self.evaluations[-1].seconds)
        plot_rect = QRectF(self.rect()).adjusted(MARGIN_PIXELS, HEADER_HEIGHT_PIXELS, -MARGIN_PIXELS, -MARGIN_PIXELS)

        def to_point(elapsed_seconds: float, loss: float) -> QPointF:
            x = plot_rect.left() + elapsed_seconds / time_range_seconds * plot_rect.width()
            y = plot_rect.bottom() - (loss - min_loss) / loss_range * plot_rect.height()
            return QPointF(x, y)

        accent_color = get_palette_color(ColorRole.Accent)
        painter.setPen(QPen(get_palette_color(ColorRole.Mid), 1))
        painter.drawPolyline([to_point(seconds, loss) for seconds, loss in training_curve])
        painter.setPen(QPen(accent_color, 2))
        painter.drawPolyline([to_point(seconds, loss) for seconds, loss in validation_curve])

        best_evaluation = min(self.evaluations, key=lambda evaluation: evaluation.held_out_loss)
        marker_center = to_point(best_evaluation.seconds, best_evaluation.held_out_loss)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(accent_color)
        painter.drawEllipse(marker_center, MARKER_RADIUS_PIXELS, MARKER_RADIUS_PIXELS)

    def _format_caption(self) -> str:
        """Format the first and lowest validation losses and the step count. Needs at least one evaluation."""
        losses = [evaluation.held_out_loss for evaluation in self.evaluations]
        return f"Held-out loss {losses[0]:.3f} → {min(losses):.3f}, {self.evaluations[-1].steps} steps"
