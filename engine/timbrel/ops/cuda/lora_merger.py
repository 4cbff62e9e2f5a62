"""The host side of merge.cu, which merges the LoRA deltas of an adapter stack in one launch."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from timbrel.adapters.merge import MergeTarget
from timbrel.adapters.rounding import DITHER_PERIOD, get_dither_table
from timbrel.adapters.stack import Adapter, ScaledAdapter
from timbrel.ops.cuda.launcher import Launcher

BLOCKS_PER_TARGET = 32
THREAD_COUNT = 256
# The `LoraFactors` struct: the addresses of `lora_b` and `lora_a`, the rank, and the scale as a float64.
FACTOR_WORD_COUNT = 4
SCALE_WORD_INDEX = 3


class LoraMerger:
    """Builds the argument tables of the merge kernel, caching each adapter's share of them."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._rows_by_path: dict[str, int] = {}
        self._factor_tables = weakref.WeakKeyDictionary[Adapter, NDArray[np.int64]]()

    def merge_adapters(self, targets: Sequence[MergeTarget], adapters: Sequence[ScaledAdapter]) -> bool:
        """Set each target's active weight to its base weight plus the LoRA deltas. Returns False on overflow."""
        target_structs = np.array(
            [
                (target.active_weight.data_ptr(), target.base_weight.data_ptr(), *target.active_weight.shape)
                for target in targets
            ],
            np.int64,
        )
        rows = [self._rows_by_path.setdefault(target.path, len(self._rows_by_path) + 1) for target in targets]
        factors = np.zeros((len(targets), len(adapters), FACTOR_WORD_COUNT), np.int64)
        for index, entry in enumerate(adapters):
            table = self._get_factor_table(entry.adapter)
            # A path that was registered after the table was built is not one of this adapter's.
            factors[:, index] = table[np.where(np.less(rows, len(table)), rows, 0)]
            factors.view(np.float64)[:, index, SCALE_WORD_INDEX] *= entry.strength

        # One host-to-device copy carries both tables and the zeroed overflow flag.
        host_words = np.concatenate([target_structs.ravel(), factors.ravel(), [0]])
        first_weight = targets[0].active_weight
        words = torch.from_numpy(host_words).to(first_weight.device)
        factor_table = words[target_structs.size :]
        dither = get_dither_table(first_weight.dtype, first_weight.device)
        has_overflow = words[-1:]
        grid = BLOCKS_PER_TARGET, len(targets)
        self._launch(
            "merge", grid, THREAD_COUNT, words, factor_table, len(adapters), dither, DITHER_PERIOD, has_overflow
        )
        return not has_overflow.item()

    def _get_factor_table(self, adapter: Adapter) -> NDArray[np.int64]:
        """Return the adapter's `LoraFactors` at strength 1, indexed by `_rows_by_path`. Row 0 has rank 0."""
        table = self._factor_tables.get(adapter)
        if table is None:
            rows = [self._rows_by_path.setdefault(path, len(self._rows_by_path) + 1) for path in adapter.lora_deltas]
            deltas = adapter.lora_deltas.values()
            integer_fields = [(delta.lora_b.data_ptr(), delta.lora_a.data_ptr(), delta.rank) for delta in deltas]
            table = np.zeros((len(self._rows_by_path) + 1, FACTOR_WORD_COUNT), np.int64)
            table[rows, :SCALE_WORD_INDEX] = np.reshape(integer_fields, (-1, SCALE_WORD_INDEX))
            table.view(np.float64)[rows, SCALE_WORD_INDEX] = [delta.scale for delta in deltas]
            self._factor_tables[adapter] = table
        return table
