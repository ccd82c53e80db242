"""Measure `optimize`, and compare its surrogate fitness with training the CNN for each candidate.

    python -m benchmarks.preprocessing DATASET [--only CLASS]... [--binary]

The result has the search's duration, the surrogate's speedup over the CNN, and the rank correlation of the two.
"""

# ruff: noqa: E402

import json
import time
from pathlib import Path

from flawline.cli.common import configure_threads_and_allocator

configure_threads_and_allocator()  # before NumPy is imported

import numpy as np
from scipy.stats import spearmanr

from benchmarks.harness import THREAD_COUNT, create_parser
from flawline.common.workers import ThreadWorkerPool
from flawline.datasets.labelled import load_dataset
from flawline.training.classifiers.cnn_training import CnnEvaluator, TrainingConfig
from flawline.training.classifiers.whole_image_data import SMALL_CNN_SIDE_PX, load_whole_images
from flawline.training.preprocessing_search.optimize import optimize_preprocessing
from flawline.training.preprocessing_search.score_cache import ScoreCache
from flawline.training.preprocessing_search.scoring import SequenceScorer
from flawline.training.preprocessing_search.selection import FINAL_FOLD_COUNT
from flawline.training.preprocessing_search.settings import load_search_settings


def sample_sequences(accuracies, count):
    """Return `count` distinct sequences whose `accuracies` are nearest to equal steps over the whole range."""
    remaining = dict(accuracies)
    sequences = []
    for target in np.linspace(min(accuracies.values()), max(accuracies.values()), count):
        nearest = min(remaining, key=lambda sequence, target=target: abs(remaining[sequence] - target))
        del remaining[nearest]
        sequences.append(nearest)
    return sequences


def measure_search(options):
    """Return the JSON output of `optimize`, extended by `seconds`, `speedup` and `spearman`."""
    workers = ThreadWorkerPool(THREAD_COUNT)
    settings = load_search_settings(
        None, generations=options.generations, finalists=options.finalists, updates=options.updates
    )

    start_s = time.perf_counter()
    data = load_whole_images(
        load_dataset(options.dataset, options.only), SMALL_CNN_SIDE_PX, options.binary, THREAD_COUNT
    )
    images = data.images[data.images.shuffle_interleaved(np.random.default_rng(options.seed))[: options.image_count]]
    optimization = optimize_preprocessing(
        data._replace(images=images), "benchmark", settings, "stand-in", options.seed, workers, ScoreCache()
    )
    duration_s = time.perf_counter() - start_s

    surrogate_accuracies = {
        sequence: score.accuracy for sequence, score in optimization.selection.evolution.scores.items()
    }
    sequences = sample_sequences(surrogate_accuracies, options.sequence_count)
    evaluator = CnnEvaluator(
        images=images,
        fold_count=FINAL_FOLD_COUNT,
        trained_fold_count=FINAL_FOLD_COUNT,
        config=TrainingConfig(seed=options.seed),
    )
    cnn_scorer = SequenceScorer(evaluator, "cnn", settings, workers, ScoreCache())
    cnn_scores = cnn_scorer.score_sequences(sequences)
    correlation = spearmanr(
        [surrogate_accuracies[sequence] for sequence in sequences],
        [cnn_scores[sequence].accuracy for sequence in sequences],
    )
    result = optimization.to_dict()
    return result | {
        "seconds": round(duration_s),
        "speedup": round(result["candidates_per_minute"] / cnn_scorer.compute_rate_per_minute(FINAL_FOLD_COUNT)),
        "spearman": round(correlation.statistic, 2),
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--binary", action="store_true")
    parser.add_argument("--image-count", type=int, default=200)
    parser.add_argument(
        "--sequence-count", type=int, default=16, help="the number of sequences for the rank correlation"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--generations", type=int)
    parser.add_argument("--finalists", type=int)
    parser.add_argument("--updates", type=int, help="for the CNNs of the final selection, but not for the baseline")
    print(json.dumps(measure_search(parser.parse_args())))


if __name__ == "__main__":
    main()
