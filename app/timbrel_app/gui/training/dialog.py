"""The training dialog: previews and corrects the clips, and starts, stops and resumes a training run."""

__lazy_modules__ = ["timbrel.audio.reader", "timbrel.engine", "timbrel.take"]

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import override

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QListWidgetItem, QWidget

from timbrel.audio.reader import read_audio
from timbrel.engine import Engine
from timbrel.errors import Refused
from timbrel.library.adapters import get_library_directory
from timbrel.library.datasets import (
    ClipDataset,
    ExcludedClip,
    InterruptedRun,
    TrainingClip,
    TrainingWorkspace,
    list_interrupted_runs,
)
from timbrel.take import Take
from timbrel.training.news import Checked, Sampled, Started, Ticked, Trained, TrainingRequest
from timbrel.utils.files import find_unused_path, sanitize_file_stem
from timbrel.utils.formatting import format_duration
from timbrel.utils.progress import Progress, ProgressMonitor
from timbrel.worker.messages import EngineTask
from timbrel_app.gui.engine_controller import EngineController, TaskCallbacks, create_task
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.training.form import CLIPS_TAB_INDEX, EXCLUDED_TAB_INDEX, TrainingForm
from timbrel_app.gui.widgets.status import PROGRESS_STEPS


class TrainingDialog(TrainingForm):
    """Trains an adapter on the recordings in `source`, a directory or one file. Preprocessing starts at once."""

    voice_selected = Signal(Path)  # the trained adapter

    def __init__(self, parent: QWidget, source: Path, controller: EngineController, player: PlayerWidget) -> None:
        super().__init__(parent)
        self._controller = controller
        self._player = player
        self.workspace = TrainingWorkspace(source)
        self.task: EngineTask | None = None  # the preprocessing or training task that is running
        self._dataset: ClipDataset | None = None
        self._sample_takes: list[Take] = []  # one for each row of `sample_list`
        self._adapter_path: Path | None = None
        self._is_progress_shown = False  # `status_label` shows progress rather than an outcome
        self._interrupted_run = self._find_interrupted_run()

        if self._interrupted_run:
            self.name_edit.setText(self._interrupted_run.name)
            self.minutes_spin_box.setValue(self._interrupted_run.minutes)
        else:
            self.name_edit.setText(source.name if source.is_dir() else source.stem)
        self.consent_switch.setChecked(self.workspace.has_consent)

        self.table.clip_model.edited.connect(self._save_correction)
        self.preview_button.clicked.connect(self._preview_clip)
        self.sample_list.itemClicked.connect(self._play_sample)
        self.sample_list.itemActivated.connect(self._play_sample)
        self.consent_switch.toggled.connect(self._update_controls)
        self.train_button.clicked.connect(self._start_training)
        self.stop_button.clicked.connect(self._cancel_task)
        self.reset_button.clicked.connect(self._discard_interrupted_run)
        self.use_button.clicked.connect(self._select_trained_voice)
        self._submit_task(EngineTask(lambda engine, monitor: engine.iter_preprocessing(self.workspace.source, monitor)))

    @override
    def reject(self) -> None:
        """Cancel the running task and close. A cancelled training run can be resumed."""
        self._cancel_task()
        super().reject()

    def _find_interrupted_run(self) -> InterruptedRun | None:
        return next((run for run in list_interrupted_runs() if run.source == self.workspace.source), None)

    def _submit_task(self, task: EngineTask) -> None:
        self.message_bar.clear()
        self._handle_event(Progress("Waiting for the engine"))
        self.task = self._controller.submit_task(task, TaskCallbacks(self._handle_event, self._on_task_finished))
        self._update_controls()

    def _start_training(self) -> None:
        """Resume the interrupted run if there is one, or else train a new adapter into the library."""
        name = self.name_edit.text().strip() or "voice"
        if self._interrupted_run:
            output_directory = self._interrupted_run.output
        else:
            output_directory = find_unused_path(get_library_directory(), sanitize_file_stem(name))
        request = TrainingRequest(self.workspace.source, output_directory, self.minutes_spin_box.value(), name)

        def iter_events(engine: Engine, monitor: ProgressMonitor) -> Iterator[object]:
            self.workspace.record_consent()
            yield from engine.iter_training(request, monitor)

        self._sample_takes.clear()
        self.sample_list.clear()
        for plot in self.loss_plots.values():
            plot.reset(duration_seconds=60 * request.minutes)
        self.results_widget.show()
        self._submit_task(EngineTask(iter_events))

    def _cancel_task(self) -> None:
        if self.task:
            self.task.cancel_event.set()

    def _discard_interrupted_run(self) -> None:
        if self._interrupted_run:
            self.workspace.delete_run(self._interrupted_run.output)
        self._interrupted_run = None
        self._update_controls()

    def _select_trained_voice(self) -> None:
        self.voice_selected.emit(self._adapter_path)
        self.accept()

    def _save_correction(self, clip: TrainingClip) -> None:
        try:
            self.workspace.save_correction(clip)
        except Refused as error:
            self.message_bar.show_message(str(error))
        self._discard_interrupted_run()  # its checkpoint was trained on a different dataset

    def _preview_clip(self) -> None:
        clip = self.table.current_clip
        if not self._dataset or not clip:
            return
        path = self._dataset.get_clip_path(clip)

        def read_clip(engine: Engine, monitor: ProgressMonitor) -> Take:
            samples = read_audio(path, engine.rate, clip.end_seconds)
            start_sample = round(clip.start_seconds * engine.rate)
            return Take(samples[start_sample:], engine.rate, seed=0)

        self._controller.submit_foreground_task(create_task(read_clip), self._player.play_preview)

    def _play_sample(self, item: QListWidgetItem) -> None:
        self._player.play_preview(self._sample_takes[self.sample_list.row(item)])

    def _handle_event(self, event: object) -> None:
        """Show one output of the preprocessing or training task."""
        match event:
            case Progress(activity, fraction):
                self._show_progress(f"{activity}…", fraction or 0)
            case ClipDataset():
                self._show_dataset(event)
            case Started(left_out=excluded_clips) if self._dataset:
                self._add_excluded_clips(clip for clip in excluded_clips if clip not in self._dataset.excluded_clips)
            case Checked(component):
                self.loss_plots[component].add_evaluation(event)
            case Ticked(remaining_seconds, fraction):
                self._show_progress(f"{format_duration(remaining_seconds)} left", fraction)
            case Sampled(elapsed_seconds, take):
                self._sample_takes.append(take)
                self.sample_list.addItem(QListWidgetItem(self.preview_button.icon(), format_duration(elapsed_seconds)))
            case Trained(adapter_path, finished):
                self._adapter_path = adapter_path
                self._show_outcome("Done. It is in the library." if finished else "Stopped. The best so far is kept.")

    def _on_task_finished(self, error_message: str | None) -> None:
        self.task = None
        self._interrupted_run = self._find_interrupted_run()
        if error_message:
            self._show_outcome("")
            self.message_bar.show_message(error_message)
            if self._interrupted_run:  # a run that was too short stores the minutes that it needs
                self.minutes_spin_box.setValue(self._interrupted_run.minutes)
        elif self._is_progress_shown:
            self._show_outcome("Stopped.")
        self._update_controls()

    def _show_dataset(self, dataset: ClipDataset) -> None:
        self._dataset = dataset
        self.table.clip_model.replace_rows(list(dataset.clips))
        self._add_excluded_clips(dataset.excluded_clips)
        self.tabs.setTabText(EXCLUDED_TAB_INDEX, f"Left out ({len(dataset.excluded_clips)})")
        self._show_outcome("Correct any wrong words, then train." if dataset.clips else "No clip can be used.")
        self.tabs.setCurrentIndex(CLIPS_TAB_INDEX if dataset.clips else EXCLUDED_TAB_INDEX)

    def _add_excluded_clips(self, excluded_clips: Iterable[ExcludedClip]) -> None:
        self.excluded_list.addItems([f"{clip.what}: {clip.reason}" for clip in excluded_clips])

    def _show_outcome(self, text: str) -> None:
        self._is_progress_shown = False
        self.status_label.setText(text)

    def _show_progress(self, text: str, fraction: float) -> None:
        self._is_progress_shown = True
        self.status_label.setText(text)
        self.progress_bar.setValue(round(fraction * PROGRESS_STEPS))

    def _update_controls(self) -> None:
        is_idle = self.task is None
        clip_model = self.table.clip_model
        included_clips = [clip for clip in clip_model.rows if clip.is_included]
        clip_model.is_read_only = not is_idle
        self.name_edit.setEnabled(is_idle)
        self.minutes_spin_box.setEnabled(is_idle)
        self.consent_switch.setVisible(not self.workspace.has_consent and (is_idle or not self._dataset))
        self.train_button.setText(" Resume" if self._interrupted_run else " Train")
        self.train_button.setEnabled(is_idle and bool(included_clips) and self.consent_switch.isChecked())
        self.preview_button.setEnabled(bool(clip_model.rows))
        self.stop_button.setVisible(not is_idle)
        self.progress_bar.setVisible(not is_idle)
        self.reset_button.setVisible(is_idle and self._interrupted_run is not None)
        self.use_button.setVisible(is_idle and self._adapter_path is not None)

        summary = str(self.workspace.source)
        if included_clips:
            speech_seconds = sum(clip.duration_seconds for clip in included_clips)
            summary = f"{len(included_clips)} clips, {format_duration(speech_seconds)} of speech, from {summary}"
        self.summary_label.setText(summary)
