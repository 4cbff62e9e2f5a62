"""Adapters from other libraries match those libraries' outputs, and peft reads the adapters that Timbrel writes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.oracle_runner import run_oracle
from timbrel import Engine, Refused
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY
from timbrel.loader.weight_mapper import get_linear_weights, get_named_weights

pytestmark = pytest.mark.network

PEFT_VARIANTS = (
    "dora dora-rslora lora-bias bias-lora-only bias-all fan-in-fan-out embedding embedding-tied embedding-dora head "
    "saved-modules saved-embedding saved-head saved-tied tokens tokens-by-layer tokens-alone pissa pissa-dora olora "
    "gaussian loha lokr lokr-both lokr-whole raw-dora raw-saved-modules"
).split()
LYCORIS_VARIANTS = "lora rslora loha lokr lokr-both lokr-whole dora-rows dora-columns loha-dora difference".split()
SUPPORTED_ADAPTERS = [
    *(f"peft-{name}" for name in PEFT_VARIANTS),
    *(f"lycoris-{name}.safetensors" for name in LYCORIS_VARIANTS),
    *(f"diffusers-{name}" for name in ("metadata", "bare", "kohya.safetensors")),
    *(f"gguf-{name}.gguf" for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0")),
    *(f"mlx-{name}" for name in ("lora", "dora", "lora-embedding", "dora-embedding")),
]


@pytest.fixture(scope="module")
def float32_engine():
    return Engine("starter", "cpu", "float32")


@pytest.fixture(scope="module")
def oracle_directory(tmp_path_factory, float32_engine, flow_adapter, ar_adapter):
    """The libraries' adapters and two of Timbrel's, each with its reference outputs in a ".expected" file."""
    directory = tmp_path_factory.mktemp("oracles")
    norm_adapter = directory / "norm.safetensors"
    save_file({"model.layers.3.input_layernorm.diff": torch.full([192], 0.2)}, norm_adapter)
    float32_engine.set_adapters(
        [(flow_adapter, 0.7), (ar_adapter, -0.4), (BUILT_IN_ADAPTERS_DIRECTORY / "deeper", 1.5), norm_adapter]
    )
    float32_engine.bake(directory / "baked")
    for name in ("deeper", "storyteller"):  # the flow component of one, and the AR component of the other
        shutil.copytree(BUILT_IN_ADAPTERS_DIRECTORY / name, directory / "trained", dirs_exist_ok=True)
    run_oracle("write_adapters.py", directory, [directory / "trained", directory / "baked"])
    return directory


@pytest.fixture
def input_ids(oracle_directory):
    return load_file(oracle_directory / "ids")["ids"]


@pytest.fixture
def compute_logits(float32_engine, input_ids):
    """A function that activates a stack, and returns the AR model's logits for the oracles' input."""

    def compute_stack_logits(*entries):
        float32_engine.set_adapters(entries)
        return float32_engine.model.ar.compute_sequence_logits(input_ids)

    return compute_stack_logits


def load_expected(adapter_path):
    return load_file(adapter_path.with_suffix(".expected"))


def assert_weights_close(actual, expected):
    common_names = actual.keys() & expected.keys()
    assert len(common_names) > 5
    torch.testing.assert_close(
        {name: actual[name] for name in common_names},
        {name: expected[name] for name in common_names},
        atol=2e-6,
        rtol=0,
    )


@pytest.mark.parametrize("name", SUPPORTED_ADAPTERS)
class TestSupportedAdapter:
    def test_logits_match_source_library(self, oracle_directory, compute_logits, name):
        expected = load_expected(oracle_directory / name)["logits"]
        assert (compute_logits() - expected).abs().max() > 0.02
        torch.testing.assert_close(compute_logits(oracle_directory / name), expected, atol=1e-3, rtol=0)

    def test_decoder_logits_match_source_library(self, float32_engine, oracle_directory, input_ids, name):
        """The decoder runner has its own copy of the LM head."""
        expected = load_expected(oracle_directory / name)["logits"]
        vocabulary = float32_engine.model.vocabulary
        allowed_token_ids = [*vocabulary.content_token_ids, *vocabulary.stop_token_ids]
        float32_engine.set_adapters([oracle_directory / name])
        with float32_engine.locked() as context:
            context.memory.truncate(0)
            logits = context.decoder.feed(input_ids[0].tolist())
        torch.testing.assert_close(logits, expected[0, -1, allowed_token_ids], atol=1e-3, rtol=0)

    def test_zero_strength_restores_base_logits(self, float32_engine, oracle_directory, compute_logits, name):
        base_logits = compute_logits()
        float32_engine.set_adapters([oracle_directory / name])
        assert torch.equal(compute_logits((oracle_directory / name, 0)), base_logits)


@pytest.mark.parametrize("name", SUPPORTED_ADAPTERS[::4])
def test_zip_archive_loads_regardless_of_suffix(float32_engine, oracle_directory, tmp_path, name):
    zip_path = Path(shutil.make_archive(tmp_path / "a", "zip", oracle_directory, name))
    archive_path = zip_path.rename(tmp_path / "a.safetensors")
    assert (
        float32_engine.load_adapter(archive_path).digest == float32_engine.load_adapter(oracle_directory / name).digest
    )


@pytest.mark.parametrize("name", ["peft-dora", "peft-pissa", "peft-saved-embedding", "lycoris-loha.safetensors"])
def test_baked_adapter_matches_its_stack(float32_engine, oracle_directory, compute_logits, tmp_path, name):
    stack_logits = compute_logits(
        (oracle_directory / name, 0.6),
        (oracle_directory / "peft-lora-bias", -0.5),
        (oracle_directory / "mlx-lora-embedding", 1),
    )
    float32_engine.bake(tmp_path / "baked.zip")
    torch.testing.assert_close(compute_logits(tmp_path / "baked.zip"), stack_logits, atol=1e-3, rtol=0)


def test_unsupported_feature_is_named_in_error(float32_engine, oracle_directory):
    paths = list(oracle_directory.glob("*-refused-*"))
    assert len(paths) == 8
    for path in paths:
        _, _, feature_name = path.stem.partition("refused-")
        with pytest.raises(Refused) as error_info:
            float32_engine.load_adapter(path)
        assert feature_name in str(error_info.value).replace(str(path), "")


@pytest.mark.parametrize("name", ["peft-vocoder", "peft-vocoder-dora"])
def test_merged_convolutions_match_peft(float32_engine, oracle_directory, name):
    float32_engine.set_adapters([oracle_directory / name])
    assert_weights_close(get_named_weights(float32_engine.model.vocoder), load_expected(oracle_directory / name))


def test_stack_matches_peft(float32_engine, oracle_directory, compute_logits):
    stack_directory = oracle_directory / "stack"
    strengths = json.loads((stack_directory / "strengths.json").read_text())
    expected = load_expected(stack_directory)
    entries = []
    for component in ("ar", "flow"):
        entries += [(stack_directory / component / name, strength) for name, strength in strengths.items()]
    torch.testing.assert_close(compute_logits(*entries), expected["logits"], atol=2e-4, rtol=0)
    assert_weights_close(get_named_weights(float32_engine.model.flow), expected)


@pytest.mark.parametrize("name", ["trained", "baked"])
def test_peft_reads_exported_adapter(float32_engine, oracle_directory, compute_logits, name):
    expected = load_expected(oracle_directory / name)
    torch.testing.assert_close(compute_logits(oracle_directory / name), expected["logits"], atol=2e-4, rtol=0)
    flow_weights = get_linear_weights(float32_engine.model.flow)
    assert_weights_close({f"{path}.weight": weight for path, weight in flow_weights.items()}, expected)


@pytest.mark.parametrize("name", ["gguf-Q8_0.gguf", "lycoris-loha.safetensors"])
def test_file_truncated_at_any_length_is_rejected(float32_engine, oracle_directory, tmp_path, name):
    content = (oracle_directory / name).read_bytes()
    for length in (5, 30, 200, 3000, len(content) // 2, len(content) - 64):
        truncated_path = tmp_path / f"{length}-{name}"
        truncated_path.write_bytes(content[:length])
        with pytest.raises(Refused, match="cut short"):
            float32_engine.load_adapter(truncated_path)
