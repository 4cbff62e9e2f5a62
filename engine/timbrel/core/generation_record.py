"""Records how a take was generated, and checks that a record can be reproduced."""

from dataclasses import replace

from timbrel.adapters.stack import AdapterStack
from timbrel.errors import Refused
from timbrel.library.models import to_model_reference
from timbrel.models.context import InferenceContext
from timbrel.tasks.dispatch import RequestState
from timbrel.types.generation_record import GenerationRecord


def build_generation_record(state: RequestState, context: InferenceContext, stack: AdapterStack) -> GenerationRecord:
    """Describe a started request. Voices are recorded as clips, so that later changes to the library do not matter."""
    request = state.request
    voice_clip = None
    style_clip = None
    if state.conditioning and not state.voice_resolver.keeps_timbre:
        voice_clip = state.conditioning.timbre.clip
    if state.conditioning and (request.route != "convert" or request.converts_style):
        style_clip = state.conditioning.style.clip
    return GenerationRecord(
        request=replace(request, voice=voice_clip, voice_text=None, style=style_clip, style_text=None),
        voice=state.voice_resolver.get_voice_name(stack),
        adapters=stack.to_stored_entries(),
        adapter_names=tuple(adapter.name for adapter, _ in stack.enabled.entries),
        stack_digest=stack.enabled.digest,
        model=to_model_reference(context.model.path),
        model_fingerprint=context.targets.fingerprint,
        device=context.model.device_config.description,
        dtype=context.model.device_config.dtype_name,
    )


def validate_generation_record(
    record: GenerationRecord, state: RequestState, context: InferenceContext, stack: AdapterStack
) -> None:
    """Raise `Refused` if the model or the adapters differ from `record`. Another device only adds a warning."""
    is_same_model = record.model == to_model_reference(context.model.path)
    if not is_same_model or record.model_fingerprint != context.targets.fingerprint:
        raise Refused(f"This take was made with another model ({record.model}, {record.model_fingerprint}).")
    if record.stack_digest != stack.enabled.digest:
        raise Refused(f"The adapters of this take ({record.stack_description}) have changed since it was made.")
    if record.device != context.model.device_config.description:
        state.warnings.append(f"This take was first made on {record.device}, so it may come out differently.")
