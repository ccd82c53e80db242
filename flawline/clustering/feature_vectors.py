"""Conversion of a defect's measurements to the feature vector that is clustered."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from msgspec.structs import astuple
from numba import njit

from flawline.clustering.arrays import FloatArray, Vectors
from flawline.clustering.feature_transform import COLOUR_FEATURE_NAMES, FeatureSchema, FeatureSpec
from flawline.core.colour import to_grey
from flawline.core.frames import Image
from flawline.protocol.events import DefectFeatures

BRIGHTNESS_OFFSET = 8
"""Grey levels that are added before a logarithm or a division, so that black stays finite."""
EDGE_HALF_DISTANCE_PX = 8
"""The `edge` feature is 1 at the product's edge and halves with each such distance from it."""
CONTRAST_SATURATION = 0.2
"""Well above this log contrast, the `contrast` feature tends to ±1: it keeps the sign and drops the magnitude."""

# The names are stored in the cluster state and appear in the output of `flawline cluster`. The order matters: of two
# correlated features, the later one is dropped.
REGION_FEATURES = (
    FeatureSpec("area", weight=0.5, min_spread=0.5),
    FeatureSpec("perimeter", weight=0.5, min_spread=0.5),
    FeatureSpec("elongation", weight=1.0, min_spread=0.4),
    FeatureSpec("solidity", weight=0.5, min_spread=0.1),
    FeatureSpec("circularity", weight=0.25, min_spread=0.15),
    FeatureSpec("extent", weight=0.25, min_spread=0.15),
    FeatureSpec("aspect_ratio", weight=0.25, min_spread=0.5),
    FeatureSpec("along", weight=0.5, min_spread=0.4),  # the cosine of twice the orientation
    FeatureSpec("leaning", weight=0.25, min_spread=0.4),  # the sine of twice the orientation
    FeatureSpec("contrast", weight=0.5, min_spread=0.5),
    FeatureSpec("roughness", weight=0.75, min_spread=0.3),
    FeatureSpec("edge", weight=2.25, min_spread=0.4, is_weighted_by_mean=True),
)
FRAME_FEATURES = (
    FeatureSpec("frame_brightness", weight=0.2, min_spread=0.2),
    FeatureSpec("frame_contrast", weight=0.2, min_spread=0.2),
    FeatureSpec("frame_grain", weight=0.2, min_spread=0.2),
    FeatureSpec("frame_streaks", weight=0.2, min_spread=0.2),
)
BUILTIN_FEATURES = REGION_FEATURES + FRAME_FEATURES
COLOUR_FEATURES = tuple(FeatureSpec(name, weight=1.25, min_spread=0.25) for name in COLOUR_FEATURE_NAMES)
EMPTY_CROP = np.zeros((1, 1), np.uint8)
_NO_FEATURES = (math.nan,) * len(DefectFeatures.__struct_fields__)


def build_feature_schema(embedding: tuple[str, int] | None, has_colour: bool = False) -> FeatureSchema:
    """Return the schema of `BUILTIN_FEATURES`, then `COLOUR_FEATURES` if `has_colour`, then `embedding`.

    `embedding` is the name and width of the CNN's embedding, if any.
    """
    features = BUILTIN_FEATURES + COLOUR_FEATURES if has_colour else BUILTIN_FEATURES
    embedding_name, embedding_width = embedding or ("", 0)
    return FeatureSchema(features=features, embedding_name=embedding_name, embedding_width=embedding_width)


def build_feature_vector(
    features: DefectFeatures | None,
    crop: Image = EMPTY_CROP,
    embedding: Vectors | None = None,
    colour_shift: Sequence[float] = (),
) -> Vectors:
    """Return one defect's row of `build_feature_vectors`, followed by `colour_shift` and `embedding`."""
    (vector,) = build_feature_vectors([features], [crop])
    return np.concatenate((vector, colour_shift, () if embedding is None else embedding), dtype=np.float32)


def build_feature_vectors(features: Sequence[DefectFeatures | None], crops: Sequence[Image]) -> Vectors:
    """Return each defect's values of `BUILTIN_FEATURES`.

    A defect whose item of `features` is None is a whole frame, whose features are computed from its crop.
    """
    vectors = np.full((len(features), len(BUILTIN_FEATURES)), np.nan, np.float32)
    table = [astuple(defect_features) if defect_features else _NO_FEATURES for defect_features in features]
    _write_region_features(np.array(table, np.float64), vectors)
    for index, defect_features in enumerate(features):
        if not defect_features:
            vectors[index, len(REGION_FEATURES) :] = _compute_frame_features(to_grey(crops[index]))
    return vectors


@njit("f8(f8)", cache=True)
def _compute_log(value: float) -> float:
    """Return the natural logarithm, or NaN if `value` is not positive."""
    return math.log(value) if value > 0 else math.nan


@njit("void(f8[:, ::1], f4[:, ::1])", cache=True, error_model="numpy")
def _write_region_features(table: FloatArray, vectors: Vectors) -> None:
    """Write the values of `REGION_FEATURES` to `vectors`, for each row of the fields of `DefectFeatures` in `table`.

    Sizes are heavy-tailed, so they are logarithms. Orientation is an axis, so its angle is doubled; its weight falls
    to 0 as the region becomes round.
    """
    for index, row in enumerate(table):
        area, perimeter, _, aspect_ratio, elongation, extent, solidity, circularity = row[:8]
        orientation, contrast, brightness, roughness, edge_distance = row[8:]
        doubled_angle = 2 * math.radians(orientation)
        orientation_weight = 1 - 1 / elongation if elongation >= 1 else 1.0
        background = brightness - contrast
        log_contrast = _compute_log(brightness + BRIGHTNESS_OFFSET) - _compute_log(background + BRIGHTNESS_OFFSET)
        values = (
            _compute_log(area),  # also covers the equivalent diameter, whose logarithm is linear in this one
            _compute_log(perimeter),
            _compute_log(elongation),
            solidity,
            circularity,
            extent,
            _compute_log(aspect_ratio),
            orientation_weight * math.cos(doubled_angle),
            orientation_weight * math.sin(doubled_angle),
            log_contrast / (abs(log_contrast) + CONTRAST_SATURATION),
            _compute_log(roughness),
            0.5 ** (abs(edge_distance) / EDGE_HALF_DISTANCE_PX),
        )
        for column, value in enumerate(values):
            vectors[index, column] = value


def _compute_frame_features(image: Image) -> Sequence[float]:
    """Return the values of `FRAME_FEATURES`, all logarithms."""
    mean, deviation = (value.item() for value in cv2.meanStdDev(image))
    gradient_across = _compute_mean_difference(image[:, 1:], image[:, :-1])
    gradient_along = _compute_mean_difference(image[1:], image[:-1])
    return (
        _compute_log(mean + BRIGHTNESS_OFFSET),
        _compute_log((deviation + 1) / (mean + BRIGHTNESS_OFFSET)),
        _compute_log((gradient_across + gradient_along) / 2 / (deviation + 1)),
        _compute_log(gradient_across / gradient_along),
    )


def _compute_mean_difference(first: Image, second: Image) -> float:
    """Return the mean absolute difference in grey levels, plus 0.1 so that it can be a divisor."""
    return cv2.norm(first, second, cv2.NORM_L1) / first.size + 0.1 if first.size else 0.1
