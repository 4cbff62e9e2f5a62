"""The benchmark's baseline, which does the same work as the official Vevo2 code."""

from dataclasses import asdict
from pathlib import Path

import torch
from transformers import Qwen2ForCausalLM, logging

from timbrel.audio import Samples
from timbrel.bench.pipeline import TimbrelPipeline
from timbrel.library.catalog.vevo2 import AR_DIRECTORY
from timbrel.loader.device import DeviceConfig
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import EncodedReference
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.model import Vevo2Model


class Baseline(TimbrelPipeline):
    """Runs transformers' `generate` in bfloat16, Whisper twice, and the rest in float32 with two passes per step."""

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        model = Vevo2Model(Vevo2Manifest(model_directory), DeviceConfig(device, torch.float32))
        super().__init__(InferenceContext(model, use_reference_path=True))
        model.ar.to("meta")  # transformers' copy replaces it, so it must not count toward the peak memory
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self._qwen = Qwen2ForCausalLM.from_pretrained(model_directory / AR_DIRECTORY, dtype=torch.bfloat16).to(device)

    def encode_reference(self, samples: Samples) -> EncodedReference:
        super().encode_reference(samples)  # the official code encodes the style and timbre references separately
        return super().encode_reference(samples)

    def generate_codes(self, prompt_ids: list[int], code_count: int) -> list[int]:
        input_ids = torch.tensor([prompt_ids], device=self.model.device)
        output_ids = self._qwen.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=True,
            min_new_tokens=code_count,
            max_new_tokens=code_count,
            eos_token_id=self.model.vocabulary.special_token_ids["im_end"],
            **asdict(self.sampling_params),
        )
        # Random weights also sample text tokens, so every id is mapped to a code to preserve the workload's length.
        codes: list[int] = (output_ids[0, len(prompt_ids) :] % self.model.config.content.codebook_size).tolist()
        return codes
