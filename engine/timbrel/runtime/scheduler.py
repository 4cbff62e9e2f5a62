"""Batch formation for every stage and every caller. The scheduler holds no tensors.

Batch shapes change floating-point rounding. A batch therefore depends only on its items and on the device's limits,
never on timing or free memory, so that a seed reproduces its take.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import batched

from timbrel.loader.device import BatchLimits

# A streamed batch holds at most this many times the text before it, so that playback of that text hides its latency.
GENERATION_GROWTH_FACTOR = 8
DECODING_GROWTH_FACTOR = 3

type DecodingBatch[Item] = list[Item]  # decoded to audio together
type GenerationBatch[Item] = list[DecodingBatch[Item]]  # sampled by the autoregressive model together


class Scheduler:
    """Forms batches of requests, segments and sequences within the limits of one device."""

    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits

    def group_requests[Item, Key: Hashable](
        self, requests: Iterable[Item], get_key: Callable[[Item], Key]
    ) -> dict[Key, list[Item]]:
        """Group requests that can share a forward pass, in order of arrival.

        Adapters are merged into the weights, so the key must include the adapter stack.
        """
        groups = defaultdict[Key, list[Item]](list)
        for request in requests:
            groups[get_key(request)].append(request)
        return groups

    def select_next_batch[Item](self, waiting: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[Item]:
        """Return the oldest waiting request and as many compatible ones as there are slots."""
        groups = self.group_requests(waiting, get_key)
        oldest_group: list[Item] = next(iter(groups.values()), [])
        return oldest_group[: self.limits.max_num_seqs]

    def batch_by_count[Item](self, items: Iterable[Item], *, first_alone: bool = False) -> Iterator[Sequence[Item]]:
        """Lazily yield batches with one item for each slot. `first_alone` minimizes the time to first audio."""
        remaining = iter(items)
        if first_alone:
            for first in remaining:
                yield [first]
                break
        yield from batched(remaining, self.limits.max_num_seqs)

    def batch_by_cost[Item](self, items: Sequence[Item], get_cost: Callable[[Item], float]) -> Iterator[list[Item]]:
        """Yield the first item alone, and then decoding batches within the row limit."""

        def fits(batch: list[Item], item: Item) -> bool:
            return sum(map(get_cost, batch)) + get_cost(item) <= self.limits.max_num_batched_frames

        yield list(items[:1])
        yield from _split_greedily(items[1:], fits)

    def batch_by_length[Item](
        self, sequences: Iterable[Item], get_length: Callable[[Item], int], get_slot_length: Callable[[int], int]
    ) -> Iterator[list[Item]]:
        """Yield batches that fit the KV cache, in which each of n sequences gets `get_slot_length(n)` positions."""

        def fits(batch: list[Item], sequence: Item) -> bool:
            max_length = max(map(get_length, [*batch, sequence]))
            return len(batch) < self.limits.max_num_seqs and max_length <= get_slot_length(len(batch) + 1)

        return _split_greedily(sequences, fits)

    def plan_segments[Item](
        self,
        segments: Iterable[Item],
        get_char_count: Callable[[Item], int],
        get_cost: Callable[[Item], float],
        *,
        ramp_up: bool,
    ) -> list[GenerationBatch[Item]]:
        """Divide text segments, in order, into generation batches and those into decoding batches.

        With `ramp_up`, the first segment is alone and the batches grow from there, for streaming.
        """
        plan: list[GenerationBatch[Item]] = []
        total_chars = 0
        chars_before_generation = 0
        chars_before_decoding = 0
        slot_count = 0
        row_count = 0.0
        for segment in segments:
            cost = get_cost(segment)
            new_total_chars = total_chars + get_char_count(segment)

            exceeds_ramp = new_total_chars > (1 + GENERATION_GROWTH_FACTOR) * chars_before_generation
            if not plan or slot_count == self.limits.max_num_seqs or (ramp_up and exceeds_ramp):
                plan.append([])
                chars_before_generation = total_chars
                slot_count = 0

            exceeds_ramp = new_total_chars > (1 + DECODING_GROWTH_FACTOR) * chars_before_decoding
            if slot_count == 0 or row_count + cost > self.limits.max_num_batched_frames or (ramp_up and exceeds_ramp):
                plan[-1].append([])
                chars_before_decoding = total_chars
                row_count = 0.0

            plan[-1][-1].append(segment)
            total_chars = new_total_chars
            slot_count += 1
            row_count += cost
        return plan


def _split_greedily[Item](items: Iterable[Item], fits: Callable[[list[Item], Item], bool]) -> Iterator[list[Item]]:
    """Yield consecutive non-empty batches, starting a new one whenever the next item does not fit."""
    batch: list[Item] = []
    for item in items:
        if batch and not fits(batch, item):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
