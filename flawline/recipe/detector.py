"""The `[detector]` and `[validation]` tables: segmentation networks, and how they scored on unseen images."""

from typing import Annotated, Literal

from msgspec import Meta, field

from flawline.common.settings import Settings

type BranchMethod = Literal["segmentation", "phase_slip", "feature_distance", "global_distance"]


class BranchSettings(Settings, frozen=True):
    """An ensemble of segmentation networks that share one input and one threshold."""

    networks: Annotated[tuple[str, ...], Meta(min_length=1, max_length=16)] = field(name="networks")
    """Keys of `[networks]`. The first one scans the image."""
    channels: Literal[1, 3] = field(name="channels")
    """1 for luminance, 3 for RGB."""
    downscale: Literal[1, 2, 4, 8, 16] = field(name="downscale")
    """The image's sides are divided by this before the networks see it."""
    stride: Literal[4] = field(name="stride")
    """The side of the square that one logit covers, in downscaled pixels."""
    context_px: Annotated[int, Meta(ge=0, le=256)] = field(name="context_px")
    """The distance over which a pixel can affect a logit, in downscaled pixels."""
    normalization: Literal["mean"] = field(name="normalization")
    """`mean` divides by the mean of the product's pixels in the band, which removes the exposure."""
    threshold: Annotated[float, Meta(ge=-50, le=50)] = field(name="threshold")
    """A region is reported if it contains a higher logit."""
    ensemble_range: tuple[float, float] = field(name="ensemble_range")
    """While a window's peak lies between these logits, the next network joins the mean."""
    cost_ms_per_mpx: Annotated[float, Meta(ge=0)] = field(name="cost_ms_per_mpx")
    """The first network's run time on one core, per megapixel of the original image."""
    method: BranchMethod = field(name="method", default="segmentation")
    """What the logits measure: resemblance to defects or to phase slips, or distance from good product.

    With `global_distance` they may depend on the whole band, and `context_px` is the radius of a defect's response.
    """

    @property
    def measures_distance(self) -> bool:
        return self.method in ("feature_distance", "global_distance")


class DetectorSettings(Settings, frozen=True):
    """The detector reports the union of its branches' regions."""

    branches: Annotated[tuple[BranchSettings, ...], Meta(min_length=1, max_length=4)] = field(name="branches")

    @property
    def network_names(self) -> set[str]:
        return {name for branch in self.branches for name in branch.networks}


class ValidationRecord(Settings, frozen=True):
    """The result of the cross-validation that set the recipe's threshold."""

    defect_margins: tuple[float, ...] = field(name="defect_margins")
    """For each defective training image, the sensitivity steps by which its defect exceeded the threshold."""
    good_margins: tuple[float, ...] = field(name="good_margins", default=())
    """The same for the strongest region of each good training image. A negative margin is no false alarm."""
