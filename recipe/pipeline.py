"""Orchestrates a resumable training run: one process per stage, while the remaining cores generate data."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import torch

from recipe.data.corpus import UtteranceStore
from recipe.data.forced_alignment import find_transcribed_clips
from recipe.data.generation import MAX_TEACHER_UTTERANCES, add_recorded_utterances, add_teacher_utterances
from recipe.data.teachers import TEACHERS, TeacherClient
from recipe.data.texts import load_training_texts, read_phoneme_cache, update_phoneme_cache
from recipe.export import export_model, save_component_weights
from recipe.processes import JobsByName, run_in_processes
from recipe.stages.ar import ArStage
from recipe.stages.base import Stage
from recipe.stages.flow import FlowStage
from recipe.stages.prosody import ProsodyStage
from recipe.stages.tokenizers import TokenizerStage
from recipe.stages.vocoder import VocoderStage
from recipe.weight_init import init_model_weights
from timbrel.errors import Refused
from timbrel.library.catalog import vevo2
from timbrel.loader.device import DeviceConfig, resolve_device_config
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.training.discovery import list_files
from timbrel.training.news import Checked
from timbrel.training.trainer import Trainer
from timbrel.utils.files import read_json, write_json

# The model components, by directory, that each stage trains.
STAGE_COMPONENTS = {
    "tokenizers": (vevo2.CONTENT_TOKENIZER_DIRECTORY, vevo2.PROSODY_TOKENIZER_DIRECTORY),
    "AR": (vevo2.AR_DIRECTORY,),
    "flow": (vevo2.FLOW_DIRECTORY,),
    "vocoder": (vevo2.VOCODER_DIRECTORY,),
}
AR_CONTEXT_TOKENS = 1024  # enough for 200 characters after a reference of 8 s
SHARED_CORE_TEACHER_FRACTION = 0.35  # how much of the run the teachers synthesize for, if they have no free core
MIN_STEPS = 3
CHECKPOINT_INTERVAL_SECONDS = 60
DATA_POLL_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class TrainingPipeline:
    """The settings of a run. It is pickled to the worker processes, which share state only in `work_directory`."""

    text_directory: Path
    speech_directory: Path | None
    work_directory: Path
    base_model_path: Path
    from_scratch: bool  # use only the base model's architecture and codebooks
    duration_seconds: float  # including earlier runs
    stage_names: Sequence[str]

    def run(self, output_directory: Path) -> None:
        """Prepare the data, train the stages concurrently, and export the model to `output_directory`."""
        self._check_work_directory()
        model = self._load_model(torch.device("cpu"))
        with TeacherClient() as client:
            if not self._text_cache_path.exists():
                texts = load_training_texts(self.text_directory, model.character_filter)
                update_phoneme_cache(texts, client, self._text_cache_path)
            transcripts = [transcript for _, transcript in self._find_clips()]
            update_phoneme_cache(transcripts, client, self._transcript_cache_path)
            phonemized_texts = list(read_phoneme_cache(self._text_cache_path).items())[:MAX_TEACHER_UTTERANCES]
            # Every stage needs some speech for its first step.
            initial_indices = range(min(len(phonemized_texts), len(TEACHERS)))
            add_teacher_utterances(self._open_store(), client, phonemized_texts, initial_indices)

            self._run_workers(phonemized_texts)
            components = [component for name in self.stage_names for component in STAGE_COMPONENTS[name]]
            export_model(model, self._weights_directory, components, client, output_directory)

    def synthesize_shard(
        self, phonemized_texts: list[tuple[str, str]], worker_index: int, worker_count: int, time_limit_seconds: float
    ) -> None:
        """Have the teachers synthesize every `worker_count`-th text, until `time_limit_seconds` have passed."""
        deadline = time.monotonic() + time_limit_seconds
        shard_indices = range(worker_index, len(phonemized_texts), worker_count)
        indices = takewhile(lambda _: time.monotonic() < deadline, shard_indices)
        with TeacherClient() as client:
            add_teacher_utterances(self._open_store(), client, phonemized_texts, indices)

    def align_recordings(self) -> None:
        """Align the clips in `speech_directory` with the base model, and add them to the corpus."""
        phonemes_by_text = read_phoneme_cache(self._transcript_cache_path)
        add_recorded_utterances(self._open_store(), self._load_model(), self._find_clips(), phonemes_by_text)

    def train_stage(self, stage_name: str) -> None:
        """Train one stage, resuming from its checkpoint if there is one, and save its weights."""
        model = self._load_model()
        if self.from_scratch:
            init_model_weights(model)
        stages = self._create_stages(stage_name, model)
        self._run_training_loop(stage_name, stages)
        stages[-1].remove_parametrizations()
        save_component_weights(model, STAGE_COMPONENTS[stage_name], self._weights_directory)

    @property
    def _text_cache_path(self) -> Path:
        return self.work_directory / "texts.json"

    @property
    def _transcript_cache_path(self) -> Path:
        return self.work_directory / "transcripts.json"

    @property
    def _weights_directory(self) -> Path:
        return self.work_directory / "trained"

    def _open_store(self) -> UtteranceStore:
        return UtteranceStore(self.work_directory / "speech")

    def _find_clips(self) -> list[tuple[Path, str]]:
        return find_transcribed_clips(self.speech_directory) if self.speech_directory else []

    def _check_work_directory(self) -> None:
        """Record the run's inputs, or raise `Refused` if `work_directory` was prepared from different ones.

        Otherwise its cached texts and checkpoints would silently override the requested inputs.
        """
        inputs = {
            "--model": _hash_directory(self.base_model_path),
            "--text": _hash_directory(self.text_directory),
            "--fresh": self.from_scratch,
        }
        record_path = self.work_directory / "course.json"
        if not (self._text_cache_path.exists() and record_path.exists()):
            write_json(record_path, inputs)
            return
        if changed_flags := [flag for flag, value in read_json(record_path).items() if inputs[flag] != value]:
            raise Refused(
                f"{self.work_directory} contains a run with a different {' and '.join(changed_flags)}. "
                "Choose a new --work directory."
            )

    def _load_model(self, device: torch.device | None = None) -> Vevo2Model:
        """Load the base model in float32 on `device`, which defaults to the best available one."""
        torch.set_float32_matmul_precision("high")  # allows TF32 on CUDA
        device = device or resolve_device_config("auto", "auto").device
        model = Vevo2Model(Vevo2Manifest(self.base_model_path), DeviceConfig(device, torch.float32))
        ar_config = replace(model.config.ar, max_position_embeddings=AR_CONTEXT_TOKENS)
        model.config = replace(model.config, ar=ar_config)
        return model

    def _run_workers(self, phonemized_texts: list[tuple[str, str]]) -> None:
        free_core_count = (psutil.cpu_count() or 1) - len(self.stage_names)
        teacher_count = max(1, free_core_count)
        teacher_seconds = self.duration_seconds
        if free_core_count <= 0:
            teacher_seconds *= SHARED_CORE_TEACHER_FRACTION
        data_jobs: JobsByName = {}
        for index in range(teacher_count):
            job = partial(self.synthesize_shard, phonemized_texts, index, teacher_count, teacher_seconds)
            data_jobs[f"teacher {index + 1}"] = job
        if self.speech_directory:
            data_jobs["aligner"] = self.align_recordings
        training_jobs: JobsByName = {name: partial(self.train_stage, name) for name in self.stage_names}
        run_in_processes(training_jobs, data_jobs)

    def _create_stages(self, stage_name: str, model: Vevo2Model) -> list[Stage[Any]]:
        """Return the trainers that share the process for `stage_name`. The last one's network is exported."""
        if stage_name == "AR":
            prosody_stage = ProsodyStage(model.device)
            return [prosody_stage, ArStage(model, read_phoneme_cache(self._text_cache_path), prosody_stage.predictor)]
        stage_classes: dict[str, Callable[[Vevo2Model], Stage[Any]]] = {
            "tokenizers": TokenizerStage,
            "flow": FlowStage,
            "vocoder": VocoderStage,
        }
        return [stage_classes[stage_name](model)]

    def _run_training_loop(self, stage_name: str, stages: list[Stage[Any]]) -> None:
        store = self._open_store()
        checkpoint_path = self.work_directory / f"{stage_name}.safetensors"
        trainer = Trainer(stages, self.duration_seconds)
        elapsed_seconds = trainer.load_checkpoint(checkpoint_path, stage_name)
        start_time = time.monotonic() - elapsed_seconds
        last_checkpoint_seconds = elapsed_seconds
        last_poll_seconds: float | None = None
        logged_count = len(trainer.evaluations)
        try:
            while elapsed_seconds < self.duration_seconds or stages[-1].steps < MIN_STEPS:
                if last_poll_seconds is None or elapsed_seconds > last_poll_seconds + DATA_POLL_INTERVAL_SECONDS:
                    last_poll_seconds = elapsed_seconds
                    utterances = list(store.load_new_utterances())
                    for stage in stages:
                        stage.add_utterances(utterances)
                trainer.step(elapsed_seconds, min(1, elapsed_seconds / self.duration_seconds))
                elapsed_seconds = time.monotonic() - start_time
                if elapsed_seconds > last_checkpoint_seconds + CHECKPOINT_INTERVAL_SECONDS:
                    last_checkpoint_seconds = elapsed_seconds
                    trainer.save_checkpoint(checkpoint_path, stage_name, elapsed_seconds)
                _log_evaluations(trainer.evaluations[logged_count:])
                logged_count = len(trainer.evaluations)
            if last_poll_seconds is not None:  # a stage that had already finished has loaded no data
                trainer.run_final_validation(elapsed_seconds)
                _log_evaluations(trainer.evaluations[logged_count:])
        finally:
            trainer.save_checkpoint(checkpoint_path, stage_name, elapsed_seconds)


def _hash_directory(directory: Path) -> str:
    file_digests = [hashlib.sha256(path.read_bytes()).digest() for path in list_files(directory)]
    return hashlib.sha256(b"".join(file_digests)).hexdigest()


def _log_evaluations(evaluations: Sequence[Checked]) -> None:
    for evaluation in evaluations:
        progress = f"{evaluation.seconds:6.0f} s  {evaluation.part:10} step {evaluation.steps:6}"
        losses = f"train {evaluation.training_loss or math.nan:.4f}  validation {evaluation.held_out_loss:.4f}"
        print(f"{progress}  {losses}", flush=True)
