"""Adapters as mlx-lm's trainer saves them."""

import json

import mlx.core as mx
from common import AR_DIRECTORY, INPUT_IDS
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

ADAPTED_LAYER_COUNT = 5
EMBEDDING_KEYS = ["self_attn.v_proj", "model.embed_tokens"]


def write_adapters(output_directory):
    mx.random.seed(0)
    write_adapter(output_directory / "mlx-lora", "lora")
    write_adapter(output_directory / "mlx-dora", "dora")
    write_adapter(output_directory / "mlx-lora-embedding", "lora", keys=EMBEDDING_KEYS)
    write_adapter(output_directory / "mlx-dora-embedding", "dora", keys=EMBEDDING_KEYS)


def write_adapter(directory, fine_tune_type, **options):
    model, _ = load_model(AR_DIRECTORY)
    model.set_dtype(mx.float32)
    model.freeze()
    lora_parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0} | options
    linear_to_lora_layers(model, ADAPTED_LAYER_COUNT, lora_parameters, use_dora=fine_tune_type == "dora")
    model.update(tree_map(lambda value: value + 0.01 * mx.random.normal(value.shape), model.trainable_parameters()))
    directory.mkdir()
    for file_name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        mx.save_safetensors(str(directory / file_name), dict(tree_flatten(model.trainable_parameters())))
    config = {"fine_tune_type": fine_tune_type, "num_layers": ADAPTED_LAYER_COUNT, "lora_parameters": lora_parameters}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    with directory.with_suffix(".expected").open("wb") as file:
        mx.save_safetensors(file, {"logits": model(mx.array(INPUT_IDS.numpy()))})
