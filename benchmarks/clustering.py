"""Measure KM-SVM on a labelled dataset.

    python -m benchmarks.clustering accuracy|novelty|stability|speed DATASET [--million]

accuracy   The adjusted Rand index, against other algorithms. Needs `pip install --group benchmarks`.
novelty    How often a held-out class is announced in time.
stability  The number of refits on a stationary stream.
speed      The CPU time per batch, against scikit-learn.

Streams are sampled with replacement from the dataset's defects. Each sample gets a small jitter, because the
clusterer would otherwise detect duplicates and skip work.
"""

import itertools
import json
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from sklearn.cluster import HDBSCAN, AgglomerativeClustering, Birch, KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.harness import THREAD_COUNT, create_parser, read_memory_mb
from flawline.analysis.items import load_dataset_items
from flawline.analysis.offline_clustering import cluster_items
from flawline.cli.common import configure_threads_and_allocator
from flawline.clustering.batch_update import process_batches
from flawline.clustering.model import NO_CLUSTER
from flawline.clustering.settings import ClusterSettings
from flawline.clustering.state import ClusterState
from flawline.clustering.stream import StreamClusterer
from flawline.datasets.labelled import load_dataset

BATCH_SIZE = 200
STREAM_SEEDS = range(5)
NOVELTY_SEEDS = range(10)
RELATIVE_JITTER = 1e-4
NOVEL_FRACTION = 0.2
SETTINGS_BY_RULE = {
    "lasting": ClusterSettings(),
    "batch": ClusterSettings(rule="batch", method="paper"),
    "above": ClusterSettings(rule="above", method="paper"),
}


def sample_vectors(items, rng, indices, count):
    """Return `count` jittered vectors, drawn from `indices`: an array, or the number of items."""
    vectors = items.vectors[rng.choice(indices, count)]
    return vectors * (1 + RELATIVE_JITTER * rng.standard_normal(vectors.shape, np.float32))


def make_grid(**values):
    """Return a dictionary of parameters for each combination of `values`."""
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


def run_river_model(model_class, points, **parameters):
    model = model_class(**parameters)
    rows = [dict(enumerate(point)) for point in points.tolist()]
    for row in rows:
        model.learn_one(row)
    return [model.predict_one(row) for row in rows]


def run_sklearn_model(model_class, points, **parameters):
    return model_class(**parameters).fit_predict(points)


def build_baselines(rms_radius):
    """Return each algorithm's function and parameter grid, by name. Distances are scaled by `rms_radius`."""
    from river.cluster import DBSTREAM, CluStream, STREAMKMeans

    k_values = range(2, 13)
    radii = (rms_radius * np.array([0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0])).tolist()
    return {
        "DBSTREAM": (
            partial(run_river_model, DBSTREAM),
            make_grid(
                clustering_threshold=radii[2:], fading_factor=[0.001, 0.01], intersection_factor=[0.05, 0.3, 0.9]
            ),
        ),
        "CluStream": (
            partial(run_river_model, CluStream),
            make_grid(n_macro_clusters=k_values[1:8], max_micro_clusters=[30, 100], halflife=[0.1, 0.4], seed=[0]),
        ),
        "STREAMKMeans": (
            partial(run_river_model, STREAMKMeans),
            make_grid(n_clusters=k_values[1:8], chunk_size=[10, 50], halflife=[0.1, 0.5], sigma=[0.1, 1], seed=[0]),
        ),
        "Birch": (partial(run_sklearn_model, Birch), make_grid(threshold=radii[:5], n_clusters=[None, *k_values])),
        "agglomerative": (
            partial(run_sklearn_model, AgglomerativeClustering),
            make_grid(n_clusters=k_values, linkage=["ward", "average", "complete"]),
        ),
        "HDBSCAN": (
            partial(run_sklearn_model, HDBSCAN),
            make_grid(
                min_cluster_size=[5, 10, 15, 25, 40],
                min_samples=[1, 3, 5, 10],
                cluster_selection_method=["eom", "leaf"],
            ),
        ),
    }


def compute_silhouette(points, cluster_ids):
    """Return the silhouette score, or −1 unless there are 2 to 20 clusters."""
    return silhouette_score(points, cluster_ids) if 2 <= len(set(cluster_ids)) <= 20 else -1


def report_accuracy(items):
    """Print each algorithm's ARI. The baselines get the points of KM-SVM's final model, in the same order."""
    warnings.simplefilter("ignore")
    labels = np.array(items.labels)
    results = [cluster_items(items, ClusterSettings(), seed) for seed in STREAM_SEEDS]
    aris = [adjusted_rand_score(labels, result.cluster_ids) for result in results]
    print(f"KM-SVM: ARI {median(aris):.3f} ({min(aris):.3f} to {max(aris):.3f})", flush=True)
    grid_aris = defaultdict(list)
    selected_aris = defaultdict(list)
    for result in results:
        points = result.model.feature_transform.transform_for_clustering(items.vectors[result.order])
        for name, (run_model, grid) in build_baselines(np.sqrt(points.var(0).sum())).items():
            assignments = [run_model(points, **parameters) for parameters in grid]
            aris = [adjusted_rand_score(labels[result.order], cluster_ids) for cluster_ids in assignments]
            silhouettes = [compute_silhouette(points, cluster_ids) for cluster_ids in assignments]
            grid_aris[name].append(aris)
            selected_aris[name].append(aris[np.argmax(silhouettes)])
    for name, aris_by_seed in grid_aris.items():
        median_aris = np.median(aris_by_seed, 0)
        print(
            f"{name}: {median(selected_aris[name]):.3f} selected by silhouette, "
            f"{median_aris.max():.3f} selected by the labels, of {len(median_aris)} settings"
        )


def run_novelty_trial(items, settings, held_out_class, replaces_class, seed):
    """Return whether the class was announced in time, and per refit the fraction of other defects that kept their id.

    The held-out class starts at a random index within a batch. In the daemon an update takes effect one batch later,
    so an announcement within three batches must come from the first two updates.
    """
    rng = np.random.default_rng([seed, replaces_class])
    labels = np.array(items.labels)
    initial_indices = np.flatnonzero(labels != held_out_class)
    novel_indices = np.flatnonzero(labels == held_out_class)
    remaining_indices = initial_indices
    if replaces_class:
        removed_class = rng.choice(np.unique(labels[initial_indices]))
        remaining_indices = initial_indices[labels[initial_indices] != removed_class]
    count_before = BATCH_SIZE * int(rng.integers(1, 8)) + int(rng.integers(BATCH_SIZE))
    count_after = 2 * BATCH_SIZE - count_before % BATCH_SIZE
    vectors_after = np.where(
        rng.random((count_after, 1)) < NOVEL_FRACTION,
        sample_vectors(items, rng, novel_indices, count_after),
        sample_vectors(items, rng, remaining_indices, count_after),
    )
    stream = np.concatenate([sample_vectors(items, rng, initial_indices, count_before), vectors_after])

    cluster_ids = None
    kept_fractions = []
    is_announced = False
    for update in process_batches(ClusterState.create_empty(items.schema), stream, settings):
        if not update.change:
            continue
        previous_ids = cluster_ids
        cluster_ids = update.state.model.predict(items.vectors)
        if update.state.defect_count <= count_before:
            continue
        assigned_indices = remaining_indices[previous_ids[remaining_indices] != NO_CLUSTER]
        kept_fractions.append(np.mean(cluster_ids[assigned_indices] == previous_ids[assigned_indices]))
        if settings.rule == "lasting":
            new_ids = set(update.change.announced) & set(cluster_ids)
        else:
            new_ids = set(cluster_ids) - set(previous_ids) - {NO_CLUSTER}
        is_announced |= any(np.mean(labels[cluster_ids == new_id] == held_out_class) > 0.5 for new_id in new_ids)
    return is_announced, kept_fractions


def report_novelty(items):
    for (rule, settings), replaces_class in itertools.product(SETTINGS_BY_RULE.items(), (False, True)):
        trials = [
            run_novelty_trial(items, settings, held_out_class, replaces_class, seed)
            for held_out_class in sorted(set(items.labels))
            for seed in NOVELTY_SEEDS
        ]
        announced_count = sum(is_announced for is_announced, _ in trials)
        fractions = [fraction for _, kept_fractions in trials for fraction in kept_fractions]
        stability = f"ids kept {median(fractions):.1%} (minimum {min(fractions):.1%})" if fractions else "no refit"
        scenario = "class replaced" if replaces_class else "class added"
        print(f"{rule}, {scenario}: {announced_count} of {len(trials)} within 3 batches; {stability}", flush=True)


def report_stability(items, batch_count=100):
    """Print the number of refits in `batch_count` batches, after the first batch has created the model."""
    for rule, settings in SETTINGS_BY_RULE.items():
        refit_counts = []
        for seed in STREAM_SEEDS:
            rng = np.random.default_rng(seed)
            stream = sample_vectors(items, rng, len(items.vectors), (batch_count + 1) * BATCH_SIZE)
            updates = process_batches(ClusterState.create_empty(items.schema), stream, settings)
            refit_counts.append(sum(bool(update.change) for update in updates) - 1)
        print(
            f"{rule}: {median(refit_counts)} refits in {batch_count} batches, the median of {refit_counts}", flush=True
        )


class TimedStream:
    """Feeds random batches to a `StreamClusterer` as the daemon does, and records the CPU time of each."""

    def __init__(self, items):
        self.clusterer = StreamClusterer(ClusterSettings(sweep_rows=0), items.schema)
        self.saved_parts = {}
        self.durations_s = []
        self._items = items
        self._rng = np.random.default_rng(0)

    def process_batch(self):
        """Assign each defect of a new batch, update the model and serialize the state. Return the batch."""
        batch = sample_vectors(self._items, self._rng, len(self._items.vectors), BATCH_SIZE)
        start_s = time.process_time()
        for row, vector in enumerate(batch, len(self.durations_s) * BATCH_SIZE):
            self.clusterer.predict_clusters(vector[None])
            self.clusterer.add_defects(vector[None], [row], references=[row])
        self.saved_parts |= self.clusterer.take_unsaved_parts()
        if pending_update := self.clusterer._pending_update:  # its CPU time would otherwise count for the baseline
            pending_update.result()
        self.durations_s.append(time.process_time() - start_s)
        return batch


def process_baseline_batch(points, svm):
    """Classify each point separately, and return the k with the best silhouette."""
    for point in points:
        svm.predict(point[None])
    return max(range(2, 21), key=lambda k: silhouette_score(points, KMeans(k).fit_predict(points)))


def report_speed(items, batch_count=50):
    stream = TimedStream(items)
    baseline_durations_s = []
    for _ in range(batch_count):
        batch = stream.process_batch()
        model = stream.clusterer.state.model
        points = model.feature_transform.transform_for_clustering(batch)
        svm = SVC().fit(points, model.predict(batch))
        start_s = time.process_time()
        process_baseline_batch(points, svm)
        baseline_durations_s.append(time.process_time() - start_s)
    batch_ms = 1e3 * median(stream.durations_s)
    baseline_ms = 1e3 * median(baseline_durations_s)
    result = {"batch_ms": batch_ms, "baseline_ms": baseline_ms, "speedup": baseline_ms / batch_ms}
    print(json.dumps({name: round(value, 1) for name, value in result.items()}))


def report_long_run(items, defect_count=1_000_000, report_interval=1000):
    """Print the time per batch, the memory and the size of the state after every `report_interval` batches."""
    stream = TimedStream(items)
    for batch_number in range(1, defect_count // BATCH_SIZE + 1):
        stream.process_batch()
        if batch_number % report_interval == 0:
            batch_ms = 1e3 * median(stream.durations_s[-report_interval:])
            state_mb = sum(map(len, stream.saved_parts.values())) / 1e6
            print(
                f"{batch_number * BATCH_SIZE} defects: {batch_ms:.1f} ms, {read_memory_mb('self'):.0f} MB, "
                f"state {state_mb:.2f} MB, k {len(stream.clusterer.state.clusters)}"
            )


def main():
    reports = {
        "accuracy": report_accuracy,
        "novelty": report_novelty,
        "stability": report_stability,
        "speed": report_speed,
    }
    parser = create_parser(__doc__)
    parser.add_argument("reports", nargs="+", choices=reports)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--million", action="store_true", help="for `speed`: a million defects, and no baseline")
    options = parser.parse_args()
    if options.million:
        reports["speed"] = report_long_run
    configure_threads_and_allocator()
    threadpool_limits(1)
    items = load_dataset_items(load_dataset(options.dataset), None, THREAD_COUNT, lambda progress: None)
    for name in options.reports:
        reports[name](items)


if __name__ == "__main__":
    main()
