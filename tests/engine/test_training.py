"""Dataset preprocessing and LoRA training with the starter model, on speech that it synthesized."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from timbrel import Engine, Refused
from timbrel.adapters.stack import AdapterStack
from timbrel.audio.reader import read_audio
from timbrel.audio.writer import write_audio
from timbrel.library.datasets import TrainingWorkspace, list_interrupted_runs
from timbrel.models.asr.verification import compute_text_similarity
from timbrel.models.inputs import TrainingExample
from timbrel.models.vevo2.losses import compute_ar_loss, compute_flow_loss
from timbrel.models.vevo2.objectives import LORA_CONFIGS
from timbrel.training.lora_trainer import AdapterTrainer, LoraComponentTrainer
from timbrel.training.news import Checked, Sampled
from timbrel.utils.progress import NULL_MONITOR

TEXT = "The ferry leaves at dawn."
SAMPLE_RATE = 24_000
MAX_CLIP_SECONDS = 30
MEL_BIN_COUNT = 80
MEL_FRAMES_PER_CODE = 4


def preprocess_recordings(engine, source):
    *_, dataset = engine.iter_preprocessing(source, NULL_MONITOR)
    return dataset


def create_random_examples(example_count=6):
    """Create examples with learnable structure: each code occurs twice, and determines its mel frames."""
    rng = np.random.default_rng(0)
    examples = []
    for index in range(example_count):
        codes = rng.integers(40, size=30 + index).repeat(2).tolist()
        frame_values = torch.tensor(codes).repeat_interleave(MEL_FRAMES_PER_CODE).sin()
        mel = frame_values[:, None].expand(-1, MEL_BIN_COUNT)
        examples.append(TrainingExample(TEXT, codes, [1, 2, 3], mel))
    return examples


def compute_loss_reduction(result, component):
    losses = [evaluation.held_out_loss for evaluation in result.checks if evaluation.part == component]
    return losses[0] - min(losses)


@pytest.mark.network
def test_training_workflow_from_interruption_to_inference(engine, recordings_directory, flow_adapter, tmp_path):
    """The steps share one test because each needs the training run of the previous one."""
    engine.set_adapters([(flow_adapter, 0.7)])
    expected_samples = engine.say(TEXT, seed=1).samples
    cancel_event = threading.Event()
    trained_components = set()
    concurrent_takes = []

    def on_event(event):
        if isinstance(event, Checked) and event.steps:
            trained_components.add(event.part)
        if isinstance(event, Sampled):
            concurrent_takes.append(engine.say(TEXT, seed=1))
        if concurrent_takes and trained_components == {"AR", "flow"}:
            cancel_event.set()

    # A cancelled run keeps its best adapter and is listed as interrupted.
    output_directory = tmp_path / "new" / "zoe"
    interrupted = engine.train(
        recordings_directory,
        output_directory,
        minutes=4,
        name="Zoë",
        have_right=True,
        on_news=on_event,
        stop=cancel_event,
    )
    assert not interrupted.finished
    assert interrupted.output == output_directory
    assert interrupted.started.clips == 10
    assert interrupted.started.held_out == 1
    assert compute_loss_reduction(interrupted, "AR") > 0.01
    assert compute_loss_reduction(interrupted, "flow") > 0.01
    assert [(run.name, run.minutes) for run in list_interrupted_runs()] == [("Zoë", 4)]

    # The first run has already used up this time budget, so the resumed run finishes at once.
    resumed = engine.train(recordings_directory, output_directory, minutes=0.1, name="Zoë")
    assert resumed.finished
    assert resumed.started.resumed
    assert resumed.checks[: len(interrupted.checks)] == interrupted.checks
    assert list_interrupted_runs() == []

    # Training affects neither concurrent nor later takes, and never overwrites a finished adapter.
    for take in (*concurrent_takes, engine.say(TEXT, seed=1)):
        assert np.array_equal(take.samples, expected_samples)
    with pytest.raises(Refused, match="already exists"):
        engine.train(recordings_directory, output_directory)

    # The adapter's own voice is the default, unless its strength is 0.
    engine.set_adapters([output_directory])
    adapter, _ = engine.stack.entries[0]
    assert adapter.name == "Zoë"
    assert adapter.summary.split(" · ")[0] == "AR and flow models"
    assert adapter.voice.transcript in (recordings_directory / "metadata.csv").read_text()
    assert not np.array_equal(engine.say(TEXT, seed=1).samples, engine.say(TEXT, "linda", seed=1).samples)
    engine.set_adapters([(output_directory, 0)])
    assert np.array_equal(engine.say(TEXT, seed=1).samples, engine.say(TEXT, "linda", seed=1).samples)


@pytest.mark.network
def test_preprocessing_excludes_each_invalid_clip_with_reason(engine, recordings_directory, tmp_path):
    directory = shutil.copytree(recordings_directory, tmp_path / "mixed")
    speech_samples = read_audio(directory / "00.wav", SAMPLE_RATE, MAX_CLIP_SECONDS)
    samples_by_file_name = {
        "quiet.wav": np.zeros(2 * SAMPLE_RATE),
        "short.wav": speech_samples[8000:12_000],
        "loud.wav": (speech_samples * 900).clip(-1, 1),
        "chinese.wav": speech_samples[::-1].copy(),
    }
    for file_name, samples in samples_by_file_name.items():
        write_audio(directory / file_name, [samples], SAMPLE_RATE)
    (directory / "chinese.txt").write_text("你好，世界。", encoding="utf-8")
    (directory / "broken.wav").write_text("not sound")
    (directory / "04.txt").write_text("Completely unrelated words of about such a length.")
    shutil.copy(directory / "01.flac", directory / "copy.flac")
    expected_reasons = {
        "quiet.wav": "silent",
        "short.wav": "too short",
        "loud.wav": "distorted",
        "chinese.wav": "cannot speak",
        "broken.wav": "not a sound",
        "04.flac": "does not match",
        "copy.flac": "01.flac",
    }

    dataset = preprocess_recordings(engine, directory)
    reasons = {clip.what: clip.reason for clip in dataset.excluded_clips}
    assert reasons.keys() == expected_reasons.keys()
    for file_name, expected_reason in expected_reasons.items():
        assert expected_reason in reasons[file_name]
    assert len(dataset.clips) == 9


@pytest.mark.network
@pytest.mark.parametrize("has_transcript", [True, False])
def test_long_file_is_split_into_clips_that_keep_corrections(engine, recordings_directory, tmp_path, has_transcript):
    metadata_rows = (recordings_directory / "metadata.csv").read_text().splitlines()
    sentences = [row.partition("|")[2] for row in metadata_rows]
    blocks = []
    for clip_path in sorted(recordings_directory.glob("0*")):
        samples = read_audio(clip_path, SAMPLE_RATE, MAX_CLIP_SECONDS)
        normalized_samples = samples * 0.05 / samples.std()
        blocks.append(np.pad(normalized_samples, (0, 9000)))
    source_path = tmp_path / "all.flac"
    write_audio(source_path, blocks, SAMPLE_RATE)
    if has_transcript:
        source_path.with_suffix(".txt").write_text("\n".join(sentences))

    dataset = preprocess_recordings(engine, source_path)
    transcript = " ".join(clip.text for clip in dataset.clips)
    expected_transcript = " ".join(sentences)
    assert dataset.excluded_clips == ()
    assert 4 <= len(dataset.clips) <= 10
    assert {clip.is_auto_transcribed for clip in dataset.clips} == {not has_transcript}
    assert compute_text_similarity(transcript, expected_transcript) > 0.85
    if has_transcript:
        assert transcript == expected_transcript
        assert all(clip.text.endswith((".", "?", "!", ",")) for clip in dataset.clips)

    corrected_clips = (
        replace(dataset.clips[1], text="My own words.", is_auto_transcribed=False),
        replace(dataset.clips[2], is_included=False),
    )
    for clip in corrected_clips:
        TrainingWorkspace(source_path).save_correction(clip)
    assert preprocess_recordings(engine, source_path).clips[1:3] == corrected_clips


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"have_right": False}, "right to use"),
        ({"have_right": True, "minutes": 0}, "minutes"),
        ({"have_right": True, "minutes": float("nan")}, "minutes"),
    ],
)
def test_invalid_options_are_rejected_before_preprocessing(engine, tmp_path, options, message):
    with pytest.raises(Refused, match=message):
        engine.train(tmp_path, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "float32"),
        pytest.param("cuda", "bfloat16", marks=pytest.mark.cuda),
        pytest.param("cuda", "float16", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("component", LORA_CONFIGS)
def test_merged_adapter_reproduces_validation_loss(component, device, dtype):
    engine = Engine("starter", device, dtype)
    examples = create_random_examples()
    config = replace(LORA_CONFIGS[component], validation_batch_count=1)
    trainer = LoraComponentTrainer(engine.model, component, config, examples, examples)
    initial_loss = trainer.run_validation()
    assert trainer.get_best_deltas() == {}
    for _ in range(6):
        trainer.step(0)
    final_loss = trainer.run_validation()
    assert final_loss < 0.98 * initial_loss

    sampler = engine.model.create_training_objective(component).create_sampler(examples)
    batch = [None if tensor is None else tensor.to(device) for tensor in sampler.sample_batch(np.random.default_rng(0))]
    with engine.locked() as context:
        adapter = context.targets.create_adapter("", trainer.get_best_deltas())
        context.override_adapters(AdapterStack(((adapter, 1),)))
        if component == "AR":
            merged_loss, _ = compute_ar_loss(engine.model.ar, *batch)
        else:
            merged_loss, _ = compute_flow_loss(engine.model.flow, *batch)
    assert float(merged_loss) == pytest.approx(final_loss, rel=1e-4 if dtype == "float32" else 0.01)


def create_flow_trainer(engine):
    return AdapterTrainer(engine.model, create_random_examples(), 10**6, {"flow": LORA_CONFIGS["flow"]})


def test_resumed_training_matches_uninterrupted_training(engine, tmp_path):
    checkpoint_path = tmp_path / "checkpoint"
    uninterrupted_trainer = create_flow_trainer(engine)
    for _ in range(3):
        uninterrupted_trainer.step(elapsed_seconds=0, progress=0)
    uninterrupted_trainer.save_checkpoint(checkpoint_path, "dataset", elapsed_seconds=12.5)
    resumed_trainer = create_flow_trainer(engine)
    assert resumed_trainer.load_checkpoint(checkpoint_path, "dataset") == 12.5

    for trainer in (uninterrupted_trainer, resumed_trainer):
        trainer.step(elapsed_seconds=0, progress=0)
        trainer.run_final_validation(elapsed_seconds=0)
    expected_deltas = uninterrupted_trainer.get_best_deltas()
    deltas = resumed_trainer.get_best_deltas()
    assert expected_deltas
    assert deltas.keys() == expected_deltas.keys()
    for module_path, expected_delta in expected_deltas.items():
        assert torch.equal(deltas[module_path].lora_b, expected_delta.lora_b)


def test_checkpoint_of_other_dataset_is_ignored(engine, tmp_path):
    checkpoint_path = tmp_path / "checkpoint"
    create_flow_trainer(engine).save_checkpoint(checkpoint_path, "dataset", elapsed_seconds=12.5)
    assert create_flow_trainer(engine).load_checkpoint(checkpoint_path, "other dataset") == 0
