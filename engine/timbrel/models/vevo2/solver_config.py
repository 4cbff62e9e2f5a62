"""The settings of the flow model's ODE solver, and the quality presets."""

from dataclasses import dataclass, replace

from torch import Tensor

from timbrel.models.vevo2.config import GenerationConfig

CFG_RESCALE_FACTOR = 0.75
OFFICIAL_STEP_COUNT = 32


@dataclass(frozen=True)
class SolverConfig:
    """The defaults reproduce the official solver: Euler steps with classifier-free guidance (CFG)."""

    steps: int
    cfg_scale: float = 1.0  # 0 skips the unconditional pass
    second_order: bool = False  # two-step Adams-Bashforth, which also uses the previous step's velocity
    timestep_offset: float = 0.5  # where in each step's interval the velocity is evaluated, from 0 to 1

    @property
    def timesteps(self) -> list[float]:
        return [(step + self.timestep_offset) / self.steps for step in range(self.steps)]

    @property
    def step_coefficients(self) -> list[tuple[float, float]]:
        """For each step, the coefficients of the current and the previous velocity."""
        step_size = 1 / self.steps
        euler = (step_size, 0)
        adams_bashforth = (1.5 * step_size, -0.5 * step_size)
        return [adams_bashforth if self.second_order and step > 0 else euler for step in range(self.steps)]


def compute_cfg_rescale(cond_std: Tensor, guided_std: Tensor) -> Tensor:
    """Return the factor that moves the guided velocity's standard deviation back toward the conditional one's."""
    return CFG_RESCALE_FACTOR * cond_std / guided_std + (1 - CFG_RESCALE_FACTOR)


def select_solver_config(quality: str | None, steps: int | None, generation_config: GenerationConfig) -> SolverConfig:
    """Return the solver of the `quality` preset, with its step count overridden by `steps` if that is given.

    `steps` without `quality` selects the official solver, and neither selects the model's default. The presets' step
    counts scale with the model's `flow_steps`.
    """
    model_steps = generation_config.flow_steps
    presets = {
        None: SolverConfig(model_steps),
        "draft": SolverConfig(max(3, model_steps // 6), cfg_scale=0, second_order=True, timestep_offset=0.1),
        "standard": SolverConfig(max(5, model_steps // 3), second_order=True, timestep_offset=0.2),
        "best": SolverConfig(max(OFFICIAL_STEP_COUNT, model_steps)),
    }
    if not quality:
        quality = None if steps else generation_config.quality
    return replace(presets[quality], steps=steps) if steps else presets[quality]
