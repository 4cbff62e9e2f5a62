"""Basic widgets, and helpers for painting, layout, text and drag-and-drop."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import override

from PySide6.QtCore import QEvent, QMimeData, QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QDropEvent, QIcon, QPainter, QPaintEvent, QPalette, QPen
from PySide6.QtWidgets import (
    QApplication,
    QBoxLayout,
    QCheckBox,
    QLabel,
    QLayout,
    QMenu,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from timbrel_app.gui.widgets.icons import render_icon

ColorRole = QPalette.ColorRole


def get_palette_color(role: ColorRole) -> QColor:
    return QApplication.palette().color(role)


def create_antialiased_painter(widget: QWidget) -> QPainter:
    """Create a painter on `widget` that has antialiasing and no pen. Use it as a context manager."""
    painter = QPainter(widget)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    return painter


def get_icon(icon_name: str, highlighted: bool = False, color: str | None = None) -> QIcon:
    """Return a Font Awesome icon in `color`, or else in the theme's accent (if `highlighted`) or faint color."""
    role = ColorRole.Accent if highlighted else ColorRole.Mid
    return render_icon(icon_name, color or get_palette_color(role).name())


def format_size(size_bytes: float) -> str:
    """Format a size in decimal megabytes or gigabytes."""
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:.1f} GB"
    if size_bytes >= 1e7:
        return f"{size_bytes / 1e6:.0f} MB"
    return f"{size_bytes / 1e6:.1f} MB"


def escape_tooltip(text: str) -> str:
    """Escape `text` for a tooltip, because Qt guesses whether a tooltip is HTML."""
    return f"<p style='white-space:pre-wrap'>{html.escape(text)}</p>"


def escape_mnemonics(text: str) -> str:
    """Escape ampersands, which Qt would interpret as mnemonic markers in a menu item."""
    return text.replace("&", "&&")


def get_local_paths(mime_data: QMimeData) -> list[Path]:
    return [Path(url.toLocalFile()) for url in mime_data.urls() if url.isLocalFile()]


def accept_as_copy(event: QDropEvent) -> None:
    """Accept a drag or drop as a copy. Accepting a move would make the file manager delete the file."""
    event.setDropAction(Qt.DropAction.CopyAction)
    event.accept()


def set_drag_highlight(widget: QWidget, is_highlighted: bool) -> None:
    """Set the `dragHighlight` property, which the style sheet draws as an accent border."""
    widget.setProperty("dragHighlight", is_highlighted)
    widget.style().polish(widget)


def set_widgets_visible(visibility: Mapping[QWidget, bool]) -> None:
    """Show or hide each widget. Hiding comes first, so that the layout never grows to fit both sets."""
    for widget, is_visible in visibility.items():
        if not is_visible:
            widget.hide()
    for widget, is_visible in visibility.items():
        if is_visible:
            widget.show()


def add_to_layout[Layout: QBoxLayout](
    layout: Layout, *items: QWidget | QLayout | None, stretch: QWidget | QLayout | None = None
) -> Layout:
    """Append `items` to `layout` and return it. None adds a stretchable space; the item `stretch` also stretches."""
    for item in items:
        stretch_factor = 1 if item is stretch else 0
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item, stretch_factor)
        else:
            layout.addWidget(item, stretch_factor)
    return layout


class Label(QLabel):
    """A label that never interprets its text as HTML. `style` is an object name in the style sheet."""

    def __init__(self, text: str = "", style: str = "", wrap: bool = False) -> None:
        super().__init__(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
        self.setObjectName(style)


class ElidedLabel(Label):
    """A single-line label that elides the middle of its text instead of widening its layout."""

    def __init__(self, text: str, style: str) -> None:
        super().__init__(text, style)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        elided_text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideMiddle, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, elided_text)


class Button(QPushButton):
    """A push button whose icon follows the theme. `style` is an object name in the style sheet."""

    def __init__(self, icon_name: str, text: str = "", tooltip: str = "", style: str = "") -> None:
        super().__init__(f" {text}" if text else "")
        self._icon_name = icon_name
        self.setObjectName(style)
        self.setAccessibleName(text or tooltip)
        self.setToolTip(tooltip)
        self.setIconSize(QSize(20, 20) if style == "round" else QSize(16, 16))
        self.setAutoDefault(True)  # so that Enter clicks it
        self.set_icon_name(icon_name)

    def set_icon_name(self, icon_name: str) -> None:
        self._icon_name = icon_name
        has_accent_background = self.objectName() in ("primary", "round")
        color = get_palette_color(ColorRole.HighlightedText if has_accent_background else ColorRole.Text)
        disabled_color = get_palette_color(ColorRole.PlaceholderText if has_accent_background else ColorRole.Mid)
        self.setIcon(render_icon(icon_name, color.name(), disabled_color.name()))

    @override
    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange:
            self.set_icon_name(self._icon_name)
        super().changeEvent(event)


class MenuButton(Button):
    """A button that opens `popup_menu`. Unlike `QPushButton.setMenu`, it runs no nested event loop."""

    def __init__(self, icon_name: str, text: str = "", tooltip: str = "", style: str = "") -> None:
        super().__init__(icon_name, text, tooltip, style)
        self.popup_menu = QMenu(self)
        self.clicked.connect(self._open_menu)

    def _open_menu(self) -> None:
        self.popup_menu.popup(self.mapToGlobal(self.rect().bottomLeft()))


class CardColumn(QScrollArea):
    """A scrolling column of cards above `footer`, which takes the remaining height."""

    def __init__(self, footer: QWidget) -> None:
        super().__init__(widgetResizable=True)
        container = QWidget()
        container.setObjectName("cards")
        self._layout = add_to_layout(QVBoxLayout(container), footer, stretch=footer)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setSpacing(8)
        self.setWidget(container)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def insert_card(self, card: QWidget, index: int) -> None:
        """Insert `card` at `index`, or move it there if it is already in the column."""
        if self._layout.indexOf(card) != index:
            self._layout.removeWidget(card)
            self._layout.insertWidget(index, card)
            self._layout.activate()

    def delete_card(self, card: QWidget) -> None:
        self._layout.removeWidget(card)
        card.hide()
        card.deleteLater()


class ToggleSwitch(QCheckBox):
    """A check box drawn as a sliding switch."""

    TRACK_SIZE = QSize(36, 22)
    TRACK_RADIUS = 10
    THUMB_RADIUS = 7

    @override
    def sizeHint(self) -> QSize:
        label_width = self.fontMetrics().horizontalAdvance(self.text()) + 10 if self.text() else 0
        return self.TRACK_SIZE + QSize(label_width, 0)

    @override
    def hitButton(self, pos: object) -> bool:
        return True

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        radius = self.TRACK_RADIUS
        track_rect = QRectF(1, self.height() / 2 - radius, self.TRACK_SIZE.width() - 2, 2 * radius)
        thumb_x = track_rect.right() - radius if self.isChecked() else track_rect.left() + radius
        label_rect = self.rect().adjusted(self.TRACK_SIZE.width() + 8, 0, 0, 0)
        with create_antialiased_painter(self) as painter:
            if self.hasFocus():
                painter.setPen(QPen(get_palette_color(ColorRole.Text), 1.5))
            painter.setBrush(get_palette_color(ColorRole.Accent if self.isChecked() else ColorRole.Mid))
            painter.drawRoundedRect(track_rect, radius, radius)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor("white"))
            painter.drawEllipse(QPointF(thumb_x, track_rect.center().y()), self.THUMB_RADIUS, self.THUMB_RADIUS)
            painter.setPen(get_palette_color(ColorRole.Text))
            painter.drawText(label_rect, Qt.AlignmentFlag.AlignVCenter, self.text())
