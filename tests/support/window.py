"""Helpers that drive the main window through Qt events, and that read its state."""

from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QApplication, QFileDialog, QLineEdit

LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier
CONTROL_MODIFIER = Qt.KeyboardModifier.ControlModifier
TEXT = "The ferry leaves at dawn."


def drop_paths(window, *paths):
    """Send the events of dragging `paths` onto `window` and dropping them."""
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(path) for path in paths])
    for event_class in (QDragEnterEvent, QDropEvent):
        event = event_class(QPointF(5, 5), Qt.DropAction.CopyAction, mime_data, LEFT_BUTTON, NO_MODIFIER)
        QApplication.sendEvent(window, event)


def press_key(qtbot, key, modifier=NO_MODIFIER):
    """Press and release `key` on the widget that has the focus."""
    qtbot.keyClick(QApplication.focusWidget(), key, modifier)


def trigger_menu_action(menu, *text_prefixes):
    """Trigger the action at a path of item texts: each prefix but the last names a submenu."""
    *submenu_prefixes, action_prefix = text_prefixes
    for prefix in submenu_prefixes:
        menu = _find_action(menu, prefix).menu()
    _find_action(menu, action_prefix).trigger()


def _find_action(menu, text_prefix):
    menu.aboutToShow.emit()
    (action,) = (action for action in menu.actions() if action.text().replace("&", "").startswith(text_prefix))
    return action


def find_visible_dialog(parent, dialog_class):
    """Return the only visible `dialog_class` under `parent`."""
    (dialog,) = (dialog for dialog in parent.findChildren(dialog_class) if dialog.isVisible())
    return dialog


def accept_save_dialog(parent, path):
    """Type `path` into the open file dialog, and accept it."""
    dialog = find_visible_dialog(parent, QFileDialog)
    dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
    dialog.accept()


def get_adapter_names(window):
    """Return the names that the stack panel shows."""
    return [widget.name_label.text() for widget in window.stack_panel.adapter_widgets]


def get_active_adapters(window):
    """Return (name, strength) for each adapter in the engine's stack, or None before the model has loaded."""
    engine = window.controller.worker.engine
    if engine is None:
        return None
    return [(adapter.name, strength) for adapter, strength in engine.stack.entries]


def read_track_samples(track):
    return track.spool.read(0, len(track))
