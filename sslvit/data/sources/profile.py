"""What decides how a model reads a dataset: its bands, their colours and the range of values."""

from dataclasses import dataclass
from typing import Self

from PIL import Image

from sslvit.data.images import colours
from sslvit.data.images.raster import Raster, ValueRange
from sslvit.data.images.reading import is_past_8_bits, loaded
from sslvit.data.images.survey import MAX_SURVEY_IMAGES, Survey, sample_rasters, survey_of_image
from sslvit.data.sources.source import Source

_IMAGES_READ = 16


@dataclass(frozen=True)
class Profile:
    name: str
    survey: Survey
    rasters: list[Raster]  # some pixels of a few images, without the photos
    value_range: ValueRange | None  # that the survey took in place of a measured one
    packed_bands: tuple[int, ...] | None = None  # from `pack --bands`
    eight_bit: bool = False  # see `Source`

    @classmethod
    def of(cls, source: Source, value_range: ValueRange | None) -> Self:
        """Profile a dataset. Colours are read from its files, so that older packs give them too."""
        survey, rasters = source.survey(value_range), []
        if survey.ranges or survey.kinds:
            part = source.preview()
            samples = part.spread(MAX_SURVEY_IMAGES if survey.kinds else _IMAGES_READ)
            rasters = sample_rasters(part.read(sample) for sample in samples)
        return cls(source.name, survey, rasters, value_range, source.bands, source.eight_bit)

    @classmethod
    def of_image(
        cls, name: str, image: Image.Image | Raster, value_range: ValueRange | None
    ) -> Self:
        if isinstance(image, Image.Image) and is_past_8_bits(image):
            image = loaded(image)
        rasters = [image] if isinstance(image, Raster) else []
        return cls(name, survey_of_image(image, value_range), rasters, value_range)

    @property
    def bands(self) -> int:
        return self.survey.bands

    @property
    def colours(self) -> colours.Colours | None:
        """The red, green and blue bands, if the files name them and agree."""
        if self.bands == 3 and not self.survey.ranges:
            return colours.IN_ORDER
        named = {raster.colours for raster in self.rasters if raster.bands == self.bands} - {None}
        return named.pop() if len(named) == 1 else None

    @property
    def band_colours(self) -> tuple[str, ...]:
        """The colour of each band: "red", "green", "blue" or nothing."""
        names = dict(zip(self.colours or (), colours.NAMES, strict=False))
        return tuple(names.get(band, "") for band in range(1, self.bands + 1))

    @property
    def unscaled(self) -> list[Raster]:
        """The rasters without a value range of their own, which 8 bits or a DICOM window give."""
        return [raster for raster in self.rasters if not raster.own_range]
