"""Running one branch of a network detector: normalisation, and a cascade that evaluates only windows of interest."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from flawline.core.frames import Image
from flawline.core.regions import Runs
from flawline.recipe.detector import BranchSettings

type FloatImage = NDArray[np.float32]
type Network = Callable[[FloatImage], FloatImage]
type _Window = tuple[slice, slice]

CELL_PX = 16
"""Windows consist of whole cells, which is the coarsest sampling grid of the networks."""
WINDOW_MARGIN_CELLS = 2
MARGIN_KERNEL = np.ones((2 * WINDOW_MARGIN_CELLS + 1,) * 2, np.uint8)
MAX_WINDOW_FRACTION = 0.7
"""If the windows cover more of the image than this, one run on the whole image is faster."""
BACKGROUND_LOGIT = -10.0
"""The value of the pixels that no window covers."""
INPUT_GAIN = 2.5
BLACK_LEVEL = 5
"""Added to the mean, so that the noise of a nearly black image is not amplified."""


def downscale_image(image: Image, downscale: int) -> Image:
    """Return `image` with each square of `downscale` pixels replaced by its mean."""
    if downscale == 1:
        return image
    height, width = image.shape[:2]
    padded = cv2.copyMakeBorder(image, 0, -height % downscale, 0, -width % downscale, cv2.BORDER_REPLICATE)
    return cv2.resize(padded, None, fx=1 / downscale, fy=1 / downscale, interpolation=cv2.INTER_AREA)


def compute_exposure_gain(image: Image) -> float:
    """Return the factor that brings the mean of `image` to about 1. It is the same for all channels, to keep hues."""
    channel_count = image.shape[2] if image.ndim == 3 else 1
    return 1 / (sum(cv2.mean(image[::3])) / channel_count + BLACK_LEVEL)


class NetworkBranch:
    """Computes the logit map of an ensemble."""

    def __init__(self, settings: BranchSettings, networks: Sequence[Network]) -> None:
        self.settings = settings
        self.stride_px = settings.stride * settings.downscale
        """The side of the square that one logit covers, in pixels of the original image."""
        self._networks = networks

    def compute_logits(self, image: Image, screen_runs: Runs | None = None) -> FloatImage:
        """Return a logit for each square of `stride` × `downscale` pixels of `image`.

        With `screen_runs`, which are in the coordinates of `image`, only their surroundings are evaluated.
        """
        stride = self.settings.stride
        image = downscale_image(image, self.settings.downscale)
        gain = compute_exposure_gain(image)
        height, width = image.shape[:2]
        logits = np.full((-(-height // stride), -(-width // stride)), BACKGROUND_LOGIT, np.float32)
        cells = np.zeros((-(-height // CELL_PX), -(-width // CELL_PX)), np.uint8)
        if screen_runs is None:
            cells[:] = 1
        else:
            _mark_runs(cells, screen_runs, CELL_PX * self.settings.downscale)
        self._evaluate_windows(self._networks[:1], image, gain, find_windows(cells), logits)
        min_logit, max_logit = self.settings.ensemble_range
        if len(self._networks) > 1 and logits.max() > min_logit:
            rows, columns = np.divmod(np.flatnonzero(logits > min_logit), logits.shape[1])
            cells[:] = 0
            cells[rows * stride // CELL_PX, columns * stride // CELL_PX] = 1
            undecided_windows = [
                (rows, columns)
                for rows, columns in find_windows(cells)
                if logits[_divide_slice(rows, stride), _divide_slice(columns, stride)].max() < max_logit
            ]
            self._evaluate_windows(self._networks, image, gain, undecided_windows, logits)
        return logits

    def _evaluate_windows(
        self, networks: Sequence[Network], image: Image, gain: float, windows: Sequence[_Window], logits: FloatImage
    ) -> None:
        """Overwrite each window of `logits` with the output of `networks`."""
        stride = self.settings.stride
        for rows, columns in windows:
            normalized = np.multiply(image[rows, columns], INPUT_GAIN * gain, dtype=np.float32)
            normalized -= INPUT_GAIN
            window = _divide_slice(rows, stride), _divide_slice(columns, stride)
            logits[window] = self._compute_mean_logits(networks, normalized)

    def _compute_mean_logits(self, networks: Sequence[Network], normalized: FloatImage) -> FloatImage:
        """Return the mean output of `networks`, or of the first few if their mean's peak leaves `ensemble_range`."""
        min_logit, max_logit = self.settings.ensemble_range
        mean = networks[0](normalized)
        for count, network in enumerate(networks[1:], start=2):
            mean += (network(normalized) - mean) / count
            if not min_logit < mean.max() < max_logit:
                break
        return mean


def _divide_slice(pixels: slice, stride: int) -> slice:
    return slice(pixels.start // stride, pixels.stop // stride)


def _mark_runs(cells: Image, runs: Runs, cell_px: int) -> None:
    spans = (runs[:, :3] - (0, 0, 1)) // cell_px
    for row, first_column, last_column in set(map(tuple, spans.tolist())):
        cells[row, first_column : last_column + 1] = 1


def find_windows(cells: Image) -> list[_Window]:
    """Return the pixel ranges of rectangles that cover the marked `cells` with a margin."""
    contours, _ = cv2.findContours(cv2.dilate(cells, MARGIN_KERNEL), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = [cv2.boundingRect(contour) for contour in contours]
    # Where boxes overlap the later one counts, so the one with more context comes last.
    boxes.sort(key=lambda box: box[2] * box[3])
    if sum(width * height for _, _, width, height in boxes) > MAX_WINDOW_FRACTION * cells.size:
        boxes = [(0, 0, cells.shape[1], cells.shape[0])]
    return [
        (slice(y * CELL_PX, (y + height) * CELL_PX), slice(x * CELL_PX, (x + width) * CELL_PX))
        for x, y, width, height in boxes
    ]
