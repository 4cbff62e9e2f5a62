"""Matching the module names in an adapter file to the model's module paths."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from timbrel.errors import Refused, format_truncated_list

# The prefixes that kohya, LyCORIS, ComfyUI and diffusers put before a module's path. One file may have several.
COMPONENT_PREFIX_PATTERN = (
    r"lora_(?:unet|te\d?|transformer|llm)_|lycoris_"
    r"|(?:(?:model\.)?diffusion_model|transformer|unet|text_encoder(?:_\d)?|text_encoders\.[^.]+(?:\.transformer)?)\."
)
WRONG_BASE_MODEL_MESSAGE = "it was made for another base model"

# Given a module of the file and a path in the model, returns why their shapes do not match, or None.
type ShapeCheck = Callable[[str, str], str | None]


@dataclass(frozen=True)
class _RootMatch:
    """The result of looking up a file's modules under one root prefix."""

    paths: dict[str, str]  # the model's path for each module that exists under the root
    mismatches: list[str]


def split_component_prefix(module: str, declared_components: Collection[str] = ()) -> tuple[str, str]:
    """Split `module` into its component prefix, which may be empty, and the remaining name.

    `declared_components` are those that the file's metadata names.
    """
    declared_patterns = [re.escape(f"{component}.") for component in declared_components]
    match = re.match("|".join([*declared_patterns, COMPONENT_PREFIX_PATTERN]), module)
    return (match[0], module[match.end() :]) if match else ("", module)


def match_modules(
    names_by_module: Mapping[str, str],
    model_paths: Collection[str],
    find_mismatch: ShapeCheck,
    component_names_by_root: Mapping[str, str],
) -> dict[str, str]:
    """Return the model's path for each module, under the one root prefix with which all modules match.

    `names_by_module` has the modules that share a component prefix, each with its name without that prefix. Roots are
    tried because a tool may have wrapped either an entire component or the network inside it. Raises `Refused` unless
    exactly one root matches.
    """
    # Some tools replace dots with underscores, which is irreversible, so the model's paths are flattened too.
    paths_by_flat_name = {_flatten_name(path): path for path in model_paths}

    def match_under_root(root: str) -> _RootMatch:
        paths = {}
        mismatches = []
        for module, name in names_by_module.items():
            if path := paths_by_flat_name.get(_flatten_name(root + name)):
                paths[module] = path
                if mismatch := find_mismatch(module, path):
                    mismatches.append(mismatch)
        return _RootMatch(paths, mismatches)

    matches = [match_under_root(root) for root in ("", *component_names_by_root)]
    full_matches = [match for match in matches if len(match.paths) == len(names_by_module) and not match.mismatches]
    if len(full_matches) > 1:
        components = " and ".join(f"the {name} model" for name in component_names_by_root.values())
        raise Refused(f"its keys match both {components}. Prefix them with {' or '.join(component_names_by_root)}")
    if full_matches:
        return full_matches[0].paths
    closest_match = min(matches, key=lambda match: (-len(match.paths), len(match.mismatches)))
    raise Refused(_describe_failure(closest_match, names_by_module))


def _flatten_name(name: str) -> str:
    return name.replace(".", "_")


def _describe_failure(match: _RootMatch, modules: Collection[str]) -> str:
    unknown_modules = [module for module in modules if module not in match.paths]
    if len(match.mismatches) == 1 and len(match.paths) > 2 and not unknown_modules:
        return f"it is damaged, or was edited: all its layers match but one, and {match.mismatches[0]}."
    if match.mismatches:
        return f"{WRONG_BASE_MODEL_MESSAGE}, of another size: {format_truncated_list(match.mismatches, max_items=2)}."
    unknown_list = format_truncated_list(unknown_modules)
    if match.paths:
        return f"{WRONG_BASE_MODEL_MESSAGE}: this one has no adaptable layer called {unknown_list}."
    return (
        f"its keys match nothing in this model ({unknown_list}). "
        "It was probably made for another type of model, such as an image model."
    )
