"""The dialog that creates or edits a saved voice."""

__lazy_modules__ = ["timbrel.audio.reader", "timbrel.take"]

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import override

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QDialog, QHBoxLayout, QLineEdit, QPushButton, QVBoxLayout, QWidget

from timbrel.audio.reader import decode_audio
from timbrel.errors import Refused
from timbrel.library import voices
from timbrel.library.adapter_metadata import MAX_NAME_CHARS
from timbrel.take import Take
from timbrel.types.stack import StackEntry
from timbrel.types.voice import SavedVoice, VoiceClip
from timbrel.utils.progress import Progress
from timbrel.worker.messages import EngineTask
from timbrel_app.audio.player import PlaybackBuffer
from timbrel_app.gui.engine_controller import EngineController, TaskCallbacks, create_task
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.widgets.audio_input import AudioInputWidget
from timbrel_app.gui.widgets.controls import Button, Label, ToggleSwitch, accept_as_copy, add_to_layout, get_local_paths
from timbrel_app.gui.widgets.inputs import ComboBox, PromptTextEdit
from timbrel_app.gui.widgets.stack_labels import filter_active_entries, format_stack_label
from timbrel_app.gui.widgets.status import MessageBar
from timbrel_app.gui.widgets.waveform import Waveform

MAX_CLIP_SECONDS = 120
PREVIEW_SAMPLE_RATE = 24_000
MAX_SUGGESTED_NAME_CHARS = 60


class ClipPanel(QWidget):
    """Edits one reference clip: its source, the waveform of the excerpt that is used, and its transcript."""

    changed = Signal()  # `clip` or `task` changed

    def __init__(
        self, placeholder: str, controller: EngineController, player: PlayerWidget, message_bar: MessageBar
    ) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        self._controller = controller
        self._player = player
        self._message_bar = message_bar
        self._clip: VoiceClip | None = None
        self._preview_take: Take | None = None
        self.task: EngineTask | None = None  # the task that is trimming and transcribing a file

        self.audio_input = AudioInputWidget(placeholder, MAX_CLIP_SECONDS)
        self.waveform = Waveform("")
        self.waveform.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.waveform.setFixedHeight(56)
        self.transcript_edit = PromptTextEdit("What the clip says", "What it says")
        self.transcript_edit.setFixedHeight(84)
        self.status_label = Label("", "detail")
        layout = add_to_layout(
            QVBoxLayout(self), self.audio_input, self.waveform, self.transcript_edit, self.status_label
        )
        layout.setContentsMargins(0, 0, 0, 0)
        self.waveform.hide()
        self.transcript_edit.hide()

        self.audio_input.path_selected.connect(self._load_clip)
        self.audio_input.failed.connect(message_bar.show_message)
        self.audio_input.recording_about_to_start.connect(player.pause)
        self.audio_input.play_button.clicked.connect(self._play_preview)

    @property
    def clip(self) -> VoiceClip | None:
        """The clip with its transcript as edited, or None until one is loaded."""
        if not self._clip:
            return None
        transcript = " ".join(self.transcript_edit.toPlainText().split())
        return replace(self._clip, transcript=transcript)

    def show_clip(self, clip: VoiceClip) -> None:
        self._clip = clip
        samples = decode_audio(clip.flac_bytes, PREVIEW_SAMPLE_RATE, MAX_CLIP_SECONDS, "the voice's clip")
        self._preview_take = Take(samples, PREVIEW_SAMPLE_RATE, seed=0)
        track = PlaybackBuffer(self._preview_take)
        self.waveform.set_track(track)
        self.waveform.move_playhead(len(track))
        self.transcript_edit.setPlainText(clip.transcript)
        self.status_label.setText(
            f"These {self._preview_take.seconds:.1f} seconds are used. Hear them, and correct any wrong word."
        )
        self.audio_input.play_button.setEnabled(True)
        self.waveform.show()
        self.transcript_edit.show()
        self.changed.emit()

    @property
    def has_edited_transcript(self) -> bool:
        return self.clip != self._clip

    def verify_transcript(self, on_verified: Callable[[], None]) -> None:
        """Check the edited transcript against the audio. Calls `on_verified` if it needed no correction."""
        original_clip = self._clip
        edited_clip = self.clip
        assert original_clip
        assert edited_clip

        def handle_result(clip: VoiceClip) -> None:
            if clip == edited_clip:
                on_verified()
            else:
                self._message_bar.show_message("The words were corrected from the audio. Check them, and save again.")

        transcript = edited_clip.transcript
        task = create_task(lambda engine, monitor: engine.resolve_voice_clip(original_clip, transcript, monitor))
        self._submit_task(task, on_success=handle_result)

    def cancel_task(self) -> None:
        if self.task:
            self.task.cancel_event.set()
        self.task = None

    @override
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if get_local_paths(event.mimeData()):
            accept_as_copy(event)

    @override
    def dropEvent(self, event: QDropEvent) -> None:
        accept_as_copy(event)
        self.audio_input.set_path(get_local_paths(event.mimeData())[0])

    def _play_preview(self) -> None:
        if self._preview_take:
            self._player.play_preview(self._preview_take)

    def _load_clip(self, path: Path) -> None:
        task = create_task(lambda engine, monitor: engine.create_voice_clip(path, monitor=monitor))
        self._submit_task(task, on_failure=self.audio_input.clear)

    def _submit_task(
        self,
        task: EngineTask,
        on_success: Callable[[VoiceClip], None] = lambda _: None,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `task` on the engine thread, and show the clip that it outputs. A superseded task is ignored."""

        def on_output(output: object) -> None:
            if self.task is not task:
                return
            if isinstance(output, VoiceClip):
                self.show_clip(output)
            elif isinstance(output, Progress):
                self.status_label.setText(output.text)

        def on_finished(error_message: str | None) -> None:
            if self.task is not task:
                return
            self.task = None
            if error_message:
                self._message_bar.show_message(error_message)
                self.status_label.clear()
                on_failure()
            elif self._clip:
                on_success(self._clip)
            self.changed.emit()

        self.cancel_task()
        self._message_bar.clear()
        self.status_label.setText("Listening…")
        self.task = self._controller.submit_task(task, TaskCallbacks(on_output, on_finished))
        self.changed.emit()


class VoiceDialog(QDialog):
    """Edits `original_voice`, or creates a voice if that is None. `stack_entries` is offered as its adapter stack."""

    saved = Signal(str)  # the voice's name

    def __init__(
        self,
        parent: QWidget,
        controller: EngineController,
        player: PlayerWidget,
        stack_entries: Sequence[StackEntry],
        original_voice: SavedVoice | None,
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("Change a voice" if original_voice else "New voice")
        self._controller = controller
        self._original_voice = original_voice
        self._stack_options: list[tuple[StackEntry, ...]] = []  # one for each item of `stack_combo_box`

        self.message_bar = MessageBar()
        self.name_edit = QLineEdit(original_voice.name if original_voice else "", maxLength=MAX_NAME_CHARS)
        self.name_edit.setAccessibleName("Name")
        self.timbre_panel = ClipPanel(
            "Drop a clip of one speaker, or record a sentence", controller, player, self.message_bar
        )
        self.style_panel = ClipPanel("Drop a clip in the manner that you want", controller, player, self.message_bar)
        self.style_switch = ToggleSwitch("Take the speaking style from another clip")
        self.stack_combo_box = ComboBox("Adapters", 20)
        self.save_button = Button("check", "Save", style="primary")
        self.save_button.setDefault(True)
        self.cancel_button = QPushButton("Cancel")
        self._populate_stack_options(stack_entries)
        self._build_layout()

        self.timbre_panel.changed.connect(self._update_controls)
        self.style_panel.changed.connect(self._update_controls)
        self.style_switch.toggled.connect(self._update_controls)
        self.name_edit.textChanged.connect(self._update_controls)
        self.timbre_panel.audio_input.path_selected.connect(self._suggest_name)
        self.save_button.clicked.connect(self._save_voice)
        self.cancel_button.clicked.connect(self.reject)
        self.finished.connect(self._release_resources)

        if original_voice:
            self.timbre_panel.show_clip(original_voice.timbre)
            if original_voice.style:
                self.style_panel.show_clip(original_voice.style)
                self.style_switch.setChecked(True)
        self._update_controls()

    def _populate_stack_options(self, stack_entries: Sequence[StackEntry]) -> None:
        def add_option(label: str, entries: tuple[StackEntry, ...]) -> None:
            self.stack_combo_box.addItem(label)
            self._stack_options.append(entries)

        if self._original_voice and self._original_voice.stack:
            add_option(format_stack_label(self._original_voice.stack) or "None", self._original_voice.stack)
        add_option("None", ())
        if active_entries := filter_active_entries(stack_entries):
            add_option(f"The rack's: {format_stack_label(active_entries)}", active_entries)

    def _build_layout(self) -> None:
        name_row = add_to_layout(QHBoxLayout(), Label("Name", "muted"), self.name_edit)
        actions_row = add_to_layout(
            QHBoxLayout(), Label("Adapters", "muted"), self.stack_combo_box, None, self.cancel_button, self.save_button
        )
        layout = add_to_layout(
            QVBoxLayout(self),
            self.message_bar,
            name_row,
            self.timbre_panel,
            self.style_switch,
            self.style_panel,
            None,
            actions_row,
        )
        layout.setContentsMargins(18, 16, 18, 16)
        layout.setSpacing(12)
        self.setMinimumWidth(600)

    def _update_controls(self) -> None:
        has_style = self.style_switch.isChecked()
        self.style_panel.setVisible(has_style)
        required_panels = [self.timbre_panel, self.style_panel] if has_style else [self.timbre_panel]
        has_name = bool(self.name_edit.text().strip())
        self.save_button.setEnabled(has_name and all(panel.clip and not panel.task for panel in required_panels))

    def _suggest_name(self, clip_path: Path) -> None:
        """If the name field is empty, fill it with an unused name derived from `clip_path`."""
        if self.name_edit.text():
            return
        is_recording = clip_path in self.timbre_panel.audio_input.recorded_paths
        base_name = "My voice" if is_recording else clip_path.stem[:MAX_SUGGESTED_NAME_CHARS]
        existing_names = {name.casefold() for name in voices.list_voice_names()}
        name = base_name
        suffix = 1
        while name.casefold() in existing_names:
            suffix += 1
            name = f"{base_name} {suffix}"
        self.name_edit.setText(name)

    def _save_voice(self) -> None:
        for panel in (self.timbre_panel, self.style_panel):
            if panel.isVisible() and panel.has_edited_transcript:
                panel.verify_transcript(on_verified=self._save_voice)
                return
        original_voice = self._original_voice
        name = " ".join(self.name_edit.text().split())
        is_same_name = original_voice is not None and original_voice.name.casefold() == name.casefold()
        stack = self._stack_options[self.stack_combo_box.currentIndex()]
        if original_voice and stack is original_voice.stack:
            model_fingerprint = original_voice.stack_model_fingerprint
        else:
            model_fingerprint = self._controller.model_fingerprint
        timbre_clip = self.timbre_panel.clip
        assert timbre_clip
        style_clip = self.style_panel.clip if self.style_switch.isChecked() else None
        try:
            voices.save_voice(name, timbre_clip, style_clip, stack, model_fingerprint, replace=is_same_name)
        except Refused as error:
            self.message_bar.show_message(str(error))
            return
        self.saved.emit(name)
        self.accept()

    def _release_resources(self) -> None:
        """Cancel the panels' tasks and delete their recordings. A saved voice holds its own copy of the audio."""
        for panel in (self.timbre_panel, self.style_panel):
            panel.cancel_task()
            if panel.audio_input.recorder:
                panel.audio_input.recorder.discard()
            for path in panel.audio_input.recorded_paths:
                path.unlink(missing_ok=True)
