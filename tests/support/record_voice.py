"""Record and save a voice through the window, in a separate process: PortAudio finds its server once per process.

Prints "recording" once the microphone is on, and stops when a line arrives on stdin. Then prints the peak meter
level and the transcript as JSON.
"""

import json
import select
import sys
import time

from PySide6.QtWidgets import QApplication

from support.waiting import wait_until
from timbrel.worker.messages import LoadModelCommand
from timbrel_app.gui.main_window import MainWindow
from timbrel_app.gui.state import WindowState


def has_pending_input():
    readable_files, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable_files)


def main():
    application = QApplication([])
    window = MainWindow(LoadModelCommand("starter", "cpu"), WindowState())
    window.show()
    window.voice_actions.create_voice()
    dialog = window.voice_actions.dialog
    audio_input = dialog.timbre_panel.audio_input
    meter_levels = []

    def process_events(interval_seconds):
        application.processEvents()
        time.sleep(interval_seconds)
        meter_levels.append(audio_input.level_meter.level)

    wait_until(lambda: window.controller.model_fingerprint, sleep=process_events)
    audio_input.record_button.click()
    wait_until(lambda: audio_input.recorder.duration_seconds, sleep=process_events)
    print("recording", flush=True)
    wait_until(has_pending_input, sleep=process_events)
    audio_input.record_button.click()
    wait_until(dialog.save_button.isEnabled, sleep=process_events)
    dialog.save_button.click()
    print(json.dumps([max(meter_levels), dialog.timbre_panel.transcript_edit.toPlainText()]))
    window.close()
    window.shut_down()


if __name__ == "__main__":
    main()
