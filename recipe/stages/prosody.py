"""A duration and pitch predictor, trained on the teachers, that turns any amount of text into AR training data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.codes import (
    NUM_PHONE_IDS,
    PHONE_ID_COLUMN,
    PUNCTUATION_MARKS,
    STRESS_MARKS,
    FloatArray,
    IntArray,
    ProsodySequence,
    round_durations,
)
from recipe.data.corpus import Utterance
from recipe.data.teachers import TEACHERS
from recipe.stages.base import Stage
from recipe.weight_init import init_weights
from timbrel.layers.basic import Embedding, Linear
from timbrel.layers.convnext import KERNEL_SIZE, ConvNextBackbone
from timbrel.loader.device import to_device

COMPONENT_NAME = "delivery"  # the prefix of this stage's tensors in existing checkpoints
LEARNING_RATE = 3e-3
TIME_FRACTION = 0.06
BATCH_SIZE = 8
MAX_EPOCHS = 12

HIDDEN_SIZE = 96
LAYER_COUNT = 5
# The number of values of each phone feature column, and of the teacher index.
FEATURE_CARDINALITIES = (NUM_PHONE_IDS, len(STRESS_MARKS) + 1, len(PUNCTUATION_MARKS) + 1, 2, len(TEACHERS))
POSITION_FEATURE_COUNT = 3
BOUNDARY_DECAY_PHONES = 8
PITCH_POINT_FRACTIONS = np.array([0.25, 0.75])  # where in a phone the pitch is predicted
TARGET_SCALES = np.array([1 / 3, 3, 3])  # make the errors of the log duration and the two pitches comparable
MIN_DURATION_CODES = 0.3
MAX_LOG_DURATION = 4
MAX_PITCH_DEVIATION_SEMITONES = 9

DURATION_JITTER_STD = 0.07
PITCH_DRIFT_STD_SEMITONES = 0.25
PITCH_DRIFT_INTERVAL_CODES = 10

type ProsodyInput = tuple[IntArray, int]  # a sentence's phone features, and a teacher index


class ProsodyPredictor(nn.Module):
    """A ConvNeXt that predicts each phone's log duration and its pitch at `PITCH_POINT_FRACTIONS`.

    Checkpoints store parameters by index, so the order in which the submodules are created must not change.
    """

    def __init__(self) -> None:
        super().__init__()
        embedding_dim = HIDDEN_SIZE // 2
        self.embedding = Embedding(sum(FEATURE_CARDINALITIES), embedding_dim)
        self.backbone = ConvNextBackbone(
            embedding_dim + POSITION_FEATURE_COUNT, HIDDEN_SIZE, 2 * HIDDEN_SIZE, LAYER_COUNT, uses_model_dtype=False
        )
        self.head = Linear(HIDDEN_SIZE, len(TARGET_SCALES))

    def forward(self, sentences: Sequence[ProsodyInput]) -> Tensor:
        """Return [total phones, 3] in units of `TARGET_SCALES`.

        The sentences are packed into one sequence, with zero padding that stops convolutions from crossing them.
        """
        device = self.embedding.weight.device
        phone_counts = np.array([len(phone_features) for phone_features, _ in sentences])
        teacher_indices = np.repeat([teacher_index for _, teacher_index in sentences], phone_counts)
        all_phone_features = np.concatenate([phone_features for phone_features, _ in sentences])
        feature_offsets = np.cumsum([0, *FEATURE_CARDINALITIES[:-1]])
        feature_ids = np.column_stack([all_phone_features, teacher_indices]) + feature_offsets
        embeddings = self.embedding(to_device(feature_ids, device)).sum(1)
        inputs = torch.cat([embeddings, to_device(_compute_position_features(phone_counts), device)], dim=1)

        run_lengths = np.column_stack([phone_counts, np.full(len(sentences), KERNEL_SIZE // 2)]).ravel()
        is_padding = np.tile([False, True], len(sentences)).repeat(run_lengths)
        phone_indices = to_device(np.flatnonzero(~is_padding), device)
        padding_indices = to_device(np.flatnonzero(is_padding), device)
        packed_inputs = inputs.new_zeros(len(is_padding), inputs.shape[1]).index_copy(0, phone_indices, inputs)
        outputs: Tensor = self.head(self.backbone(packed_inputs[None], padding_indices))[0]
        return outputs.index_select(0, phone_indices)

    @torch.no_grad()
    def predict_prosody(self, sentences: Sequence[ProsodyInput]) -> list[FloatArray]:
        """Return [phones, 3] for each sentence: the duration in codes, and two pitches in semitones from the median."""
        predictions = self(sentences).cpu().numpy() * TARGET_SCALES
        predictions[:, 0] = np.exp(predictions[:, 0].clip(max=MAX_LOG_DURATION))
        sentence_starts = np.cumsum([len(phone_features) for phone_features, _ in sentences[:-1]])
        return np.split(predictions, sentence_starts)


@dataclass(frozen=True)
class ProsodyStyle:
    """A simulated speaker's speaking rate and pitch range."""

    duration_scale: float
    pitch_scale: float
    median_semitones: float

    def sample_sequence(
        self, phone_features: IntArray, prediction: FloatArray, rng: np.random.Generator
    ) -> ProsodySequence:
        """Expand a `predict_prosody` result to one value per code, with random duration jitter and pitch drift."""
        jitter = rng.lognormal(0, DURATION_JITTER_STD, len(phone_features))
        code_counts = round_durations(prediction[:, 0] * jitter * self.duration_scale)
        code_indices = np.arange(code_counts.sum())
        drift_knots = code_indices[::PITCH_DRIFT_INTERVAL_CODES]
        drift = np.interp(code_indices, drift_knots, rng.normal(0, PITCH_DRIFT_STD_SEMITONES, len(drift_knots)))
        contour = np.interp(code_indices, _compute_pitch_points(code_counts).ravel(), prediction[:, 1:].ravel())
        phone_ids = phone_features[:, PHONE_ID_COLUMN].repeat(code_counts)
        return phone_ids, self.median_semitones + self.pitch_scale * contour + drift


class ProsodyDataset:
    """The teachers' sentences, each with its regression targets [phones, 3]."""

    def __init__(self) -> None:
        self.examples: list[tuple[ProsodyInput, FloatArray]] = []

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        for utterance in utterances:
            contour = utterance.semitones - np.median(utterance.semitones)
            pitch_points = _compute_pitch_points(round_durations(utterance.durations))
            pitches = np.interp(pitch_points, np.arange(len(contour)), contour)
            pitches = pitches.clip(-MAX_PITCH_DEVIATION_SEMITONES, MAX_PITCH_DEVIATION_SEMITONES)
            log_durations = np.log(utterance.durations.clip(min=MIN_DURATION_CODES))
            targets = np.column_stack([log_durations, pitches]) / TARGET_SCALES
            teacher_index = list(TEACHERS).index(utterance.speaker)
            self.examples.append(((utterance.phone_features, teacher_index), targets))


class ProsodyStage(Stage[ProsodyDataset]):
    """Trains a `ProsodyPredictor` alongside the AR stage. The predictor is not exported."""

    def __init__(self, device: torch.device) -> None:
        self.predictor = init_weights(ProsodyPredictor(), device)
        super().__init__(
            COMPONENT_NAME, self.predictor, LEARNING_RATE, ProsodyDataset(), ProsodyDataset(), TIME_FRACTION
        )

    @property
    def should_stop(self) -> bool:
        """Pause after `MAX_EPOCHS` until more data arrives. An overfitted predictor gives new texts random timing."""
        return self.steps * self.batch_multiplier * BATCH_SIZE > MAX_EPOCHS * len(self._train_dataset.examples)

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        super().add_utterances([utterance for utterance in utterances if utterance.speaker in TEACHERS])

    def compute_batch_losses(self, dataset: ProsodyDataset, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        indices = rng.integers(len(dataset.examples), size=self.batch_multiplier * BATCH_SIZE)
        batch = [dataset.examples[index] for index in indices]
        batch_targets = to_device(np.concatenate([targets for _, targets in batch]), self.device)
        predictions = self.predictor([sentence for sentence, _ in batch])
        loss = F.smooth_l1_loss(predictions, batch_targets, beta=0.5)
        return loss, loss


def _compute_position_features(phone_counts: IntArray) -> FloatArray:
    """Return [total phones, 3]: the relative position in the sentence, and the proximity to its start and its end."""
    sentence_starts = (phone_counts.cumsum() - phone_counts).repeat(phone_counts)
    sentence_lengths = phone_counts.repeat(phone_counts)
    positions = np.arange(len(sentence_starts)) - sentence_starts
    start_proximity = np.exp(-positions / BOUNDARY_DECAY_PHONES)
    end_proximity = np.exp((positions - sentence_lengths) / BOUNDARY_DECAY_PHONES)
    return np.column_stack([positions / sentence_lengths, start_proximity, end_proximity])


def _compute_pitch_points(code_counts: IntArray) -> FloatArray:
    """Return [phones, 2]: the fractional code indices at `PITCH_POINT_FRACTIONS` of each phone."""
    phone_starts = code_counts.cumsum() - code_counts
    pitch_points: FloatArray = phone_starts[:, None] + code_counts[:, None] * PITCH_POINT_FRACTIONS - 0.5
    return pitch_points
