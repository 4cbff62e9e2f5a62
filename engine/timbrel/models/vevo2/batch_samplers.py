"""Samples and collates training batches for the AR model and the flow model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from timbrel.models.inputs import EncodedReference, TrainingBatch, TrainingExample
from timbrel.models.vevo2.config import Vevo2Config
from timbrel.models.vevo2.losses import IGNORE_INDEX, sample_timesteps
from timbrel.models.vevo2.tokenizer import Vevo2Tokenizer

MAX_AR_BATCH_TOKENS = 1200
PROSODY_PROBABILITY = 0.5
LENGTH_RANK_JITTER = 8
PAIRS_PER_EXAMPLE = 3
MAX_PAIR_CANDIDATES = 50
MAX_PAIR_TO_REFERENCE_RATIO = 2.25
MAX_PAIR_SECONDS = 25

FLOW_BATCH_FRAMES = 1600
CROP_SECONDS = 4
MIN_PROMPT_FRAMES = 5
MAX_PROMPT_FRACTION = 0.4


class _TokenSequence(NamedTuple):
    token_ids: list[int]
    prompt_length: int


class _ConcatenatedClips(NamedTuple):
    reference: EncodedReference | None
    codes: Tensor
    mel: Tensor


class ArBatchSampler:
    """Samples sequences of similar length and in one prompt mode, which minimizes padding."""

    def __init__(self, config: Vevo2Config, tokenizer: Vevo2Tokenizer, examples: Sequence[TrainingExample]) -> None:
        self._config = config
        self._tokenizer = tokenizer
        pairs = self._concatenate_pairs([example for example in examples if example.reference is None])
        self._examples = sorted([*examples, *pairs], key=lambda example: len(self._tokenize_example(example).token_ids))

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        """Return the `input_ids` and `labels` of `compute_ar_loss`."""
        example_count = len(self._examples)
        with_prosody = rng.random() < PROSODY_PROBABILITY
        center_index = rng.integers(example_count)
        distances = np.abs(np.arange(example_count) - center_index) + LENGTH_RANK_JITTER * rng.random(example_count)

        input_ids: list[Tensor] = []
        labels: list[Tensor] = []
        max_length = 0
        for index in distances.argsort():
            token_ids, prompt_length = self._tokenize_example(self._examples[index], with_prosody)
            max_length = max(max_length, len(token_ids))
            if input_ids and (len(input_ids) + 1) * max_length > MAX_AR_BATCH_TOKENS:
                break
            row = torch.tensor(token_ids)
            input_ids.append(row)
            labels.append(row.masked_fill(torch.arange(len(row)) < prompt_length, IGNORE_INDEX))
        padded_labels = pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)
        return pad_sequence(input_ids, batch_first=True), padded_labels

    def _concatenate_pairs(self, examples: Sequence[TrainingExample]) -> Iterator[TrainingExample]:
        """Yield pairs of clips joined as a take follows its reference. Without them the model learns to skip words."""
        rng = np.random.default_rng(0)
        max_reference_seconds = self._config.capabilities.max_reference_seconds
        max_seconds = min(MAX_PAIR_TO_REFERENCE_RATIO * max_reference_seconds, MAX_PAIR_SECONDS)
        max_code_count = max_seconds * self._config.codec.frame_rate
        for first in examples:
            candidates = [examples[index] for index in rng.permutation(len(examples))[:MAX_PAIR_CANDIDATES].tolist()]
            partners = (
                second
                for second in candidates
                if second is not first and len(first.codes) + len(second.codes) <= max_code_count
            )
            for second in islice(partners, PAIRS_PER_EXAMPLE):
                text = f"{first.text} {second.text}"
                yield TrainingExample(text, first.codes + second.codes, first.melody + second.melody, torch.empty(0))

    def _tokenize_example(self, example: TrainingExample, with_prosody: bool = False) -> _TokenSequence:
        """Return the example's sequence. If that exceeds the context, drop its prosody and then truncate it."""
        tokenizer = self._tokenizer
        if example.reference:
            prompt_ids = tokenizer.prompt(f"{example.reference.transcript} {example.text}", example.reference.codes)
        else:
            prompt_ids = tokenizer.prompt(f" {example.text}", (), example.melody if with_prosody else None)
        target_ids = [tokenizer.content_token_ids[code] for code in example.codes]
        token_ids = prompt_ids + target_ids + tokenizer.stop_token_ids
        max_length = self._config.ar.max_position_embeddings
        if with_prosody and len(token_ids) > max_length:
            return self._tokenize_example(example)
        return _TokenSequence(token_ids[:max_length], len(prompt_ids))


class FlowBatchSampler:
    """Samples crops of equal length from the concatenated clips of each reference, so that nothing is padded."""

    def __init__(self, config: Vevo2Config, examples: Sequence[TrainingExample]) -> None:
        self._frames_per_code = config.flow.cond_scale_factor
        self._condition_dropout = config.flow.cfg_scale
        examples_by_reference = defaultdict[EncodedReference | None, list[TrainingExample]](list)
        for example in examples:
            examples_by_reference[example.reference].append(example)
        self._streams = [
            _ConcatenatedClips(
                reference,
                codes=torch.tensor([code for example in group for code in example.codes]),
                mel=torch.cat([example.features for example in group]),
            )
            for reference, group in examples_by_reference.items()
        ]
        self._streams.sort(key=lambda stream: stream.codes[:16].tolist())  # an order that a resumed run reproduces
        min_code_count = min(len(stream.codes) for stream in self._streams)
        self._crop_code_count = min(round(CROP_SECONDS * config.codec.frame_rate), min_code_count)
        self._crop_frame_count = self._crop_code_count * self._frames_per_code

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        """Return the tensor arguments of `compute_flow_loss`."""
        batch_size = max(1, FLOW_BATCH_FRAMES // self._crop_frame_count)
        crops = [self._sample_crop(rng) for _ in range(batch_size)]
        codes, mels, prompt_lengths = zip(*crops, strict=True)
        if rng.random() < self._condition_dropout and self._streams[0].reference is None:
            prompt_lengths = (0,) * batch_size
        mel = torch.stack(mels)
        timesteps = sample_timesteps(batch_size, rng)
        noise = torch.from_numpy(rng.standard_normal(mel.shape, dtype=np.float32))
        return mel, None, torch.stack(codes), timesteps, noise, torch.tensor(prompt_lengths)

    def _sample_crop(self, rng: np.random.Generator) -> tuple[Tensor, Tensor, int]:
        """Return a crop's codes, its mel, and its prompt length in frames."""
        code_count = self._crop_code_count
        frame_count = self._crop_frame_count
        reference, stream_codes, stream_mel = self._streams[rng.integers(len(self._streams))]
        start_code = int(rng.integers(len(stream_codes) - code_count + 1))
        start_frame = start_code * self._frames_per_code
        codes = stream_codes[start_code : start_code + code_count]
        mel = stream_mel[start_frame : start_frame + frame_count]
        if reference is None:
            min_prompt_frames = min(frame_count // 4, MIN_PROMPT_FRAMES)
            return codes, mel, int(rng.integers(min_prompt_frames, int(MAX_PROMPT_FRACTION * frame_count)))

        prompt_code_count = min(len(reference.codes), code_count // 2)
        prompt_frame_count = prompt_code_count * self._frames_per_code
        codes = torch.cat([torch.tensor(reference.codes[-prompt_code_count:]), codes])
        mel = torch.cat([reference.features[-prompt_frame_count:].cpu(), mel])
        return codes[:code_count], mel[:frame_count], prompt_frame_count
