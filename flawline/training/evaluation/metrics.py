"""The metrics of a recipe on a labelled dataset, as `evaluate` reports them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from statistics import fmean
from typing import Any, NamedTuple

import cv2
import numpy as np

from flawline.common.workers import map_in_threads
from flawline.core.frames import Image
from flawline.datasets.labelled import ImageFile, LabelledDataset
from flawline.inspection.inspector import Inspector
from flawline.inspection.result import InspectionResult
from flawline.protocol.events import GOOD, Box
from flawline.segmentation.runs import find_regions
from flawline.training.mask_metrics import TOLERANCE_KERNEL, MaskScore, compare_masks, summarize_mask_scores

DEFECTIVE = "defective"
"""The label of a rejected image that has no class."""
UNINSPECTED = "uninspected"


class GroundTruthDefect(NamedTuple):
    """One annotated defect, dilated by `TOLERANCE_KERNEL`. Annotations that then touch count as one."""

    label: str
    box: Box
    is_detected: bool


class ImageEvaluation(NamedTuple):
    """A recipe's result on one image, compared with the image's annotations."""

    file: ImageFile
    predicted_label: str
    """A class, `good`, `DEFECTIVE` or `UNINSPECTED`."""
    score: float
    probabilities: Mapping[str, float]
    mask_score: MaskScore | None = None
    ground_truth_defects: Sequence[GroundTruthDefect] = ()
    false_positive_boxes: Sequence[Box] = ()

    @property
    def true_label(self) -> str:
        return self.file.label

    @property
    def has_correct_class(self) -> bool:
        if self.predicted_label == DEFECTIVE and self.true_label != GOOD:
            return True
        return self.predicted_label in (self.true_label, *self.file.annotated_labels)

    @property
    def has_correct_verdict(self) -> bool:
        return self.predicted_label != UNINSPECTED and (self.predicted_label == GOOD) == (self.true_label == GOOD)


def evaluate_dataset(inspector: Inspector, dataset: LabelledDataset, threads: int = 1) -> dict[str, Any]:
    """Inspect every image of `dataset`, and return the metrics by name."""
    (evaluations,) = evaluate_images([inspector], dataset, threads)
    return compute_metrics(evaluations)


def evaluate_images(
    inspectors: Sequence[Inspector],
    dataset: LabelledDataset,
    threads: int,
    advance_progress: Callable[[float], None] = lambda fraction: None,
) -> list[Sequence[ImageEvaluation]]:
    """Return, for each inspector, the evaluation of each image. Each file is read once."""
    has_masks = dataset.has_masks

    def evaluate_file(file: ImageFile) -> list[ImageEvaluation]:
        image = dataset.read_image(file)
        masks = dataset.read_masks(file, image) if has_masks else None
        advance_progress(1 / len(dataset.files))
        return [_evaluate_result(file, image, masks, inspector.inspect_image(image)) for inspector in inspectors]

    return list(zip(*map_in_threads(evaluate_file, dataset.files, threads), strict=True))


def _evaluate_result(
    file: ImageFile, image: Image, masks: Mapping[str, Image] | None, result: InspectionResult
) -> ImageEvaluation:
    labels_by_verdict = {"ok": GOOD, "reject": result.label or DEFECTIVE}
    evaluation = ImageEvaluation(
        file=file,
        predicted_label=labels_by_verdict.get(result.verdict, result.verdict),
        score=result.score,
        probabilities=result.probabilities,
    )
    if masks is None:
        return evaluation
    predicted_mask = result.render_mask(image.shape)
    dilated_masks = {label: cv2.dilate(mask, TOLERANCE_KERNEL) for label, mask in masks.items()}
    ground_truth_mask = reduce(np.maximum, masks.values(), np.zeros_like(predicted_mask))
    tolerance_mask = reduce(np.maximum, dilated_masks.values(), np.zeros_like(predicted_mask))
    return evaluation._replace(
        mask_score=compare_masks(predicted_mask, ground_truth_mask),
        ground_truth_defects=[
            GroundTruthDefect(label=label, box=region.box, is_detected=region.compute_peak(predicted_mask) > 0)
            for label, mask in dilated_masks.items()
            for region in find_regions(mask)
        ],
        false_positive_boxes=[
            defect.region.box for defect in result.defects if not defect.region.compute_peak(tolerance_mask)
        ],
    )


def compute_metrics(evaluations: Sequence[ImageEvaluation]) -> dict[str, Any]:
    """Return the metrics by name. An uninspected image counts as misclassified."""
    labels = sorted({evaluation.true_label for evaluation in evaluations})
    metrics: dict[str, Any] = {
        "images": len(evaluations),
        "accuracy": round(fmean(evaluation.has_correct_class for evaluation in evaluations), 4),
        "verdict_accuracy": round(fmean(evaluation.has_correct_verdict for evaluation in evaluations), 4),
        "roc_auc": _compute_roc_auc(evaluations, labels),
        "uninspected": round(fmean(evaluation.predicted_label == UNINSPECTED for evaluation in evaluations), 4),
    }
    if evaluations[0].mask_score:
        defective_scores: list[MaskScore] = []
        good_scores: list[MaskScore] = []
        for evaluation in evaluations:
            if evaluation.mask_score:
                (good_scores if evaluation.true_label == GOOD else defective_scores).append(evaluation.mask_score)
        metrics |= summarize_mask_scores(defective_scores, good_scores)
    metrics["confusion"] = {
        label: Counter(evaluation.predicted_label for evaluation in evaluations if evaluation.true_label == label)
        for label in labels
    }
    return metrics


def _compute_roc_auc(evaluations: Sequence[ImageEvaluation], labels: list[str]) -> float | None:
    """Return the ROC AUC of defective against good images or, without good ones, the mean one-against-rest AUC."""
    if len(labels) < 2:
        return None
    from sklearn.metrics import roc_auc_score  # slow to import

    if GOOD in labels:
        is_defective = [evaluation.true_label != GOOD for evaluation in evaluations]
        return round(float(roc_auc_score(is_defective, [evaluation.score for evaluation in evaluations])), 4)
    if not any(evaluation.probabilities for evaluation in evaluations):
        return None
    class_aucs = [
        roc_auc_score(
            [evaluation.true_label == label for evaluation in evaluations],
            [evaluation.probabilities.get(label, 0) for evaluation in evaluations],
        )
        for label in labels
    ]
    return round(fmean(class_aucs), 4)
