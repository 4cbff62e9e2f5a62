"""The behavior that every model family gets from the engine. Each test runs on the starter and on a second family."""

import threading

import numpy as np
import pytest
import torch

from support.codec_family import CodecFamily, write_codec_model
from support.lora import create_lora_tensors, save_adapter
from timbrel import Engine, Project, Refused, Stopped, quantize_model
from timbrel.models import registry
from timbrel.take import Take

TEXT = "Hello there. Good night."
FAST_OPTIONS = {"seed": 1, "steps": 1}


@pytest.fixture(scope="module")
def codec_engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "FAMILIES", [CodecFamily(), *registry.FAMILIES])
        yield Engine(write_codec_model(tmp_path_factory.mktemp("codec-model")), "cpu")


@pytest.fixture(params=["shared_engine", "codec_engine"])
def family_engine(request):
    engine = request.getfixturevalue(request.param)
    yield engine
    engine.set_adapters([])


@pytest.fixture
def adapter_path(family_engine, tmp_path):
    """A LoRA on the attention layers of the family's language model."""
    return save_adapter(tmp_path / "adapter", create_lora_tensors(family_engine.model, lora_b_std=0.02))


def speak_text(engine, voice="john", **options):
    return engine.say(TEXT, voice, **FAST_OPTIONS | options).samples


def test_take_has_the_sample_rate_of_the_model(family_engine):
    take = family_engine.say(TEXT, **FAST_OPTIONS)
    assert take.rate == family_engine.model.codec.sample_rate
    assert 1 < take.seconds < 4
    assert take.warnings == ()


def test_seed_determines_the_take(family_engine):
    samples = speak_text(family_engine)
    assert np.array_equal(speak_text(family_engine), samples)
    assert not np.array_equal(speak_text(family_engine, seed=2), samples)


def test_voice_changes_the_take(family_engine):
    assert not np.array_equal(speak_text(family_engine, "linda"), speak_text(family_engine, "john"))


def test_stream_concatenates_to_the_take(family_engine):
    chunks = list(family_engine.stream(TEXT, "john", **FAST_OPTIONS))
    assert [chunk.last for chunk in chunks] == [False, True]
    assert np.array_equal(Take.concatenate(chunks).samples, speak_text(family_engine))


def test_cancellation_releases_the_lock(family_engine):
    cancel_event = threading.Event()
    with pytest.raises(Stopped):
        speak_text(family_engine, stop=cancel_event, on_progress=lambda _: cancel_event.set())
    assert not family_engine.busy


def test_adapter_applies_and_is_removed_exactly(family_engine, adapter_path):
    base_samples = speak_text(family_engine)
    family_engine.set_adapters([(adapter_path, 2)])
    assert not np.array_equal(speak_text(family_engine), base_samples)
    family_engine.set_adapters([])
    assert np.array_equal(speak_text(family_engine), base_samples)


def test_adapter_report_names_the_changed_component(family_engine, adapter_path):
    model = family_engine.model
    (heat_map,) = family_engine.inspect(adapter_path).heat_maps
    assert model.components[heat_map.component].module is model.language_model
    assert all(heat_map.block_effects["q_proj"])


def test_baked_adapter_equals_its_stack(family_engine, adapter_path, tmp_path):
    family_engine.set_adapters([(adapter_path, 2)])
    expected_samples = speak_text(family_engine)
    family_engine.bake(tmp_path / "baked")
    family_engine.set_adapters([tmp_path / "baked"])
    assert np.array_equal(speak_text(family_engine), expected_samples)


def test_kept_take_is_regenerated_identically(family_engine, adapter_path):
    family_engine.set_adapters([adapter_path])
    take = family_engine.say(TEXT, "john", keep=True, **FAST_OPTIONS)
    family_engine.set_adapters([])
    assert np.array_equal(family_engine.again(take.number).samples, take.samples)


def test_project_lines_are_synthesized(family_engine, tmp_path):
    script_path = tmp_path / "scene.txt"
    script_path.write_text("Anna: Hello there.\nBob: Good night.\nAnna: Sleep well.\n")
    project = Project.open(script_path)
    project.configure(steps=1, seed=1)
    family_engine.narrate(project)
    assert [line.state for line in project.lines] == ["done"] * 3


def test_layer_capture_leaves_the_logits_identical(family_engine):
    prompt_ids = family_engine.model.vocabulary.prompt("Hello.")
    with family_engine.locked() as context:
        context.memory.truncate(0)
        expected_logits = context.decoder.feed(prompt_ids)
        context.memory.truncate(0)
        context.decoder.set_capture(frozenset({1}))
        logits = context.decoder.feed(prompt_ids)
        captured = context.decoder.captured()
        context.decoder.set_capture(frozenset())
    assert torch.equal(logits, expected_logits)
    assert len(captured[1]) == len(prompt_ids)


def test_quantized_copy_loads_and_speaks(family_engine, tmp_path):
    quantize_model(family_engine.model.path, "int8", tmp_path / "int8")
    quantized_engine = Engine(tmp_path / "int8", "cpu")
    assert quantized_engine.model_fingerprint == family_engine.model_fingerprint
    assert not quantized_engine.model.language_model.blocks[0].self_attn.o_proj.is_dense
    assert np.abs(speak_text(quantized_engine)).max() > 0.01


def test_unsupported_route_is_refused(codec_engine, tmp_path):
    with pytest.raises(Refused, match=r"does not support the route 'convert'\. It supports: say\."):
        codec_engine.convert(tmp_path / "source.wav")


def test_adapter_of_another_family_is_refused(codec_engine):
    with pytest.raises(Refused, match="made for another base model"):
        codec_engine.load_adapter("deeper")
