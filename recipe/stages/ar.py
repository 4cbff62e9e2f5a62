"""Trains the AR model on codes from the prosody predictor, usually after a prefix that simulates a voice reference."""

from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipe.codes import (
    NUM_PHONE_IDS,
    NUM_PITCH_CLASSES,
    PHONE_ID_COLUMN,
    SEMITONES_PER_OCTAVE,
    SILENCE_ID,
    FloatArray,
    IntArray,
    ProsodySequence,
    align_phones_to_text,
    compute_content_codes,
    compute_melody_codes,
    corrupt_codes,
)
from recipe.data.teachers import TEACHERS
from recipe.data.text_dataset import TextDataset, TextExample
from recipe.stages.base import Stage, is_validation_text
from recipe.stages.factorized_embedding import factorize_embedding
from recipe.stages.guided_attention import NO_POSITION, GuidedAttentionLoss
from recipe.stages.prosody import ProsodyInput, ProsodyPredictor, ProsodyStyle
from timbrel.loader.device import to_device
from timbrel.models.vevo2.losses import IGNORE_INDEX, compute_ar_loss
from timbrel.models.vevo2.model import Vevo2Model

LEARNING_RATE = 2.5e-3
TOKENS_PER_BATCH = 2048
TOKENS_PER_CHAR = 2.75
TEMPLATE_TOKEN_COUNT = 40
# The probability of each sequence length, given as a fraction of the context length.
LENGTH_PROBABILITIES = {0.25: 0.12, 0.375: 0.18, 0.5: 0.17, 0.75: 0.23, 1.0: 0.3}
MELODY_PROBABILITY = 0.12
MELODY_TEXT_FRACTION = 0.85  # of the character budget; the melody codes take the rest
CODE_ERROR_RATE = 0.008
NOISY_REFERENCE_PROBABILITY = 0.45
PITCH_LOSS_WEIGHT = 0.35  # most of the pitch is unpredictable, and the words matter more
GUIDED_ATTENTION_WEIGHT = 0.5
ALIGNED_CHARACTERS = " ,abcdefghijklmnopqrstuvwxyz"


class ArStage(Stage[TextDataset]):
    """Trains next-token prediction with a guided attention loss."""

    def __init__(self, model: Vevo2Model, phonemes_by_text: dict[str, str], predictor: ProsodyPredictor) -> None:
        self._model = model
        self._predictor = predictor
        self._first_code_id = model.vocabulary.content_token_ids[0]
        self._chars_by_token_id = {model.vocabulary.encode(char)[0]: char for char in ALIGNED_CHARACTERS}
        factorize_embedding(model.ar.embed_tokens, self._first_code_id)
        self._guided_attention = GuidedAttentionLoss(model.ar)

        all_pairs = list(phonemes_by_text.items())
        train_pairs = [(text, phonemes) for text, phonemes in all_pairs if not is_validation_text(text)]
        validation_pairs = [(text, phonemes) for text, phonemes in all_pairs if is_validation_text(text)]
        train_dataset = TextDataset(train_pairs or all_pairs)
        validation_dataset = TextDataset(validation_pairs or all_pairs)
        super().__init__("AR", model.ar, LEARNING_RATE, train_dataset, validation_dataset)

    def compute_batch_losses(self, dataset: TextDataset, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the loss without its pitch term, and the loss with that term weighted by `PITCH_LOSS_WEIGHT`."""
        batch = self._sample_batch(dataset, rng)
        prefix_length = int(batch[2].max()) + 1  # read from the host copy, which avoids a device synchronization
        input_ids, labels, char_positions = to_device(batch, self.device)
        text_mask = torch.arange(prefix_length, device=self.device) <= char_positions.amax(1, keepdim=True)
        with self.create_autocast_context():
            loss, logits = compute_ar_loss(self._model.ar, input_ids, labels)
            attention_loss = self._guided_attention.compute_loss(char_positions[:, 1:], text_mask)
            loss = loss + GUIDED_ATTENTION_WEIGHT * attention_loss
        pitch_loss = self._compute_pitch_loss(logits, labels)
        return loss - pitch_loss, loss - (1 - PITCH_LOSS_WEIGHT) * pitch_loss

    def _compute_pitch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross entropy of the pitch class given the true phone ID. `logits` has one row per label."""
        codes = labels[labels != IGNORE_INDEX] - self._first_code_id  # negative for the stop tokens
        phone_ids = codes.clamp(min=0) // NUM_PITCH_CLASSES
        code_logits = logits[:, self._first_code_id :].view(-1, NUM_PHONE_IDS, NUM_PITCH_CLASSES)
        pitch_logits = code_logits.take_along_dim(phone_ids[:, None, None], 1)[:, 0]
        token_losses = F.cross_entropy(pitch_logits, codes % NUM_PITCH_CLASSES, reduction="none")
        pitch_loss: Tensor = (token_losses * (codes >= 0)).mean()
        return pitch_loss

    def _sample_batch(self, dataset: TextDataset, rng: np.random.Generator) -> IntArray:
        """Return [3, batch, tokens]: the input IDs, the labels, and the position of each code's character."""
        length_fraction = rng.choice(list(LENGTH_PROBABILITIES), p=list(LENGTH_PROBABILITIES.values()))
        sequence_length = int(length_fraction * self._model.config.ar.max_position_embeddings)
        max_chars = (sequence_length - TEMPLATE_TOKEN_COUNT) / TOKENS_PER_CHAR
        batch_size = self.batch_multiplier * TOKENS_PER_BATCH // sequence_length
        melody_flags = (rng.random(batch_size) < MELODY_PROBABILITY).tolist()
        batch_examples = [
            dataset.sample_examples(max_chars * MELODY_TEXT_FRACTION if has_melody else max_chars, rng)
            for has_melody in melody_flags
        ]

        prosody_inputs: list[ProsodyInput] = []
        for examples in batch_examples:
            teacher_index = _select_teacher_index(examples[0], rng)
            prosody_inputs += [(example.phone_features, teacher_index) for example in examples]
        predictions = iter(self._predictor.predict_prosody(prosody_inputs))

        padding_values = np.array([0, IGNORE_INDEX, NO_POSITION])
        batch = np.full((3, batch_size, sequence_length), padding_values[:, None, None])
        for row, (examples, has_melody) in enumerate(zip(batch_examples, melody_flags, strict=True)):
            prosodies = _sample_prosodies(examples, list(islice(predictions, len(examples))), rng)
            sequence = self._build_sequence(examples, prosodies, has_melody, rng)[:, :sequence_length]
            batch[:, row, : sequence.shape[1]] = sequence
        return batch

    def _build_sequence(
        self, examples: list[TextExample], prosodies: list[ProsodySequence], has_melody: bool, rng: np.random.Generator
    ) -> IntArray:
        """Return [3, tokens], in the layout of `_sample_batch`."""
        tokenizer = self._model.vocabulary
        has_reference = len(examples) > 1
        text = " ".join(example.text for example in examples)
        if not has_reference:
            text = f" {text}"  # as at inference, where a space follows the empty reference transcript
        melody_codes = None
        if has_melody:
            melody_blocks = [compute_melody_codes(phone_ids, semitones) for phone_ids, semitones in prosodies]
            melody_codes = np.concatenate(melody_blocks).tolist()
        prompt_ids = tokenizer.prompt(text, (), melody_codes)

        code_blocks = [compute_content_codes(phone_ids, semitones) for phone_ids, semitones in prosodies]
        codes = np.concatenate(code_blocks)
        first_block = slice(len(code_blocks[0]))
        error_rates = np.full(len(codes), CODE_ERROR_RATE)
        if has_reference and rng.random() < NOISY_REFERENCE_PROBABILITY:
            error_rates[first_block] = rng.uniform(0.03, 0.3)
        code_input_ids = self._first_code_id + corrupt_codes(codes, error_rates, rng)
        code_labels = self._first_code_id + codes
        if not examples[0].is_supervised:
            code_labels[first_block] = IGNORE_INDEX

        stop_token_ids = tokenizer.stop_token_ids
        input_ids = np.concatenate([prompt_ids, code_input_ids, stop_token_ids])
        labels = np.concatenate([np.full(len(prompt_ids), IGNORE_INDEX), code_labels, stop_token_ids])
        code_positions = self._align_codes_to_prompt(prompt_ids, codes // NUM_PITCH_CLASSES)
        char_positions = np.pad(code_positions, (len(prompt_ids), len(stop_token_ids)), constant_values=NO_POSITION)
        return np.stack([input_ids, labels, char_positions])

    def _align_codes_to_prompt(self, prompt_ids: list[int], phone_ids: IntArray) -> IntArray:
        """Return the position in `prompt_ids` of each phone's character. The final pause maps to just past the text."""
        positions = [position for position, token_id in enumerate(prompt_ids) if token_id in self._chars_by_token_id]
        text = "".join(self._chars_by_token_id[prompt_ids[position]] for position in positions)
        char_indices = align_phones_to_text(f"{text},", phone_ids)
        return np.take([*positions, positions[-1] + 1], char_indices)


def _select_teacher_index(example: TextExample, rng: np.random.Generator) -> int:
    """Return the index of the teacher that synthesized `example`, or a random index if none did."""
    teacher_names = list(TEACHERS)
    name = example.speaker.partition(" ")[0]
    return teacher_names.index(name) if name in teacher_names else int(rng.integers(len(teacher_names)))


def _sample_prosodies(
    examples: list[TextExample], predictions: list[FloatArray], rng: np.random.Generator
) -> list[ProsodySequence]:
    """Realize all `examples` in one random style. A recorded reference keeps its timing and sets the speaking rate."""
    pitch_scale = rng.uniform(1, 1.4)
    median_semitones = rng.uniform(0, SEMITONES_PER_OCTAVE)
    reference = examples[0]
    if reference.recorded_prosody is None:
        style = ProsodyStyle(rng.lognormal(0, 0.1), pitch_scale, median_semitones)
        return [
            style.sample_sequence(example.phone_features, prediction, rng)
            for example, prediction in zip(examples, predictions, strict=True)
        ]
    phone_ids, semitones = reference.recorded_prosody
    is_speech = reference.phone_features[:, PHONE_ID_COLUMN] != SILENCE_ID
    predicted_code_count = predictions[0][is_speech, 0].sum(initial=1e-3)
    duration_scale = np.clip(np.count_nonzero(phone_ids) / predicted_code_count, 0.75, 1.35)
    style = ProsodyStyle(duration_scale, pitch_scale, median_semitones)
    reference_prosody = (phone_ids, semitones - np.median(semitones) + median_semitones)
    return [reference_prosody, style.sample_sequence(examples[1].phone_features, predictions[1], rng)]
