"""The reference decoder: a direct, unoptimized implementation against which `DecoderRunner` is tested."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from timbrel.layers.attention import causal_attention, merge_heads
from timbrel.layers.qwen2 import Qwen2
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints, filter_top_k_top_p, sample_index


class ReferenceDecoder:
    """Decodes one request at a time, with the full LM head and a KV cache that grows by concatenation."""

    def __init__(self, model: Qwen2, constraints: TokenConstraints) -> None:
        self._model = model
        self._constraints = constraints

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[DecodeRequest], sampling_params: SamplingParams, check_cancelled: Callable[[], None]
    ) -> list[list[int]]:
        """Return the sampled token ids of each request. `check_cancelled` is called before each step."""
        return [self._decode_request(request, sampling_params, check_cancelled) for request in requests]

    def _decode_request(
        self, request: DecodeRequest, sampling_params: SamplingParams, check_cancelled: Callable[[], None]
    ) -> list[int]:
        model = self._model
        lm_head_weight = model.lm_head_weight
        device = lm_head_weight.device
        past_qkv: dict[int, Tensor] = {}

        def attend(layer: int, qkv: Tensor) -> Tensor:
            past_qkv[layer] = torch.cat([past_qkv[layer], qkv], dim=1) if layer in past_qkv else qkv
            query, _, _ = model.split_qkv(qkv)
            _, keys, values = model.split_qkv(past_qkv[layer])
            return merge_heads(causal_attention(query, keys, values))

        def build_mask(token_ids: Sequence[int]) -> Tensor:
            return torch.bincount(torch.tensor(token_ids, device=device), minlength=len(lm_head_weight)) > 0

        attention_functions = [partial(attend, layer) for layer in range(len(model.blocks))]
        disallowed_mask = ~build_mask(self._constraints.allowed_token_ids)
        stop_mask = build_mask(self._constraints.stop_token_ids)
        cos_sin = model.compute_cos_sin(len(request.prompt_ids) + len(request.uniforms))
        token_ids = list(request.prompt_ids)
        cached_length = 0
        for step, uniform in enumerate(torch.from_numpy(request.uniforms).to(device)):
            check_cancelled()
            input_ids = torch.tensor([token_ids[cached_length:]], device=device)
            hidden_states = model(input_ids, cos_sin[cached_length : len(token_ids)], attention_functions)
            cached_length = len(token_ids)
            logits = model.compute_logits(hidden_states[0, -1], lm_head_weight)
            banned_mask = disallowed_mask | stop_mask if step < request.min_tokens else disallowed_mask
            candidates, weights = filter_top_k_top_p(logits, build_mask(token_ids), banned_mask, sampling_params)
            token_ids.append(int(sample_index(candidates, weights, uniform)))
            if token_ids[-1] in self._constraints.stop_token_ids:
                break
        return token_ids[len(request.prompt_ids) :]
