"""Whisper decoding for one clip: transcription, scoring of a given text, and word timestamps."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from timbrel.models.asr.model import WhisperModel
from timbrel.models.asr.whisper import EncoderDecoderCache
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

LANGUAGE_TOKEN_PATTERN = re.compile(r"<\|[a-z]{2,3}\|>")
NON_SPEECH_PATTERN = re.compile(r"\[.*?\]|\(.*?\)|[♪♫]")  # such as "[music]"
MAX_NEW_TOKENS = 220
ENCODER_FRAME_RATE = 50
ALIGNMENT_HEAD_COUNT = 6
ALIGNMENT_LAG_SECONDS = 0.06


class WhisperDecodingSession:
    """The decoder state for one encoded clip. If `language` is None, Whisper detects it."""

    @torch.inference_mode()
    def __init__(
        self,
        whisper: WhisperModel,
        encoder_output: Tensor,
        language: str | None = None,
        monitor: ProgressMonitor = NULL_MONITOR,
    ) -> None:
        self._tokenizer = whisper.tokenizer
        self._decoder = whisper.get_decoder(monitor)
        self._monitor = monitor
        self._initial_cache = self._decoder.create_cache(encoder_output)

        special_ids = self._tokenizer.added_tokens
        logits = self._decoder([special_ids["<|startoftranscript|>"]], self._initial_cache)
        language_ids = [token_id for name, token_id in special_ids.items() if LANGUAGE_TOKEN_PATTERN.fullmatch(name)]
        language_id = special_ids.get(f"<|{language}|>") or language_ids[int(logits[language_ids].argmax())]
        self._prompt_ids = [language_id, special_ids["<|transcribe|>"], special_ids["<|notimestamps|>"]]
        self._eos_id = special_ids["<|endoftext|>"]  # all higher ids are control tokens

    @torch.inference_mode()
    def transcribe(self) -> str:
        """Return the greedy transcript, without annotations of non-speech sounds."""
        cache = self._fork_cache()
        input_ids = self._prompt_ids
        output_ids: list[int] = []
        while len(output_ids) < MAX_NEW_TOKENS:
            self._monitor.raise_if_cancelled()
            token_id = int(self._decoder(input_ids, cache)[: self._eos_id + 1].argmax())
            if token_id == self._eos_id:
                break
            output_ids.append(token_id)
            input_ids = [token_id]
        return " ".join(NON_SPEECH_PATTERN.sub(" ", self._tokenizer.decode(output_ids)).split())

    @torch.inference_mode()
    def compute_log_prob(self, text: str) -> float:
        """Return the log probability, in nats, that `text` is the clip's whole transcript."""
        token_log_probs, _ = self._score_tokens(text)
        return float(token_log_probs.sum())

    @torch.inference_mode()
    def compute_greedy_gap(self, text: str) -> float:
        """Return by how many nats, in total, the tokens of `text` are less likely than Whisper's first choices.

        It is 0 for Whisper's own hypothesis, and takes one decoder pass instead of one for each token.
        """
        token_log_probs, max_log_probs = self._score_tokens(text)
        return float((max_log_probs - token_log_probs).sum())

    @torch.inference_mode()
    def align_words(self, words: Sequence[str], duration_seconds: float) -> list[float]:
        """Return the start of each word in seconds, from the cross-attention of the sharpest heads."""
        ids_by_word = [self._tokenizer.encode(f" {word.strip()}") for word in words]
        token_ids = self._truncate_ids(list(chain.from_iterable(ids_by_word)))
        frame_count = max(1, int(duration_seconds * ENCODER_FRAME_RATE))
        sharpest_maps: list[Tensor] = []  # at most one [heads, tokens, frames] tensor

        def keep_sharpest_heads(scores: Tensor) -> None:
            layer_maps = scores[:, len(self._prompt_ids) - 1 :, :frame_count].float().softmax(-1)
            maps = torch.cat([*sharpest_maps, layer_maps])
            sharpness = maps.norm(dim=1).sum(1) + maps.norm(dim=2).sum(1)
            sharpest_maps[:] = [maps[sharpness.topk(min(ALIGNMENT_HEAD_COUNT, len(maps))).indices]]

        self._decoder.compute_hidden_states(self._prompt_ids + token_ids, self._fork_cache(), keep_sharpest_heads)
        attention = sharpest_maps[0].mean(0)
        attention = attention / attention.norm(dim=0).clamp(min=1e-9)
        start_frames = _search_monotonic_alignment(attention.cpu().numpy())
        first_token_indices = accumulate(map(len, ids_by_word[:-1]), initial=1)
        return [
            start_frames[min(token_index, len(token_ids))] / ENCODER_FRAME_RATE - ALIGNMENT_LAG_SECONDS
            for token_index in first_token_indices
        ]

    def _score_tokens(self, text: str) -> tuple[Tensor, Tensor]:
        """Return the log probability of each token of `text` and of its end, and that of the likeliest token there."""
        self._monitor.raise_if_cancelled()
        token_ids = self._truncate_ids(self._tokenizer.encode(f" {text}" if text else ""))
        hidden_states = self._decoder.compute_hidden_states(self._prompt_ids + token_ids, self._fork_cache())
        logits = self._decoder.compute_logits(hidden_states[len(self._prompt_ids) - 1 :])
        log_probs = logits[:, : self._eos_id + 1].log_softmax(-1)
        return log_probs[torch.arange(len(log_probs)), [*token_ids, self._eos_id]], log_probs.amax(-1)

    def _fork_cache(self) -> EncoderDecoderCache:
        return replace(self._initial_cache, self_attention=dict(self._initial_cache.self_attention))

    def _truncate_ids(self, token_ids: list[int]) -> list[int]:
        return token_ids[: self._decoder.config.max_target_positions - len(self._prompt_ids) - 1]


def _search_monotonic_alignment(scores: np.ndarray) -> list[int]:
    """Return each token's first frame on the monotonic path through [tokens, frames] `scores` with the highest sum."""
    token_indices = np.arange(len(scores))
    path_scores = np.full(len(scores), -np.inf)
    path_scores[0] = 0
    backpointers = []
    for frame_scores in scores.T:
        best_previous = np.maximum.accumulate(path_scores)
        backpointers.append(np.maximum.accumulate(np.where(path_scores == best_previous, token_indices, 0)))
        path_scores = best_previous + frame_scores
    reversed_path = [int(path_scores.argmax())]
    for frame_backpointers in reversed(backpointers[1:]):
        reversed_path.append(frame_backpointers[reversed_path[-1]])
    start_frames: list[int] = np.searchsorted(reversed_path[::-1], token_indices).tolist()
    return start_frames
