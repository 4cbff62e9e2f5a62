"""Quantized checkpoints that other libraries wrote load to the weights that those libraries dequantize."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.lora import FLOW_BLOCKS, create_lora_tensors, save_adapter
from support.oracle_runner import run_oracle
from timbrel import Engine, Refused, quantize_model
from timbrel.layers.quantized_linear import find_quantized_layers
from timbrel.layers.quantized_tensor import fake_quantize_nvfp4
from timbrel.library.catalog.vevo2 import AR_DIRECTORY
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.library.models import is_model_path
from timbrel.loader.gguf import GgufFile
from timbrel.loader.weight_mapper import get_named_weights

pytestmark = pytest.mark.network

# Each supported checkpoint, with the memory that its quantized layers may use.
MAX_BITS_PER_WEIGHT = {
    **dict.fromkeys("ct-FP8 ct-FP8_DYNAMIC ct-FP8_BLOCK deepseek-fp8 ct-MXFP8A16 ct-W8A8 ct-W8A16".split(), 9),
    **dict.fromkeys("ct-MXFP4A16 gpt-oss-mxfp4 ct-NVFP4A16 ct-NVFP4 ct-W4A16 ct-W4A16_ASYM ct-W3A16".split(), 6.1),
    **dict.fromkeys("mlx-4 mlx-3 mlx-mxfp4 mlx-nvfp4 bnb-nf4 bnb-nf4-double bnb-fp4-double awq".split(), 6.1),
    **dict.fromkeys("gptq-4 gptq-3 gptq-order gptq-v2 modelopt-W4A16_NVFP4 modelopt-NVFP4_DEFAULT".split(), 6.3),
    **dict.fromkeys("mlx-6 mlx-8 mlx-mxfp8 gptq-8 audiocpp.gguf".split(), 10),
    "ct-mixed": 8,
    **{f"modelopt-{name}": 9 for name in ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8_DEFAULT")},
    **{f"gguf-{name}.gguf": 6 for name in ("Q4_0", "Q4_1", "MXFP4")},
    **{f"gguf-{name}.gguf": 10 for name in ("Q8_0", "Q5_0", "Q5_1")},
    "timbrel-int8": 8.5,
    "timbrel-int4": 4.5,
    "timbrel-fp8": 8.2,
}
SYNTHESIS_CHECKPOINTS = (
    "mlx-4 ct-FP8 ct-FP8_DYNAMIC ct-FP8_BLOCK ct-MXFP4A16 ct-MXFP8A16 ct-NVFP4A16 ct-NVFP4 ct-W8A16 ct-W4A16 awq "
    "gptq-order bnb-nf4-double gguf-Q4_0.gguf audiocpp.gguf ct-mixed"
).split()
INPUT_IDS = torch.arange(40, 60)[None]
LAYER = "model.layers.2.mlp.down_proj"


@pytest.fixture(scope="module")
def oracle_directory(tmp_path_factory):
    """The libraries' checkpoints and three of Timbrel's, each with its dequantized weights in a ".expected" file."""
    directory = tmp_path_factory.mktemp("quantizers")
    timbrel_models = {quant_type: directory / f"timbrel-{quant_type}" for quant_type in ("int8", "int4", "fp8")}
    for quant_type, path in timbrel_models.items():
        quantize_model("starter", quant_type, path)
    run_oracle("write_quantized_models.py", directory, timbrel_models.values())
    return directory


def get_quantized_weights(engine):
    return [weight for layer in find_quantized_layers(engine.model.ar) for weight in layer.shard_weights]


class TestSupportedCheckpoint:
    @pytest.fixture(scope="class", params=MAX_BITS_PER_WEIGHT)
    @classmethod
    def checkpoint_path(cls, oracle_directory, request):
        return oracle_directory / request.param

    @pytest.fixture(scope="class")
    @classmethod
    def quantized_engine(cls, checkpoint_path):
        return Engine(checkpoint_path, "cpu", "float32")

    @pytest.fixture(scope="class")
    @classmethod
    def expected_weights(cls, checkpoint_path):
        return load_file(checkpoint_path.with_suffix(".expected"))

    @pytest.fixture(scope="class")
    @classmethod
    def dense_engine(cls, expected_weights):
        """The starter, with the weights that the source library dequantized."""
        engine = Engine("starter", "cpu", "float32")
        weights = get_named_weights(engine.model.ar)
        for path, expected in expected_weights.items():
            weights[f"{path}.weight"].copy_(expected)
        return engine

    @pytest.fixture
    def tolerance(self, checkpoint_path):
        """The relative tolerance of a weight. Some libraries dequantize in 16 bits."""
        return 2**-8 if re.search("(?i)fp4|gptq|timbrel|mixed", checkpoint_path.name) else 2**-15

    def test_is_recognized_as_model(self, checkpoint_path):
        assert is_model_path(checkpoint_path)

    def test_stays_quantized_in_memory(self, checkpoint_path, quantized_engine):
        weights = get_quantized_weights(quantized_engine)
        assert len(weights) == (35 if checkpoint_path.name == "ct-mixed" else 49)
        bit_count = 8 * sum(weight.nbytes for weight in weights)
        element_count = sum(math.prod(weight.shape) for weight in weights)
        assert bit_count <= MAX_BITS_PER_WEIGHT[checkpoint_path.name] * element_count

    def test_keeps_base_model_fingerprint(self, quantized_engine, dense_engine):
        assert quantized_engine.model_fingerprint == dense_engine.model_fingerprint

    def test_weights_match_source_library(self, quantized_engine, expected_weights, tolerance):
        with quantized_engine.locked() as context:
            for path, expected in expected_weights.items():
                torch.testing.assert_close(
                    context.targets.get_float32_weight(path), expected, rtol=tolerance, atol=2e-5
                )

    def test_logits_match_dense_model(self, quantized_engine, dense_engine, tolerance):
        if any(weight.input_scale for weight in get_quantized_weights(quantized_engine)):
            pytest.skip("the format also quantizes activations")
        with quantized_engine.locked() as context, dense_engine.locked() as dense_context:
            dense_context.decoder.refresh_lm_head()
            for token_ids in (INPUT_IDS[0].tolist(), [7], [8, 9, 10]):  # each length selects a different kernel
                logits = context.decoder.feed(token_ids)
                expected = dense_context.decoder.feed(token_ids)
                assert (logits - expected).norm() < 4 * tolerance * expected.norm()


@pytest.mark.parametrize("name", SYNTHESIS_CHECKPOINTS)
def test_quantized_starter_is_intelligible(oracle_directory, engine, name, tmp_path):
    """The speech is transcribed by the starter's own small Whisper."""
    audio_path = tmp_path / "take.wav"
    Engine(oracle_directory / name, "cpu").say("Please open the window.", seed=1).save(audio_path)
    transcribed_words = set(re.findall(r"\w+", engine.transcribe(audio_path).lower()))
    assert len(transcribed_words & {"please", "open", "the", "window"}) >= 3


def test_nvfp4_activation_quantization_matches_compressed_tensors(oracle_directory):
    activations = load_file(oracle_directory / "ct-NVFP4.inputs")
    torch.testing.assert_close(fake_quantize_nvfp4(activations["inputs"], 100.0), activations["rounded"])


def test_nvfp4_layer_quantizes_its_inputs(oracle_directory):
    activations = load_file(oracle_directory / "ct-NVFP4.inputs")
    w4a4_layer = Engine(oracle_directory / "ct-NVFP4", "cpu", "float32").model.ar.blocks[0].mlp.down_proj
    w4a16_layer = Engine(oracle_directory / "ct-NVFP4A16", "cpu", "float32").model.ar.blocks[0].mlp.down_proj
    torch.testing.assert_close(
        w4a4_layer(activations["inputs"]), w4a16_layer(activations["rounded"]), rtol=1e-4, atol=1e-4
    )


def test_ggml_block_types_match_gguf_package(oracle_directory):
    file = GgufFile(oracle_directory / "blocks.gguf")
    expected = load_file(oracle_directory / "blocks.expected")
    assert len(expected) == 6
    for name, weight in file.iter_tensors(list(expected)):
        torch.testing.assert_close(weight.dequantize(), expected[name], rtol=1e-5, atol=1e-4)


def test_quantized_ar_checkpoint_loads_inside_model_directory(oracle_directory, starter_copy):
    checkpoint_path = oracle_directory / "gptq-order"
    (starter_copy / AR_DIRECTORY / MODEL_WEIGHTS_FILE_NAME).unlink()
    shutil.copytree(checkpoint_path, starter_copy / AR_DIRECTORY, dirs_exist_ok=True)
    logits = Engine(starter_copy, "cpu").model.ar.compute_sequence_logits(INPUT_IDS)
    expected = Engine(checkpoint_path, "cpu").model.ar.compute_sequence_logits(INPUT_IDS)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("name", "message_pattern"),
    [
        ("refused-mxfp6", r"_proj\.weight_packed has shape"),
        ("refused-gguf-TQ2_0.gguf", r"down_proj\.weight is stored as GGUF's type 35"),
    ],
)
def test_unsupported_format_is_rejected(oracle_directory, name, message_pattern):
    with pytest.raises(Refused, match=message_pattern):
        Engine(oracle_directory / name, "cpu")


@pytest.mark.parametrize(
    ("name", "suffix", "replacement", "message_pattern"),
    [
        ("awq", "pre_quant_scale", torch.ones(512), f"{LAYER}.pre_quant_scale belongs to ModelOpt's AWQ"),
        ("awq", "qzeros", None, f"{LAYER}.qzeros is missing"),
        ("awq", "scales", torch.ones(8, 5), rf"{LAYER}.scales has shape \[8, 5\]"),
        ("gptq-order", "g_idx", torch.full([512], 8).int(), rf"{LAYER}.g_idx has a group index outside \[0, 7\]"),
        ("ct-FP8", "weight_scale", None, f"{LAYER}.weight is stored as F8_E4M3, which is not supported without"),
        ("ct-FP8", "weight", torch.ones(192, 512).to(torch.float8_e5m2), f"{LAYER}.weight is stored as F8_E5M2"),
        ("ct-W8A8", "SCB", torch.ones(192), "bitsandbytes in 8 bits"),
        ("ct-NVFP4", "weight_global_scale", torch.zeros(1), "weight_global_scale is not one positive number"),
        ("bnb-nf4", "weight.absmax", torch.ones(3), f"{LAYER}.weight.absmax has shape"),
        (
            "bnb-nf4",
            "weight.quant_state.bitsandbytes__nf4",
            torch.tensor(list(b'{"shape": [192, 512], "blocksize": 0}'), dtype=torch.uint8),
            f"{LAYER}.weight.quant_state.*“blocksize” is 0",
        ),
    ],
)
def test_invalid_tensor_is_named_in_error(oracle_directory, tmp_path, name, suffix, replacement, message_pattern):
    directory = shutil.copytree(oracle_directory / name, tmp_path / name)
    [weights_path] = directory.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(weights_path).items()}
    if replacement is None:
        del tensors[f"{LAYER}.{suffix}"]
    else:
        tensors[f"{LAYER}.{suffix}"] = replacement
    save_file(tensors, weights_path)
    with pytest.raises(Refused, match=message_pattern):
        Engine(directory, "cpu")


@pytest.mark.parametrize(
    ("name", "overrides", "message_pattern"),
    [
        ("awq", {"version": "gemv"}, "qweight is in AWQ's “gemv” order"),
        ("ct-W4A16", {"transform_config": {"apply": [{"location": "input"}]}}, "rotates activations"),
    ],
)
def test_unsupported_quantization_config_is_rejected(oracle_directory, tmp_path, name, overrides, message_pattern):
    directory = shutil.copytree(oracle_directory / name, tmp_path / name)
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] |= overrides
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(Refused, match=message_pattern):
        Engine(directory, "cpu")


@pytest.mark.parametrize("fraction", [0, 0.0001, 0.01, 0.99])
def test_truncated_audio_cpp_file_is_rejected(oracle_directory, tmp_path, fraction):
    content = (oracle_directory / "audiocpp.gguf").read_bytes()
    truncated_path = tmp_path / "truncated.gguf"
    truncated_path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(Refused, match="cut short"):
        Engine(truncated_path, "cpu")


class TestRescaledCheckpoint:
    """AWQ and SmoothQuant rescale channels, so an adapter for the original model would compute the wrong delta."""

    @pytest.fixture(scope="class", params=["awq", "smoothquant"])
    @classmethod
    def rescaled_engine(cls, oracle_directory, tmp_path_factory, request):
        directory = tmp_path_factory.mktemp("rescaled") / "starter-rescaled"
        if request.param == "awq":
            shutil.copytree(oracle_directory / "awq", directory)
        else:
            shutil.copytree(oracle_directory / "ct-W8A16", directory)
            (directory / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
        return Engine(directory, "cpu")

    @pytest.mark.parametrize("base_model", [None, "", "RMSnow/Vevo2", "models/starter"])
    def test_refuses_adapter_for_another_checkpoint(self, rescaled_engine, tmp_path, base_model):
        save_adapter(tmp_path, create_lora_tensors(rescaled_engine.model), base_model_name_or_path=base_model)
        with pytest.raises(Refused, match="rescaled the weights of starter-rescaled"):
            rescaled_engine.load_adapter(tmp_path)

    @pytest.mark.parametrize(
        "base_model", ["someone/starter-rescaled", r"C:\models\starter-rescaled", "starter-rescaled/"]
    )
    def test_accepts_adapter_that_names_it(self, rescaled_engine, tmp_path, base_model):
        save_adapter(tmp_path, create_lora_tensors(rescaled_engine.model), base_model_name_or_path=base_model)
        assert rescaled_engine.load_adapter(tmp_path).component_names == ("AR",)

    def test_accepts_adapter_for_component_that_is_not_rescaled(self, rescaled_engine, tmp_path):
        save_adapter(tmp_path, create_lora_tensors(rescaled_engine.model, FLOW_BLOCKS))
        assert rescaled_engine.load_adapter(tmp_path).component_names == ("flow",)
