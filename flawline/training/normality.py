"""Fitting the `[normality]` table, with thresholds from cross-validation."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from flawline.datasets.annotated_images import AnnotatedImage
from flawline.inspection.normality.features import (
    BRIGHTNESS,
    Features,
    compute_block_distance,
    compute_distances,
    compute_frame_distances,
    compute_median_brightness,
    compute_tile_features,
    get_median_sharpness,
    get_quantiles,
    remove_exposure,
    sort_features,
)
from flawline.inspection.normality.web import add_edge_margins, list_background_columns
from flawline.inspection.normality.windows import compute_window_roughness, compute_window_structure
from flawline.protocol.events import GOOD
from flawline.recipe.model import Recipe
from flawline.recipe.normality import (
    FRAME_QUANTILES,
    GREY_FEATURE_COUNT,
    FrameModel,
    NormalitySettings,
    StructureModel,
    TileModel,
    WebModel,
    WindowModel,
)
from flawline.recipe.web import EdgeSettings
from flawline.training.augmentation.imaging_variants import IMAGING_VARIANTS
from flawline.training.imaging_profile import find_product_columns

SMALL_IMAGE_PIXELS = 200_000
"""Images with fewer pixels get tiles of 16 px instead of 32."""
MAX_VARIED_IMAGES = 256
MAX_VARIED_PIXELS = 24_000_000
MAX_ANNOTATED_FRACTION = 0.25
"""The tiles of an image with more defective tiles are not used, because its reference brightness is unreliable."""
MAX_PROTOTYPES = 192
MAX_CANDIDATE_TILES = 20_000
PROTOTYPE_RADIUS = 0.18
"""No prototype is added for a vector that is this close to an existing one."""
TILE_THRESHOLD_FACTOR = 1.3
FRAME_THRESHOLD_FACTOR = 2.0
"""Multiples of the held-out score. Most images lie within the bounds of a frame, so its scores have a longer tail."""
THRESHOLD_QUANTILE = 0.995
"""Of the held-out images' scores. With fewer than 200 images it selects the highest."""
MIN_TILE_THRESHOLD = 0.65
MIN_BLOCK_THRESHOLD = 0.45
MIN_BACKGROUND_THRESHOLD = 0.7
MIN_FRAME_THRESHOLD = 0.2
MIN_MAJORITY_THRESHOLD = 0.3
MIN_ROUGHNESS_THRESHOLD = 0.1
MIN_STRUCTURE_THRESHOLD = 0.4
"""A few consecutive images vary less than production does, so each threshold has a lower bound."""
REFERENCE_QUANTILES = np.array([0.5, 0.25, 0.75])
MEDIAN_PREFERENCE = np.array([0.5, 1, 1])
"""Weights on the instability of `REFERENCE_QUANTILES`. The median tolerates the largest defects."""
QUANTILE_ODDS_FACTOR = 1.4
"""How far the proportions of a frame may vary. Without it, a quantile between part and background would jump."""
SIZE_TOLERANCE = 0.75
"""The factor by which a frame's side may differ from the taught range, unless it is a width that never varied."""
MAX_WEB_HEIGHT_PX = 1_000_000
"""A longer image of a web shows more of the same product."""
DRIFT_TOLERANCE = 0.8
"""The factor by which the median brightness and sharpness may differ from the taught range."""
MIN_WIDTH_TOLERANCE_BY_SIDES = {"left": 0.04, "right": 0.04, "both": 0.015}
"""As a fraction of the web's width. With one edge out of view, lateral movement changes the visible width."""
NO_WEB_FRACTION = 0.7
"""A web with less than this fraction of its width is uninspected, and a wider one has a defect."""


class _Tiles(NamedTuple):
    features: Features
    is_normal: NDArray[np.bool_]
    is_scored: NDArray[np.bool_]
    """The normal tiles that could start a region, and therefore set the thresholds."""


class _Sample(NamedTuple):
    """The measurements of one training image or of one of its variants."""

    image_index: int
    distributions: list[Features]
    """The sorted features of all tiles and, if the image is annotated, of its normal tiles."""
    tiles: list[_Tiles]
    """Empty if the image has no usable normal tiles."""
    background: list[_Tiles]
    is_variant: bool
    median_brightness: float
    window_roughness: NDArray[np.float64]
    window_structure: NDArray[np.float64]


class NormalityTrainer:
    """Measures `images` once, and fits the normality check on all of them or without one of their `folds`."""

    def __init__(self, images: Sequence[AnnotatedImage], edges: EdgeSettings | None, folds: NDArray[np.intp]) -> None:
        self._edges = edges
        self._folds = folds
        self._shapes = np.array([annotated.image.shape for annotated in images])
        self._webs = [find_product_columns(annotated, edges) for annotated in images]
        self._tile_px = 16 if np.median(self._shapes.prod(1)) < SMALL_IMAGE_PIXELS else 32
        self._uses_colour = images[0].colour_image is not None
        self._reference_quantile = self._select_reference_quantile(images)
        self._samples = list(self._iter_samples(images))

    def add_check(self, recipe: Recipe, held_out_fold: int | None = None) -> Recipe:
        """Return `recipe` with a check that has not seen `held_out_fold`, or unchanged if there is no normal tile."""
        normality = self.fit_settings(held_out_fold, recipe.settings.uses_colour)
        edges = recipe.settings.edges
        if normality and normality.web and edges:
            min_width = NO_WEB_FRACTION * normality.web.min_width_px / normality.frame_width_px[0]
            edges = replace(edges, min_width=round(min_width, 2))
        return recipe.replace_settings(normality=normality, edges=edges)

    def fit_settings(self, held_out_fold: int | None, uses_colour: bool) -> NormalitySettings | None:
        """Return the table for the images outside `held_out_fold`, or None if they have no normal tile."""
        samples = [sample for sample in self._samples if self._folds[sample.image_index] != held_out_fold]
        if self._uses_colour and not uses_colour:
            samples = [_drop_colour_features(sample) for sample in samples]
        tiles = self._fit_tile_model(samples, lambda sample: sample.tiles, MIN_TILE_THRESHOLD, MIN_BLOCK_THRESHOLD)
        if not tiles:
            return None
        is_trained = self._folds != held_out_fold
        heights, widths = self._shapes[is_trained].T
        originals = [sample for sample in samples if not sample.is_variant] or samples
        brightnesses = [sample.median_brightness for sample in originals]
        min_sharpness = min(get_median_sharpness(sample.distributions[0]) for sample in originals)
        min_height, max_height = _compute_size_range(heights)
        roughness_limits = self._fit_window_limits(samples, attrgetter("window_roughness"), MIN_ROUGHNESS_THRESHOLD)
        structure_limits = self._fit_window_limits(samples, attrgetter("window_structure"), MIN_STRUCTURE_THRESHOLD)
        return NormalitySettings(
            frame_width_px=_compute_size_range(widths) if np.ptp(widths) else (int(widths[0]), int(widths[0])),
            frame_height_px=(min_height, MAX_WEB_HEIGHT_PX if self._edges else max_height),
            median_brightness=(
                round(DRIFT_TOLERANCE * min(brightnesses), 1),
                round(min(max(brightnesses) / DRIFT_TOLERANCE, 254), 1),
            ),
            min_median_sharpness=round(DRIFT_TOLERANCE * min_sharpness, 4),
            reference_quantile=self._reference_quantile,
            tile_px=16 if self._tile_px == 16 else 32,
            tiles=tiles,
            frames=self._fit_frame_model(samples),
            windows=WindowModel(*roughness_limits),
            structure=StructureModel(*structure_limits),
            web=self._fit_web_model(samples, [self._webs[index] for index in np.flatnonzero(is_trained)]),
        )

    def _has_tiles(self, annotated: AnnotatedImage, columns: range) -> bool:
        return min(len(annotated.image), len(columns)) >= self._tile_px

    def _select_reference_quantile(self, images: Sequence[AnnotatedImage]) -> float:
        """Return the quantile near which brightness changes least. A part that fills half the frame rules out 0.5."""
        instabilities = np.zeros(len(REFERENCE_QUANTILES))
        for annotated, columns in zip(images, self._webs, strict=True):
            if self._has_tiles(annotated, columns):
                sorted_features = sort_features(compute_tile_features(annotated.image, None, columns, self._tile_px))
                lower, upper = (get_quantiles(sorted_features, REFERENCE_QUANTILES + shift) for shift in (-0.12, 0.12))
                instabilities += (upper - lower)[:, BRIGHTNESS] ** 2
        return float(REFERENCE_QUANTILES[(MEDIAN_PREFERENCE * np.sqrt(instabilities)).argmin()])

    def _iter_samples(self, images: Sequence[AnnotatedImage]) -> Iterator[_Sample]:
        good_indices = [index for index, annotated in enumerate(images) if annotated.label == GOOD]
        varied_count = int(np.clip(MAX_VARIED_PIXELS / self._shapes.prod(1).mean(), 2, MAX_VARIED_IMAGES))
        varied_indices = (good_indices or range(len(images)))[:varied_count]
        for index, original in enumerate(images):
            variants = [transform(original) for transform in IMAGING_VARIANTS if index in varied_indices]
            for annotated in (original, *variants):
                if self._has_tiles(annotated, self._webs[index]):
                    yield self._measure_image(index, annotated, is_variant=annotated is not original)

    def _measure_image(self, index: int, annotated: AnnotatedImage, is_variant: bool) -> _Sample:
        image = annotated.image
        colour_image = annotated.colour_image
        columns = self._webs[index]
        features = compute_tile_features(image, colour_image, columns, self._tile_px)
        sorted_features = sort_features(features)
        reference = remove_exposure(features[BRIGHTNESS], sorted_features, self._reference_quantile)
        sample = _Sample(
            image_index=index,
            distributions=[sorted_features],
            tiles=[],
            background=[],
            is_variant=is_variant,
            window_roughness=compute_window_roughness(features),
            window_structure=compute_window_structure(features, reference),
            median_brightness=compute_median_brightness(image[:, columns.start : columns.stop]),
        )
        is_normal = _find_normal_tiles(annotated, columns, features.shape[1:], self._tile_px)
        if is_normal.mean() < 1 - MAX_ANNOTATED_FRACTION:
            return sample
        sample.tiles.append(_Tiles(features, is_normal, is_scored=is_normal))
        if not is_normal.all():
            sample.distributions.append(sort_features(features[:, is_normal]))
        width = image.shape[1]
        web_columns = add_edge_margins(columns, width, self._edges) if self._edges else columns
        for side in list_background_columns(web_columns, width, self._tile_px):
            features = compute_tile_features(image, colour_image, side.all_columns, self._tile_px)
            features[BRIGHTNESS] -= reference
            is_normal = np.ones(features.shape[1:], bool)
            is_near = np.isin(side.all_columns[:: self._tile_px], side.near_columns[:: self._tile_px])
            sample.background.append(_Tiles(features, is_normal, is_scored=is_normal & is_near))
        return sample

    def _split_samples(self, samples: Sequence[_Sample]) -> Iterator[tuple[list[_Sample], list[_Sample]]]:
        """Yield the training and the held-out samples of each fold. A single fold serves as both."""
        sample_folds = [self._folds[sample.image_index] for sample in samples]
        for fold in set(sample_folds):
            held_out = [sample for sample, other in zip(samples, sample_folds, strict=True) if other == fold]
            train = [sample for sample, other in zip(samples, sample_folds, strict=True) if other != fold]
            yield train or held_out, held_out

    def _fit_tile_model(
        self,
        samples: Sequence[_Sample],
        get_tiles: Callable[[_Sample], list[_Tiles]],
        min_threshold: float,
        min_block_threshold: float,
    ) -> TileModel | None:
        samples = [sample for sample in samples if get_tiles(sample)]
        if not samples:
            return None

        def select_prototypes(train: Sequence[_Sample]) -> Features:
            return _select_tile_prototypes([tiles for sample in train for tiles in get_tiles(sample)])

        scores = []
        for train, held_out in self._split_samples(samples):
            prototypes = select_prototypes(train)
            for features, _, is_scored in (tiles for sample in held_out for tiles in get_tiles(sample)):
                distances = compute_distances(features, prototypes) * is_scored
                scores.append((float(distances.max()), compute_block_distance(distances)))
        threshold, block_threshold = _derive_thresholds(
            scores, TILE_THRESHOLD_FACTOR, (min_threshold, min_block_threshold)
        )
        return TileModel(threshold, block_threshold, _format_vectors(select_prototypes(samples)))

    def _fit_frame_model(self, samples: Sequence[_Sample]) -> FrameModel:
        """Fit on the defective images too: they show the product, and must be rejected instead of uninspected."""
        scores = []
        for train, held_out in self._split_samples(samples):
            bounds = _compute_quantile_bounds(train)
            scores += [compute_frame_distances(sample.distributions[0], *bounds) for sample in held_out]
        threshold, majority_threshold = _derive_thresholds(
            scores, FRAME_THRESHOLD_FACTOR, (MIN_FRAME_THRESHOLD, MIN_MAJORITY_THRESHOLD)
        )
        return FrameModel(threshold, majority_threshold, *map(_format_vectors, _compute_quantile_bounds(samples)))

    def _fit_window_limits(
        self, samples: Sequence[_Sample], get_values: Callable[[_Sample], NDArray[np.float64]], min_threshold: float
    ) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the lowest window values of the good images, and the thresholds below them."""
        samples = [sample for sample in samples if sample.tiles and sample.tiles[0].is_normal.all()] or samples

        def find_minimum(subset: Sequence[_Sample]) -> NDArray[np.float64]:
            return np.minimum.reduce([get_values(sample) for sample in subset])

        deficits = [find_minimum(train) - find_minimum(held_out) for train, held_out in self._split_samples(samples)]
        thresholds = np.maximum(FRAME_THRESHOLD_FACTOR * np.max(deficits, axis=0), min_threshold)
        return tuple(find_minimum(samples).round(2).tolist()), tuple(thresholds.round(2).tolist())

    def _fit_web_model(self, samples: Sequence[_Sample], webs: Sequence[range]) -> WebModel | None:
        if not self._edges:
            return None
        webs = [add_edge_margins(web, int(self._shapes[0, 1]), self._edges) for web in webs]
        widths = np.array([len(web) for web in webs])
        tolerance_px = max(np.ptp(widths) / 2, MIN_WIDTH_TOLERANCE_BY_SIDES[self._edges.sides] * np.median(widths))
        return WebModel(
            columns=(int(np.median([web.start for web in webs])), int(np.median([web.stop for web in webs]))),
            min_width_px=max(int(widths.min() - tolerance_px), 0),
            background=self._fit_tile_model(
                samples, lambda sample: sample.background, MIN_BACKGROUND_THRESHOLD, MIN_BACKGROUND_THRESHOLD
            ),
        )


def _find_normal_tiles(
    annotated: AnnotatedImage, columns: range, shape: tuple[int, ...], tile_px: int
) -> NDArray[np.bool_]:
    """Return which tiles are known to be good: those that neither touch an annotation nor adjoin a tile that does."""
    if not annotated.annotations:
        return np.full(shape, annotated.label == GOOD)
    is_annotated = np.zeros(shape, np.uint8)
    for _, region in annotated.annotations:
        first_tiles, last_tiles = ((region.runs[:, 1:3] - (columns.start, columns.start + 1)) // tile_px).clip(0).T
        for y, first, last in set(zip(region.runs[:, 0] // tile_px, first_tiles, last_tiles, strict=True)):
            is_annotated[y, first : last + 1] = 1
    return cv2.dilate(is_annotated, np.ones((3, 3), np.uint8)) == 0


def _drop_colour_features(sample: _Sample) -> _Sample:
    """Return `sample` for a grey recipe."""

    def drop_features(tile_sets: list[_Tiles]) -> list[_Tiles]:
        return [tiles._replace(features=tiles.features[:GREY_FEATURE_COUNT]) for tiles in tile_sets]

    return sample._replace(
        distributions=[distribution[:GREY_FEATURE_COUNT] for distribution in sample.distributions],
        tiles=drop_features(sample.tiles),
        background=drop_features(sample.background),
    )


def _compute_quantile_bounds(samples: Sequence[_Sample]) -> tuple[Features, Features]:
    """Return the lowest and the highest value of each feature near each of `FRAME_QUANTILES`."""
    distributions = [distribution for sample in samples for distribution in sample.distributions]
    odds = np.array([quantile / (1 - quantile) for quantile in FRAME_QUANTILES])
    lower_quantiles = odds / (odds + QUANTILE_ODDS_FACTOR)
    upper_quantiles = odds / (odds + 1 / QUANTILE_ODDS_FACTOR)
    lower_values = np.stack([get_quantiles(distribution, lower_quantiles) for distribution in distributions])
    upper_values = np.stack([get_quantiles(distribution, upper_quantiles) for distribution in distributions])
    return lower_values.min(axis=0), upper_values.max(axis=0)


def _select_tile_prototypes(tile_sets: Sequence[_Tiles]) -> Features:
    """Return prototypes that cover the normal tiles, including the rare ones that a random sample would omit."""
    vectors = np.hstack([features[:, is_normal] for features, is_normal, _ in tile_sets])
    # One tile for each occupied cell of a grid in feature space.
    cell_size = PROTOTYPE_RADIUS / 2
    while vectors.shape[1] > MAX_CANDIDATE_TILES:
        cell_keys = (1021 ** np.arange(len(vectors))) @ np.floor(vectors / cell_size).astype(np.int64)
        vectors = vectors[:, np.unique(cell_keys, return_index=True)[1]]
        cell_size *= 1.5
    return _sample_farthest_points(np.ascontiguousarray(vectors))


def _sample_farthest_points(vectors: Features) -> Features:
    """Return columns of `vectors` as rows, by farthest-point sampling from the column nearest to the median."""
    index = compute_distances(vectors, np.median(vectors, axis=1)[None]).argmin()
    prototypes: list[Features] = []
    distances = np.full(vectors.shape[1], np.inf, np.float32)
    while len(prototypes) < MAX_PROTOTYPES and distances[index] > PROTOTYPE_RADIUS:
        prototypes.append(vectors[:, index].round(2))
        np.minimum(distances, compute_distances(vectors, prototypes[-1][None]), out=distances)
        index = distances.argmax()
    return np.array(prototypes)


def _derive_thresholds(
    scores: Sequence[tuple[float, float]], factor: float, minimums: tuple[float, float]
) -> list[float]:
    """Return a threshold for each of the two columns of held-out `scores`."""
    highest_scores = np.quantile(np.array(scores, float), THRESHOLD_QUANTILE, axis=0, method="higher")
    return list(np.maximum(factor * highest_scores, minimums).round(3).tolist())


def _compute_size_range(sizes: NDArray[np.int64]) -> tuple[int, int]:
    return max(int(SIZE_TOLERANCE * sizes.min()), 1), int(sizes.max() / SIZE_TOLERANCE)


def _format_vectors(vectors: Features) -> tuple[str, ...]:
    return tuple(" ".join(f"{value:z.2f}" for value in vector) for vector in vectors.tolist())
