"""Soak tests with the starter: `uv run python benchmarks/soak.py convert|book|server MINUTES`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import psutil
import soundfile

from timbrel.audio.vad import compute_frame_levels
from timbrel.bench.latency import generate_text
from timbrel.library.stacks import save_stack
from timbrel.library.voices import list_built_in_voices
from timbrel.types.stack import StackEntry

TIMBREL_COMMAND = (sys.executable, "-m", "timbrel_app")
MEMORY_POLL_INTERVAL_SECONDS = 0.05

SAMPLE_RATE = 24_000
LEVEL_FRAME_MS = 10
LEVEL_FLOOR_DB = -60
MAX_LAG_FRAMES = 50

MINUTES_PER_CHAPTER = 10
PARAGRAPHS_PER_CHAPTER = 20
PARAGRAPH_SECONDS = 30
TIMER_INTERVAL_MS = 10

CLIENT_COUNT = 32


class PeakMemoryMonitor:
    """Polls a process's resident set size from a daemon thread until the process exits."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._peak_bytes = 0
        threading.Thread(target=self._poll_memory, daemon=True).start()

    @property
    def peak_gb(self) -> float:
        return self._peak_bytes / 1e9

    def _poll_memory(self) -> None:
        with suppress(psutil.Error):
            while True:
                self._peak_bytes = max(self._peak_bytes, self._process.memory_info().rss)
                time.sleep(MEMORY_POLL_INTERVAL_SECONDS)


def write_long_recording(path: Path, minutes: float) -> None:
    """Write the built-in voices' clips in random order, with pauses of up to a second."""
    rng = np.random.default_rng(0)
    clips = [soundfile.read(voice.audio_path, dtype="float32")[0] for voice in list_built_in_voices()]
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, channels=1) as file:
        while file.frames < 60 * minutes * SAMPLE_RATE:
            clip = clips[rng.integers(len(clips))]
            pause_samples = int(rng.integers(SAMPLE_RATE))
            file.write(np.pad(clip, (0, pause_samples)))


def read_last_minute_levels(path: Path) -> np.ndarray:
    """Return the zero-mean level contour, in dB, of the last minute of `path`."""
    samples, _ = soundfile.read(path, start=-60 * SAMPLE_RATE, dtype="float32")
    levels_db = compute_frame_levels(samples, SAMPLE_RATE * LEVEL_FRAME_MS // 1000).clip(LEVEL_FLOOR_DB)
    return np.asarray(levels_db - levels_db.mean())


def measure_final_lag_ms(source_path: Path, output_path: Path) -> int:
    """Return how far the output lags the source in the last minute, by cross-correlating their levels."""
    source_levels = read_last_minute_levels(source_path)[MAX_LAG_FRAMES:-MAX_LAG_FRAMES]
    correlation = np.correlate(read_last_minute_levels(output_path), source_levels)
    return LEVEL_FRAME_MS * (int(correlation.argmax()) - MAX_LAG_FRAMES)


def soak_conversion(minutes: float, scratch_directory: Path) -> str:
    """Convert a long recording with the CLI, and report the time, the memory and the drift from the source."""
    source_path = scratch_directory / "source.flac"
    output_path = scratch_directory / "converted.flac"
    write_long_recording(source_path, minutes)
    start_time = time.perf_counter()
    arguments = ["convert", str(source_path), "--quality", "draft", "-o", str(output_path)]
    process = psutil.Popen([*TIMBREL_COMMAND, *arguments])
    memory_monitor = PeakMemoryMonitor(process)
    process.wait()
    lag_ms = measure_final_lag_ms(source_path, output_path)
    missing_samples = soundfile.info(source_path).frames - soundfile.info(output_path).frames
    elapsed_seconds = time.perf_counter() - start_time
    return (
        f"{elapsed_seconds:.0f} s, {memory_monitor.peak_gb:.2f} GB, "
        f"{missing_samples} samples missing, {lag_ms} ms of lag at the end"
    )


def write_book(path: Path, minutes: float) -> None:
    blocks = []
    for chapter_index in range(round(minutes / MINUTES_PER_CHAPTER)):
        blocks.append(f"Chapter {chapter_index + 1}")
        first_seed = PARAGRAPHS_PER_CHAPTER * chapter_index
        blocks += [generate_text(PARAGRAPH_SECONDS, first_seed + index) for index in range(PARAGRAPHS_PER_CHAPTER)]
    path.write_text("\n\n".join(blocks))


def soak_book(minutes: float, scratch_directory: Path) -> str:
    """Open, synthesize and export a book in the GUI, while a timer measures the event loop's latency."""
    from PySide6.QtCore import QEventLoop, QTimer
    from PySide6.QtWidgets import QApplication

    from timbrel.worker.messages import LoadModelCommand
    from timbrel_app.gui.main_window import MainWindow
    from timbrel_app.gui.state import WindowState

    def process_events_until(condition: Callable[[], object]) -> float:
        """Run the event loop until `condition` is true, and return the seconds that this took."""
        start_time = time.perf_counter()
        while not condition():
            app.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        return time.perf_counter() - start_time

    book_path = scratch_directory / "book.txt"
    output_path = scratch_directory / "book.flac"
    write_book(book_path, minutes)
    app = QApplication([])
    memory_monitor = PeakMemoryMonitor(psutil.Process())
    window = MainWindow(LoadModelCommand(), WindowState())
    window.show()
    timer = QTimer(interval=TIMER_INTERVAL_MS)
    timer.start()
    process_events_until(lambda: window.controller.model_fingerprint)
    tick_times: list[float] = []
    timer.timeout.connect(lambda: tick_times.append(time.perf_counter()))

    page = window.script_page
    window.open_path(book_path)
    open_seconds = process_events_until(lambda: page.project)
    assert page.project
    page.project.configure(quality="draft")
    page.generate_button.click()
    synthesis_seconds = process_events_until(lambda: not page.is_busy and page.export_button.isEnabled())
    page.export_project(page.project, output_path, {"subtitles": True})
    export_seconds = process_events_until(lambda: not page.is_busy)
    window.close()
    window.shut_down()

    latencies_ms = 1000 * np.diff(tick_times)
    return (
        f"{soundfile.info(output_path).duration / 60:.0f} minutes in {len(page.model.rows)} lines: "
        f"opened in {open_seconds:.1f} s, synthesized in {synthesis_seconds:.0f} s, "
        f"exported in {export_seconds:.0f} s, {memory_monitor.peak_gb:.2f} GB; "
        f"event loop latency: p99 {np.percentile(latencies_ms, 99):.0f} ms, max {latencies_ms.max():.0f} ms"
    )


def soak_server(minutes: float, scratch_directory: Path) -> str:
    """Load the server with concurrent clients that each have their own text, voice, stack and seed.

    A response is correct if it matches the one that the same request got when it ran alone.
    """
    import openai

    save_stack("deep", [StackEntry("built-in:deeper")])
    process = psutil.Popen([*TIMBREL_COMMAND, "serve", "--port", "0", "--json"], stdout=subprocess.PIPE)
    base_url = json.loads(process.stdout.readline())["url"]
    client = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0)
    memory_monitor = PeakMemoryMonitor(process)

    def request_speech(client_index: int) -> np.ndarray:
        response = client.audio.speech.create(
            model="x",
            input=f"This is caller {client_index}.",
            voice="linda" if client_index % 2 else "john",
            response_format="pcm",
            extra_body={"seed": client_index, "stack": "deep" if client_index // 2 % 2 else ""},
        )
        return np.frombuffer(response.content, "<i2").astype(np.float32) / np.float32(2**15)

    def run_client(client_index: int) -> list[bool]:
        """Repeat one request until the deadline, and return whether each response was correct."""
        expected = expected_responses[client_index]
        results = []
        while time.perf_counter() < deadline:
            actual = request_speech(client_index)
            results.append(len(actual) == len(expected) and np.allclose(actual, expected, atol=1e-2))
        return results

    try:
        request_speech(0)  # warm-up
        start_time = time.perf_counter()
        expected_responses = [request_speech(client_index) for client_index in range(CLIENT_COUNT)]
        serial_throughput = CLIENT_COUNT / (time.perf_counter() - start_time)

        start_time = time.perf_counter()
        deadline = start_time + 60 * minutes
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:  # a failed request raises here
            results = list(chain.from_iterable(executor.map(run_client, range(CLIENT_COUNT))))
        concurrent_throughput = len(results) / (time.perf_counter() - start_time)
    finally:
        process.terminate()
    return (
        f"{sum(results)} of {len(results)} responses correct; "
        f"{concurrent_throughput:.1f} requests/s concurrently, {serial_throughput:.1f} serially; "
        f"{memory_monitor.peak_gb:.2f} GB"
    )


SOAK_TESTS = {"convert": soak_conversion, "book": soak_book, "server": soak_server}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=SOAK_TESTS)
    parser.add_argument("minutes", type=float)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["TIMBREL_HOME"] = scratch_directory
        summary = SOAK_TESTS[arguments.test](arguments.minutes, Path(scratch_directory))
        print(arguments.test, arguments.minutes, summary, flush=True)


if __name__ == "__main__":
    main()
