"""Prefill and batched decoding of the language model, over fixed buffers that CUDA graphs can replay."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from timbrel.errors import NumericOverflowError, Refused
from timbrel.layers.qwen2 import Qwen2
from timbrel.ops.base import Kernel, Ops
from timbrel.ops.decode_batch import DecodeBatch
from timbrel.ops.kv_cache import AttentionMetadata, KVCache, KVCacheSnapshot
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints
from timbrel.runtime.cuda_graphs import GraphFactory, GraphRunner, Step, iterate_pipelined
from timbrel.runtime.scheduler import Scheduler
from timbrel.utils.lru_cache import LruCache

PREFILL_BUCKET_TOKENS = 64
KEY_BUCKET_TOKENS = 256
MAX_CACHED_GRAPHS = 48
PREFIX_CACHE_BYTES = 32 * 2**20
PREFILL_HEADER_LENGTH = 2  # the start position and the index of the last token precede the token ids


class DecoderRunner:
    """Runs the language model. Only the holder of the engine lock may use it.

    It keeps only the LM head rows of the allowed tokens, a tenth of Vevo2's vocabulary, so its logits follow
    `constraints.allowed_token_ids`. "Layer capture" means recording the inputs of chosen layers, and is unrelated to
    graph capture.
    """

    def __init__(
        self,
        model: Qwen2,
        kv_cache: KVCache,
        graphs: GraphFactory,
        ops: Ops,
        constraints: TokenConstraints,
        scheduler: Scheduler,
    ) -> None:
        self.model = model
        self.kv_cache = kv_cache
        self.prefix_cache = LruCache[KVCacheSnapshot](PREFIX_CACHE_BYTES, lambda snapshot: snapshot.entries.nbytes)
        self.rebuild_count = 0
        self.prefill_token_count = 0
        self._graphs = graphs
        self._ops = ops
        self._constraints = constraints
        self._scheduler = scheduler
        self._device = model.lm_head_weight.device

        self._allowed_token_ids = torch.tensor(constraints.allowed_token_ids, device=self._device)
        self._lm_head_weight = model.lm_head_weight[self._allowed_token_ids]
        self._cos_sin = model.compute_cos_sin(kv_cache.capacity)
        ops.prepare_lm_head(model, self._lm_head_weight)

        self._batches_by_slot_count: dict[int, DecodeBatch] = {}
        self._prefill_input = torch.zeros(
            PREFILL_HEADER_LENGTH + kv_cache.capacity, dtype=torch.long, device=self._device
        )
        self._prefill_logits = torch.zeros(len(self._lm_head_weight), device=self._device)
        # Only float16 has a range that activations can exceed. Any overflow reaches the logits as infinity or NaN.
        self._checks_overflow = self._lm_head_weight.dtype == torch.float16
        self._logit_sum = torch.zeros((), device=self._device)
        self._graph_runners: LruCache[GraphRunner] = LruCache(MAX_CACHED_GRAPHS)

        self._captured_layers: frozenset[int] = frozenset()
        self._layer_inputs: dict[int, Tensor] = {}
        self._capture_start_position = 0
        self._is_rebuild_pending = True

    def set_capture(self, layers: frozenset[int]) -> None:
        """Record the inputs of `layers`, starting with the next call to `feed` or `generate`."""
        layer_count = self.model.config.num_hidden_layers
        if invalid_layers := layers - frozenset(range(layer_count)):
            raise Refused(f"`layers` must hold indices in [0, {layer_count - 1}], got {next(iter(invalid_layers))!r}.")
        if layers != self._captured_layers:
            self._captured_layers = layers
            self._is_rebuild_pending = True

    def captured(self) -> dict[int, Tensor]:
        """Return each captured layer's input, [tokens, hidden_size], for the latest `feed` or generated request."""
        if self._is_rebuild_pending:
            return {}
        positions = slice(self._capture_start_position, len(self.kv_cache))
        return {layer: inputs[positions].clone() for layer, inputs in self._layer_inputs.items()}

    def refresh_lm_head(self) -> None:
        """Copy the allowed rows of the model's LM head again, after an adapter swap has changed it."""
        torch.index_select(self.model.lm_head_weight, 0, self._allowed_token_ids, out=self._lm_head_weight)
        self._ops.prepare_lm_head(self.model, self._lm_head_weight)

    def clear_caches(self) -> None:
        """Free the captured graphs and the prefix cache."""
        self._graph_runners.clear()
        self.prefix_cache.clear()

    @torch.inference_mode()
    def feed(self, ids: Sequence[int]) -> Tensor:
        """Prefill `ids` after the tokens in the KV cache, and return the next token's logits for the allowed ids."""
        start = len(self.kv_cache)
        capacity = self.kv_cache.capacity
        if not 0 < len(ids) <= capacity - start:
            raise Refused(
                f"`ids` must be non-empty and fit the model's context of {capacity} tokens, "
                f"got {len(ids)} tokens after {start} in the KV cache."
            )
        self._rebuild_if_pending()
        padded_length = min(self._graphs.round_up_to_bucket(len(ids), PREFILL_BUCKET_TOKENS), capacity - start)
        padding = [0] * (padded_length - len(ids))
        prefill_input = torch.tensor([start, len(ids) - 1, *ids, *padding])
        self._prefill_input[: len(prefill_input)].copy_(prefill_input)
        key_length = self._get_key_length(start + padded_length, capacity)
        self._run_graph(("prefill", padded_length, key_length), partial(self._prefill_step, padded_length, key_length))
        self.kv_cache.token_ids += ids
        self._capture_start_position = start
        self.prefill_token_count += len(ids)
        return self._prefill_logits.clone()

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[DecodeRequest], sampling_params: SamplingParams, check_cancelled: Callable[[], None]
    ) -> list[list[int]]:
        """Return the sampled token ids of each request. `check_cancelled` is called before each step and may raise."""
        max_prompt_length = self.kv_cache.capacity - 1
        for request in requests:
            prompt_length = len(request.prompt_ids)
            if not 0 < prompt_length <= max_prompt_length:
                raise Refused(f"A prompt must have from 1 to {max_prompt_length} tokens, got {prompt_length}.")
        self._rebuild_if_pending()
        outputs = []
        for batch_requests in self._split_into_batches(requests):
            outputs += self._decode_batch(batch_requests, sampling_params, check_cancelled)
        return outputs

    def _split_into_batches(self, requests: Sequence[DecodeRequest]) -> Iterable[list[DecodeRequest]]:
        """Batch the requests by their maximum length. Layer capture follows one request at a time."""
        if self._captured_layers:
            return ([request] for request in requests)
        return self._scheduler.batch_by_length(
            requests,
            get_length=lambda request: min(len(request.prompt_ids) + len(request.uniforms), self.kv_cache.capacity),
            get_slot_length=lambda batch_size: self.kv_cache.get_slot_length(self._get_slot_count(batch_size)),
        )

    def _get_slot_count(self, batch_size: int) -> int:
        """Round `batch_size` up to a power of two if graphs are in use, so that few graphs are needed."""
        return 1 << (batch_size - 1).bit_length() if self._graphs.requires_static_shapes else batch_size

    def _decode_batch(
        self, requests: list[DecodeRequest], sampling_params: SamplingParams, check_cancelled: Callable[[], None]
    ) -> list[list[int]]:
        slot_count = self._get_slot_count(len(requests))
        slot_length = self.kv_cache.get_slot_length(slot_count)
        batch = self._batches_by_slot_count.get(slot_count)
        if batch is None:
            batch = DecodeBatch(slot_count, self.kv_cache.capacity, self._constraints, self._device)
            self._batches_by_slot_count[slot_count] = batch
        # The last token of each prompt is the input of the first decode step.
        snapshots = [
            self._prefill_cached(request.prompt_ids[:-1], request.prefix_length, check_cancelled)
            for request in requests
        ]
        self.kv_cache.load_slots(snapshots, slot_count)
        del snapshots  # frees those that the prefix cache has evicted
        batch.load_requests(requests, slot_length)
        if self._checks_overflow:
            self._logit_sum.zero_()

        max_prompt_length = max(len(request.prompt_ids) for request in requests)
        max_step_count = max(len(request.uniforms) for request in requests)
        for step, has_status in iterate_pipelined(max_step_count, self._device):
            if has_status and batch.is_finished():
                break
            check_cancelled()
            key_length = self._get_key_length(max_prompt_length + step, slot_length)
            decode_step = partial(self._decode_step, batch, slot_length, key_length, sampling_params)
            self._run_graph((slot_count, key_length, sampling_params), decode_step)
            batch.copy_status_to_host()

        outputs = batch.get_output_ids(requests)
        if self._checks_overflow and not self._logit_sum.isfinite():
            raise NumericOverflowError
        # Slot 0 gained an entry for every step's input, which excludes the last sampled token.
        self.kv_cache.token_ids += [requests[0].prompt_ids[-1], *outputs[0]][:-1]
        self._capture_start_position = 0
        return outputs

    def _prefill_cached(
        self, token_ids: Sequence[int], prefix_length: int, check_cancelled: Callable[[], None]
    ) -> KVCacheSnapshot:
        """Return the KV cache entries of `token_ids`, from the prefix cache if possible.

        The prefill is always split at `prefix_length`, so a cache hit cannot change even the rounding.
        """
        if prefix_length >= len(token_ids):
            prefix_length = 0

        def prefill() -> KVCacheSnapshot:
            check_cancelled()
            if prefix_length:
                self.kv_cache.load(self._prefill_cached(token_ids[:prefix_length], 0, check_cancelled))
            else:
                self.kv_cache.truncate(0)
            if token_ids:
                self.feed(token_ids[prefix_length:])
            return self.kv_cache.save()

        if self._captured_layers:
            return prefill()
        return self.prefix_cache.get_or_create((self.kv_cache.weights_id, prefix_length, *token_ids), prefill)

    def _get_key_length(self, required_length: int, slot_length: int) -> int:
        if Kernel.DECODE_ATTENTION in self._ops.enabled_kernels:
            return slot_length  # the kernel reads the actual lengths on the device, so one graph serves them all
        return min(self._graphs.round_up_to_bucket(required_length, KEY_BUCKET_TOKENS), slot_length)

    def _run_graph(self, graph_key: Hashable, step: Step) -> None:
        if not self._graphs.requires_static_shapes:
            graph_key = None  # eager steps of every shape share one runner
        self._graph_runners.get_or_create(graph_key, self._graphs.create_runner).run(step)

    def _rebuild_if_pending(self) -> None:
        """Reallocate the layer capture buffers, and drop the graphs that write to the previous ones."""
        if not self._is_rebuild_pending:
            return
        self._graph_runners.clear()
        shape = self.kv_cache.capacity, self.model.config.hidden_size
        self._layer_inputs = {layer: self._lm_head_weight.new_zeros(shape) for layer in sorted(self._captured_layers)}
        self._is_rebuild_pending = False
        self.rebuild_count += 1

    def _prefill_step(self, padded_length: int, key_length: int) -> None:
        start_position = self._prefill_input[:1]
        last_token_index = self._prefill_input[1:PREFILL_HEADER_LENGTH]
        input_ids = self._prefill_input[PREFILL_HEADER_LENGTH : PREFILL_HEADER_LENGTH + padded_length]
        metadata = AttentionMetadata(
            start_position, padded_length, self.kv_cache.capacity, key_length, is_key_length_exact=False
        )
        hidden_states = self._run_model(input_ids, metadata).index_select(0, last_token_index)
        self._prefill_logits.copy_(self._ops.compute_logits(self.model, hidden_states, self._lm_head_weight)[0])

    def _decode_step(
        self, batch: DecodeBatch, slot_length: int, key_length: int, sampling_params: SamplingParams
    ) -> None:
        is_key_length_exact = len(batch.input_ids) == 1 and not self._graphs.requires_static_shapes
        metadata = AttentionMetadata(batch.positions, 1, slot_length, key_length, is_key_length_exact)
        hidden_states = self._run_model(batch.input_ids, metadata)
        logits = self._ops.compute_logits(self.model, hidden_states, self._lm_head_weight)
        if self._checks_overflow:
            self._logit_sum.add_(logits.sum())
        self._ops.sample_and_advance(batch, logits, sampling_params)

    def _run_model(self, input_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Map `input_ids`, [tokens], to hidden states, [tokens, hidden_size], updating the KV cache."""

        def record_layer_input(layer: int, x: Tensor) -> None:
            if layer in self._layer_inputs:
                self._layer_inputs[layer].index_copy_(0, metadata.positions, x[0])

        attention_functions = [
            partial(self._ops.decode_attention, layer_cache=layer_cache, metadata=metadata)
            for layer_cache in self.kv_cache.layers
        ]
        cos_sin = self._cos_sin.index_select(0, metadata.positions)
        hidden_states: Tensor = self.model(input_ids[None], cos_sin, attention_functions, record_layer_input, self._ops)
        return hidden_states[0]
