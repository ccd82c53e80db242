"""The `[normality]` table: a coarse model of the good product."""

from typing import Annotated, Literal

from msgspec import Meta, field

from flawline.common.settings import PositiveFloat, PositiveInt, Settings, UnitFraction
from flawline.recipe.limits import GreyLevel
from flawline.recipe.web import Column

GREY_FEATURE_COUNT = 5
COLOUR_FEATURE_COUNT = 7
MAX_FEATURE = 100
FRAME_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
WINDOW_DIVISORS = ((4, 1), (1, 4), (3, 3))
"""Each shape of window has the frame's height and width divided by these."""

Vectors = Annotated[tuple[str, ...], Meta(min_length=1, max_length=1024)]
"""Each item is one vector of tile features, as numbers that are separated by spaces."""
QuantileVectors = Annotated[tuple[str, ...], Meta(min_length=len(FRAME_QUANTILES), max_length=len(FRAME_QUANTILES))]
"""One vector for each of `FRAME_QUANTILES`."""
_WINDOW_VALUE_COUNT = Meta(min_length=2 * len(WINDOW_DIVISORS), max_length=2 * len(WINDOW_DIVISORS))


class TileModel(Settings, frozen=True):
    """The tiles of good images. Thresholds apply to the distance from a tile to the nearest prototype."""

    threshold: PositiveFloat = field(name="threshold")
    """One tile above it starts a region."""
    block_threshold: PositiveFloat = field(name="block_threshold")
    """A block of 2×2 tiles above it starts a region, and every region extends over the tiles above it."""
    prototypes: Vectors = field(name="prototypes")


class FrameModel(Settings, frozen=True):
    """The distribution of tiles in the taught images. Thresholds apply to a quantile's distance from its bounds."""

    threshold: PositiveFloat = field(name="threshold")
    """For the quantile that is farthest."""
    majority_threshold: PositiveFloat = field(name="majority_threshold")
    """For the distance that most quantiles reach, which a local defect does not raise."""
    lower_bounds: QuantileVectors = field(name="lower_bounds")
    upper_bounds: QuantileVectors = field(name="upper_bounds")


class WindowModel(Settings, frozen=True):
    """The smoothest large windows in good images. Each shape has two values: its tiles' mean and their maximum."""

    min_roughness: Annotated[tuple[float, ...], _WINDOW_VALUE_COUNT] = field(name="min_roughness")
    thresholds: Annotated[tuple[PositiveFloat, ...], _WINDOW_VALUE_COUNT] = field(name="thresholds")
    """A window that is this far below `min_roughness` is blurred or covered."""


class StructureModel(Settings, frozen=True):
    """The lowest structure in the windows of `WindowModel`: the contrast that noise does not explain."""

    min_structure: Annotated[tuple[float, ...], _WINDOW_VALUE_COUNT] = field(name="min_structure")
    thresholds: Annotated[tuple[PositiveFloat, ...], _WINDOW_VALUE_COUNT] = field(name="thresholds")
    """A window that is this far below `min_structure` is covered."""


class WebModel(Settings, frozen=True):
    """The web's position and width, and what lies beside it."""

    columns: tuple[Column, Column] = field(name="columns")
    """The typical columns of the web's edges, or of the frame's where an edge is not tracked."""
    min_width_px: Column = field(name="min_width_px")
    """A narrower web has a missing strip."""
    background: TileModel | None = field(name="background", default=None)
    """The tiles just outside the tracked edges: the selvage and the machine."""


class NormalitySettings(Settings, frozen=True, kw_only=True):
    """What `teach` has measured on the good product. Each pair is an inclusive range."""

    tolerance: Annotated[float, Meta(ge=0.1, le=100)] = field(name="tolerance", default=1.0)
    """Multiplies every threshold of the tables below."""
    frame_width_px: tuple[PositiveInt, PositiveInt] = field(name="frame_width_px")
    frame_height_px: tuple[PositiveInt, PositiveInt] = field(name="frame_height_px")
    """Not checked in line mode."""
    median_brightness: tuple[GreyLevel, GreyLevel] = field(name="median_brightness")
    """Within this range the lamp is working, whatever the mean brightness is."""
    min_median_sharpness: Annotated[float, Meta(ge=0)] = field(name="min_median_sharpness")
    """Above this value the lens is in focus, whatever the mean sharpness is."""
    tile_px: Literal[16, 32] = field(name="tile_px")
    reference_quantile: UnitFraction = field(name="reference_quantile")
    """Brightness is relative to this quantile of a band's tiles, which removes the exposure."""
    tiles: TileModel = field(name="tiles")
    frames: FrameModel = field(name="frames")
    windows: WindowModel = field(name="windows")
    structure: StructureModel | None = field(name="structure", default=None)
    web: WebModel | None = field(name="web", default=None)

    def __post_init__(self) -> None:
        """Reject ranges whose bounds are in descending order, and vectors that are malformed or differ in length."""
        for key in ("frame_width_px", "frame_height_px", "median_brightness"):
            minimum, maximum = getattr(self, key)
            if minimum > maximum:
                raise ValueError(f"`{key}` is [{minimum}, {maximum}], but must be [minimum, maximum]")
        feature_count = COLOUR_FEATURE_COUNT if self.uses_colour else GREY_FEATURE_COUNT
        _check_vectors("tiles.prototypes", self.tiles.prototypes, feature_count)
        _check_vectors("frames.lower_bounds", self.frames.lower_bounds, feature_count)
        _check_vectors("frames.upper_bounds", self.frames.upper_bounds, feature_count)
        if self.web and self.web.background:
            _check_vectors("web.background.prototypes", self.web.background.prototypes, feature_count)

    @property
    def uses_colour(self) -> bool:
        """Whether the vectors include the colour features."""
        return len(self.tiles.prototypes[0].split()) == COLOUR_FEATURE_COUNT


def parse_vectors(texts: tuple[str, ...]) -> list[list[float]]:
    """Return the numbers of each item of `texts`. Raise `ValueError` for a value that is not a number."""
    return [[float(value) for value in text.split()] for text in texts]


def _check_vectors(key: str, texts: tuple[str, ...], value_count: int) -> None:
    try:
        vectors = parse_vectors(texts)
    except ValueError:
        vectors = [[]]
    if not all(len(vector) == value_count and all(abs(value) < MAX_FEATURE for value in vector) for vector in vectors):
        raise ValueError(f"each item of `{key}` must be {value_count} numbers between -{MAX_FEATURE} and {MAX_FEATURE}")
