"""The engine lock: a take holds it from its first chunk to its last, and adapter swaps wait for its release."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from support.lora import create_lora_tensors, save_adapter
from support.waiting import wait_until
from timbrel import History, Stopped, TimbrelError
from timbrel.library.history_writer import HistoryWriter
from timbrel.take import Take
from timbrel.types.request import Request
from timbrel.utils.progress import NULL_MONITOR

TEXT = "Hello there. Good night."  # two chunks
FAST_OPTIONS = {"seed": 1, "steps": 1}


def get_strengths(engine):
    return [strength for _, strength in engine.stack.entries]


def test_swaps_wait_for_take_and_only_newest_is_applied(engine, flow_adapter):
    expected_samples = engine.say(TEXT, **FAST_OPTIONS).samples
    initial_merge_count = engine.counters.merges
    stream = engine.stream(TEXT, **FAST_OPTIONS)
    chunks = [next(stream)]
    with ThreadPoolExecutor(3) as pool:
        for swap_count, strength in enumerate((0.5, 1.0, 1.5), start=1):
            pool.submit(engine.set_adapters, [(flow_adapter, strength)])
            wait_until(lambda swap_count=swap_count: engine._lock.pending_swap_count == swap_count)
        assert get_strengths(engine) == []
        chunks += stream
    assert np.array_equal(Take.concatenate(chunks).samples, expected_samples)
    assert get_strengths(engine) == [1.5]
    assert engine.counters.merges == initial_merge_count + 1


def test_each_take_uses_one_stack_during_concurrent_swaps(engine, flow_adapter, ar_adapter):
    stacks = [[], [(flow_adapter, 1)], [(flow_adapter, -1), (ar_adapter, 2)]]
    stop_event = threading.Event()

    def synthesize_bytes():
        return engine.say(TEXT, **FAST_OPTIONS).samples.tobytes()

    def swap_until_stopped(start_index):
        for index in count(start_index):
            if stop_event.wait(0.01):
                return
            engine.set_adapters(stacks[index % len(stacks)])

    expected_outputs = set()
    for stack in stacks:
        engine.set_adapters(stack)
        expected_outputs.add(synthesize_bytes())

    with ThreadPoolExecutor(6) as pool:
        swap_futures = [pool.submit(swap_until_stopped, start_index) for start_index in range(3)]
        try:
            outputs = set(pool.map(lambda _: synthesize_bytes(), range(18)))
        finally:
            stop_event.set()
    for future in swap_futures:
        assert future.exception() is None
    assert outputs <= expected_outputs
    assert len(outputs) > 1


def test_garbage_collected_stream_releases_lock(engine):
    for _ in engine.stream(TEXT, **FAST_OPTIONS):
        assert engine.busy
        break
    assert not engine.busy


def test_closed_stream_releases_lock(engine):
    stream = engine.stream(TEXT, **FAST_OPTIONS)
    next(stream)
    stream.close()
    assert not engine.busy


def test_lock_is_released_before_history_entry_is_written(engine, monkeypatch):
    insert_take = HistoryWriter._insert_take
    lock_states = []

    def record_lock_state(writer, *args):
        lock_states.append(engine.busy)
        return insert_take(writer, *args)

    monkeypatch.setattr(HistoryWriter, "_insert_take", record_lock_state)
    take = engine.say(TEXT, keep=True, **FAST_OPTIONS)
    assert lock_states == [False]
    assert [entry.number for entry in History().takes()] == [take.number]


def test_new_call_preempts_suspended_stream_of_same_thread(engine, flow_adapter):
    stream = engine.stream(TEXT, **FAST_OPTIONS)
    next(stream)
    engine.set_adapters([(flow_adapter, 1)])
    assert get_strengths(engine) == []
    engine.say("Hello.", **FAST_OPTIONS)
    assert get_strengths(engine) == [1]
    with pytest.raises(TimbrelError, match="This stream ended"):
        next(stream)


def test_swap_requested_during_stream_applies_after_it(engine, flow_adapter):
    expected_samples = engine.say(TEXT, **FAST_OPTIONS).samples
    chunks = []
    for chunk in engine.stream(TEXT, **FAST_OPTIONS):
        engine.set_adapters([(flow_adapter, 1)])
        chunks.append(chunk)
    assert np.array_equal(Take.concatenate(chunks).samples, expected_samples)
    assert get_strengths(engine) == [1]


def test_abandoned_request_with_own_adapters_leaves_engine_stack_unchanged(engine, flow_adapter, tmp_path):
    text = "The ferry leaves at dawn."
    request_adapter = save_adapter(tmp_path, create_lora_tensors(engine.model))
    engine.set_adapters([request_adapter])
    request_stack_samples = engine.say(text, seed=1).samples
    engine.set_adapters([flow_adapter])
    engine_stack_samples = engine.say(text, seed=1).samples

    stream = engine.run_request(Request(f"{text} {text}", seed=1), NULL_MONITOR, [request_adapter])
    first_chunk = next(stream)
    assert np.array_equal(first_chunk.samples[: len(request_stack_samples)], request_stack_samples)
    assert np.array_equal(engine.say(text, seed=1).samples, engine_stack_samples)


def test_take_can_be_cancelled_while_waiting_for_lock(engine):
    cancel_event = threading.Event()
    with engine.locked(), ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.say, TEXT, stop=cancel_event)
        wait_until(lambda: engine._lock._waiters)
        cancel_event.set()
        assert isinstance(future.exception(), Stopped)


def test_nested_call_raises_instead_of_deadlocking(engine):
    with engine.locked(), pytest.raises(TimbrelError, match="inside one of its own calls"):
        engine.say(TEXT)
