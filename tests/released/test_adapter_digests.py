"""Adapter digests are stored in the history and order the merge, so each delta type's digest must never change."""

import pytest
import torch

from timbrel.adapters.deltas import DenseDelta, DoraDelta, LoHaDelta, LoKrDelta, LoraDelta, ReplacementDelta, SumDelta
from timbrel.adapters.stack import Adapter


def create_matrix(row_count, column_count, first_value=0):
    """Return consecutive multiples of 1/8, which are exact in float32."""
    return (torch.arange(row_count * column_count) + first_value).reshape(row_count, column_count) / 8


FIRST_LORA = LoraDelta(create_matrix(2, 4), create_matrix(4, 2, 1), 0.5)
SECOND_LORA = LoraDelta(create_matrix(2, 4, 2), create_matrix(4, 2, 3), 2.0)
DELTAS = {
    "lora": FIRST_LORA,
    "loha": LoHaDelta(FIRST_LORA, SECOND_LORA),
    "lokr": LoKrDelta(create_matrix(2, 2), create_matrix(2, 2, 1)),
    "dora": DoraDelta(FIRST_LORA, create_matrix(4, 1, 8)),
    "difference": DenseDelta(create_matrix(4, 4)),
    "replacement": ReplacementDelta(create_matrix(4, 4)),
    "row replacement": ReplacementDelta(create_matrix(2, 4), torch.tensor([1, 3])),
    "sum": SumDelta(FIRST_LORA, DenseDelta(create_matrix(4, 4))),
}
DELTA_DIGESTS = {
    "lora": "f3c74610a2e051ca81bf12dd71f48a7398a8cd8ef5430679256065658ae75ff5",
    "loha": "e4f1290d00ced6704f27c7fc73bc5b3376fa9856a7dff45e83aedb3b672a549c",
    "lokr": "40d1aa02a029114a20538a50afa94d6bcbef3b47d68c7f764f77fc82511f2f89",
    "dora": "9082cb89c1053c08598912d7198db49be9d95ab0f1ae9f7e269cd728cad699e8",
    "difference": "6eb31a5cf235ba1b7a899159f7b4505d503ba849ffc1d5da5ef44e2f67700973",
    "replacement": "0cdc4b4e22fbb3e31fa07bc156b16e7da45ff9493857e109a075c185b2a16ac4",
    "row replacement": "9041956a81a5fc8af8a0a5dd996d647ea06fe086698c069caab3e16b53d37a6f",
    "sum": "61a50a9bbae479bd9943a3bdc125b6ea5496ac576b3823354a39e6c07764d44b",
}
BUILT_IN_DIGESTS = {
    "announcer": "6299b6e67622a3961f78549ef672d6b8dd4e01336c43935bd992696737574d7e",
    "brighter": "e08a0bca8d050e7762fa042f593cbaa4fc3103df83320b8523169d72ae713536",
    "deeper": "ac61e0b326e91baa55abeb6a367290e18200766724f081158b8fd420a8a2897a",
    "storyteller": "c30a600acf89e4f2b8bf6b83224e62cc7d3c372b803af3c2ab5c458037249e54",
}


@pytest.mark.parametrize("delta_name", DELTAS)
def test_delta_digest_matches_release(delta_name):
    adapter = Adapter("adapter", {"model.layers.0.self_attn.q_proj": DELTAS[delta_name]}, 0)
    assert adapter.digest == DELTA_DIGESTS[delta_name]


@pytest.mark.parametrize("adapter_name", BUILT_IN_DIGESTS)
def test_built_in_adapter_digest_matches_release(engine, adapter_name):
    assert engine.load_adapter(adapter_name).digest == BUILT_IN_DIGESTS[adapter_name]
