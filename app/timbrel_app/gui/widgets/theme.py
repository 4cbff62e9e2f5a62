"""The light and dark themes: colors, palette and style sheet."""

from dataclasses import asdict, dataclass
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QGuiApplication, QPalette
from PySide6.QtWidgets import QApplication

from timbrel.utils.paths import ASSETS_DIRECTORY
from timbrel_app.gui.widgets.controls import ColorRole

THEME_NAMES = ("system", "light", "dark")


@dataclass(frozen=True)
class ThemeColors:
    """A theme's colors as "#rrggbb". The field names are the placeholders in `STYLE_SHEET_TEMPLATE`."""

    window: str
    card: str
    control: str
    line: str
    text: str
    muted: str
    faint: str
    accent: str
    on_accent: str
    alert: str


LIGHT_COLORS = ThemeColors(
    window="#f5f2ee",
    card="#ffffff",
    control="#f1ede8",
    line="#ded8d0",
    text="#26221e",
    muted="#6f6860",
    faint="#bdb5ab",
    accent="#c4491f",
    on_accent="#ffffff",
    alert="#fbe9df",
)
DARK_COLORS = ThemeColors(
    window="#19181b",
    card="#232226",
    control="#2f2e33",
    line="#3a383f",
    text="#efece8",
    muted="#a5a09a",
    faint="#625f66",
    accent="#f2914e",
    on_accent="#24140a",
    alert="#3d2a20",
)

STYLE_SHEET_TEMPLATE = Template("""
QMainWindow, QMenuBar, QStatusBar { background: $window; }
QMenuBar::item { padding: 5px 10px; border-radius: 5px; }
QMenuBar::item:selected { background: $line; }
QStatusBar { border-top: 1px solid $line; }
QStatusBar::item { border: none; }
QStatusBar QLabel { color: $muted; padding: 4px 8px; }
QToolTip { background: $card; color: $text; border: 1px solid $line; padding: 4px; }
#card { background: $card; border: 1px solid $line; border-radius: 10px; }
#card[dragHighlight="true"] { border-color: $accent; }
#banner { background: $alert; border: 1px solid $accent; border-radius: 8px; }
#dropHint { border: 1px dashed $faint; border-radius: 10px; color: $muted; padding: 18px; }
#dropHint[dragHighlight="true"] { border: 1px solid $accent; color: $accent; }
#heading { font-size: 15px; font-weight: 600; }
#name { font-weight: 600; }
#muted { color: $muted; }
#detail { color: $muted; font-size: 11px; }
QPlainTextEdit {
    background: $card; border: 1px solid $line; border-radius: 10px; padding: 12px; font-size: 16px;
    placeholder-text-color: $muted;
}
#spokenForm { background: transparent; color: $muted; padding: 4px 12px; font-size: 13px; }
QPushButton, QComboBox, QLineEdit, QAbstractSpinBox {
    background: $card; border: 1px solid $line; border-radius: 7px; padding: 7px 10px; min-height: 18px; outline: 0;
}
QPushButton { padding: 7px 14px; }
QPushButton:hover, QComboBox:hover { background: $control; }
QPushButton:pressed { background: $line; }
QPushButton:disabled { color: $faint; }
#card QDoubleSpinBox { background: $control; padding: 2px 4px; }
#quiet { background: transparent; border-color: transparent; padding: 5px; }
#quiet:hover { background: $line; }
#primary, #round { background: $accent; color: $on_accent; border: 2px solid $accent; font-weight: 600; }
#primary { padding: 6px 16px; }
#round { border-radius: 22px; padding: 0; min-width: 40px; max-width: 40px; min-height: 40px; max-height: 40px; }
#primary:disabled, #round:disabled { background: $line; border-color: $line; color: $muted; }
QPlainTextEdit:focus, QPushButton:focus, QComboBox:focus, QLineEdit:focus, QAbstractSpinBox:focus, #quiet:focus {
    border-color: $accent;
}
#primary:focus, #round:focus, #primary:hover, #round:hover { border-color: $text; }
QComboBox { combobox-popup: 0; selection-background-color: $accent; selection-color: $on_accent; }
QComboBox QAbstractItemView { border-radius: 0; padding: 2px; }
QComboBox::drop-down { border: none; width: 26px; }
QComboBox::down-arrow { image: url("$chevron"); width: 12px; height: 12px; }
QAbstractItemView { background: $card; border: 1px solid $line; border-radius: 8px; gridline-color: $card; outline: 0; }
QAbstractItemView QLineEdit { border-radius: 0; padding: 0 2px; }
QHeaderView { border: none; background: transparent; }
QHeaderView::section, QTableCornerButton::section { background: transparent; color: $muted; border: 0; padding: 5px; }
QTabWidget::pane { border: none; }
QTabBar::tab { color: $muted; padding: 6px 12px; margin-bottom: 6px; border-bottom: 2px solid transparent; }
QTabBar::tab:selected { color: $text; border-color: $accent; }
#pages::tab { font-size: 15px; font-weight: 600; padding: 6px 11px 8px; margin-bottom: 0; }
#pages::tab:hover, #pages::tab:focus { color: $text; }
QTableView { selection-background-color: $line; selection-color: $text; }
#grid { gridline-color: $line; }
QAbstractItemView QAbstractSpinBox { border-radius: 0; padding: 0 2px; }
QAbstractSpinBox:disabled, QComboBox:disabled { color: $faint; }
QScrollArea, #cards { background: transparent; border: none; }
QScrollBar:vertical { background: transparent; width: 10px; margin: 0 0 0 3px; }
QScrollBar::handle:vertical { background: $faint; border-radius: 3px; min-height: 28px; }
QScrollBar::add-line, QScrollBar::sub-line { height: 0; }
QScrollBar::add-page, QScrollBar::sub-page { background: none; }
QProgressBar { background: $line; border: none; border-radius: 3px; max-height: 6px; max-width: 120px; }
QProgressBar::chunk { background: $accent; border-radius: 3px; }
""")


def get_theme_colors(theme_name: str) -> ThemeColors:
    """Return the colors of one of `THEME_NAMES`. An unknown name gives the light theme."""
    is_system_dark = QGuiApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
    is_dark = theme_name == "dark" or (theme_name == "system" and is_system_dark)
    return DARK_COLORS if is_dark else LIGHT_COLORS


def apply_palette(colors: ThemeColors) -> None:
    """Set the application's palette, which custom-painted widgets and Qt's own dialogs use."""
    text_roles = [ColorRole.WindowText, ColorRole.Text, ColorRole.ButtonText]
    color_assignments = [
        (colors.card, [ColorRole.Base, ColorRole.ToolTipBase]),
        (colors.text, [*text_roles, ColorRole.ToolTipText]),
        (colors.muted, [ColorRole.PlaceholderText]),
        (colors.line, [ColorRole.Midlight]),
        (colors.faint, [ColorRole.Mid]),
        (colors.accent, [ColorRole.Highlight, ColorRole.Accent, ColorRole.Link]),
        (colors.on_accent, [ColorRole.HighlightedText]),
    ]
    palette = QPalette(QColor(colors.control), QColor(colors.window))
    for color, roles in color_assignments:
        for role in roles:
            palette.setColor(role, QColor(color))
    for role in text_roles:
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(colors.faint))
    QApplication.setPalette(palette)


def build_style_sheet(colors: ThemeColors) -> str:
    chevron_path = ASSETS_DIRECTORY / "chevron.svg"
    return STYLE_SHEET_TEMPLATE.substitute(asdict(colors), chevron=chevron_path.as_posix())
