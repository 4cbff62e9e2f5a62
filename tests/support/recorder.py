"""A CPU emulation of CUDA graph capture and replay, so that the rules of a graph are tested without a GPU."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from timbrel.layers.torch_private import varlen_masked_attention
from timbrel.ops.varlen_attention import VarlenAttention

aten = torch.ops.aten
# These synchronize with the device or copy from the host, which is an error during a capture.
FORBIDDEN_OPERATORS = {
    aten._local_scalar_dense,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.item,
    aten.lift_fresh,
    aten.masked_select,
    aten.nonzero,
}


class ReplayGraph(TorchDispatchMode):
    """Records operator calls. On replay, scalars and shapes are frozen, and external tensors are read in place."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket not in FORBIDDEN_OPERATORS, f"{operator} cannot be captured"
        kwargs = kwargs or {}
        output = operator(*args, **kwargs)
        self._calls.append((operator, args, kwargs, output))
        return output

    def replay(self):
        replayed_tensors = {}  # by the id of the recorded tensor

        def get_replayed_tensor(tensor):
            return replayed_tensors.get(id(tensor), tensor)

        for operator, recorded_args, recorded_kwargs, recorded_output in self._calls:
            args, kwargs = tree_map_only(torch.Tensor, get_replayed_tensor, (recorded_args, recorded_kwargs))
            output = operator(*args, **kwargs)
            for recorded, replayed in zip(tree_leaves(recorded_output), tree_leaves(output), strict=True):
                replayed_tensors[id(recorded)] = replayed


def attend_with_cu_seqlens(attention, qkv):
    """Replace `VarlenAttention.attend`, reading the lengths from a tensor as the CUDA kernels do."""
    token_count = qkv.shape[1]
    return varlen_masked_attention(qkv, attention.cu_seqlens, token_count).reshape(1, token_count, -1)


class ReplayGraphCapturer:
    """A `GraphCapturer` that returns a `ReplayGraph`."""

    def run_and_capture(self, step):
        with patch.object(VarlenAttention, "attend", attend_with_cu_seqlens), ReplayGraph() as graph:
            step()
        return graph
