"""The request form of the Speak, Convert, Edit and Sing pages."""

import secrets
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame, QHBoxLayout, QPushButton, QSpinBox, QVBoxLayout, QWidget

from timbrel.types.request import DEFAULT_VOICE, MAX_PITCH_SEMITONES, ROUTES, Request
from timbrel.worker.messages import AdapterSelection, EngineTask, ModelLoadedEvent, StackAppliedEvent
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.spoken_form import SpokenFormPreview
from timbrel_app.gui.state import WindowState
from timbrel_app.gui.widgets.audio_input import AudioInputWidget
from timbrel_app.gui.widgets.controls import (
    Button,
    Label,
    MenuButton,
    ToggleSwitch,
    add_to_layout,
    set_widgets_visible,
)
from timbrel_app.gui.widgets.inputs import (
    ComboBox,
    NumberSpinBox,
    PromptTextEdit,
    VoiceComboBox,
    create_quality_combo_box,
    create_speed_spin_box,
)

MAX_GUI_SEED = 999_999_999
RANDOM_SEED_LIMIT = 10**6
MAX_GUI_DURATION_SECONDS = 99_999
TARGET_VOICE_STYLE = True  # the style item for "the target voice's style"; the other items' values are strings
TEXT_PLACEHOLDERS = {
    "say": "Type something to say, then press Ctrl+Enter.",
    "convert": "The recording's words, if you have them. Leave this empty and Whisper will listen.",
    "edit": "The recording's words will appear here. Change some, then press Ctrl+Enter.",
    "sing": "Type the lyrics, a line for each phrase of the tune.",
}
SOURCE_PLACEHOLDERS = {
    "convert": "Drop speech or singing to convert",
    "edit": "Drop a recording to correct",
    "sing": "Drop a melody, or hum one",
}
TIMBRE_CONVERSION_HINT = (
    "The recording keeps its words, timing and melody, and takes the voice's timbre.\n"
    "To change its manner too, pick another style."
)
SINGING_WARNING = "This model was not trained on singing, so it will speak rather than sing. Vevo2 can sing."


class SynthesisForm(QWidget):
    """Edits and submits a `Request` for any of the four routes. Each route keeps its own text and source audio."""

    changed = Signal()  # a value that is saved in the window state
    failed = Signal(str)

    def __init__(
        self,
        controller: EngineController,
        executor: BackgroundExecutor,
        player: PlayerWidget,
        state: WindowState,
        steps: int | None,
    ) -> None:
        super().__init__()
        self.route = "say"
        self.model_supports_singing = True
        self.source_transcript: str | None = None  # Whisper's unedited transcript of the audio to edit
        self.transcripts_by_voice: dict[str, str] = {}  # for a reference clip given on the command line
        self._controller = controller
        self._player = player
        self._steps = steps
        self._voice_adapter_name: str | None = None
        self._transcription_task: EngineTask | None = None

        initial_texts = {"say": state.text, "sing": state.lyrics}
        self.text_edits = {
            route: PromptTextEdit("Text", TEXT_PLACEHOLDERS[route], initial_texts.get(route, "")) for route in ROUTES
        }
        self.spoken_form = SpokenFormPreview(self.text_edits["say"], controller, executor)
        self.source_inputs = {route: AudioInputWidget(text) for route, text in SOURCE_PLACEHOLDERS.items()}
        self._voice_row = self._create_voice_row(state.voice)
        self._prosody_row = self._create_prosody_row()
        self._submit_row = self._create_submit_row(state.seed, state.quality)
        self._singing_warning = self._create_singing_warning()
        self._timbre_conversion_hint = Label(TIMBRE_CONVERSION_HINT, "dropHint", wrap=True)
        self._timbre_conversion_hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._build_layout()
        self._connect_signals()
        self._update_visibility()

    @property
    def text_edit(self) -> PromptTextEdit:
        return self.text_edits[self.route]

    @property
    def source_input(self) -> AudioInputWidget | None:
        return self.source_inputs.get(self.route)

    @property
    def input_paths(self) -> list[Path]:
        """The source recordings of all routes, and the voice's clip if it is a file."""
        paths = [source_input.path for source_input in self.source_inputs.values() if source_input.path]
        voice_path = Path(self.voice_combo_box.currentData() or "")
        return [*paths, voice_path] if voice_path.is_absolute() else paths

    @property
    def style_combo_box(self) -> VoiceComboBox:
        return self.style_combo_boxes["convert" if self.route == "convert" else "say"]

    def set_route(self, route: str) -> None:
        self.route = route
        self._update_visibility()

    def submit_request(
        self, comparison_stack: tuple[AdapterSelection, ...] | None = None, comparison_name: str = ""
    ) -> None:
        """Synthesize the form's request; with `comparison_stack`, also under that stack."""
        self._controller.generate_take(self.build_request, comparison_stack, comparison_name)

    def build_request(self) -> Request:
        """Build the current route's request. Raises `Refused` if a value is invalid or missing."""
        text = self.text_edit.toPlainText()
        source_path = self.source_input.path if self.source_input else None
        options: dict[str, Any] = {
            "route": self.route,
            "source": source_path,
            "seed": self.seed_spin_box.value(),
            "steps": self._steps,
            "language": self.spoken_form.language,
            "quality": self.quality_combo_box.currentData() or None,
        }
        if self.route == "edit":
            # With no source, dummy text makes the error name the missing source rather than the empty text.
            return Request(text if source_path else "?", source_text=self.source_transcript, **options)

        voice = self.voice_combo_box.currentData() or None
        style = self.style_combo_box.currentData() or None
        duration_seconds = self.duration_spin_box.committed_value
        options["pitch"] = self.pitch_combo_box.currentData()
        options["duration"] = duration_seconds
        options["speed"] = 1 if duration_seconds else self.speed_spin_box.committed_value
        options["style"] = None if style is TARGET_VOICE_STYLE else style
        if self.route == "convert":
            options["with_style"] = style is TARGET_VOICE_STYLE
            options["singing"] = self.singing_switch.isChecked()
            options["source_text"] = text.strip() or None
            text = ""
        return Request(text, voice, self.transcripts_by_voice.get(voice or ""), **options)

    def refresh_voices(self) -> None:
        for combo_box in (self.voice_combo_box, *self.style_combo_boxes.values()):
            combo_box.reload_voices()

    def randomize_seed(self) -> None:
        self.seed_spin_box.setValue(secrets.randbelow(RANDOM_SEED_LIMIT))

    def shut_down(self) -> None:
        """Stop any microphone recording, and wait for it to be saved."""
        for source_input in self.source_inputs.values():
            source_input.shut_down()

    def _create_voice_row(self, voice: str) -> QWidget:
        self.voice_combo_box = VoiceComboBox("Voice", 14, [("", "")])
        automatic_tooltip = "The voice that comes with an adapter, if one does"
        self.voice_combo_box.setItemData(0, automatic_tooltip, Qt.ItemDataRole.ToolTipRole)
        clip_name = Path(voice).name if Path(voice).is_absolute() else ""
        self.voice_combo_box.select_value(voice, clip_name)
        self.voices_button = MenuButton("microphone-lines", "Voices", "Make a voice from a few seconds of speech")
        self.style_combo_boxes = {
            "convert": VoiceComboBox("Style", 12, [("The recording's", ""), ("The voice's", TARGET_VOICE_STYLE)]),
            "say": VoiceComboBox("Style", 12, [("The voice's", "")]),
        }
        return _create_row(
            Label("Voice", "muted"),
            self.voice_combo_box,
            self.voices_button,
            None,
            Label("Style", "muted"),
            *self.style_combo_boxes.values(),
        )

    def _create_prosody_row(self) -> QWidget:
        self.pitch_combo_box = ComboBox("Pitch", width_chars=3)
        self.pitch_combo_box.addItem("Auto", None)
        for semitones in range(MAX_PITCH_SEMITONES, -MAX_PITCH_SEMITONES - 1, -1):
            self.pitch_combo_box.addItem(f"{semitones:+}" if semitones else "0", semitones)
        self.pitch_combo_box.setToolTip("In semitones. Auto brings a recording into the voice's range.")
        self.speed_spin_box = create_speed_spin_box()
        self.duration_spin_box = NumberSpinBox(
            "Length", minimum=0, maximum=MAX_GUI_DURATION_SECONDS, decimals=1, suffix=" s", none_text="Auto"
        )
        self.duration_spin_box.setToolTip("How long the take is to last")
        self.singing_switch = ToggleSwitch("Singing")
        self.singing_switch.setToolTip("The recording is sung, so a new style keeps its melody")
        return _create_row(
            Label("Pitch", "muted"),
            self.pitch_combo_box,
            Label("Speed", "muted"),
            self.speed_spin_box,
            Label("Length", "muted"),
            self.duration_spin_box,
            None,
            self.singing_switch,
        )

    def _create_submit_row(self, seed: int, quality: str) -> QWidget:
        self.seed_spin_box = QSpinBox(maximum=MAX_GUI_SEED)
        self.seed_spin_box.setButtonSymbols(QSpinBox.ButtonSymbols.NoButtons)
        self.seed_spin_box.setAccessibleName("Seed")
        self.seed_spin_box.setToolTip("The same seed gives the same take, so that you hear only what you changed")
        self.seed_spin_box.setFixedWidth(92)
        self.seed_spin_box.setValue(min(max(seed, 0), MAX_GUI_SEED))
        self.seed_spin_box.lineEdit().setAcceptDrops(False)
        self.reseed_button = Button("dice", tooltip="Another take, with a new seed (Ctrl+R)")
        self.quality_combo_box = create_quality_combo_box(quality)
        self.stop_button = Button("stop", "Stop", "Esc")
        self.generate_button = Button("wave-square", "Generate", "Ctrl+Enter", "primary")
        return _create_row(
            Label("Seed", "muted"),
            self.seed_spin_box,
            self.reseed_button,
            Label("Quality", "muted"),
            self.quality_combo_box,
            None,
            self.stop_button,
            self.generate_button,
        )

    def _create_singing_warning(self) -> QFrame:
        self.singing_model_button = QPushButton("Use Vevo2…")
        label = Label(SINGING_WARNING, wrap=True)
        frame = QFrame()
        frame.setObjectName("banner")
        layout = add_to_layout(QHBoxLayout(frame), label, self.singing_model_button, stretch=label)
        layout.setContentsMargins(14, 6, 6, 6)
        return frame

    def _build_layout(self) -> None:
        layout = add_to_layout(QVBoxLayout(self), self._voice_row, self._singing_warning, *self.source_inputs.values())
        for widget in (*self.text_edits.values(), self._timbre_conversion_hint):
            layout.addWidget(widget, stretch=1)
        add_to_layout(layout, self.spoken_form, self._prosody_row, self._submit_row)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(10)

    def _connect_signals(self) -> None:
        for text_edit in self.text_edits.values():
            text_edit.textChanged.connect(self.changed)
        self.seed_spin_box.valueChanged.connect(self.changed)
        self.quality_combo_box.activated.connect(self.changed)
        self.voice_combo_box.currentIndexChanged.connect(self.changed)

        self.style_combo_boxes["convert"].currentIndexChanged.connect(self._update_visibility)
        self.singing_switch.toggled.connect(self._update_visibility)
        self.duration_spin_box.valueChanged.connect(self._update_visibility)

        for source_input in self.source_inputs.values():
            source_input.failed.connect(self.failed)
            source_input.recording_about_to_start.connect(self._controller.cancel_take)
            source_input.play_button.clicked.connect(partial(self._preview_source, source_input))
        self.source_inputs["edit"].path_selected.connect(self._transcribe_source)
        self._controller.model_loaded.connect(self._handle_model_loaded)
        self._controller.stack_applied.connect(self._handle_stack_applied)

    def _update_visibility(self) -> None:
        """Show the controls that apply to the route and its options, and relabel the automatic voice."""
        is_conversion = self.route == "convert"
        conversion_style = self.style_combo_boxes["convert"].currentData()
        converts_only_timbre = is_conversion and not conversion_style
        keeps_source_timbre = is_conversion and conversion_style and conversion_style is not TARGET_VOICE_STYLE
        is_singing = self.route == "sing" or (is_conversion and self.singing_switch.isChecked())

        automatic_voice = self._voice_adapter_name or DEFAULT_VOICE.capitalize()
        automatic_text = "The recording's own" if keeps_source_timbre else f"{automatic_voice} (automatic)"
        self.voice_combo_box.setItemText(0, automatic_text)

        visibility: dict[QWidget, bool] = {}
        for text_edit in self.text_edits.values():
            visibility[text_edit] = text_edit is self.text_edit and not converts_only_timbre
        for source_input in self.source_inputs.values():
            visibility[source_input] = source_input is self.source_input
        for combo_box in self.style_combo_boxes.values():
            visibility[combo_box] = combo_box is self.style_combo_box
        visibility[self.spoken_form] = self.route == "say"
        visibility[self._voice_row] = self.route != "edit"
        visibility[self._prosody_row] = self.route != "edit"
        visibility[self._timbre_conversion_hint] = converts_only_timbre
        visibility[self.singing_switch] = is_conversion
        visibility[self._singing_warning] = is_singing and not self.model_supports_singing
        set_widgets_visible(visibility)
        self.speed_spin_box.setEnabled(not self.duration_spin_box.value())

    def _handle_model_loaded(self, event: ModelLoadedEvent) -> None:
        self.model_supports_singing = event.supports_singing
        self._update_visibility()

    def _handle_stack_applied(self, event: StackAppliedEvent) -> None:
        self._voice_adapter_name = event.voice_adapter_name
        self._update_visibility()

    def _preview_source(self, source_input: AudioInputWidget) -> None:
        if source_input.path:
            self._player.play_file(source_input.path, as_preview=True)

    def _transcribe_source(self, path: Path) -> None:
        """Fill the Edit page's text with the transcript of `path`, superseding any earlier transcription."""

        def show_transcript(transcript: str) -> None:
            if self._transcription_task is task:
                self.source_transcript = transcript or None
                self.text_edits["edit"].replace_text(transcript)

        if self._transcription_task:
            self._transcription_task.cancel_event.set()
        self.source_transcript = None
        self.text_edits["edit"].replace_text("")
        task = EngineTask(lambda engine, monitor: engine.iter_transcription(path, monitor))
        self._transcription_task = task
        self._controller.submit_foreground_task(task, show_transcript)


def _create_row(*widgets: QWidget | None) -> QWidget:
    """Create a container that lays out `widgets` horizontally. None adds a stretchable space."""
    row = QWidget()
    layout = add_to_layout(QHBoxLayout(row), *widgets)
    layout.setContentsMargins(0, 0, 0, 0)
    return row
