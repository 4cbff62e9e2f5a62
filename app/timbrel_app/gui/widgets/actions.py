"""Construction of menu actions."""

from collections.abc import Callable

from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu, QPushButton


def add_menu_action(
    menu: QMenu, text: str, handler: Callable[[], object], shortcuts: str = "", button: QPushButton | None = None
) -> QAction:
    """Add an action that calls `handler` without arguments, and that a click on `button` also triggers.

    `shortcuts` lists key sequences separated by "; ".
    """
    action = menu.addAction(text)
    if shortcuts:
        action.setShortcuts(QKeySequence.listFromString(shortcuts))
    action.triggered.connect(lambda: handler())  # or Qt would pass `checked` to an optional parameter
    if button:
        button.clicked.connect(action.trigger)
    return action
