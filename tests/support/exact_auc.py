"""The AUC by its definition in ranks, as a reference."""

import numpy as np


def exact_auc(scores, labels):
    scores, labels = np.ravel(scores), np.ravel(labels) == 1
    _, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[places]
    positives = int(labels.sum())
    return (ranks[labels].sum() - positives * (positives + 1) / 2) / (positives * (~labels).sum())
