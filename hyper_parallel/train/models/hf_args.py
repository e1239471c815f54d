"""`model.args` for a Hugging Face model: edits of its config.json, from which run and export both load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any

_ROPE = ("rope_parameters", "rope_scaling")
_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


def edited(stated: Mapping[str, Any], args: Mapping[str, Any], base: Any) -> dict[str, Any]:
    """Apply `args` to `stated`, the content of a config.json. `base` is the config that `stated` gives."""
    content, aliases = dict(stated), base.attribute_map
    for key, value in args.items():
        if key in base.sub_configs and isinstance(value, dict):
            content[key] = edited(stated.get(key) or getattr(base, key).to_dict(), value, getattr(base, key))
        elif key not in _ROPE:
            same = [name for name in stated if aliases.get(name, name) == aliases.get(key, key)]
            content |= dict.fromkeys(same or [key], value)
    for key in filter(args.__contains__, _ROPE):
        content = _with_rope(content, args[key], base)
    layers = content.get(aliases.get("num_hidden_layers", "num_hidden_layers"))
    for key in _BY_LAYER if isinstance(layers, int) and layers != base.num_hidden_layers else ():
        if content.get(key) and key not in args:
            content[key] = list(islice(cycle(content[key]), layers))
    has_window = args.get("sliding_window") and "sliding_attention" in (content.get("layer_types") or ())
    if has_window and hasattr(base, "use_sliding_window") and "use_sliding_window" not in args:
        # Qwen's configs drop the window without this switch, though the layers are to have one.
        content["use_sliding_window"] = True
    return content


def undone(args: Mapping[str, Any], config: Any) -> Iterator[str]:
    """Yield the keys of `args` whose numbers or switches the constructor of `config` has not kept."""
    for key, value in args.items():
        if key in config.sub_configs and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in undone(value, getattr(config, key)))
        elif key == "rope_theta" and not hasattr(config, key):
            ropes = getattr(config, "rope_parameters", None) or {}
            found = [each.get(key) for each in (ropes, *ropes.values()) if isinstance(each, dict)]
            yield from [key] * (value not in found)
        elif isinstance(value, int | float) and value and not getattr(config, key, value):
            yield key


def _with_rope(content: dict[str, Any], rope: dict[str, Any] | None, base: Any) -> dict[str, Any]:
    """Replace the rotary settings, under the names that the file uses. What `rope` lacks of them stays."""
    rope, before = rope or {"rope_type": "default"}, getattr(base, "rope_parameters", None) or {}
    kept = {
        key: content.get(key, before[key]) for key in ("rope_theta", "partial_rotary_factor") if key in before
    }
    if "rope_parameters" in content or any(isinstance(each, dict) for each in rope.values()):
        return {key: value for key, value in content.items() if key not in _ROPE} | {
            "rope_parameters": kept | rope
        }
    # This is the form of transformers 4, which keeps these two beside the scaling.
    outside = {key: rope[key] for key in kept.keys() & rope.keys()}
    return (
        content | outside | {"rope_scaling": {key: rope[key] for key in rope if key not in outside} or None}
    )
