"""A peft adapter in the file formats of diffusers."""

from common import save_expected_logits
from diffusers.loaders.lora_pipeline import SD3LoraLoaderMixin
from diffusers.utils import convert_state_dict_to_kohya
from peft_reference import create_lora_model
from safetensors.torch import save_file


def write_adapters(output_directory):
    model, tensors = create_lora_model(r=8, lora_alpha=20, use_rslora=True)
    write_adapter(output_directory / "diffusers-metadata", model, tensors, model.peft_config["default"].to_dict())

    model, tensors = create_lora_model(r=8, lora_alpha=8)
    write_adapter(output_directory / "diffusers-bare", model, tensors, metadata=None)

    kohya_path = output_directory / "diffusers-kohya.safetensors"
    text_encoder_tensors = {f"text_encoder.{name}": tensor for name, tensor in tensors.items()}
    save_file(convert_state_dict_to_kohya(text_encoder_tensors), kohya_path)
    save_expected_logits(kohya_path, model)


def write_adapter(directory, model, tensors, metadata):
    SD3LoraLoaderMixin.save_lora_weights(
        directory, transformer_lora_layers=tensors, transformer_lora_adapter_metadata=metadata
    )
    save_expected_logits(directory, model)
