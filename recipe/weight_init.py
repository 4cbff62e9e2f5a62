"""Random weight initialization, for training from scratch."""

import torch
from torch import nn

from timbrel.bench.dummy_model import create_random_tensor
from timbrel.layers.vocos import Vocos
from timbrel.models.vevo2.model import Vevo2Model

INITIAL_LOG_MAGNITUDE = -3.5


def init_weights[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """Replace the parameters of `module` with seeded random ones. Codebooks are kept, so codes keep their meaning."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in list(module.named_parameters()):
        if name.endswith("codebook.weight"):
            continue
        submodule_name, _, parameter_name = name.rpartition(".")
        values = create_random_tensor(name, parameter.shape, generator).to(device)
        submodule = module.get_submodule(submodule_name)
        submodule.register_parameter(parameter_name, nn.Parameter(values, requires_grad=False))
    return module


@torch.no_grad()
def init_vocoder_weights(vocoder: Vocos, device: torch.device) -> None:
    """Initialize `vocoder` to predict low magnitudes and constant random phases.

    Its phases only initialize Griffin-Lim, which works best when they are random across bins and equal across frames.
    """
    projection = init_weights(vocoder, device).head.out
    bin_count = vocoder.config.n_fft // 2 + 1
    assert projection.bias is not None
    projection.bias[:bin_count] = INITIAL_LOG_MAGNITUDE
    projection.weight[bin_count:] = 0
    projection.bias[bin_count:] = 2 * torch.pi * torch.rand(bin_count, generator=torch.Generator().manual_seed(0))


def init_model_weights(model: Vevo2Model) -> None:
    """Reinitialize all five networks of `model`."""
    for network in (model.ar, model.flow, model.encoder.content_tokenizer, model.encoder.get_prosody_tokenizer()):
        init_weights(network, model.device)
    init_vocoder_weights(model.vocoder, model.device)
