"""The schema of a run's config, and its loading from a file, overrides and the launcher."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from sslvit import objectives
from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.data.labels.options import LabelOptions
from sslvit.data.sources import remote
from sslvit.errors import require
from sslvit.interchange import hints
from sslvit.interchange.load import is_bare
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.runtime import launcher, yaml_config
from sslvit.runtime.ranges import Count, Form, Fraction, NonNegative, PositiveFraction
from sslvit.runtime.run_folder import RunFolder
from sslvit.training.train_config import OptimConfig, TrainConfig


@dataclass
class DataConfig(LabelOptions):
    """The datasets of a run.

    Attributes:
        train: The training DATA. It may move, if its content stays.
        val: Labelled DATA. Fine-tuning validates on it, and pretraining ends with a k-NN score on
            it.
        labelled: Labelled DATA for pretraining's checks. From scratch, `data.train` stands in.
        bands: The bands to use, in order, counted from 1.
        workers: Loader processes for each rank: on a GPU its cores but one, on a CPU one in eight.
        lanes: The shards that are read at once: 128, or as many as the cache allows.
        max_unreadable: The run stops if a larger share of its images cannot be read.
        label_fraction: The share of each class whose labels are used.
        metric: `top1` or `balanced`. By default the class sizes decide.
        keep_leaks: Score the images of `data.val` that leak from training too.
        calibration_fraction: The share that fine-tuning holds out to calibrate on: 0.2 without
            `data.val`, and else 0.
    """

    train: str = "data/train"
    val: str | None = None
    labelled: str | None = None
    bands: Annotated[Count[list[int] | None], Form("one or more numbers", bool)] = None
    workers: NonNegative[int | None] = None
    lanes: Count[int | None] = None
    max_unreadable: Fraction[float] = 0.05
    label_fraction: PositiveFraction[float] = 1.0
    metric: str | None = None
    keep_leaks: bool = False
    calibration_fraction: Fraction[float | None] = None


@dataclass
class RunConfig:
    """The settings of one run.

    Attributes:
        output_dir: The run folder. A config without one gets `runs/` and its file's name.
        seed: Seeds the weights, the order of samples, augmentations and masks.
    """

    output_dir: str = "runs/default"
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    # The keys that the user set, rather than a recipe or a default. This is not itself a key.
    chosen: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, chosen: frozenset[str]) -> None:
        self.chosen = chosen  # type: ignore[attr-defined]
        require(self.data.calibration_fraction != 1, "data.calibration_fraction must be below 1.")
        require(self.output_dir, "output_dir is empty. Name a folder for the run.")
        require(
            not self.train.fsdp
            or (self.optim.name not in ("lars", "muon") and self.objective_class.shardable),
            "FSDP does not work with LARS, Muon, a linear probe or masks. Turn it off, in "
            "train.fsdp or in your Accelerate settings.",
        )

    @property
    def objective_class(self) -> type[Objective]:
        return objectives.find(self.objective.name)

    @property
    def supervised(self) -> bool:
        return self.objective_class.supervised

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.output_dir).expanduser())

    def resolved(self, value_range: tuple[float, ...] | None) -> "RunConfig":
        """Return a copy with what follows from other keys and from the data's `value_range`."""
        config = self
        if self.supervised and not self.backbone.weights:  # it protects pretrained layers
            config = replace(config, optim=replace(self.optim, layer_decay=1.0))
        if value_range and not self.backbone.value_range:  # so that the model reads more such files
            config = replace(config, backbone=replace(self.backbone, value_range=list(value_range)))
        return config

    def is_chosen(self, key: str) -> bool:
        return key in self.chosen  # type: ignore[attr-defined]

    def with_settings(self, settings: yaml_config.Settings) -> "RunConfig":
        """Return a copy with other values for those `section.key` names."""
        config = self
        for key, value in settings.items():
            section, _, name = key.partition(".")
            changed: Any = {section: replace(getattr(config, section), **{name: value})}
            config = replace(config, **changed)
        return config

    def without_secrets(self) -> "RunConfig":
        """Return a copy that is safe to store: a URL may hold a password or a token."""
        places = {key: getattr(self.data, key) for key in ("train", "val", "labelled")}
        safe: Any = {key: place and remote.redact(place) for key, place in places.items()}
        return replace(self, data=replace(self.data, **safe))


def load_config(config: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    """Load a YAML file or a shipped recipe, with `key=value` overrides."""
    settings = yaml_config.read(config, overrides)
    settings.setdefault("output_dir", f"runs/{Path(config).stem}")
    launcher.check()
    own, defaults = from_settings(settings), TrainConfig()
    launched = {
        key: value
        for key, value in launcher.train_settings().items()
        if getattr(own.train, key) == getattr(defaults, key)  # a choice in sslvit's own key wins
    }
    typed = {key for key, value in settings.items() if isinstance(value, yaml_config.Override)}
    own = _with_heads_of_weights(own, typed)
    chosen = typed if _is_shipped(config) else typed | _chosen_in_file(own, settings, typed)
    return replace(own, train=replace(own.train, **launched), chosen=frozenset(chosen))


def _is_shipped(config: str | Path) -> bool:
    """Return whether the file is a shipped recipe or an unchanged copy, as in a checkout."""
    text = yaml_config.find(config).read_bytes()
    return any(text == path.read_bytes() for path in yaml_config.recipes().values())


def _chosen_in_file(config: RunConfig, settings: yaml_config.Settings, typed: set[str]) -> set[str]:
    """Return the file's keys. Its decoder settings were not meant for weights typed after it."""
    decoder = {f"objective.{name}" for name in config.objective_class.decoder_settings}
    return settings.keys() - (decoder if "backbone.weights" in typed else set())


def _with_heads_of_weights(config: RunConfig, typed: set[str]) -> RunConfig:
    """Let `backbone.heads` describe a file of bare tensors, unless it came with another model."""
    if not is_bare(Path(hints.split(config.backbone.weights or "")[0]).expanduser()):
        return config
    if "backbone.heads" in typed:
        return replace(config, backbone=replace(config.backbone, width=None))
    if "backbone.weights" in typed and config.backbone.width:
        return replace(config, backbone=replace(config.backbone, heads=None))
    return config


def from_settings(settings: yaml_config.Settings) -> RunConfig:
    name = str(settings.get("objective.name") or "").strip()
    name = name if "." in name else name.lower()  # Python's own names keep their case
    defaults = RunConfig(objective=objectives.find(name).Config())
    return yaml_config.build(defaults, settings | {"objective.name": name})
