"""What a config.json of timm's or transformers' says of a head: its classes and its task."""

from dataclasses import replace
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from sslvit.backbones.spec import BackboneSpec

MULTI_LABEL = "multi_label_classification"  # transformers' `problem_type` for tags


def with_classes(spec: BackboneSpec, config: dict[str, Any], count: int) -> BackboneSpec:
    """For a head with so many outputs. One alone is a yes or no, as transformers takes it."""
    ours = "sslvit" in config and "architecture" in config  # then the stamp has the last word
    tags = count and (config.get("problem_type") == MULTI_LABEL or (count == 1 and not ours))
    single = config.get("problem_type") == "single_label_classification"
    task = "tags" if tags else "classification" if single else spec.task
    return replace(spec, classes=_names(config, count), task=task)


def _names(config: dict[str, Any], count: int) -> tuple[str, ...]:
    """From a list or a mapping by number, which may have gaps. A gap is named by its number."""
    keys, places = ("label_names", "labels", "id2label"), (config, config.get("pretrained_cfg", {}))
    names = next((place[key] for place in places for key in keys if place.get(key)), None)
    names = names or {number: name for name, number in (config.get("label2id") or {}).items()}
    if not names and "architecture" in config:  # timm's own convention
        subset = infer_imagenet_subset({"num_classes": count})
        names = list(map(ImageNetInfo(subset).index_to_description, range(count))) if subset else []
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    known = {int(number): str(name) for number, name in pairs}
    return tuple(known.get(number, str(number)) for number in range(count))
