"""Loading adapter files: key conventions, configs, caching, and the rejection of invalid input."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from support.lora import FLOW_BLOCKS, PEFT_KEY_PREFIX, create_lora_tensors, save_adapter
from timbrel import Refused

Q_PROJ = f"{PEFT_KEY_PREFIX}model.layers.0.self_attn.q_proj"


@pytest.fixture
def tensors(engine):
    return create_lora_tensors(engine.model)


@pytest.fixture
def expected_digest(engine, tensors, tmp_path):
    """The digest of `tensors` in a standard PEFT directory."""
    return engine.load_adapter(save_adapter(tmp_path / "standard", tensors)).digest


@pytest.fixture
def flow_tensors(engine):
    return create_lora_tensors(engine.model, FLOW_BLOCKS)


@pytest.mark.parametrize(
    "rename_key",
    [
        lambda key: key.removeprefix(PEFT_KEY_PREFIX),
        lambda key: key.replace(PEFT_KEY_PREFIX, "_orig_mod."),
        lambda key: f"_orig_mod.{key}",
        lambda key: key.replace(PEFT_KEY_PREFIX, f"{PEFT_KEY_PREFIX}_orig_mod."),
        lambda key: key.replace(".self_attn", "._orig_mod.self_attn"),
        lambda key: key.replace(".weight", ".my_voice.weight"),
        lambda key: key.replace(f"{PEFT_KEY_PREFIX}model.", PEFT_KEY_PREFIX),
        lambda key: key.removesuffix(".weight"),
    ],
)
def test_peft_key_variants_load_identical_weights(engine, tensors, expected_digest, tmp_path, rename_key):
    directory = save_adapter(tmp_path / "renamed", {rename_key(key): tensor for key, tensor in tensors.items()})
    assert engine.load_adapter(directory).digest == expected_digest


@pytest.mark.parametrize("suffix_template", [".lora_{}", ".lora.{}", "_lora.{}", ".lora_linear_layer.{}"])
def test_comfyui_key_variants_load_identical_weights(engine, tensors, expected_digest, tmp_path, suffix_template):
    comfyui_tensors = {}
    for key, tensor in tensors.items():
        module, _, factor = key.removeprefix(PEFT_KEY_PREFIX).partition(".lora_")
        suffix = suffix_template.format("down" if factor == "A.weight" else "up")
        comfyui_tensors[f"diffusion_model.{module}{suffix}.weight"] = tensor
        comfyui_tensors[f"diffusion_model.{module}.alpha"] = torch.tensor(8)
    path = tmp_path / "comfy.safetensors"
    save_file(comfyui_tensors, path)
    assert engine.load_adapter(path).digest == expected_digest


@pytest.mark.parametrize("file_name", ["adapter_model.safetensors", "adapter_config.json"])
def test_path_of_standard_file_loads_its_directory(engine, ar_adapter, file_name):
    adapter = engine.load_adapter(ar_adapter / file_name)
    assert adapter.digest == engine.load_adapter(ar_adapter).digest
    assert adapter.name == ar_adapter.name
    assert adapter.notes == ()


def test_renamed_weights_file_uses_adjacent_config(engine, ar_adapter, tmp_path):
    directory = shutil.copytree(ar_adapter, tmp_path / "copy")
    path = (directory / "adapter_model.safetensors").rename(directory / "x.safetensors")
    assert engine.load_adapter(path).digest == engine.load_adapter(ar_adapter).digest


def test_file_without_config_reports_assumed_scale(engine, tensors, tmp_path):
    path = save_adapter(tmp_path, tensors) / "another.safetensors"
    save_file(tensors, path)
    adapter = engine.load_adapter(path)
    assert {delta.scale for delta in adapter.deltas.values()} == {1}
    assert "scale of 1 is assumed" in adapter.notes[0]


def test_pickled_weights_load(engine, tensors, expected_digest, tmp_path):
    directory = save_adapter(tmp_path / "pickled", tensors)
    (directory / "adapter_model.safetensors").unlink()
    torch.save(tensors, directory / "adapter_model.bin")
    assert engine.load_adapter(directory).digest == expected_digest


def test_config_with_bom_and_crlf_loads(engine, tensors, expected_digest, tmp_path):
    directory = save_adapter(tmp_path / "windows", tensors)
    config_path = directory / "adapter_config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert engine.load_adapter(directory).digest == expected_digest


def test_component_subdirectories_equal_one_combined_file(engine, tensors, flow_tensors, tmp_path):
    save_adapter(tmp_path / "split" / "ar", tensors)
    save_adapter(tmp_path / "split" / "flow", flow_tensors)
    combined = engine.load_adapter(save_adapter(tmp_path / "combined", tensors | flow_tensors))
    assert engine.load_adapter(tmp_path / "split").digest == combined.digest


def test_summary_lists_components_rank_and_matrix_count(engine, tensors, flow_tensors, tmp_path):
    adapter = engine.load_adapter(save_adapter(tmp_path, tensors | flow_tensors))
    assert adapter.summary == "AR and flow models · rank 4 · 42 matrices"


def test_subdirectories_with_overlapping_layers_are_rejected(engine, tensors, flow_tensors, tmp_path):
    save_adapter(tmp_path / "adapter" / "ar", tensors)
    save_adapter(tmp_path / "adapter" / "flow", flow_tensors)
    save_adapter(tmp_path / "adapter" / "checkpoint-2", tensors)
    with pytest.raises(Refused, match="several adapters"):
        engine.load_adapter(tmp_path / "adapter")


def test_unchanged_adapter_is_cached(engine, tensors, tmp_path):
    adapter = engine.load_adapter(save_adapter(tmp_path, tensors))
    assert engine.load_adapter(tmp_path) is adapter


def test_rewritten_adapter_is_reloaded(engine, tensors, tmp_path):
    original = engine.load_adapter(save_adapter(tmp_path, tensors))
    save_adapter(tmp_path, create_lora_tensors(engine.model, seed=9))
    assert engine.load_adapter(tmp_path).digest != original.digest


def create_factors(module, out_features, in_features):
    return {
        f"{module}.lora_A.weight": torch.ones(4, in_features),
        f"{module}.lora_B.weight": torch.ones(out_features, 4),
    }


@pytest.fixture
def assert_rejected(engine, flow_adapter, ar_adapter):
    """A function that asserts that a stack with an invalid adapter is rejected, and changes nothing."""

    def assert_stack_rejected(adapter_path, message_pattern):
        engine.set_adapters([(flow_adapter, 0.5)])
        stack_before = engine.stack
        counters_before = engine.counters
        with pytest.raises(Refused, match=message_pattern):
            engine.set_adapters([(ar_adapter, 1), (adapter_path, 1)])
        assert engine.stack == stack_before
        assert engine.counters == counters_before

    return assert_stack_rejected


@pytest.mark.parametrize(
    ("foreign_tensors", "message_pattern"),
    [
        (create_factors("unet.down_blocks.0.attn1.to_q", 8, 8), r"match nothing.*unet\.down_blocks.*image model"),
        (create_factors(Q_PROJ, 896, 896), r"another base model, of another size.*\[896, 896\]"),
        ({"step": torch.ones(1)}, "no LoRA matrices"),
    ],
)
def test_unrelated_tensors_are_rejected(assert_rejected, tmp_path, foreign_tensors, message_pattern):
    assert_rejected(save_adapter(tmp_path / "invalid", foreign_tensors), message_pattern)


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        (create_factors(Q_PROJ, 191, 192), "damaged, or was edited"),
        (create_factors(Q_PROJ.replace(".0.", ".23."), 192, 192), r"no adaptable layer called model\.layers\.23"),
        ({f"{Q_PROJ}.lora_B.weight": torch.full((192, 4), torch.nan)}, "NaN"),
        ({f"{Q_PROJ}.alpha": torch.tensor(0.0)}, "alpha of 0"),
        ({f"{Q_PROJ}.gate": torch.ones(1)}, r"q_proj\.gate, which Timbrel cannot apply"),
    ],
)
def test_adapter_with_invalid_tensor_is_rejected(assert_rejected, tensors, tmp_path, overrides, message_pattern):
    assert_rejected(save_adapter(tmp_path / "invalid", tensors | overrides), message_pattern)


def test_untrained_adapter_is_rejected(assert_rejected, tensors, tmp_path):
    untrained = {key: torch.zeros_like(tensor) if "lora_B" in key else tensor for key, tensor in tensors.items()}
    assert_rejected(save_adapter(tmp_path / "invalid", untrained), "changes nothing")


def test_adapter_with_missing_factor_is_rejected(assert_rejected, tensors, tmp_path):
    del tensors[f"{Q_PROJ}.lora_B.weight"]
    assert_rejected(save_adapter(tmp_path / "invalid", tensors), "only one of")


@pytest.mark.parametrize(
    ("config_overrides", "message_pattern"),
    [
        ({"use_dora": True}, "no magnitude vector"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "rank 4, but"),
        ({"lora_alpha": None}, "no number for lora_alpha"),
        ({"lora_alpha": 1e39}, "no number for lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_adapter_with_invalid_config_is_rejected(assert_rejected, tensors, tmp_path, config_overrides, message_pattern):
    assert_rejected(save_adapter(tmp_path / "invalid", tensors, **config_overrides), message_pattern)


def test_truncated_weights_are_rejected(engine, tensors, tmp_path):
    os.truncate(save_adapter(tmp_path, tensors) / "adapter_model.safetensors", 5000)
    with pytest.raises(Refused, match="cut short"):
        engine.load_adapter(tmp_path)


def test_malformed_config_json_is_rejected(engine, tensors, tmp_path):
    (save_adapter(tmp_path, tensors) / "adapter_config.json").write_text("{")
    with pytest.raises(Refused, match="not valid JSON"):
        engine.load_adapter(tmp_path)


def test_empty_directory_is_rejected(engine, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(Refused, match="holds no adapter_model"):
        engine.load_adapter(tmp_path / "empty")


def test_missing_path_is_rejected(engine, tmp_path):
    with pytest.raises(Refused, match="no such file"):
        engine.load_adapter(tmp_path / "missing")


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [
        ("version https://git-lfs.github.com/spec/v1\nsize 1234\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html><title>Sign in</title>", "web page"),
    ],
)
def test_failed_download_is_identified(engine, tmp_path, content, message_pattern):
    path = tmp_path / "download"
    path.write_text(content)
    with pytest.raises(Refused, match=message_pattern):
        engine.load_adapter(path)


@pytest.mark.parametrize("strength", [2.01, -3, float("nan"), "1"])
def test_invalid_strength_is_rejected(engine, flow_adapter, strength):
    with pytest.raises(Refused, match="from -2 to 2"):
        engine.set_adapters([(flow_adapter, strength)])
