"""The Script page: opens a project, synthesizes and regenerates its lines, and exports it."""

__lazy_modules__ = ["timbrel.projects.synthesizer", "timbrel.projects.project"]

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Signal

from timbrel.errors import TimbrelError
from timbrel.projects.project import Project, list_projects
from timbrel.projects.schema import LineStatus, ProjectSettings, ScriptLine
from timbrel.projects.synthesizer import ProjectSynthesizer
from timbrel.types.stack import StackEntry
from timbrel.utils.formatting import format_duration
from timbrel.worker.messages import EngineTask
from timbrel_app.gui.engine_controller import EngineController
from timbrel_app.gui.executor import BackgroundExecutor
from timbrel_app.gui.player import PlayerWidget
from timbrel_app.gui.script.export_dialog import ExportDialog
from timbrel_app.gui.script.form import ScriptForm
from timbrel_app.gui.script.speaker_panel import SpeakerPanel
from timbrel_app.gui.widgets import dialogs
from timbrel_app.gui.widgets.controls import escape_mnemonics, format_size
from timbrel_app.gui.widgets.status import MessageBar, StatusBar

MAX_RECENT_PROJECTS = 12
MAX_SHOWN_WARNINGS = 3
FLAGGED_STATUSES = (LineStatus.DIFFERS, LineStatus.FLAWED, LineStatus.FAILED)


class ScriptPage(ScriptForm):
    """Edits one project. Reads and exports run on the background executor, and synthesis on the engine thread."""

    changed = Signal()  # the project or `is_busy` changed

    def __init__(
        self,
        controller: EngineController,
        executor: BackgroundExecutor,
        player: PlayerWidget,
        *,
        message_bar: MessageBar,
        status_bar: StatusBar,
        get_stack_entries: Callable[[], Sequence[StackEntry]],
        get_speech_text: Callable[[], str],
    ) -> None:
        super().__init__()
        self._controller = controller
        self._executor = executor
        self._player = player
        self._message_bar = message_bar
        self._status_bar = status_bar
        self._get_speech_text = get_speech_text
        self.project: Project | None = None
        self.speaker_panel = SpeakerPanel(get_stack_entries)
        self._cancel_events: set[threading.Event] = set()  # one for each running synthesis or export
        self._pending_lines_task: EngineTask | None = None
        self._load_id = 0  # incremented to invalidate the reloads that are in flight
        self._connect_signals()
        self._update_summary()

    @property
    def is_busy(self) -> bool:
        """Whether a synthesis or an export is running."""
        return bool(self._cancel_events)

    def open_project(self, path: Path) -> None:
        """Open a script file or a project directory in the background."""
        self._load_project(lambda: Project.open(path))

    def open_text(self, text: str) -> None:
        """Open `text` as a script in the background."""
        self._load_project(lambda: Project.of_text(text))

    def reload_lines(self) -> None:
        """Reload all lines in the background: a change to a voice or a pronunciation can alter any line's status."""
        project = self.project
        if not project:
            return
        self._load_id += 1
        load_id = self._load_id

        def on_loaded(result: tuple[ProjectSettings, list[ScriptLine]]) -> None:
            settings, lines = result
            if load_id == self._load_id:
                self._show_lines(settings, lines, is_new_project=False)

        self._executor.submit(lambda: (project.settings, project.lines), on_loaded)

    def generate_pending_lines(self) -> None:
        """Synthesize the lines that have no current take, unless that is already in progress."""
        if self.project and not self._pending_lines_task:
            self._pending_lines_task = self._submit_synthesis(self.project, regenerate_ids=[])

    def regenerate_selected_lines(self) -> None:
        """Synthesize another take of each selected line."""
        selected_ids = [line.id for line in self.table.selected_rows]
        if self.project and selected_ids:
            self._submit_synthesis(self.project, regenerate_ids=selected_ids)

    def cancel_tasks(self) -> None:
        for cancel_event in self._cancel_events:
            cancel_event.set()

    def open_export_dialog(self) -> None:
        if self.project and self.export_button.isEnabled():
            ExportDialog(self, self.title_label.text(), partial(self.export_project, self.project)).open()

    def export_project(self, project: Project, output_path: Path, options: dict[str, Any]) -> None:
        """Export `project` in the background. `options` holds keywords of `Project.export`."""
        cancel_event = threading.Event()
        on_progress = partial(self._executor.post_callback, self._status_bar.show_progress)

        def write_output() -> None:
            project.export(output_path, **options, on_progress=on_progress, stop=cancel_event)

        def on_exported(_: None) -> None:
            self._status_bar.show_status(f"Exported {output_path.name}")

        def on_finished() -> None:
            self._cancel_events.discard(cancel_event)
            self._status_bar.show_status("Ready")
            self.changed.emit()

        self._cancel_events.add(cancel_event)
        self._executor.submit(write_output, on_exported, on_finished)
        self.changed.emit()

    def _connect_signals(self) -> None:
        self.open_button.popup_menu.aboutToShow.connect(self._populate_scripts_menu)
        self.line_menu_button.popup_menu.addAction("Add a line after this one…", self._prompt_for_new_line)
        self.line_menu_button.popup_menu.addAction("Remove the selected lines…", self._confirm_line_removal)
        self.table.selectionModel().selectionChanged.connect(self._update_line_controls)
        self.model.edited.connect(self._on_line_edited)
        self.speaker_panel.speaker_changed.connect(self._on_speaker_changed)
        self.speaker_panel.pronunciations_changed.connect(partial(self._edit_project, Project.set_pronunciations))
        self.quality_combo_box.activated.connect(self._on_quality_selected)
        self.take_combo_box.activated.connect(self._on_take_selected)
        self.play_button.clicked.connect(lambda: self._play_from_line(self.table.selected_rows[0].number))
        self.regenerate_button.clicked.connect(self.regenerate_selected_lines)
        self.generate_button.clicked.connect(self.generate_pending_lines)
        self.export_button.clicked.connect(self.open_export_dialog)
        self.next_flagged_button.clicked.connect(self._select_next_flagged_line)
        self.verify_switch.toggled.connect(self._update_summary)
        self._controller.cancelled.connect(self.cancel_tasks)

    def _load_project(self, open_project: Callable[[], Project]) -> None:
        def read_project() -> tuple[Project, ProjectSettings, list[ScriptLine]]:
            project = open_project()
            return project, project.settings, project.lines

        def on_loaded(result: tuple[Project, ProjectSettings, list[ScriptLine]]) -> None:
            project, settings, lines = result
            self.cancel_tasks()
            self._set_project(project, settings, lines)
            if project.warnings:
                self._message_bar.show_message(" ".join(project.warnings[:MAX_SHOWN_WARNINGS]))

        self._executor.submit(read_project, on_loaded)

    def _delete_project(self) -> None:
        if self.project:
            self.project.remove()
        self._set_project(None, None, [])

    def _set_project(self, project: Project | None, settings: ProjectSettings | None, lines: list[ScriptLine]) -> None:
        self.project = project
        self._load_id += 1
        self._show_lines(settings, lines, is_new_project=True)

    def _submit_synthesis(self, project: Project, regenerate_ids: list[int]) -> EngineTask:
        """Queue synthesis of the lines in `regenerate_ids` or, if it is empty, of the lines that have no take."""
        should_verify = self.verify_switch.isChecked()
        task = EngineTask(
            lambda engine, monitor: ProjectSynthesizer(engine, project, monitor).run(regenerate_ids, should_verify)
        )

        def on_lines_updated(lines: list[ScriptLine]) -> None:
            if self.project is not project:
                return
            self.model.update_lines(lines)
            self._update_summary()
            take = lines[0].take if lines else None
            # Play a single regenerated line at once, and not again when verification adds its transcript.
            if len(regenerate_ids) == 1 and take and take.asr_transcript is None:
                self._play_take_file(take.file)

        def on_finished() -> None:
            self._cancel_events.discard(task.cancel_event)
            if self._pending_lines_task is task:
                self._pending_lines_task = None
            self.reload_lines()
            self._update_summary()

        self._cancel_events.add(task.cancel_event)
        self._message_bar.clear()
        self._controller.submit_foreground_task(task, on_lines_updated, on_finished)
        if not regenerate_ids:
            self.generate_button.setEnabled(False)
        self.changed.emit()
        return task

    def _edit_project(self, method: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Call a `Project` method on the open project, show any error, and reload the lines."""
        try:
            method(self.project, *args, **kwargs)
        except TimbrelError as error:
            self._message_bar.show_message(str(error))
        self.reload_lines()

    def _on_line_edited(self, line_number: int, field_name: str, value: object) -> None:
        self._edit_project(Project.change_line, line_number, **{field_name: value})

    def _on_speaker_changed(self, speaker: str, changes: dict[str, object]) -> None:
        self._edit_project(Project.cast, speaker, **changes)

    def _on_quality_selected(self) -> None:
        self._edit_project(Project.configure, quality=self.quality_combo_box.currentData() or None)

    def _on_take_selected(self, take_index: int) -> None:
        line = self.table.selected_rows[0]
        if take_index < len(line.takes):  # the item after the takes is a placeholder
            self._edit_project(Project.choose_take, line.number, take_index + 1)
            self._play_take_file(line.takes[take_index].file)

    def _play_take_file(self, path: Path) -> None:
        self._controller.cancel_take()
        self._player.play_file(path)

    def _play_from_line(self, line_number: int) -> None:
        """Play consecutive lines, with their pauses, from `line_number` to the first line that has no take."""
        row_index = line_number - 1
        if row_index >= len(self.model.rows):
            return
        line = self.model.rows[row_index]
        if not line.take:
            return
        if self.table.state() != self.table.State.EditingState:
            self.table.select_single_row(row_index)
        self._controller.cancel_take()
        play_next_line = partial(self._play_from_line, line_number + 1)
        self._player.play_file(line.take.file, trailing_silence_seconds=line.pause, on_finished=play_next_line)

    def _select_next_flagged_line(self) -> None:
        """Select the first flagged line after the current row, wrapping around at the end."""
        current_row = self.table.currentIndex().row()
        flagged_rows = [row for row, line in enumerate(self.model.rows) if line.state in FLAGGED_STATUSES]
        if flagged_rows:
            next_row = next((row for row in flagged_rows if row > current_row), flagged_rows[0])
            self.table.select_single_row(next_row)

    def _prompt_for_new_line(self) -> None:
        if selected_lines := self.table.selected_rows:
            line_number = selected_lines[-1].number
            add_line = partial(self._edit_project, Project.add_line, line_number)
            dialogs.prompt_for_text(self, "Add a line", f"After line {line_number}:", "", add_line)

    def _confirm_line_removal(self) -> None:
        numbers = [line.number for line in self.table.selected_rows]
        if len(numbers) == len(self.model.rows):
            self._message_bar.show_message("A script needs at least one line.")
        elif numbers:
            question = f"Remove line {numbers[0]}?" if len(numbers) == 1 else f"Remove {len(numbers)} lines?"
            dialogs.prompt_for_confirmation(self, question, partial(self._edit_project, _remove_lines, numbers))

    def _populate_scripts_menu(self) -> None:
        menu = self.open_button.popup_menu

        def add_destructive_action(text: str, question: str, on_confirmed: Callable[[], None]) -> None:
            action = menu.addAction(text, partial(dialogs.prompt_for_confirmation, self, question, on_confirmed))
            action.setEnabled(not self.is_busy)

        menu.clear()
        menu.addAction("&Open a file…", partial(dialogs.choose_text_file, self, self.open_project))
        menu.addAction("From the &text on the Speak page", lambda: self.open_text(self._get_speech_text()))
        menu.addSeparator()
        for project in list_projects()[:MAX_RECENT_PROJECTS]:
            menu.addAction(escape_mnemonics(project.settings.title), partial(self.open_project, project.directory))
        if not self.project:
            return
        menu.addSeparator()
        add_destructive_action(
            "Delete &unused takes…",
            "Delete every take that no line is using?",
            partial(self._edit_project, Project.discard_unused_takes),
        )
        add_destructive_action(
            "&Delete this project…",
            "Delete this project and its takes? The script's own file stays.",
            self._delete_project,
        )
        size_action = menu.addAction(f"It holds {format_size(self.project.get_size_bytes())}")
        size_action.setEnabled(False)

    def _show_lines(self, settings: ProjectSettings | None, lines: list[ScriptLine], is_new_project: bool) -> None:
        """Show a snapshot of the project. The table is reset only if lines were added, removed or reordered."""
        old_lines = self.model.rows
        if is_new_project or [line.id for line in lines] != [line.id for line in old_lines]:
            selected_row = 0 if is_new_project else min(self.table.currentIndex().row(), len(lines) - 1)
            self.model.replace_rows(lines)
            self.table.select_single_row(selected_row)
        else:
            self.model.update_lines(line for line, old_line in zip(lines, old_lines, strict=True) if line != old_line)

        speakers = list(dict.fromkeys(line.speaker for line in lines))
        if is_new_project or speakers != self.model.speakers:
            self.model.speakers = speakers
            self.speaker_panel.show_settings(settings, speakers)
        self.title_label.setText(settings.title if settings else "")
        quality_index = self.quality_combo_box.findData(settings.quality if settings else None)
        self.quality_combo_box.setCurrentIndex(max(0, quality_index))
        self._update_summary()

    def _update_summary(self) -> None:
        """Update the summary label and every control that depends on the lines' statuses."""
        lines = self.model.rows
        takes = [line.take for line in lines if line.take]
        flagged_count = sum(line.state in FLAGGED_STATUSES for line in lines)
        duration_seconds = sum(line.take.duration_seconds + line.pause for line in lines if line.take)
        summary = f"{len(takes)} of {len(lines)} lines · {format_duration(duration_seconds)}"
        if flagged_count:
            summary += f" · {flagged_count} to check"
        self.summary_label.setText(summary if lines else "")
        self.editor_widget.setVisible(bool(lines))
        self.drop_hint.setVisible(not lines)

        has_pending_lines = len(takes) < len(lines)
        needs_verification = self.verify_switch.isChecked() and any(take.asr_transcript is None for take in takes)
        self.generate_button.setEnabled(not self._pending_lines_task and (has_pending_lines or needs_verification))
        self.export_button.setEnabled(bool(takes) and all(line.take or line.is_skipped for line in lines))
        self.next_flagged_button.setEnabled(flagged_count > 0)
        self._update_line_controls()
        self.changed.emit()

    def _update_line_controls(self) -> None:
        """Update the controls that act on the first selected line."""
        line = next(iter(self.table.selected_rows), None)
        takes = line.takes if line else ()
        current_take = line.take if line else None
        self.regenerate_button.setEnabled(line is not None)
        self.line_menu_button.setEnabled(line is not None)
        self.play_button.setEnabled(current_take is not None)
        self.line_status_label.setText(line.status_message if line else "")

        labels = _format_take_labels(line) if line else []
        if current_take is None:
            labels.append("No take yet")
        combo_box = self.take_combo_box
        if labels != [combo_box.itemText(index) for index in range(combo_box.count())]:
            combo_box.clear()
            combo_box.addItems(labels)
        combo_box.setCurrentIndex(takes.index(current_take) if current_take else len(takes))
        combo_box.setEnabled(bool(takes))


def _remove_lines(project: Project, numbers: Sequence[int]) -> None:
    for number in sorted(numbers, reverse=True):  # a removal renumbers the later lines
        project.remove_line(number)


def _format_take_labels(line: ScriptLine) -> list[str]:
    """Format a label for each take of `line`. A take whose inputs are out of date also shows its voice."""
    labels = []
    for take_number, take in enumerate(line.takes, start=1):
        label = f"Take {take_number} · {take.duration_seconds:.1f} s"
        if not take.input_digest.startswith(line.input_digest):
            label += f" · {take.voice}"
        labels.append(label)
    return labels
