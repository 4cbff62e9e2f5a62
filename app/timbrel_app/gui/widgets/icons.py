"""Icons from Font Awesome Free.

QtAwesome supplies the font files but is not imported, because that would add a third to the window's start-up time.
"""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPainter, QPixmap

ICON_SIZES_PIXELS = (16, 20, 32, 64)
FONT_SCALE = 0.8  # font size / icon size


@cache
def render_icon(icon_name: str, color: str, disabled_color: str | None = None) -> QIcon:
    """Render the icon called `icon_name` at each of `ICON_SIZES_PIXELS`. Colors are strings such as "#c4491f"."""
    font, code_points_by_name = _load_icon_font()
    character = chr(int(code_points_by_name[icon_name], 16))
    colors_by_mode = {QIcon.Mode.Normal: color, QIcon.Mode.Disabled: disabled_color or color}
    icon = QIcon()
    for mode, mode_color in colors_by_mode.items():
        for size_pixels in ICON_SIZES_PIXELS:
            pixmap = QPixmap(size_pixels, size_pixels)
            pixmap.fill(Qt.GlobalColor.transparent)
            font.setPixelSize(round(FONT_SCALE * size_pixels))
            with QPainter(pixmap) as painter:
                painter.setFont(font)
                painter.setPen(QColor(mode_color))
                painter.drawText(pixmap.rect(), Qt.AlignmentFlag.AlignCenter, character)
            icon.addPixmap(pixmap, mode)
    return icon


@cache
def _load_icon_font() -> tuple[QFont, dict[str, str]]:
    """Register the font with Qt. Returns it and the hexadecimal code point of each icon name."""
    package_spec = find_spec("qtawesome")
    assert package_spec
    assert package_spec.origin
    fonts_directory = Path(package_spec.origin).parent / "fonts"
    charmap_path = next(fonts_directory.glob("fontawesome6-solid-*.json"))
    font_path = next(fonts_directory.glob("fontawesome6-solid-*.ttf"))
    font_id = QFontDatabase.addApplicationFontFromData(font_path.read_bytes())
    font = QFont(QFontDatabase.applicationFontFamilies(font_id)[0])
    font.setStyleStrategy(QFont.StyleStrategy.NoSubpixelAntialias | QFont.StyleStrategy.NoFontMerging)
    return font, json.loads(charmap_path.read_bytes())
