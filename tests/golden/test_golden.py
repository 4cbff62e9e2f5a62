"""Every tensor that the official code computed for a tiny random Vevo2, at the tolerance in data/README.md."""

from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from timbrel.audio.loudness import compute_normalization_gain
from timbrel.audio.pitch import compute_semitone_shift
from timbrel.audio.stft import compute_whisper_mel, resample_for_whisper
from timbrel.loader.device import BatchLimits
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import SegmentPrompt, StylePrompt
from timbrel.models.vevo2.flow_solver import FlowInput
from timbrel.models.vevo2.losses import IGNORE_INDEX, compute_ar_loss, compute_flow_loss
from timbrel.models.vevo2.prompt import build_prompt_ids
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints, filter_top_k_top_p
from timbrel.runtime.decoder_runner import DecoderRunner
from timbrel.runtime.reference_decoder import ReferenceDecoder
from timbrel.runtime.scheduler import Scheduler

UPSTREAM_MIN_TOKENS = 15
UPSTREAM_MAX_TOKENS = 500
GREEDY_MAX_TOKENS = 24
COVERED_PATTERNS = []  # filled by `require_tensors`


class GoldenTensors:
    """All expected tensors, named "file/tensor", with a record of those that have been read."""

    def __init__(self, tensors):
        self.tensors = tensors
        self.accessed_names = set()

    def __getitem__(self, name):
        self.accessed_names.add(name)
        return self.tensors[name]

    def assert_close(self, name, actual, atol=0.0):
        expected = self[name]
        actual = torch.as_tensor(actual).to(expected.device, expected.dtype)
        torch.testing.assert_close(actual, expected, atol=atol, rtol=0, msg=lambda message: f"{name}: {message}")


def require_tensors(*patterns):
    """Declare, as glob patterns, the tensors that a test must read through the `golden` fixture."""
    COVERED_PATTERNS.extend(patterns)
    return pytest.mark.parametrize("golden", [patterns], indirect=True, ids=" ".join)


def select_names(names, patterns):
    return {name for name, pattern in product(names, patterns) if fnmatchcase(name, pattern)}


@pytest.fixture(scope="module")
def expected_tensors(golden_directory, model):
    tensors = {}
    for path in (golden_directory / "tensors").iterdir():
        for name, tensor in load_file(path, device=str(model.device)).items():
            tensors[f"{path.stem}/{name}"] = tensor
    return tensors


@pytest.fixture
def golden(request, expected_tensors):
    golden_tensors = GoldenTensors(expected_tensors)
    yield golden_tensors
    assert select_names(expected_tensors, request.param) <= golden_tensors.accessed_names


@pytest.fixture(params=["reference", "optimized", "graph"])
def context(request, model, create_graph_capturer):
    graph_capturer = create_graph_capturer(model.device) if request.param == "graph" else None
    return InferenceContext(model, use_reference_path=request.param == "reference", graph_capturer=graph_capturer)


@pytest.fixture(scope="module")
def prompts(model, cases, clips, f0_tracks):
    """The prompt's token ids for each task in cases.json."""
    return {name: build_task_prompt(model, clips, f0_tracks, task) for name, task in cases["routes"].items()}


@pytest.fixture
def target_seconds(cases):
    return cases["routes"]["duration"]["target_duration"]


def build_task_prompt(model, clips, f0_tracks, task):
    def get_clip_and_shift(role):
        name = Path(task[role]).stem
        if not task["pitch_shift"]:
            return clips[name], None
        timbre_name = Path(task["timbre"]).stem
        return clips[name], compute_semitone_shift(f0_tracks[name], f0_tracks[timbre_name])

    style = StylePrompt()
    if task["style"] and task["style_text"]:
        clip, shift = get_clip_and_shift("style")
        style_prosody_codes = model.encoder.encode_melody(clip, shift) if task["prosody"] else ()
        style = StylePrompt(task["style_text"], model.encoder.encode_speech(clip, shift), style_prosody_codes)
    prosody_codes = None
    if task["prosody"]:
        clip, shift = get_clip_and_shift("prosody")
        prosody_codes = model.encoder.encode_melody(clip, shift, task["target_duration"])
    return build_prompt_ids(model.vocabulary, SegmentPrompt(task["text"], style, prosody_codes))


def create_upstream_decoder(context):
    """Create a decoder that, like upstream's, may sample any token and stops only at <|im_end|>."""
    model = context.model
    constraints = TokenConstraints(range(model.config.ar.vocab_size), [model.vocabulary.special_token_ids["im_end"]])
    if context.use_reference_path:
        return ReferenceDecoder(model.ar, constraints)
    scheduler = Scheduler(BatchLimits(1, 0))
    return DecoderRunner(model.ar, context.memory, context.graphs, context.ops, constraints, scheduler)


def decode_greedily(context, prompt_ids, max_tokens):
    params = SamplingParams(top_k=1, repetition_penalty=context.model.config.generation.repetition_penalty)
    request = DecodeRequest(prompt_ids, np.zeros(max_tokens, np.float32), UPSTREAM_MIN_TOKENS)
    (token_ids,) = create_upstream_decoder(context).generate([request], params, lambda: None)
    return token_ids


def compute_step_logits(model, prompt_ids, token_ids):
    """Return the logits before each of `token_ids`, [tokens, vocab_size], computed with the KV cache."""
    decoder = create_upstream_decoder(InferenceContext(model))
    step_logits = [decoder.feed(prompt_ids)]
    step_logits.extend(decoder.feed([token_id]) for token_id in token_ids[:-1])
    return torch.stack(step_logits)


def build_flow_input(model, reference_clip, codes, noise):
    all_codes = torch.tensor([model.encoder.encode_speech(reference_clip) + codes], device=model.device)
    condition = model.flow.embed_condition(all_codes)[0]
    return FlowInput(model.encoder.extract_features(reference_clip.samples), condition, noise)


def build_conversion_input(model, clips, noise):
    return build_flow_input(model, clips["reference"], model.encoder.encode_speech(clips["source"]), noise)


def solve_flow(context, flow_input, solver_config):
    (mel,) = context.runner.audio_decoder.solver.solve_batch([flow_input], solver_config, lambda: None)
    return mel


def assert_tokenizer_state(golden, prefix, tokenizer, chroma, whisper_features=None):
    """Compare an audio tokenizer's latent, and the margin between its two nearest codes."""
    latent = tokenizer.encode_latent(chroma, whisper_features)
    golden.assert_close(f"{prefix}_latent", latent, atol=1e-4)
    best_similarity, second_similarity = tokenizer.compute_similarities(latent).topk(2).values.T
    golden.assert_close(f"{prefix}_margin", best_similarity - second_similarity, atol=1e-3)


def test_every_tensor_is_covered_by_a_test(expected_tensors):
    assert select_names(expected_tensors, COVERED_PATTERNS) == set(expected_tensors)


@require_tensors("frontend/*.wave24k")
def test_audio_loading(golden, model, read_golden_audio):
    for name in select_names(golden.tensors, ["frontend/*.wave24k"]):
        golden.assert_close(name, read_golden_audio(Path(name).stem, model.config.sample_rate), atol=1e-4)


@require_tensors("frontend/*.wave16k")
def test_whisper_resampling(golden, model, clips):
    for name, clip in clips.items():
        waveform_16k = resample_for_whisper(torch.from_numpy(clip.samples), model.config.sample_rate)
        golden.assert_close(f"frontend/{name}.wave16k", waveform_16k, atol=1e-5)


@require_tensors("frontend/*.mel")
def test_mel(golden, model, clips):
    for name, clip in clips.items():
        golden.assert_close(f"frontend/{name}.mel", model.encoder.extract_features(clip.samples), atol=1e-3)


@require_tensors("frontend/source.whisper_logmel")
def test_whisper_mel(golden, model, clips):
    mel_count, frame_count = golden["frontend/source.whisper_logmel"].shape
    waveform_16k = resample_for_whisper(torch.from_numpy(clips["source"].samples), model.config.sample_rate)
    log_mel = compute_whisper_mel(waveform_16k, mel_count)
    golden.assert_close("frontend/source.whisper_logmel", log_mel[:, :frame_count], atol=1e-3)
    assert (log_mel[:, frame_count:] == log_mel[:, frame_count - 1, None]).all()


@require_tensors("frontend/source.whisper_raw", "frontend/*.whisper_features")
def test_whisper_features(golden, model, cases, clips):
    encoder_output = clips["source"].encoder_output[: cases["source"]["frames"]]
    golden.assert_close("frontend/source.whisper_raw", encoder_output, atol=2e-4)
    for name, clip in clips.items():
        features = model.encoder.compute_whisper_features(clip)
        golden.assert_close(f"frontend/{name}.whisper_features", features, atol=2e-4)


@require_tensors("frontend/*.f0")
def test_pitch_tracking(golden, f0_tracks):
    for name, f0 in f0_tracks.items():
        golden.assert_close(f"frontend/{name}.f0", f0, atol=0.05)


@pytest.mark.parametrize(("name", "target_name"), [("source", "reference"), ("reference", "source")])
def test_semitone_shift(cases, f0_tracks, name, target_name):
    assert compute_semitone_shift(f0_tracks[name], f0_tracks[target_name]) == cases[name]["shift_steps_to_other"]


@require_tensors("frontend/*.chroma")
def test_chroma(golden, model, clips):
    for name, clip in clips.items():
        chroma = model.encoder.compute_chroma(clip.samples, model.config.content.chromagram_dim)
        golden.assert_close(f"frontend/{name}.chroma", chroma, atol=1e-4)


@require_tensors("frontend/*.shifted_chroma")
def test_pitch_shifted_chroma(golden, model, cases, clips):
    for name, clip in clips.items():
        shift = cases[name]["shift_steps_to_other"]
        chroma = model.encoder.compute_chroma(clip.samples, model.config.content.chromagram_dim, shift)
        golden.assert_close(f"frontend/{name}.shifted_chroma", chroma, atol=1e-2)


@require_tensors("frontend/source.stretched_chroma")
def test_time_stretched_chroma(golden, model, clips, target_seconds):
    chroma_count = model.config.content.chromagram_dim
    chroma = model.encoder.compute_chroma(clips["source"].samples, chroma_count, None, target_seconds)
    golden.assert_close("frontend/source.stretched_chroma", chroma, atol=1e-4)


@require_tensors("codes/*content_style_*")
def test_content_style_tokenizer(golden, model, cases, clips):
    tokenizer = model.encoder.content_tokenizer
    for name, clip in clips.items():
        whisper_features = model.encoder.compute_whisper_features(clip)
        for variant, shift in [("", None), ("shifted_", cases[name]["shift_steps_to_other"])]:
            prefix = f"codes/{name}.{variant}content_style"
            golden.assert_close(f"{prefix}_codes", model.encoder.encode_speech(clip, shift))
            chroma = model.encoder.compute_chroma(clip.samples, tokenizer.config.chromagram_dim, shift)
            assert_tokenizer_state(golden, prefix, tokenizer, chroma, whisper_features)


@require_tensors("codes/*prosody_*")
def test_prosody_tokenizer(golden, model, cases, clips, target_seconds):
    tokenizer = model.encoder.get_prosody_tokenizer()
    variants = [("source", "stretched_", None, target_seconds)]
    for name in clips:
        variants.append((name, "", None, None))
        variants.append((name, "shifted_", cases[name]["shift_steps_to_other"], None))
    for name, variant, shift, duration_seconds in variants:
        prefix = f"codes/{name}.{variant}prosody"
        clip = clips[name]
        golden.assert_close(f"{prefix}_codes", model.encoder.encode_melody(clip, shift, duration_seconds))
        chroma = model.encoder.compute_chroma(clip.samples, tokenizer.config.chromagram_dim, shift, duration_seconds)
        assert_tokenizer_state(golden, prefix, tokenizer, chroma)


def test_text_tokenizer(model, cases):
    assert model.vocabulary.encode(cases["tokenizer_case"]["text"]) == cases["tokenizer_case"]["ids"]


@require_tensors("ar/*.prompt_ids")
def test_prompt_ids(golden, prompts):
    for name, prompt_ids in prompts.items():
        golden.assert_close(f"ar/{name}.prompt_ids", prompt_ids)


@require_tensors("ar/*.last_logits")
def test_prompt_logits(golden, model, prompts):
    for name, prompt_ids in prompts.items():
        logits = model.ar.compute_sequence_logits(torch.tensor([prompt_ids], device=model.device))
        golden.assert_close(f"ar/{name}.last_logits", logits[0, -1], atol=1e-4)


@require_tensors("ar/*.greedy_ids")
def test_greedy_decoding(golden, context, prompts):
    for name, prompt_ids in prompts.items():
        max_tokens = max(GREEDY_MAX_TOKENS, len(golden[f"ar/{name}.greedy_ids"]))
        golden.assert_close(f"ar/{name}.greedy_ids", decode_greedily(context, prompt_ids, max_tokens))


@require_tensors("ar/tts.step_logits")
def test_kv_cache_logits(golden, model, prompts):
    step_logits = compute_step_logits(model, prompts["tts"], golden["ar/tts.greedy_ids"].tolist())
    golden.assert_close("ar/tts.step_logits", step_logits, atol=1e-4)


@require_tensors("ar/sample_*")
def test_sampling_distribution(golden, model, cases, prompts):
    vocabulary_ids = torch.arange(model.config.ar.vocab_size, device=model.device)
    stop_mask = vocabulary_ids == model.vocabulary.special_token_ids["im_end"]
    for name in ("sample_default", "sample_hot"):
        options = {"repetition_penalty": model.config.generation.repetition_penalty} | cases[name]
        params = SamplingParams(**options)
        token_ids = golden[f"ar/{name}.ids"].tolist()
        step_probs = []
        for step, logits in enumerate(compute_step_logits(model, prompts["tts"], token_ids)):
            seen_mask = torch.isin(vocabulary_ids, vocabulary_ids.new_tensor(prompts["tts"] + token_ids[:step]))
            banned_mask = stop_mask & (step < UPSTREAM_MIN_TOKENS)
            indices, weights = filter_top_k_top_p(logits, seen_mask, banned_mask, params)
            step_probs.append(torch.zeros_like(logits).index_put((indices,), weights / weights.sum()))
        golden.assert_close(f"ar/{name}.probs", torch.stack(step_probs), atol=1e-4)


@require_tensors("fm/cond", "fm/step0.*")
def test_flow_estimator(golden, model, clips):
    flow_input = build_conversion_input(model, clips, golden["fm/noise"])
    golden.assert_close("fm/cond", flow_input.condition, atol=1e-4)
    timestep = torch.tensor(SolverConfig(32).timesteps[:1], device=model.device)
    golden.assert_close("fm/step0.t", timestep, atol=1e-7)

    estimator = model.flow.diff_estimator
    prompted_mel = torch.cat([flow_input.prompt_mel, flow_input.noise])
    cond_velocity = estimator(prompted_mel[None], timestep, flow_input.condition[None])[0]
    golden.assert_close("fm/step0.cond_out", cond_velocity, atol=1e-4)
    null_condition = torch.zeros_like(flow_input.condition[len(flow_input.prompt_mel) :])
    uncond_velocity = estimator(flow_input.noise[None], timestep, null_condition[None])[0]
    golden.assert_close("fm/step0.uncond_out", uncond_velocity, atol=1e-4)


@require_tensors("fm/noise", "fm/mel_*")
def test_flow_solver(golden, model, context, clips):
    flow_input = build_conversion_input(model, clips, golden["fm/noise"])
    guided_mel = solve_flow(context, flow_input, SolverConfig(32))
    golden.assert_close("fm/mel_32_steps", guided_mel, atol=2e-4)
    unguided_mel = solve_flow(context, flow_input, SolverConfig(4, cfg_scale=0))
    golden.assert_close("fm/mel_4_steps_no_cfg", unguided_mel, atol=2e-4)


@require_tensors("vocoder/wave")
def test_vocoder(golden, model):
    golden.assert_close("vocoder/wave", model.vocoder(golden["fm/mel_32_steps"]), atol=1e-5)


def test_loudness_gain(expected_tensors, model, cases):
    waveform = model.vocoder(expected_tensors["fm/mel_32_steps"])
    assert compute_normalization_gain(waveform.cpu().numpy()) == pytest.approx(cases["loudness_gain"], rel=1e-4)


@require_tensors("tts/*")
def test_text_to_speech_end_to_end(golden, model, context, cases, clips, prompts):
    codes = model.vocabulary.convert_ids_to_codes(decode_greedily(context, prompts["tts"], UPSTREAM_MAX_TOKENS))
    golden.assert_close("tts/codes", codes)
    flow_input = build_flow_input(model, clips["reference"], codes, golden["tts/noise"])
    mel = solve_flow(context, flow_input, SolverConfig(8))
    golden.assert_close("tts/mel", mel, atol=1e-3)
    waveform = model.vocoder(mel)
    assert len(waveform) == cases["tts_samples"]
    golden.assert_close("tts/wave_head", waveform[: len(golden["tts/wave_head"])], atol=1e-3)


@require_tensors("train/ar_*")
def test_ar_loss(golden, model, cases, clips):
    tokenizer = model.vocabulary
    codes = model.encoder.encode_speech(clips["source"])
    for name, prosody_codes in [("ar_plain", None), ("ar_prosody", model.encoder.encode_melody(clips["source"]))]:
        input_ids = tokenizer.prompt(cases["texts"]["source"], codes, prosody_codes) + tokenizer.stop_token_ids
        golden.assert_close(f"train/{name}.input_ids", input_ids)
        start_index = input_ids.index(tokenizer.special_token_ids["content_style_start"])
        labels = np.where(np.arange(len(input_ids)) > start_index, input_ids, IGNORE_INDEX)
        golden.assert_close(f"train/{name}.labels", labels)
        loss, _ = compute_ar_loss(
            model.ar, golden[f"train/{name}.input_ids"][None], golden[f"train/{name}.labels"][None]
        )
        golden.assert_close(f"train/{name}.loss", loss[None], atol=1e-4)


@require_tensors("train/fm*")
def test_flow_loss(golden, model):
    for name in ("fm_prompted", "fm_dropped"):
        loss, prediction = compute_flow_loss(
            model.flow,
            golden["train/fm.mel"],
            golden["train/fm.mask"].bool(),
            golden["train/fm.codes"],
            golden[f"train/{name}.t"],
            golden[f"train/{name}.noise"],
            golden[f"train/{name}.prompt_len"],
        )
        golden.assert_close(f"train/{name}.pred", prediction, atol=1e-4)
        golden.assert_close(f"train/{name}.loss", loss[None], atol=1e-4)
