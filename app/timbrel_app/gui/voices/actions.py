"""Creating, editing and deleting saved voices."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QWidget

from timbrel.errors import Refused
from timbrel.library import voices
from timbrel.types.stack import StackEntry
from timbrel.types.voice import SavedVoice
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.voices.dialog import VoiceDialog
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.inputs import VoiceComboBox


class VoiceActions(QObject):
    """The commands of the Voices menu. They act on the voice that is selected in `voice_combo_box`."""

    voices_changed = Signal()
    failed = Signal(str)

    def __init__(
        self,
        parent: QWidget,
        controller: EngineController,
        player: PlayerWidget,
        voice_combo_box: VoiceComboBox,
        get_stack_entries: Callable[[], Sequence[StackEntry]],
    ) -> None:
        super().__init__(parent)
        self._parent_widget = parent
        self._controller = controller
        self._player = player
        self._voice_combo_box = voice_combo_box
        self._get_stack_entries = get_stack_entries
        self.dialog: VoiceDialog | None = None

    @property
    def selected_voice(self) -> SavedVoice | None:
        """The selected voice, or None unless it is a saved voice that can be loaded."""
        try:
            voice = voices.load_named_voice(self._voice_combo_box.currentData())
        except Refused:
            return None
        return voice if isinstance(voice, SavedVoice) else None

    def create_voice(self, clip_path: Path | None = None) -> None:
        """Open the dialog for a new voice, or reuse the one that is open, and load `clip_path` into it."""
        dialog = self.dialog if self.dialog and self.dialog.isVisible() else self._open_dialog(None)
        if clip_path:
            dialog.timbre_panel.audio_input.set_path(clip_path)

    def edit_voice(self) -> None:
        self._open_dialog(self.selected_voice)

    def delete_voice(self) -> None:
        """Delete the selected voice once the user confirms."""
        if voice := self.selected_voice:
            question = f"Delete the voice “{voice.name}”?"
            dialogs.prompt_for_confirmation(self._parent_widget, question, partial(self._remove_voice, voice.name))

    def _remove_voice(self, name: str) -> None:
        try:
            voices.remove_voice(name)
        except Refused as error:
            self.failed.emit(str(error))
        self._select_voice("")
        self._voice_combo_box.reload_voices()  # the first reload keeps the selected item, even if it has been deleted

    def _open_dialog(self, voice: SavedVoice | None) -> VoiceDialog:
        if self.dialog:
            self.dialog.reject()
            self.dialog.deleteLater()
        self.dialog = VoiceDialog(self._parent_widget, self._controller, self._player, self._get_stack_entries(), voice)
        self.dialog.saved.connect(self._select_voice)
        self.dialog.show()
        return self.dialog

    def _select_voice(self, name: str) -> None:
        self._voice_combo_box.reload_voices()
        self._voice_combo_box.select_value(name)
        self.voices_changed.emit()
