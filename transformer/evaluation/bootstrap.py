"""Paired bootstrap resampling (Koehn 2004), with the same samples as sacreBLEU.

sacreBLEU holds all resamples at once, which takes gigabytes for a large test set. Here one exists at a time.
"""

import os
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics.base import Metric

SAMPLE_COUNT = 1000


def select_seed() -> int:
    """From sacreBLEU's environment variable, where "none" means a random seed."""
    seed = os.environ.get("SACREBLEU_SEED", "12345")
    return int(np.random.default_rng().integers(2**32)) if seed.lower() == "none" else int(seed)


def resample_scores(metric: Metric, statistics: Sequence[Sequence[float]], seed: int) -> np.ndarray:
    """statistics: (lines, counts), the metric's sufficient statistics. Returns scores: (SAMPLE_COUNT,).

    Equal seeds select equal lines, which pairs the samples of two systems.
    """
    rng, table = np.random.default_rng(seed), np.array(statistics, dtype=np.float32)
    samples = (table[rng.choice(len(table), len(table))].sum(axis=0) for _ in range(SAMPLE_COUNT))
    return np.array([metric._compute_score_from_stats(list(sample)).score for sample in samples])


def compute_p_value(samples: np.ndarray, baseline_samples: np.ndarray, score_difference: float) -> float:
    """The probability of a difference at least as large, if the systems are equally good.

    sacreBLEU counts only strictly larger differences, and so finds two identical systems significantly different.
    """
    differences = np.abs(samples - baseline_samples)
    extreme_count = np.count_nonzero(differences - differences.mean() >= abs(score_difference))
    return (int(extreme_count) + 1) / (len(samples) + 1)
