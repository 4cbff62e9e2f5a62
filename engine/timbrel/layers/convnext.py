"""The ConvNeXt backbone of the audio tokenizers and the vocoder. Tensors are [batch, time, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.basic import Conv1d, DepthwiseConv1d, LayerNorm, Linear, MetaInitModule, create_meta_parameter

LAYER_NORM_EPS = 1e-6
KERNEL_SIZE = 7


class ConvNextBlock(MetaInitModule):
    """A depthwise convolution and an MLP, scaled per channel by `gamma` and added to the input."""

    def __init__(self, hidden_size: int, intermediate_size: int, uses_model_dtype: bool) -> None:
        super().__init__()
        self.dwconv = DepthwiseConv1d(hidden_size, KERNEL_SIZE)
        self.norm = LayerNorm(hidden_size, LAYER_NORM_EPS)
        self.pwconv1 = Linear(hidden_size, intermediate_size, uses_model_dtype=uses_model_dtype)
        self.pwconv2 = Linear(intermediate_size, hidden_size, uses_model_dtype=uses_model_dtype)
        self.gamma = create_meta_parameter(hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        hidden_states = self.norm(self.dwconv(x))
        hidden_states = self.pwconv1(hidden_states)
        hidden_states = F.gelu(hidden_states)
        return torch.addcmul(x, self.gamma, self.pwconv2(hidden_states))


class ConvNextBackbone(nn.Module):
    """An input convolution followed by `num_layers` ConvNeXt blocks."""

    def __init__(
        self, in_channels: int, hidden_size: int, intermediate_size: int, num_layers: int, uses_model_dtype: bool
    ) -> None:
        super().__init__()
        self.embed = Conv1d(in_channels, hidden_size, KERNEL_SIZE)
        self.norm = LayerNorm(hidden_size, LAYER_NORM_EPS)
        blocks = [ConvNextBlock(hidden_size, intermediate_size, uses_model_dtype) for _ in range(num_layers)]
        self.convnext = nn.Sequential(*blocks)
        self.final_layer_norm = LayerNorm(hidden_size, LAYER_NORM_EPS)

    def forward(self, x: Tensor, padding_indices: Tensor | None = None) -> Tensor:
        """Encode `x`. The frames at `padding_indices` separate concatenated clips, and are zeroed before each block."""
        x = self.norm(self.embed(x))
        for block in self.convnext:
            if padding_indices is not None:
                x.index_fill_(1, padding_indices, 0)
            x = block(x)
        output: Tensor = self.final_layer_norm(x)
        return output
