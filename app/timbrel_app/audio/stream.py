"""The base class of playback and recording, which runs a PortAudio stream on its own thread."""

import math
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from timbrel.errors import TimbrelError
from timbrel_app.audio.portaudio import import_sounddevice, rescan_devices

# A stream looks for a new default device, unless it follows another this closely, as a script's lines and seeks do.
RESCAN_INTERVAL_SECONDS = 0.25


class AudioStreamThread(ABC):
    """Opens, runs and closes one stream on a thread that the constructor starts, because any PortAudio call can block.

    One stream runs at a time, and the others wait for it. A failure is stored in `error_message` instead of raised.
    """

    operation_name: ClassVar[str]  # the subject of error messages, such as "Playback"
    no_device_message: ClassVar[str]
    _lock = threading.Lock()
    _next_rescan_time = -math.inf  # shared by all streams, and guarded by `_lock`

    def __init__(self) -> None:
        self.error_message: str | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"timbrel-{self.operation_name.lower()}", daemon=True)
        self._thread.start()

    @property
    def is_active(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Request a stop, without waiting for the thread."""
        self._stop_event.set()

    def wait(self, timeout_seconds: float) -> None:
        """Block until the thread exits or the timeout expires."""
        self._thread.join(timeout_seconds)

    @abstractmethod
    def _open_stream(self, sounddevice: Any) -> Any:
        """Return a new sounddevice stream that has not been started."""

    @abstractmethod
    def _process_stream(self, stream: Any) -> None:
        """Read from or write to `stream` until the audio ends or a stop is requested."""

    def _run(self) -> None:
        with self._lock:
            try:
                self._run_stream()
            except TimbrelError as error:
                self.error_message = str(error)

    def _run_stream(self) -> None:
        sounddevice = import_sounddevice(self.operation_name)
        if sounddevice is None:
            raise TimbrelError(self.no_device_message)
        has_started = False
        try:
            if time.monotonic() >= AudioStreamThread._next_rescan_time:
                rescan_devices(sounddevice)
            stream = self._open_stream(sounddevice)
            try:
                stream.start()
                has_started = True
                self._process_stream(stream)
            finally:
                stream.close()
        except sounddevice.PortAudioError as error:
            AudioStreamThread._next_rescan_time = -math.inf
            if has_started:
                raise TimbrelError(f"{self.operation_name} stopped because the sound device went away.") from error
            raise TimbrelError(self.no_device_message) from error
        AudioStreamThread._next_rescan_time = time.monotonic() + RESCAN_INTERVAL_SECONDS
