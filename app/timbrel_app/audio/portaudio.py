"""Access to PortAudio through sounddevice. Only this module calls sounddevice's private functions."""

from typing import Any

from timbrel.errors import TimbrelError


def import_sounddevice(feature: str) -> Any | None:
    """Import sounddevice, which initializes PortAudio and can block.

    Returns None if initialization fails. Raises TimbrelError, naming `feature`, if PortAudio is not installed.
    """
    try:
        import sounddevice
    except OSError as error:
        raise TimbrelError(
            f"{feature} needs PortAudio, which is not installed (on Debian or Ubuntu: apt install libportaudio2)."
        ) from error
    except Exception:  # PortAudioError, which a failed import leaves unnamed: the sound server does not respond
        return None
    return sounddevice


def detect_default_devices() -> tuple[bool, bool]:
    """Return whether there is a default output device, and whether there is a default input device."""
    sounddevice = import_sounddevice("Sound")
    if sounddevice is None:
        return False, False
    input_index, output_index = sounddevice.default.device
    return output_index >= 0, input_index >= 0


def rescan_devices(sounddevice: Any) -> None:
    """Restart PortAudio, which enumerates devices only at initialization. No stream may be open.

    sounddevice has no public restart. If its private functions are missing, this falls back to resetting the default
    device selection, which cannot find a device that was connected after start-up.
    """
    if not all(hasattr(sounddevice, name) for name in ("_initialized", "_terminate", "_initialize")):
        sounddevice.default.reset()
        return
    if sounddevice._initialized:
        sounddevice._terminate()
    sounddevice._initialize()
