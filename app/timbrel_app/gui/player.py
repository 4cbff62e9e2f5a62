"""The player: playback, seeking and export of the current take."""

__lazy_modules__ = ["numpy", "timbrel.audio.writer", "timbrel.take"]

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QFrame, QHBoxLayout, QVBoxLayout

from timbrel.audio.writer import write_audio
from timbrel.errors import TimbrelError
from timbrel.take import Take, read_file_chunks
from timbrel.utils.files import require_distinct_output
from timbrel.utils.formatting import format_duration
from timbrel_app.audio.player import AudioPlayer, PlaybackBuffer
from timbrel_app.gui.engine_controller import COMPARISON_TRACK, PRIMARY_TRACK, EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.widgets.controls import Button, Label, add_to_layout, escape_tooltip
from timbrel_app.gui.widgets.waveform import Waveform

POLL_INTERVAL_MS = 33
SHUTDOWN_TIMEOUT_SECONDS = 2
TRACK_BUTTON_TEXTS = {PRIMARY_TRACK: " A", COMPARISON_TRACK: " B"}


class PlayerWidget(QFrame):
    """Plays the controller's takes as they are synthesized, and audio files.

    A preview plays once and leaves the current track and its playhead as they are. Positions are sample indices.
    """

    state_changed = Signal()  # playback started or stopped, or the current track was switched or completed
    exported = Signal(str)  # the file name
    failed = Signal(str)

    def __init__(self, controller: EngineController, executor: BackgroundExecutor) -> None:
        super().__init__()
        self.setObjectName("card")
        self.tracks: list[PlaybackBuffer] = []  # the take and, in an A/B comparison, the compared take
        self.track_index = PRIMARY_TRACK
        self.playback: AudioPlayer | None = None
        self.preview_playback: AudioPlayer | None = None
        self._controller = controller
        self._executor = executor
        self._last_playback: AudioPlayer | None = None
        self._load_id = 0  # incremented to cancel a file that is still being read
        self._on_playback_finished: Callable[[], None] | None = None

        self.play_button = Button("play", tooltip="Play or pause (Ctrl+P)", style="round")
        self.waveform = Waveform("Your take will appear here")
        self.time_label = Label("", "muted")
        self.time_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.export_button = Button("arrow-up-from-bracket", "Export…", "WAV, FLAC, MP3 or Ogg (Ctrl+E)")
        self.switch_track_button = Button("code-compare", "A")
        self.switch_track_button.hide()
        self._build_layout()

        self._poll_timer = QTimer(self, interval=POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self._poll_playback)
        self.waveform.seek_requested.connect(self.seek)
        controller.take_started.connect(self._start_take)
        controller.comparison_started.connect(self._start_comparison)
        controller.take_extended.connect(self._extend_take)
        controller.take_cancelled.connect(self.pause)
        controller.take_ended.connect(self._complete_tracks)
        controller.seek_requested.connect(self.seek)
        self._show_position(0)

    @property
    def current_track(self) -> PlaybackBuffer | None:
        return self.tracks[self.track_index] if self.tracks else None

    def play(self) -> None:
        """Play from the playhead, or from the start if the playhead is at the end of a complete track."""
        track = self.current_track
        if not track or self.playback:
            return
        self.pause()
        is_at_end = track.is_complete and self.waveform.position >= len(track)
        self.playback = AudioPlayer(track, 0 if is_at_end else self.waveform.position)
        self._last_playback = self.playback
        self._poll_timer.start()
        self.play_button.set_icon_name("pause")
        self.state_changed.emit()

    def pause(self) -> None:
        """Stop the playback or preview, and cancel any file that is still being read."""
        self._load_id += 1
        if playback := self.playback or self.preview_playback:
            playback.stop()
            self.playback = None
            self.preview_playback = None
            self._poll_timer.stop()
            self.play_button.set_icon_name("play")
            self.state_changed.emit()

    def toggle_playback(self) -> None:
        if self.playback:
            self.pause()
        else:
            self.play()

    def seek(self, position: float) -> None:
        """Move the playhead to `position`, clamped to the track. Playback continues from there."""
        was_playing = self.playback is not None
        sample_count = len(self.current_track) if self.current_track else 0
        self.pause()
        self._show_position(max(0, min(round(position), sample_count)))
        if was_playing and position < sample_count:
            self.play()

    def switch_track(self) -> None:
        """Switch to the other track of a comparison, at the same relative position: their speeds may differ."""
        if len(self.tracks) != 2:
            return
        previous_track = self.tracks[self.track_index]
        self.track_index = COMPARISON_TRACK if self.track_index == PRIMARY_TRACK else PRIMARY_TRACK
        track = self.tracks[self.track_index]
        self.waveform.set_track(track)
        self.switch_track_button.setText(TRACK_BUTTON_TEXTS[self.track_index])
        time_scale = len(track) / len(previous_track) if track.is_complete else 1
        self.seek(min(self.waveform.position * time_scale, len(track) - 1))
        self.state_changed.emit()

    def play_preview(self, take: Take) -> None:
        self._start_preview(PlaybackBuffer(take).mark_complete())

    def play_file(
        self,
        path: Path,
        trailing_silence_seconds: float = 0,
        on_finished: Callable[[], None] | None = None,
        as_preview: bool = False,
    ) -> None:
        """Read `path` in the background, then play it as the current track or as a preview.

        `on_finished` is called whenever the track plays to its end; a preview does not call it.
        """

        def start_playback(track: PlaybackBuffer | None) -> None:
            if not track or load_id != self._load_id:
                return
            if as_preview:
                self._start_preview(track)
            else:
                self._start_track(track, on_finished)

        self.pause()
        load_id = self._load_id
        self._executor.submit(partial(self._read_track, path, trailing_silence_seconds, load_id), start_playback)

    def export_track(self, path: Path, input_paths: Sequence[Path] = ()) -> None:
        """Write the current track to `path` in the background, then emit `exported`. `input_paths` are refused."""

        def write_track(track: PlaybackBuffer) -> None:
            require_distinct_output(path, input_paths)
            write_audio(path, track.spool.iter_blocks(), track.audio_format)

        if self.current_track:
            self._executor.submit(partial(write_track, self.current_track), lambda _: self.exported.emit(path.name))

    def shut_down(self) -> None:
        """Stop playback and wait for its thread."""
        self.pause()
        if self._last_playback:
            self._last_playback.wait(SHUTDOWN_TIMEOUT_SECONDS)

    def _build_layout(self) -> None:
        button_row = add_to_layout(QHBoxLayout(), self.switch_track_button, self.export_button)
        side_column = add_to_layout(QVBoxLayout(), None, self.time_label, button_row, None)
        side_column.setSpacing(6)
        layout = add_to_layout(QHBoxLayout(self), self.play_button, self.waveform, side_column, stretch=self.waveform)
        layout.setContentsMargins(14, 12, 14, 12)
        layout.setSpacing(14)

    def _read_track(self, path: Path, trailing_silence_seconds: float, load_id: int) -> PlaybackBuffer | None:
        """Read `path` on a worker thread. Returns None if it is empty or `load_id` has been superseded."""
        track = None
        for chunk in read_file_chunks(path):
            if load_id != self._load_id:
                return None
            if track is None:
                track = PlaybackBuffer(chunk)
            else:
                track.append(chunk)
        if not track:
            return None
        if trailing_silence_seconds:
            silence = np.zeros(int(trailing_silence_seconds * track.sample_rate), np.float32)
            track.append(Take(silence, track.sample_rate, seed=0))
        return track.mark_complete()

    @contextmanager
    def _cancel_take_on_error(self) -> Iterator[None]:
        """Cancel the take and report the error if a chunk cannot be buffered, as on a full disk."""
        try:
            yield
        except TimbrelError as error:
            self._controller.cancel_take()
            self.failed.emit(str(error))

    def _start_take(self, chunk: Take) -> None:
        with self._cancel_take_on_error():
            self._start_track(PlaybackBuffer(chunk))

    def _start_comparison(self, chunk: Take, stack_name: str) -> None:
        with self._cancel_take_on_error():
            self.tracks.append(PlaybackBuffer(chunk))
            tooltip = f"A: the rack\nB: {stack_name}\nFlip between them with Ctrl+B"
            self.switch_track_button.setToolTip(escape_tooltip(tooltip))
            self.switch_track_button.setText(TRACK_BUTTON_TEXTS[PRIMARY_TRACK])
            self.switch_track_button.show()

    def _extend_take(self, chunk: Take, track_index: int) -> None:
        with self._cancel_take_on_error():
            self.tracks[track_index].append(chunk)
            self.waveform.set_track(self.tracks[self.track_index])
            self._show_position(self.waveform.position)

    def _complete_tracks(self) -> None:
        for track in self.tracks:
            track.mark_complete()
        self.state_changed.emit()

    def _start_track(self, track: PlaybackBuffer, on_finished: Callable[[], None] | None = None) -> None:
        self.pause()
        self.tracks = [track]
        self.track_index = PRIMARY_TRACK
        self._on_playback_finished = on_finished
        self.switch_track_button.hide()
        self.waveform.set_track(track)
        self._show_position(0)
        self.play()

    def _start_preview(self, track: PlaybackBuffer) -> None:
        self.pause()
        self.preview_playback = AudioPlayer(track)
        self._last_playback = self.preview_playback
        self.state_changed.emit()
        self._poll_timer.start()

    def _poll_playback(self) -> None:
        preview_playback = self.preview_playback
        if preview_playback and not preview_playback.is_active:
            self.pause()
            if preview_playback.error_message:
                self.failed.emit(preview_playback.error_message)

        if playback := self.playback:
            has_ended = not playback.is_active  # read first, so that an ended playback shows its final position
            self._show_position(playback.position)
            if has_ended:
                self.pause()
                if playback.error_message:
                    self.failed.emit(f"{playback.error_message} You can still export the take.")
                elif self._on_playback_finished:
                    self._on_playback_finished()

    def _show_position(self, position: int) -> None:
        self.waveform.move_playhead(position)
        track = self.current_track
        position_seconds = position / track.sample_rate if track else 0
        duration_seconds = len(track) / track.sample_rate if track else 0
        self.time_label.setText(f"{format_duration(position_seconds)} / {format_duration(duration_seconds)}")
