"""The reference flow solver: a direct, unoptimized implementation against which `FlowSolver` is tested."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from timbrel.models.vevo2.flow import VelocityEstimator
from timbrel.models.vevo2.flow_solver import FlowInput
from timbrel.models.vevo2.solver_config import SolverConfig, compute_cfg_rescale


class ReferenceSolver:
    """Solves one input at a time, with separate conditional and unconditional passes."""

    def __init__(self, estimator: VelocityEstimator) -> None:
        self._estimator = estimator

    @torch.inference_mode()
    def solve_batch(
        self, inputs: Sequence[FlowInput], config: SolverConfig, check_cancelled: Callable[[], None]
    ) -> list[Tensor]:
        """Return the mel of each input, [frames, mel_dim]. `check_cancelled` is called before each step."""
        return [self._solve_input(flow_input, config, check_cancelled) for flow_input in inputs]

    def _solve_input(self, flow_input: FlowInput, config: SolverConfig, check_cancelled: Callable[[], None]) -> Tensor:
        x = flow_input.noise[None]
        prompt_mel = flow_input.prompt_mel[None]
        condition = flow_input.condition[None]
        prompt_length = len(flow_input.prompt_mel)
        timesteps = torch.tensor(config.timesteps, device=x.device)[:, None]
        previous_velocity = torch.zeros_like(x)
        for timestep, coefficients in zip(timesteps, config.step_coefficients, strict=True):
            check_cancelled()
            velocity = self._estimator(torch.cat([prompt_mel, x], dim=1), timestep, condition)[:, prompt_length:]
            if config.cfg_scale:
                uncond_velocity = self._estimator(x, timestep, torch.zeros_like(condition[:, prompt_length:]))
                guided_velocity = velocity + config.cfg_scale * (velocity - uncond_velocity)
                velocity = guided_velocity * compute_cfg_rescale(velocity.std(), guided_velocity.std())
            current_coefficient, previous_coefficient = coefficients
            x = x + current_coefficient * velocity + previous_coefficient * previous_velocity
            previous_velocity = velocity
        return x[0]
