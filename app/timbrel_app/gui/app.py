"""Start-up and shutdown of the graphical application."""

import argparse
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import QProcess, QTimer
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QApplication

from timbrel.errors import Refused, TimbrelError
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY, to_adapter_reference
from timbrel.library.models import MODEL_DESCRIPTIONS
from timbrel.library.voices import find_voice
from timbrel.types.request import validate_language, validate_steps
from timbrel.types.stack import StackEntry
from timbrel.utils.paths import ASSETS_DIRECTORY, expand_user_path
from timbrel.worker.messages import LoadModelCommand
from timbrel_app.gui.main_window import MainWindow
from timbrel_app.gui.single_instance import SingleInstanceChannel
from timbrel_app.gui.state import WindowState, load_state
from timbrel_app.gui.synthesis_form import MAX_GUI_SEED
from timbrel_app.gui.system.doctor_dialog import report_unexpected_errors

logger = logging.getLogger(__name__)

DISPLAY_ENV_VARS = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


def run_gui(options: argparse.Namespace) -> None:
    """Run the main window until it closes. If one is already running, send it `options.files` instead."""
    validate_steps(options.steps)
    validate_language(options.language)
    channel = SingleInstanceChannel()
    if options.files and not channel.try_acquire():
        channel.send_paths(options.files)
        return
    state = _apply_options(load_state(_create_default_state()), options)
    application = _create_application()
    window = MainWindow(LoadModelCommand(state.model, options.device, options.dtype), state, options.steps)
    window.synthesis_form.spoken_form.language = options.language
    if options.voice and options.voice_text:
        window.synthesis_form.transcripts_by_voice[state.voice] = options.voice_text

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # Closing is deferred, because the handler may run in the middle of a paint event.
        signal.signal(signal_number, lambda *_: QTimer.singleShot(0, window, window.close))
    channel.path_received.connect(window.activate_and_open_path)
    # The polling also lets signal handlers run, which Python does only while it executes bytecode.
    channel.start_listening(application)
    window.show()
    try:
        with report_unexpected_errors(window.doctor_dialog):
            _open_initial_paths(window, options.files)
            application.exec()
    finally:
        channel.release()
        window.shut_down()
    if window.restart_requested:
        QProcess.startDetached(sys.executable, ["-I", "-m", "timbrel_app"])


def _create_application() -> QApplication:
    if sys.platform == "linux" and not any(os.environ.get(name) for name in DISPLAY_ENV_VARS):
        raise TimbrelError("There is no display to open a window on. Try: timbrel say TEXT -o speech.wav")
    application = QApplication(["timbrel"])
    application.setApplicationName("Timbrel")
    application.setDesktopFileName("timbrel")
    application.setWindowIcon(QIcon(str(ASSETS_DIRECTORY / "timbrel.svg")))
    return application


def _open_initial_paths(window: MainWindow, paths: list[Path]) -> None:
    for path in paths:
        try:
            window.open_path(path.absolute())
        except Exception:  # outside Qt's event loop, it would terminate the process
            logger.exception("Unexpected error")


def _create_default_state() -> WindowState:
    """Create the state of a first start, whose stack lists the built-in adapters, disabled."""
    adapter_paths = sorted(BUILT_IN_ADAPTERS_DIRECTORY.glob("*/"))
    return WindowState(stack=[StackEntry(to_adapter_reference(path), enabled=False) for path in adapter_paths])


def _apply_options(state: WindowState, options: argparse.Namespace) -> WindowState:
    """Return `state` with the command-line options applied over the saved values."""
    if options.model:
        state = _select_model(state, options.model)
    if options.voice:
        voice = find_voice(options.voice)
        voice_spec = str(voice.absolute()) if isinstance(voice, Path) else getattr(voice, "name", "")
        state = replace(state, voice=voice_spec)
    if options.seed is not None:
        if not 0 <= options.seed <= MAX_GUI_SEED:
            raise Refused(f"`seed` must be in [0, {MAX_GUI_SEED}] for the window, got {options.seed}.")
        state = replace(state, seed=options.seed)
    if options.quality:
        state = replace(state, quality=options.quality)
    if options.allow_host:
        state = replace(state, allowed_hosts=" ".join(options.allow_host))
    if options.adapter:
        entries = [StackEntry(to_adapter_reference(path), strength) for path, strength in options.adapter]
        references = {entry.path for entry in entries}
        disabled_entries = [replace(entry, enabled=False) for entry in state.stack if entry.path not in references]
        state = replace(state, stack=entries + disabled_entries)
    return state


def _select_model(state: WindowState, name_or_path: str) -> WindowState:
    """Switch `state` to another model and that model's saved stack. A model without one keeps the current stack."""
    is_name = name_or_path in MODEL_DESCRIPTIONS
    model = name_or_path if is_name else str(expand_user_path(name_or_path).absolute())
    stacks_by_model = state.inactive_stacks | {state.model: state.stack}
    stack = stacks_by_model.pop(model, state.stack)
    return replace(state, model=model, stack=stack, inactive_stacks=stacks_by_model)
