"""Matches two runs' detections by overlap and class, whatever their order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...formats.tensors import Array
from .answers import NEAR_TIE, Tally
from .measures import is_integer

# Boxes grow by this share of the picture, so that one without area still overlaps itself.
_PADDING = 1e-3

Pair = tuple[Array, Array]


@dataclass(frozen=True)
class _Detections:
    rows: Array
    corners: Array
    # Rows match only within one of these: an image's number, and a class.
    groups: Array
    scores: Array
    # The shape of the output without its columns.
    lead: tuple[int, ...]

    @property
    def is_real(self) -> Array:
        """Fixed-size outputs are padded with zeros, or with the class -1."""
        return np.asarray(~(self.groups[:, 1] < 0) & self.rows.any(1))


class Matching:
    """`boxes` is one output of both runs, got and expected. `others` describe the same boxes."""

    def __init__(self, boxes: Pair, others: Sequence[Pair], least_overlap: float) -> None:
        self._got, self._expected = got, expected = _detections(*boxes)
        columns = [self._by_row(pair) for pair in others if self._has_rows(pair)]
        hints = [(a[:, 0], b[:, 0]) for a, b in columns if a.shape[1] == 1]
        with np.errstate(all="ignore"):
            # For each expected row, the row that it became, or -1.
            self._partners = _partners(got, expected, hints, least_overlap)
        self._is_found = self._partners >= 0
        self._is_new = ~np.isin(np.arange(len(got.rows)), self._partners)

    def count(self) -> Tally:
        """An answer is a box that either run found. Those at the lowest score come and go."""
        got, expected = self._got, self._expected
        real, new = expected.is_real, self._is_new & got.is_real
        unmatched = np.concatenate([expected.scores[real & ~self._is_found], got.scores[new]])
        lowest = min(expected.scores[real].min(initial=1), got.scores[new].min(initial=1))
        is_scored = lowest < 1
        near_ties = np.count_nonzero(unmatched <= (1 + NEAR_TIE) * lowest) if is_scored else 0
        same = int((self._is_found & real).sum())
        return Tally(same, same + len(unmatched), int(near_ties))

    def boxes(self) -> Pair:
        """Both in the expected order, with a last row for all the boxes that are new.

        A box that only one run found is wrong by its score: those at the threshold come and go.
        """
        got, expected = self._got, self._expected
        have = expected.rows * (1 - expected.scores[:, None])
        have[self._is_found] = got.rows[self._partners[self._is_found]]
        new = np.linalg.norm((got.rows * got.scores[:, None])[self._is_new], axis=0)
        return np.vstack([have, new]), np.vstack([expected.rows, np.zeros_like(new)])

    def other(self, pair: Pair) -> Pair:
        """Another output, without the differences that `boxes` accounts for."""
        got, expected = pair
        if self._are_counts(pair):
            unmatched = np.count_nonzero(~self._is_found) + np.count_nonzero(self._is_new)
            return (expected, expected) if np.abs(got - expected).sum() <= unmatched else pair
        if not self._has_rows(pair):
            return pair
        have, want = self._by_row(pair)
        ordered = want.copy()
        ordered[self._is_found] = have[self._partners[self._is_found]]
        return ordered.reshape(expected.shape), expected

    def _are_counts(self, pair: Pair) -> bool:
        totals = [len(self._got.rows), len(self._expected.rows)]
        is_like = pair[0].shape == pair[1].shape and pair[1].ndim <= 1 and is_integer(pair[1])
        return is_like and [array.sum() for array in pair] == totals

    def _has_rows(self, pair: Pair) -> bool:
        (got, expected), rank = pair, len(self._expected.lead)
        leads = (got.shape[:rank], expected.shape[:rank]) == (self._got.lead, self._expected.lead)
        return leads and got.shape[rank:] == expected.shape[rank:]

    def _by_row(self, pair: Pair) -> Pair:
        width = int(np.prod(pair[1].shape[len(self._expected.lead) :]))
        got, expected = self._got.rows, self._expected.rows
        return pair[0].reshape(len(got), width), pair[1].reshape(len(expected), width)


def has_boxes(array: Array) -> bool:
    """Paddle 1 and 2 say that there is no box with a lone -1."""
    return array.ndim >= 2 and array.shape[-1] >= 4 and array.size > 0


def _detections(got: Array, expected: Array) -> tuple[_Detections, _Detections]:
    width = next((array.shape[-1] for array in (expected, got) if has_boxes(array)), 6)
    arrays = [
        array.astype(np.float64)
        if has_boxes(array) and array.shape[-1] == width
        else np.zeros((0, width))
        for array in (got, expected)
    ]
    label, score, first = _columns((arrays[1] if arrays[1].size else arrays[0]).reshape(-1, width))

    def read(array: Array) -> _Detections:
        rows = array.reshape(-1, width)
        images = np.arange(len(rows)) // max(array.shape[-2], 1)
        labels = np.zeros(len(rows)) if label is None else rows[:, label]
        scores = np.ones(len(rows)) if score is None else np.abs(rows[:, score]).clip(0, 1)
        corners = np.sort(rows[:, first : first + 4].reshape(-1, 2, 2), axis=1)
        return _Detections(rows, corners, np.stack([images, labels], 1), scores, array.shape[:-1])

    return read(arrays[0]), read(arrays[1])


def _columns(rows: Array) -> tuple[int | None, int | None, int]:
    """Where the class, the score and the first corner are: Paddle's order, or else YOLO's."""
    if rows.shape[1] < 6:
        return None, 4 if rows.shape[1] == 5 else None, 0
    is_whole = np.asarray((rows == rows.round()).all(0))
    is_score = np.asarray(((rows >= 0) & (rows <= 1)).all(0))
    is_yolo = is_whole[5] and is_score[4] and not (is_whole[0] and is_score[1])
    return (5, 4, 0) if is_yolo else (0, 1, 2)


def _partners(
    got: _Detections, expected: _Detections, hints: Sequence[Pair], least_overlap: float
) -> Array:
    """Greedy, from the best score down. Among boxes that overlap alike, the nearest row wins."""
    padding = _PADDING * (np.abs(np.nan_to_num(expected.corners)).max(initial=0) or 1)
    have, want = (found.corners + np.array([[-padding], [padding]]) for found in (got, expected))
    areas = (have[:, 1] - have[:, 0]).prod(1)
    partners, is_free = np.full(len(want), -1), np.ones(len(have), bool)
    for row in np.argsort(-expected.scores, kind="stable"):
        low, high = want[row]
        shared = (np.minimum(have[:, 1], high) - np.maximum(have[:, 0], low)).clip(0).prod(1)
        overlaps = shared / (areas + (high - low).prod() - shared)
        fits = is_free & (overlaps >= least_overlap) & (got.groups == expected.groups[row]).all(1)
        if fits.any():
            apart = np.abs(got.scores - expected.scores[row])
            apart += sum(np.abs(a - float(b[row])).clip(0, 1) for a, b in hints)
            partners[row] = np.where(fits, np.nan_to_num(overlaps - apart), -np.inf).argmax()
            is_free[partners[row]] = False
    return partners


def same_order(got: Array, expected: Array) -> Array:
    """The indices that an NMS kept, in the expected order. Those that it lost become -1."""
    if got.shape != expected.shape:
        return got
    return np.where(np.isin(expected, got), expected, -1)
