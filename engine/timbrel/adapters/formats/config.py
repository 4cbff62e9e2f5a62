"""Adapter configs, which give each module's scale and say how the adapter was trained."""

import math
from dataclasses import dataclass

import regex

from timbrel.errors import Refused, format_truncated_list
from timbrel.library.adapter_files import CONFIG_FILE_NAME
from timbrel.utils.files import JsonObject

UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
SUPPORTED_PEFT_TYPES = ("LORA", "LOHA", "LOKR", "TRAINABLE_TOKENS")
SUPPORTED_INIT_METHODS = (True, False, None, "gaussian", "eva", "orthogonal", "pissa", "olora")
PATTERN_TIMEOUT_SECONDS = 0.1
MAX_CONFIG_NUMBER = 1e30


class AdapterConfig:
    """The config of an adapter file that came without one, and the base class of the others."""

    init_method: object = None  # PEFT's `init_lora_weights`; PiSSA and OLoRA change the base weights
    use_dora = False
    base_model_name = ""  # the path or hub name of the model that it was trained on

    def get_scale(self, module: str, rank: int | None) -> float | None:
        """Return the scale of `module`, or None if unspecified. `rank` is None for a LoKr of two full matrices."""
        return None

    def get_token_indices(self, module: str) -> object:
        """Return the unvalidated indices of the trainable tokens of `module`, or None."""
        return None


class PeftAdapterConfig(AdapterConfig):
    """PEFT's adapter_config.json.

    A value is validated only when a module needs it, because the keys that apply depend on the adapter's tensors.
    """

    def __init__(self, config: JsonObject) -> None:
        self._config = config
        self.init_method = config.get("init_lora_weights")
        self.use_dora = bool(config.get("use_dora"))
        self.base_model_name = str(config.get("base_model_name_or_path") or "")
        self._peft_type = config.get("peft_type", "LORA")
        self._require_supported_options()

    def get_scale(self, module: str, rank: int | None) -> float:
        config_rank = self._get_module_value("r", "rank_pattern", module)
        if config_rank <= 0 or rank not in (config_rank, None):
            raise Refused(f"{module} has rank {rank}, but its {CONFIG_FILE_NAME} specifies {config_rank:g}.")
        alpha_key = "lora_alpha" if self._peft_type == "LORA" else "alpha"
        alpha = self._get_module_value(alpha_key, "alpha_pattern", module)
        return alpha / (math.sqrt(config_rank) if self._config.get("use_rslora") else config_rank)

    def get_token_indices(self, module: str) -> object:
        indices = self._config.get("trainable_token_indices") or self._config.get("token_indices")
        if not isinstance(indices, dict):
            return indices
        return next((indices[suffix] for suffix in indices if module.endswith(suffix)), None)

    def _require_supported_options(self) -> None:
        unsupported = [option for option in UNSUPPORTED_OPTIONS if self._config.get(option)]
        advice = ""
        if self._peft_type not in SUPPORTED_PEFT_TYPES:
            unsupported.append(f"peft_type “{self._peft_type}”")
        if self.init_method not in SUPPORTED_INIT_METHODS:
            unsupported.append(f"init_lora_weights “{self.init_method}”")
            advice = " Save it converted to a plain LoRA."
        if unsupported:
            raise Refused(f"it uses {format_truncated_list(unsupported)}, which Timbrel does not support.{advice}")

    def _get_module_value(self, key: str, patterns_key: str, module: str) -> float:
        """Return the value of the first pattern that matches `module` or a dotted suffix of it, else that of `key`."""
        patterns = self._config.get(patterns_key) or {}
        try:
            for pattern, value in patterns.items():
                # The patterns are untrusted input, and `re` has no timeout.
                if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=PATTERN_TIMEOUT_SECONDS):
                    return _validate_number(value, key)
        except (AttributeError, regex.error, TimeoutError, RecursionError) as error:
            raise Refused(
                f"the {patterns_key} in its {CONFIG_FILE_NAME} is not a valid map of regular expressions."
            ) from error
        return _validate_number(self._config.get(key), key)


@dataclass
class MlxAdapterConfig(AdapterConfig):
    """The adapter_config.json of mlx-lm, which gives one scale for all modules."""

    config: JsonObject

    def __post_init__(self) -> None:
        self.base_model_name = str(self.config.get("model") or "")

    def get_scale(self, module: str, rank: int | None) -> float:
        parameters = self.config.get("lora_parameters")
        scale = parameters.get("scale") if isinstance(parameters, dict) else None
        return _validate_number(scale, "scale")


@dataclass
class GgufAdapterConfig(AdapterConfig):
    """The metadata of a llama.cpp adapter, in which an alpha of 0 means a scale of 1."""

    alpha: object

    def get_scale(self, module: str, rank: int | None) -> float:
        scale = _validate_number(self.alpha, "adapter.lora.alpha") / (rank or 1)
        return scale or 1.0


def parse_adapter_config(config: JsonObject) -> AdapterConfig:
    """Parse an adapter_config.json that PEFT or mlx-lm wrote."""
    is_mlx = "lora_parameters" in config or "fine_tune_type" in config
    return MlxAdapterConfig(config) if is_mlx else PeftAdapterConfig(config)


def parse_diffusers_metadata(metadata: JsonObject) -> dict[str, AdapterConfig]:
    """Split diffusers' metadata, whose keys are `component.option`, into a PEFT config for each component."""
    configs: dict[str, JsonObject] = {}
    for key, value in metadata.items():
        component, _, option = key.rpartition(".")
        configs.setdefault(component, {})[option] = value
    return {component: PeftAdapterConfig(config) for component, config in configs.items()}


def _validate_number(value: object, key: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < MAX_CONFIG_NUMBER:
        raise Refused(f"its config has no number for {key} (got {value!r:.60}).")
    return value
