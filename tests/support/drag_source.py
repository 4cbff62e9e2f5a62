"""A mock file manager: a window from which the paths in `sys.argv` can be dragged. Prints the accepted action."""

import sys

from PySide6.QtCore import QMimeData, Qt, QUrl
from PySide6.QtGui import QDrag
from PySide6.QtWidgets import QApplication, QWidget


class DragSourceWindow(QWidget):
    def mouseMoveEvent(self, event):
        mime_data = QMimeData()
        mime_data.setUrls([QUrl.fromLocalFile(path) for path in sys.argv[1:]])
        drag = QDrag(self)
        drag.setMimeData(mime_data)
        supported_actions = Qt.DropAction.CopyAction | Qt.DropAction.MoveAction
        accepted_action = drag.exec(supported_actions, Qt.DropAction.MoveAction)
        print(accepted_action.name, flush=True)


def main():
    application = QApplication([])
    window = DragSourceWindow(windowTitle="Files")
    window.setGeometry(1400, 60, 150, 150)
    window.show()
    application.exec()


if __name__ == "__main__":
    main()
