"""A preview of the words that the model will speak for the text being edited."""

__lazy_modules__ = ["timbrel.tasks.text_normalization"]

from functools import partial

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QPlainTextEdit, QVBoxLayout, QWidget

from timbrel.errors import Refused
from timbrel.tasks.text_normalization import normalize_text
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets.controls import Label, add_to_layout

DEBOUNCE_INTERVAL_MS = 400
MAX_PREVIEW_CHARS = 20_000


class SpokenFormPreview(QWidget):
    """Shows the normalized text of `text_edit`, or why it would be refused. It is empty while the two are equal."""

    def __init__(self, text_edit: QPlainTextEdit, controller: EngineController, executor: BackgroundExecutor) -> None:
        super().__init__()
        self.language: str | None = None  # None detects it
        self._text_edit = text_edit
        self._controller = controller
        self._executor = executor

        self._heading = Label("Spoken as", "muted")
        self.preview = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.preview.setObjectName("spokenForm")
        self.preview.setAccessibleName("Spoken form")
        self.preview.setAcceptDrops(False)
        self.preview.setFixedHeight(72)
        layout = add_to_layout(QVBoxLayout(self), self._heading, self.preview)
        layout.setContentsMargins(0, 0, 0, 0)
        self._show_preview("", "")

        self._debounce_timer = QTimer(self, singleShot=True, interval=DEBOUNCE_INTERVAL_MS)
        self._debounce_timer.timeout.connect(self._start_normalization)
        text_edit.textChanged.connect(self._debounce_timer.start)
        controller.model_loaded.connect(lambda _: self._debounce_timer.start())

    def _get_text(self) -> str:
        return self._text_edit.toPlainText()[:MAX_PREVIEW_CHARS]

    def _start_normalization(self) -> None:
        text = self._get_text()
        build_preview = partial(_build_preview, text, self.language, self._controller.model)
        self._executor.submit(build_preview, partial(self._show_preview, text))

    def _show_preview(self, text: str, preview_text: str) -> None:
        is_outdated = preview_text and text != self._get_text()
        if not is_outdated:
            self.preview.setPlainText(preview_text)
            self.preview.setVisible(bool(preview_text))
            self._heading.setVisible(bool(preview_text))


def _build_preview(text: str, language: str | None, model: str) -> str:
    if not text.strip():
        return ""
    try:
        spoken_form = normalize_text(text, language, model)
    except Refused as error:
        return str(error)
    return "" if spoken_form.split() == text.split() else spoken_form
