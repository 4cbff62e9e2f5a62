"""Basic layers. Their parameters start on the meta device, because a checkpoint always supplies the values."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def create_meta_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class MetaInitModule(nn.Module):
    """A module that owns parameters, which the weight loader materializes."""

    uses_model_dtype = False  # if False, its parameters are loaded as float32


class Network(nn.Module):
    """The root module of one checkpoint."""

    checkpoint_prefix = ""  # precedes its parameter names in the checkpoint
    unused_prefixes: tuple[str, ...] = ()  # of checkpoint tensors that it does not load


class Linear(MetaInitModule):
    """A linear layer. If `out_features` maps names to sizes, it fuses those layers of a checkpoint as its shards."""

    is_dense = True  # whether `weight` holds the actual values, on the compute device

    def __init__(
        self, in_features: int, out_features: int | Mapping[str, int], bias: bool = True, uses_model_dtype: bool = True
    ) -> None:
        super().__init__()
        self.uses_model_dtype = uses_model_dtype
        self.shard_sizes: dict[str, int] = {}
        if not isinstance(out_features, int):
            self.shard_sizes = dict(out_features)
            out_features = sum(out_features.values())
        self.weight = create_meta_parameter(out_features, in_features)
        self.bias = create_meta_parameter(out_features) if bias else None

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def is_plain_matmul(self) -> bool:
        """Whether `forward(x)` equals `x @ weight.T`."""
        return self.is_dense and self.bias is None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.linear(x.to(weight.dtype), weight, self.bias)


class OffloadedLinear(Linear):
    """A linear layer whose weight stays in host memory and is copied to the GPU for each call."""

    is_dense = False

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.device, non_blocking=True)
        return F.linear(x.to(weight.dtype), weight, self.bias)


class Embedding(MetaInitModule):
    def __init__(self, num_embeddings: int, embedding_dim: int, uses_model_dtype: bool = True) -> None:
        super().__init__()
        self.uses_model_dtype = uses_model_dtype
        self.weight = create_meta_parameter(num_embeddings, embedding_dim)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Conv1d(MetaInitModule):
    """A convolution over [batch, time, channels], padded so that the output length is time / stride."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.weight = create_meta_parameter(out_channels, in_channels, kernel_size)
        self.bias = create_meta_parameter(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Computed as a matmul, because cuDNN would stall to build an execution plan for each new length.
        kernel_size = self.weight.shape[2]
        padding = kernel_size // 2
        windows = F.pad(x.to(self.weight.dtype), (0, 0, padding, padding)).unfold(1, kernel_size, self.stride)
        return F.linear(windows.flatten(2), self.weight.flatten(1), self.bias)


class DepthwiseConv1d(MetaInitModule):
    """A per-channel convolution over [batch, time, channels]."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = create_meta_parameter(channels, 1, kernel_size)
        self.bias = create_meta_parameter(channels)

    def forward(self, x: Tensor) -> Tensor:
        channels, _, kernel_size = self.weight.shape
        # The existing channels-last layout is fastest on a CPU. On CUDA it would dispatch to cuDNN.
        image = x[:, None].permute(0, 3, 1, 2) if x.is_cpu else x.mT.contiguous()[:, :, None]
        output = F.conv2d(image, self.weight[:, :, None], self.bias, padding=(0, kernel_size // 2), groups=channels)
        return output[:, :, 0].mT


class UpsampleConvTranspose1d(MetaInitModule):
    """A transposed convolution (kernel size 4, stride 2) that doubles the length of [batch, time, channels]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = create_meta_parameter(channels, channels, 4)
        self.bias = create_meta_parameter(channels)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x.to(self.weight.dtype), (0, 0, 1, 1))
        taps = torch.unflatten(padded @ self.weight.flatten(1), 2, (-1, 4))
        current_taps = taps[:, 1:-1]
        even_frames = current_taps[..., 1] + taps[:, :-2][..., 3]
        odd_frames = current_taps[..., 2] + taps[:, 2:][..., 0]
        return torch.stack([even_frames, odd_frames], dim=2).flatten(1, 2) + self.bias


class LayerNorm(MetaInitModule):
    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = create_meta_parameter(hidden_size)
        self.bias = create_meta_parameter(hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def get_upsample_stages(factor: int) -> range:
    """Return the indices of the stride-2 stages that resample by `factor`, which is a power of two."""
    return range(factor.bit_length() - 1)
