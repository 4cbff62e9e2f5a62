"""The state of a batch of decode requests. It stays on the device, so a decode step needs no host-to-device copy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints, filter_top_k_top_p, sample_index


class DecodeBatch:
    """Per-slot decode state, in buffers whose addresses never change.

    In each step, a slot reads its entry of `input_ids` at its entry of `positions`. It is finished once that position
    reaches its entry of `end_positions`. Unused slots start finished. The columns of the logits, of `seen_mask` and of
    `is_stop_token` follow `allowed_token_ids`.
    """

    def __init__(self, slot_count: int, capacity: int, constraints: TokenConstraints, device: torch.device) -> None:
        self._host_allowed_ids = np.asarray(constraints.allowed_token_ids)
        self.allowed_token_ids = torch.tensor(self._host_allowed_ids, dtype=torch.long, device=device)
        self.is_stop_token = torch.tensor(np.isin(self._host_allowed_ids, constraints.stop_token_ids), device=device)
        self._slot_state = torch.zeros(4, slot_count, dtype=torch.long, device=device)
        self.positions, self.end_positions, self.input_ids, self.min_stop_positions = self._slot_state
        self.seen_mask = torch.zeros(slot_count, len(self.allowed_token_ids), dtype=torch.bool, device=device)
        # Both are indexed by the position of the step's input token.
        self.uniforms = torch.zeros(slot_count, capacity, device=device)
        self.sampled_ids = torch.zeros(slot_count, capacity, dtype=torch.long, device=device)
        self._host_status = torch.zeros(2, slot_count, dtype=torch.long, pin_memory=device.type == "cuda")

    def load_requests(self, requests: Sequence[DecodeRequest], slot_length: int) -> None:
        """Assign `requests` to the first slots. Each starts at the last token of its prompt."""
        slot_state = np.zeros(self._slot_state.shape, np.int64)
        uniforms = np.zeros(self.uniforms.shape, np.float32)
        seen_mask = np.zeros(self.seen_mask.shape, bool)
        for slot, request in enumerate(requests):
            start = len(request.prompt_ids) - 1
            end = min(start + len(request.uniforms), slot_length - 1)
            slot_state[:, slot] = start, end, request.prompt_ids[-1], start + request.min_tokens
            uniforms[slot, start:end] = request.uniforms[: end - start]
            seen_mask[slot] = np.isin(self._host_allowed_ids, request.prompt_ids)
        self._slot_state.copy_(torch.from_numpy(slot_state))
        self.uniforms.copy_(torch.from_numpy(uniforms))
        self.seen_mask.copy_(torch.from_numpy(seen_mask))

    def sample_and_advance(self, logits: Tensor, sampling_params: SamplingParams) -> None:
        """Sample a token per slot from `logits`, [slots, allowed tokens], and advance the unfinished slots."""
        positions = self.positions[:, None]
        is_running = self.positions < self.end_positions
        banned_mask = self.is_stop_token & (positions < self.min_stop_positions[:, None])
        candidates, weights = filter_top_k_top_p(logits, self.seen_mask, banned_mask, sampling_params)
        sampled_indices = sample_index(candidates, weights, self.uniforms.gather(1, positions))
        self.seen_mask.scatter_(1, sampled_indices, True)
        self.input_ids.copy_(self.allowed_token_ids.index_select(0, sampled_indices[:, 0]))
        self.sampled_ids.scatter_(1, positions, self.input_ids[:, None])
        self.positions.add_(is_running)
        has_stopped = self.is_stop_token.index_select(0, sampled_indices[:, 0])
        self.end_positions.copy_(torch.where(has_stopped, self.positions, self.end_positions))

    def copy_status_to_host(self) -> None:
        """Start an asynchronous copy of `positions` and `end_positions`, for `is_finished`."""
        self._host_status.copy_(self._slot_state[:2], non_blocking=self._slot_state.is_cuda)

    def is_finished(self) -> bool:
        """Return whether all slots had finished at the last status copy. A partial copy cannot yield a false True."""
        positions, end_positions = self._host_status.tolist()
        return bool(positions == end_positions)

    def get_output_ids(self, requests: Sequence[DecodeRequest]) -> list[list[int]]:
        """Return the sampled token ids of each of the loaded `requests`."""
        sampled_ids = self.sampled_ids.cpu().numpy()
        positions = self.positions.tolist()
        return [
            sampled_ids[slot, len(request.prompt_ids) - 1 : positions[slot]].tolist()
            for slot, request in enumerate(requests)
        ]
