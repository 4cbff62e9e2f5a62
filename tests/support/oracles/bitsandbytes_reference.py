"""4-bit checkpoints that bitsandbytes quantizes."""

import bitsandbytes as bnb
from checkpoints import get_linear_layers, save_checkpoint, save_expected_weights
from common import load_ar_model


def write_checkpoints(output_directory):
    write_checkpoint(output_directory / "bnb-nf4", "nf4", double_quant=False, block_size=64)
    write_checkpoint(output_directory / "bnb-nf4-double", "nf4", double_quant=True, block_size=128)
    write_checkpoint(output_directory / "bnb-fp4-double", "fp4", double_quant=True, block_size=64)


def write_checkpoint(directory, quant_type, double_quant, block_size):
    model = load_ar_model()
    layers = {}
    for path, dense in get_linear_layers(model).items():
        layer = bnb.nn.Linear4bit(dense.in_features, dense.out_features, bias=False)
        layer.weight = bnb.nn.Params4bit(
            dense.weight.data,
            quant_type=quant_type,
            compress_statistics=double_quant,
            blocksize=block_size,
            module=layer,
        )
        layer.bias = dense.bias
        layer.to("cpu")  # which quantizes it
        layers[path] = layer
    save_checkpoint(directory, model, layers, {"quant_method": "bitsandbytes", "load_in_4bit": True})
    weights = {
        path: bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        for path, layer in layers.items()
    }
    save_expected_weights(directory, weights)
