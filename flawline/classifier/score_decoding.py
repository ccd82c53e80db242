"""The conversion of a classifier's scores to a probability for each label."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flawline.recipe.classifier import ClassifierSettings

if TYPE_CHECKING:
    from flawline.classifier.model_graph import ModelGraph

type Scores = NDArray[np.floating[Any]]
"""A row for each image."""

RANGE_TOLERANCE = 0.01
"""Rounding can put a probability this far outside the range from 0 to 1."""
SUM_TOLERANCE_PER_SCORE = 1 / 255
"""The step of a probability that is quantized to 8 bits."""
MAX_SUM_TOLERANCE = 0.5


class ScoreDecoder:
    """Interprets logits, a softmax, or a sigmoid for each class, whether as floats or as quantized integers.

    A model with a single score, or with sigmoids, may have no score for the first label.
    """

    def __init__(
        self,
        probe_output: NDArray[Any],
        output_name: str,
        settings: ClassifierSettings,
        is_harmless: NDArray[np.bool_],
        graph: ModelGraph,
    ) -> None:
        """Raise `ValueError` if `settings` contradicts `graph`, or `probe_output`, the output for test images."""
        self._settings = settings
        self._is_harmless = is_harmless
        self._activation = graph.find_activation(output_name)
        self._score_count = probe_output.shape[1]
        is_integer = probe_output.dtype.kind != "f"
        self._quantization = graph.find_output_quantization(output_name) if is_integer else None
        self._has_independent_scores = self._activation == "sigmoid" or self._score_count == 1

        scores = self._to_floats(probe_output)
        scores = scores[np.isfinite(scores).all(1)]
        if not len(scores):
            raise ValueError("its scores are not finite; set `scale`, `mean` and `std` as they were in training")
        if self._activation == "argmax":
            raise ValueError("it gives a class index, but must give a score for each class; export it without ArgMax")
        if is_integer and not self._quantization and not (self._score_count > 1 and self._is_valid(scores).all()):
            raise ValueError(f"its scores are {probe_output.dtype} without a scale; export it with a float output")
        self._check_label_count()
        self._check_output_setting(scores)

    def compute_probabilities(self, output: NDArray[Any]) -> Scores:
        """Return the probability of each label. A row is NaN if its scores are not what `output` says they are."""
        scores = self._to_floats(output)
        if self._settings.output == "logits":
            return (
                self._combine_independent(_compute_sigmoid(scores))
                if self._score_count == 1
                else _compute_softmax(scores)
            )
        probabilities = np.where(self._is_valid(scores)[:, None], scores.clip(0, 1), np.nan)
        return self._combine_independent(probabilities) if self._has_independent_scores else probabilities

    def _to_floats(self, output: NDArray[Any]) -> Scores:
        scores = output.astype(np.promote_types(output.dtype, np.float32), copy=False)
        if quantization := self._quantization:
            return (scores - quantization.zero_point) * quantization.scale
        return scores

    def _is_valid(self, scores: Scores) -> NDArray[np.bool_]:
        """Return whether each row consists of probabilities, which sum to 1 unless they are independent."""
        is_in_range = ((scores >= -RANGE_TOLERANCE) & (scores <= 1 + RANGE_TOLERANCE)).all(1)
        if self._has_independent_scores:
            return is_in_range
        tolerance = min(RANGE_TOLERANCE + SUM_TOLERANCE_PER_SCORE * self._score_count, MAX_SUM_TOLERANCE)
        return is_in_range & (np.abs(scores.sum(1) - 1) <= tolerance)

    def _combine_independent(self, scores: Scores) -> Scores:
        """Return a distribution over the labels, from a separate probability for each class.

        The harmless labels together get no more than the best of them has, nor than the best defect class leaves.
        """
        if self._score_count < len(self._is_harmless):
            scores = np.column_stack([1 - scores.max(1), scores])
        if self._is_harmless.all() or not self._is_harmless.any():
            return scores
        scores = np.maximum(scores, np.finfo(np.float32).tiny)
        harmless_scores = scores * self._is_harmless
        defect_scores = scores * ~self._is_harmless
        harmless_total = np.minimum(harmless_scores.max(1), 1 - defect_scores.max(1))[:, None]
        harmless_fractions = harmless_scores / harmless_scores.sum(1, keepdims=True)
        defect_fractions = defect_scores / defect_scores.sum(1, keepdims=True)
        return harmless_total * harmless_fractions + (1 - harmless_total) * defect_fractions

    def _check_label_count(self) -> None:
        label_count = len(self._settings.labels)
        is_multi_label = self._has_independent_scores and self._score_count > 1
        if is_multi_label and not self._is_harmless.any():
            raise ValueError(
                "it gives a sigmoid for each class, but no label is harmless, so that nothing could pass; name the "
                "good class `good`, or if the model has none, add `good` as the first of `labels`"
            )
        may_omit_first_label = self._score_count == 1 or (is_multi_label and self._is_harmless[0])
        if label_count != self._score_count and not (may_omit_first_label and label_count == self._score_count + 1):
            raise ValueError(f"it gives {self._score_count} scores, but `labels` has {label_count}")

    def _check_output_setting(self, scores: Scores) -> None:
        are_probabilities = bool(self._is_valid(scores).all())
        if self._activation == "softmax" and (not are_probabilities or self._score_count == 1):
            raise ValueError("its softmax does not run across two or more classes; export it with the right axis")
        if self._settings.output == "probabilities":
            if not are_probabilities or (self._activation == "linear" and self._score_count == 1):
                raise ValueError(
                    '`output` is `probabilities`, but it does not give probabilities; set `output = "logits"`'
                )
        elif are_probabilities and self._activation != "linear":
            raise ValueError('`output` is `logits`, but it does not give logits; set `output = "probabilities"`')


# SciPy has these two, but importing `scipy.special` would add 0.2 s to `inspect`.
def _compute_sigmoid(logits: Scores) -> Scores:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def _compute_softmax(logits: Scores) -> Scores:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)
