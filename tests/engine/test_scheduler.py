"""Properties of batch formation: order is preserved, limits are respected, and no item is lost."""

from itertools import chain, count, islice, pairwise
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from timbrel.loader.device import BatchLimits
from timbrel.runtime.scheduler import Scheduler
from timbrel.tasks.segments import SECONDS_PER_CHAR

REFERENCE_FRAME_COUNT = 250
FRAMES_PER_SECOND = 100


class Item(NamedTuple):
    """A request, segment or sequence. `position` makes it unique, so that a comparison detects reordering."""

    position: int
    value: int  # a group key or a length


def create_items(values):
    return [Item(position, value) for position, value in enumerate(values)]


def get_value(item):
    return item.value


def estimate_frame_count(segment):
    return REFERENCE_FRAME_COUNT + FRAMES_PER_SECOND * SECONDS_PER_CHAR * segment.value


def flatten_batches(batches):
    return list(chain.from_iterable(batches))


DEVICE_LIMITS = st.sampled_from([BatchLimits(8, 0), BatchLimits(8, 4096), BatchLimits(32, 8192)])
SMALL_LIMITS = st.builds(BatchLimits, st.integers(1, 5), st.integers(0, 30))  # short lists reach these limits
REQUESTS = st.lists(st.integers(0, 3), max_size=40).map(create_items)
SEQUENCES = st.lists(st.integers(1, 20), max_size=40).map(create_items)
SEGMENTS = st.lists(st.integers(3, 240), min_size=1, max_size=150).map(create_items)


@given(REQUESTS, SMALL_LIMITS)
def test_group_requests_partitions_by_key_in_arrival_order(requests, limits):
    groups = Scheduler(limits).group_requests(iter(requests), get_value)
    assert sorted(flatten_batches(groups.values())) == requests
    for key, group in groups.items():
        assert group == [request for request in requests if request.value == key]
    oldest_requests = [group[0] for group in groups.values()]
    assert oldest_requests == sorted(oldest_requests)


@given(REQUESTS.filter(bool), SMALL_LIMITS)
def test_select_next_batch_fills_slots_with_requests_compatible_with_oldest(requests, limits):
    batch = Scheduler(limits).select_next_batch(requests, get_value)
    compatible_requests = [request for request in requests if request.value == requests[0].value]
    assert batch == compatible_requests[: limits.max_num_seqs]


def test_select_next_batch_is_empty_for_empty_queue():
    assert Scheduler(BatchLimits(8, 0)).select_next_batch([], get_value) == []


@given(SEQUENCES, SMALL_LIMITS, st.booleans())
def test_batch_by_count_preserves_order_and_fills_slots(items, limits, first_alone):
    batches = list(Scheduler(limits).batch_by_count(items, first_alone=first_alone))
    assert flatten_batches(batches) == items
    batch_sizes = [len(batch) for batch in batches]
    if first_alone and items:
        assert batch_sizes.pop(0) == 1
    assert all(1 <= size <= limits.max_num_seqs for size in batch_sizes)
    assert all(size == limits.max_num_seqs for size in batch_sizes[:-1])


def test_batch_by_count_reads_no_item_ahead():
    items = count()
    batches = Scheduler(BatchLimits(3, 0)).batch_by_count(items, first_alone=True)
    assert [list(batch) for batch in islice(batches, 2)] == [[0], [1, 2, 3]]
    assert next(items) == 4


@given(SEQUENCES.filter(bool), SMALL_LIMITS)
def test_batch_by_cost_preserves_order_and_fills_frame_limit(items, limits):
    def fits(batch):
        return sum(map(get_value, batch)) <= limits.max_num_batched_frames

    first_batch, *batches = Scheduler(limits).batch_by_cost(items, get_value)
    assert first_batch == items[:1]
    assert flatten_batches(batches) == items[1:]
    for batch in batches:
        assert batch
        assert len(batch) == 1 or fits(batch)
    for batch, next_batch in pairwise(batches):
        assert not fits([*batch, next_batch[0]])


@given(SEQUENCES, SMALL_LIMITS, st.integers(1, 120))
def test_batch_by_length_preserves_order_and_fills_kv_cache(sequences, limits, cache_capacity):
    def get_slot_length(slot_count):
        return cache_capacity // slot_count

    def fits(batch):
        return len(batch) <= limits.max_num_seqs and max(map(get_value, batch)) <= get_slot_length(len(batch))

    batches = list(Scheduler(limits).batch_by_length(iter(sequences), get_value, get_slot_length))
    assert flatten_batches(batches) == sequences
    for batch in batches:
        assert batch
        assert len(batch) == 1 or fits(batch)
    for batch, next_batch in pairwise(batches):
        assert not fits([*batch, next_batch[0]])


@given(SEGMENTS, DEVICE_LIMITS, st.booleans())
def test_plan_segments_preserves_order_and_respects_limits(segments, limits, ramp_up):
    plan = Scheduler(limits).plan_segments(segments, get_value, estimate_frame_count, ramp_up=ramp_up)
    decoding_batches = flatten_batches(plan)
    assert flatten_batches(decoding_batches) == segments
    for generation_batch in plan:
        assert sum(map(len, generation_batch)) <= limits.max_num_seqs
    for batch in decoding_batches:
        assert len(batch) == 1 or sum(map(estimate_frame_count, batch)) <= limits.max_num_batched_frames


@given(SEGMENTS, DEVICE_LIMITS)
def test_ramp_up_starts_with_single_segment(segments, limits):
    plan = Scheduler(limits).plan_segments(segments, get_value, estimate_frame_count, ramp_up=True)
    assert plan[0] == [segments[:1]]


def test_ramp_up_grows_until_all_slots_are_used():
    scheduler = Scheduler(BatchLimits(32, 8192))
    plan = scheduler.plan_segments(create_items([80] * 110), get_value, estimate_frame_count, ramp_up=True)
    assert [sum(map(len, generation_batch)) for generation_batch in plan] == [1, 8, 32, 32, 32, 5]
