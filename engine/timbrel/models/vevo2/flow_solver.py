"""The ODE solver of the flow model, which integrates noise to a mel spectrogram.

Each step runs the conditional and unconditional passes of every input as one variable-length batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from timbrel.models.vevo2.flow import VelocityEstimator
from timbrel.models.vevo2.solver_config import SolverConfig, compute_cfg_rescale
from timbrel.ops.base import Ops
from timbrel.ops.varlen_attention import VarlenAttention
from timbrel.runtime.cuda_graphs import GraphFactory, iterate_pipelined
from timbrel.utils.lru_cache import LruCache

BUCKET_TOKENS = 64
MAX_CACHED_GRAPHS = 32


@dataclass(frozen=True, eq=False)
class FlowInput:
    """The inputs of the flow model for one segment."""

    prompt_mel: Tensor  # [prompt frames, mel_dim]: the mel of the reference audio
    condition: Tensor  # [prompt frames + frames, hidden_size]
    noise: Tensor  # [frames, mel_dim]


@dataclass(frozen=True)
class FlowBatchShape:
    """The buffer sizes of a batch. A token is one position of the estimator's input."""

    input_count: int
    token_count: int  # of all prompts and passes, with padding
    frame_count: int  # generated frames of all inputs, with padding
    max_seqlen: int  # the most tokens in one pass of one input


class FlowWorkspace:
    """The buffers for batches of one shape, and the step that computes `velocity` from `x` and `norm_weights`.

    The token sequences are, in order: the conditional pass of each input (its prompt, then its frames), the
    unconditional pass of each input (its frames), and padding.
    """

    def __init__(
        self, estimator: VelocityEstimator, ops: Ops, graphs: GraphFactory, shape: FlowBatchShape, cfg_scale: float
    ) -> None:
        self._estimator = estimator
        self._ops = ops
        self._shape = shape
        self._cfg_scale = cfg_scale
        self._pass_count = _count_passes(cfg_scale)
        self.graph_runner = graphs.create_runner()

        device = estimator.norm.to_weight.device
        model_dtype = estimator.norm.to_weight.weight.dtype

        def create_zeros(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self.x, self.velocity = create_zeros(2, shape.frame_count, estimator.mel_dim)
        self.norm_weights = create_zeros(2 * len(estimator.blocks) + 1, estimator.hidden_size)
        self._static_embeddings = create_zeros(
            shape.token_count, estimator.hidden_size
        )  # of the conditions and prompts
        self._cos_sin = create_zeros(shape.token_count, 2, estimator.head_dim, dtype=model_dtype)
        self._frame_assignment = create_zeros(shape.frame_count, shape.input_count)  # one-hot, or zero for padding
        self._attention = VarlenAttention(self._pass_count * shape.input_count + 1, shape.max_seqlen, device)

        # The index tensors share a buffer, so that one copy uploads them all.
        index_sizes = [shape.token_count, shape.token_count, shape.token_count, self._pass_count * shape.frame_count]
        self._index_buffer = create_zeros(sum(index_sizes), dtype=torch.long)
        (
            self._positions,  # of each token within its sequence
            self._frame_indices,  # the row of `x` that each token reads
            self._frame_mask,  # 1 for a generated frame, 0 for a prompt frame or padding
            self._output_indices,  # the token of each frame in each pass
        ) = self._index_buffer.split_with_sizes(index_sizes)

    def load_inputs(self, inputs: Sequence[FlowInput]) -> None:
        """Compute everything that is constant across steps, and initialize `x` with the noise."""
        estimator = self._estimator
        prompt_lengths = [len(flow_input.prompt_mel) for flow_input in inputs]
        frame_counts = [len(flow_input.noise) for flow_input in inputs]
        self._load_layout(prompt_lengths, frame_counts)
        self._cos_sin.copy_(estimator.compute_cos_sin(self._positions))

        conditions = [flow_input.condition for flow_input in inputs]
        null_condition = torch.zeros_like(conditions[0][:1])
        condition_embeddings = estimator.cond_mlp(torch.cat([*conditions, null_condition]))
        conditional_token_count = len(condition_embeddings) - 1
        self._static_embeddings[:conditional_token_count] = condition_embeddings[:-1]
        self._static_embeddings[conditional_token_count:] = condition_embeddings[-1]

        prompt_embeddings: dict[int, Tensor] = {}  # by tensor identity, because inputs often share a prompt
        start = 0
        for flow_input in inputs:
            prompt_mel = flow_input.prompt_mel
            if id(prompt_mel) not in prompt_embeddings:
                prompt_embeddings[id(prompt_mel)] = estimator.mel_mlp(prompt_mel)
            self._static_embeddings[start : start + len(prompt_mel)] += prompt_embeddings[id(prompt_mel)]
            start += len(flow_input.condition)

        self.x.zero_()
        self.x[: sum(frame_counts)] = torch.cat([flow_input.noise for flow_input in inputs])

    def compute_velocity(self) -> None:
        """Write the guided velocity to `velocity`. It is zero on padding, which is assigned to no input."""
        estimator = self._estimator
        assignment = self._frame_assignment
        frame_embeddings = estimator.mel_mlp(self.x).index_select(0, self._frame_indices)
        hidden_states = torch.addcmul(self._static_embeddings, frame_embeddings, self._frame_mask[:, None])[None]
        velocities = estimator.predict_velocity(
            hidden_states, self.norm_weights, self._cos_sin, self._attention.attend, self._ops, self._output_indices
        )[0]
        if self._pass_count == 1:
            torch.mul(velocities, assignment.sum(1, keepdim=True), out=self.velocity)
            return
        cond_velocity, uncond_velocity = velocities.chunk(2)
        guided_velocity = cond_velocity.lerp(uncond_velocity, -self._cfg_scale)
        # The standard deviations over each input's frames, up to a common factor that cancels in their ratio.
        stacked = torch.stack([cond_velocity, guided_velocity])
        square_sums = stacked.square().mean(2) @ assignment
        sums = stacked.mean(2) @ assignment
        cond_std, guided_std = (square_sums - sums.square() / assignment.sum(0)).sqrt()
        frame_scales = assignment @ compute_cfg_rescale(cond_std, guided_std)[:, None]
        torch.mul(guided_velocity, frame_scales, out=self.velocity)

    def _load_layout(self, prompt_lengths: list[int], frame_counts: list[int]) -> None:
        """Compute the index tensors and sequence lengths on the host, and upload them."""
        shape = self._shape
        total_frame_count = sum(frame_counts)
        frame_starts = list(prompt_lengths)  # the position of each sequence's first generated frame
        sequence_lengths = [start + count for start, count in zip(prompt_lengths, frame_counts, strict=True)]
        if self._pass_count == 2:
            frame_starts += [0] * len(frame_counts)
            sequence_lengths += frame_counts
        frame_starts.append(shape.token_count)  # the padding sequence has no frames
        sequence_lengths.append(shape.token_count - sum(sequence_lengths))

        positions = np.concatenate([np.arange(length) for length in sequence_lengths])
        frame_mask = positions >= np.repeat(frame_starts, sequence_lengths)
        frame_indices = (frame_mask.cumsum() - 1) % total_frame_count
        output_indices = np.zeros((self._pass_count, shape.frame_count), np.int64)
        output_indices[:, :total_frame_count] = np.flatnonzero(frame_mask).reshape(self._pass_count, total_frame_count)
        input_indices = np.repeat(np.arange(len(frame_counts)), frame_counts)
        frame_assignment = np.zeros(self._frame_assignment.shape, np.float32)
        frame_assignment[np.arange(total_frame_count), input_indices] = 1

        indices = np.concatenate([positions, frame_indices, frame_mask, output_indices.ravel()])
        self._index_buffer.copy_(torch.from_numpy(indices))
        self._frame_assignment.copy_(torch.from_numpy(frame_assignment))
        self._attention.set_lengths(sequence_lengths)


class FlowSolver:
    """Solves batches of inputs. Only the holder of the engine lock may use it.

    The step of a single input is captured as a graph, which inputs of similar length share. A larger batch saturates
    the GPU without one.
    """

    def __init__(self, estimator: VelocityEstimator, graphs: GraphFactory, ops: Ops) -> None:
        self._estimator = estimator
        self._graphs = graphs
        self._ops = ops
        self._workspaces: LruCache[FlowWorkspace] = LruCache(MAX_CACHED_GRAPHS)
        self._norm_weights: dict[SolverConfig, Tensor] = {}  # of every timestep, for the latest config only

    def free_memory(self) -> None:
        """Free the cached workspaces and their graphs."""
        self._workspaces.clear()

    def invalidate_weights(self) -> None:
        """Discard the values that were computed from the estimator's weights, after an adapter swap."""
        self._norm_weights = {}

    @torch.inference_mode()
    def solve_batch(
        self, inputs: Sequence[FlowInput], config: SolverConfig, check_cancelled: Callable[[], None]
    ) -> list[Tensor]:
        """Return the mel of each input, [frames, mel_dim]. `check_cancelled` is called before each step."""
        device = inputs[0].noise.device
        if config not in self._norm_weights:
            timesteps = torch.tensor(config.timesteps, device=device)
            self._norm_weights = {config: self._estimator.compute_norm_weights(timesteps)}
        norm_weights = self._norm_weights[config]
        step_coefficients = config.step_coefficients
        workspace = self._get_workspace(inputs, config.cfg_scale)
        workspace.load_inputs(inputs)

        previous_velocity = None
        for step, _ in iterate_pipelined(config.steps, device):
            check_cancelled()
            workspace.norm_weights.copy_(norm_weights[step])
            workspace.graph_runner.run(workspace.compute_velocity)
            current_coefficient, previous_coefficient = step_coefficients[step]
            workspace.x.add_(workspace.velocity, alpha=current_coefficient)
            if previous_velocity is not None:
                workspace.x.add_(previous_velocity, alpha=previous_coefficient)
            if config.second_order:
                previous_velocity = workspace.velocity.clone()

        frame_counts = [len(flow_input.noise) for flow_input in inputs]
        return list(workspace.x[: sum(frame_counts)].clone().split_with_sizes(frame_counts))

    def _get_workspace(self, inputs: Sequence[FlowInput], cfg_scale: float) -> FlowWorkspace:
        """Return a cached, padded workspace if a graph will be used, and otherwise a new one of the exact shape."""
        pass_count = _count_passes(cfg_scale)
        frame_count = sum(len(flow_input.noise) for flow_input in inputs)
        token_count = sum(len(flow_input.prompt_mel) for flow_input in inputs) + pass_count * frame_count
        if len(inputs) > 1 or not self._graphs.requires_static_shapes:
            max_seqlen = max(len(flow_input.condition) for flow_input in inputs)
            shape = FlowBatchShape(len(inputs), token_count, frame_count, max_seqlen)
            return FlowWorkspace(self._estimator, self._ops, GraphFactory(capturer=None), shape, cfg_scale)
        token_count = self._graphs.round_up_to_bucket(token_count, BUCKET_TOKENS)
        shape = FlowBatchShape(1, token_count, frame_count=token_count // pass_count, max_seqlen=token_count)
        return self._workspaces.get_or_create(
            (shape, cfg_scale), lambda: FlowWorkspace(self._estimator, self._ops, self._graphs, shape, cfg_scale)
        )


def _count_passes(cfg_scale: float) -> int:
    return 2 if cfg_scale else 1
