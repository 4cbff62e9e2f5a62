"""Loading a model: validation of its files, checkpoint layout variants, and device and dtype selection."""

import json
import os
import pickle
import shutil
from contextlib import contextmanager
from dataclasses import astuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from timbrel import Engine, Refused
from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY, PROSODY_TOKENIZER_DIRECTORY, VOCODER_DIRECTORY
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.loader.device import resolve_device_config
from timbrel.models.vevo2.config import read_model_config
from timbrel.models.vevo2.files import ModelFiles

AR_CONFIG_NAME = f"{AR_DIRECTORY}/config.json"


@contextmanager
def edit_tensors(component_directory):
    """Yield the state dict of a component, and save it afterwards."""
    path = component_directory / MODEL_WEIGHTS_FILE_NAME
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def update_json(path, **overrides):
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def compute_logits(model):
    """Return the logits after a prefill and after one decode step."""
    with Engine(model, "cpu", "float32").locked() as context:
        prefill_logits = context.decoder.feed(list(range(40, 60)))
        return torch.stack([prefill_logits, context.decoder.feed([7])])


@pytest.fixture(scope="module")
def starter_logits():
    return compute_logits("starter")


def test_one_error_lists_every_mismatch(starter_copy):
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        del tensors["model.layers.3.self_attn.k_proj.bias"]
        tensors["model.norm.weight"] = torch.ones(7)
    with edit_tensors(starter_copy / FLOW_DIRECTORY) as tensors:
        tensors["extra.weight"] = torch.ones(1)
    with edit_tensors(starter_copy / PROSODY_TOKENIZER_DIRECTORY) as tensors:
        tensors["encoder.1.bias"] = torch.ones(48, dtype=torch.int8)
    vocoder_path = starter_copy / VOCODER_DIRECTORY / MODEL_WEIGHTS_FILE_NAME
    os.truncate(vocoder_path, 100_000)
    (starter_copy / AR_DIRECTORY / "tokenizer.json").unlink()

    with pytest.raises(Refused) as error_info:
        Engine(starter_copy, "cpu")

    message = str(error_info.value)
    assert "model.layers.3.self_attn.k_proj.bias is missing" in message
    assert "model.norm.weight has shape [7], not [192]" in message
    assert "extra.weight is unexpected" in message
    assert "encoder.1.bias is stored as I8" in message
    assert f"{vocoder_path} is cut short" in message
    assert "tokenizer.json" in message


def test_downloaded_whisper_is_validated_on_load(tiny_model_directory, tmp_path, monkeypatch):
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    whisper_directory = (model_directory / "whisper").rename(tmp_path / "downloaded")
    with edit_tensors(whisper_directory) as tensors:
        del tensors["model.encoder.conv1.bias"]
    monkeypatch.setattr("timbrel.models.asr.service.fetch_whisper", lambda *_: whisper_directory)
    model = Engine(model_directory, "cpu").model
    with pytest.raises(Refused, match=r"conv1\.bias is missing"):
        model.asr.get_whisper().get_encoder()


@pytest.mark.parametrize(
    ("file_name", "overrides", "message_pattern"),
    [
        (AR_CONFIG_NAME, {"hidden_size": "big"}, r'config\.json: “hidden_size” is "big" .*integer'),
        (AR_CONFIG_NAME, {"hidden_size": 0}, r"config\.json: “hidden_size” is 0 .*greater than 0"),
        (AR_CONFIG_NAME, {"rms_norm_eps": True}, r"config\.json: “rms_norm_eps” is true"),
        (AR_CONFIG_NAME, {"rope_scaling": {"type": "yarn"}}, "“rope_scaling”"),
        (AR_CONFIG_NAME, {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        (AR_CONFIG_NAME, {"num_attention_heads": 5}, "the AR model's attention heads"),
        (f"{VOCODER_DIRECTORY}/config.json", {"model": 3}, "no “model.vocos” section"),
        ("timbrel.json", {"temperature": 0}, r"timbrel\.json: “temperature” is 0"),
        ("timbrel.json", {"quality": "perfect"}, r'timbrel\.json: “quality” is "perfect"'),
        ("timbrel.json", {"noise_above_hz": -1}, r"timbrel\.json: “noise_above_hz” is -1"),
        ("timbrel.json", {"sings": "no"}, r'timbrel\.json: “sings” is "no"'),
    ],
)
def test_invalid_config_is_named_in_error(starter_copy, file_name, overrides, message_pattern):
    update_json(starter_copy / file_name, **overrides)
    with pytest.raises(Refused, match=message_pattern):
        Engine(starter_copy, "cpu")


def test_timbrel_json_keys_are_stable(starter_copy):
    values = {
        "temperature": 0.5,
        "flow_steps": 7,
        "quality": "draft",
        "phase_rounds": 3,
        "noise_above_hz": 4000,
        "code_letters": "ab",
        "longest_reference_seconds": 9,
        "languages": ("de",),
        "repetition_penalty": 1.2,
        "sings": False,
        "allows_derivatives": True,
    }
    (starter_copy / "timbrel.json").write_text(json.dumps(values))
    assert astuple(read_model_config(ModelFiles(starter_copy)).generation) == tuple(values.values())


def write_plain_pickle(value, path):
    path.write_bytes(pickle.dumps(value, protocol=2))


@pytest.mark.parametrize("write_pickle", [torch.save, write_plain_pickle])
def test_pickled_code_is_never_executed(starter_copy, tmp_path, write_pickle):
    marker_path = tmp_path / "executed"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    write_pickle({"mean": DirectoryCreator()}, starter_copy / FLOW_DIRECTORY / "whisper_stats.pt")
    with pytest.raises(Refused, match="contains code"):
        Engine(starter_copy, "cpu")
    assert not marker_path.exists()


def test_loaded_model_is_independent_of_its_files(starter_copy, engine):
    copy_engine = Engine(starter_copy, "cpu")
    for path in starter_copy.rglob(MODEL_WEIGHTS_FILE_NAME):
        os.truncate(path, 0)
    assert (copy_engine.say("Hello.", seed=1).samples == engine.say("Hello.", seed=1).samples).all()


@pytest.mark.parametrize("name_fragment", ["_proj.weight", "mlp."])
def test_transposition_is_inferred_from_non_square_weights(starter_copy, starter_logits, name_fragment):
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        tensors.update({name: tensor.T.contiguous() for name, tensor in tensors.items() if name_fragment in name})
    assert torch.equal(compute_logits(starter_copy), starter_logits)


def test_square_weight_with_ambiguous_transposition_is_rejected(starter_copy):
    name = "model.layers.0.self_attn.k_proj.weight"
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        tensors[name] = tensors[name].T.contiguous()
    with pytest.raises(Refused, match=r"layers\.0\.self_attn\.q_proj\.weight is square"):
        Engine(starter_copy, "cpu")


def test_optional_attention_output_bias_is_applied(starter_copy, starter_logits):
    """A bias on v_proj passes through attention unchanged, so an equivalent one on o_proj can replace it."""
    attention = "model.layers.0.self_attn"
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        value_bias = tensors[f"{attention}.v_proj.bias"]
        bias_per_query_head = value_bias.float().view(2, -1).repeat_interleave(2, 0).flatten()
        tensors[f"{attention}.o_proj.bias"] = tensors[f"{attention}.o_proj.weight"].float() @ bias_per_query_head
        value_bias.zero_()
    torch.testing.assert_close(compute_logits(starter_copy), starter_logits, rtol=1e-4, atol=1e-4)


def test_optional_mlp_bias_is_applied(starter_copy, starter_logits):
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        tensors["model.layers.1.mlp.up_proj.bias"] = torch.ones(512)
    assert (compute_logits(starter_copy) - starter_logits).abs().amax(1).min() > 0.1


def test_untied_lm_head_is_loaded(starter_copy, starter_logits):
    update_json(starter_copy / AR_CONFIG_NAME, tie_word_embeddings=False)
    with edit_tensors(starter_copy / AR_DIRECTORY) as tensors:
        tensors["lm_head.weight"] = 2 * tensors["model.embed_tokens.weight"]
    torch.testing.assert_close(compute_logits(starter_copy), 2 * starter_logits)


@pytest.mark.parametrize(("parameter", "value"), [("model", "nowhere"), ("device", "tpu"), ("dtype", "int3")])
def test_unknown_engine_argument_is_named_in_error(parameter, value):
    with pytest.raises(Refused, match=value):
        Engine(**{parameter: value})


@pytest.mark.parametrize("dtype_name", ["float32", "float16", "bfloat16"])
def test_model_runs_in_requested_dtype(dtype_name):
    engine = Engine("starter", "cpu", dtype_name)
    expected_dtype = getattr(torch, dtype_name)
    assert engine.model.ar.blocks[0].mlp.down_proj.weight.dtype == expected_dtype
    assert engine.model.flow.diff_estimator.blocks[0].mlp.down_proj.weight.dtype == expected_dtype
    assert 0.3 < engine.say("Hello.", seed=1, steps=2).seconds < 2


@pytest.mark.parametrize(("has_avx512_bf16", "expected_dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_depends_on_cpu_features(monkeypatch, has_avx512_bf16, expected_dtype):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_avx512_bf16})
    assert resolve_device_config("cpu", "auto").dtype == expected_dtype


def test_auto_device_falls_back_to_cpu_without_cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("shutil.which", lambda name: name)
    device_config = resolve_device_config("auto", "auto")
    assert device_config.device.type == "cpu"
    assert "Install a CUDA build" in device_config.note


def test_cuda_device_is_rejected_without_cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(Refused, match="built without CUDA"):
        resolve_device_config("cuda", "auto")


def test_auto_device_falls_back_to_cpu_if_gpu_has_no_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    monkeypatch.setattr("shutil.which", lambda name: name)
    device_config = resolve_device_config("auto", "auto")
    assert device_config.device.type == "cpu"
    assert "no kernel image" in device_config.note
    assert "Install" in device_config.note
