"""The sums of the scores within clusters, and the factors of the meat that follow from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations
from operator import add, iadd
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import sparse

from formreg.data.values import Factor
from formreg.design.expressions.evaluation import VariableEvaluator
from formreg.design.expressions.operands import (
    ExpressionArgumentError,
    ExpressionDataError,
    convert_to_factor,
)
from formreg.design.frame import ModelFrame
from formreg.design.groups import read_grouping_codes
from formreg.design.row_options import is_attached_array
from formreg.errors import DataError
from formreg.estimators.covariance.absorbed_counts import AbsorbedCounter, NestingEvidence
from formreg.estimators.covariance.joint_scores import JointScores
from formreg.estimators.protocols import ScoreRows, SupportsScores
from formreg.formula.terms import Term, Variable
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.factorization import find_safe_squares
from formreg.numerics.linalg.gram_factors import stack_factors, try_cholesky
from formreg.numerics.linalg.grouped_sums import add_grouped_sums, choose_block_row_count
from formreg.parallel import limit_blas_threads, map_partitions, split_rows

# Cluster sums are whitened in blocks of at most this many entries, to bound memory.
_MAX_WHITENED_CELLS = 4_000_000

type _DenseOrSparse = Array | sparse.csr_array
# The values, row indices and column indices of entries of a sparse matrix.
type _SparseEntries = tuple[Array, Array, Array]


class ClusterMeat(NamedTuple):
    """The meat is the sum of sign * F'F over `factors` and `signs`.

    `group_counts` has an entry for each cluster variable. `row_count` and `df_resid` are the n and
    the n - K of HC1's correction, and `singleton_count` the rows that those three omit.
    """

    factors: list[Array]
    signs: list[float]
    group_counts: list[int]
    row_count: int
    df_resid: int
    singleton_count: int = 0


@dataclass(frozen=True)
class _ClusterSums:
    """The sums of the scores within clusters, shape (cluster_count, column_count).

    `hashes` of the cluster labels match clusters across chunks. It is None for in-memory data.
    `is_counted` marks the clusters with a row that is not a singleton, and is None if all have one.
    """

    sums: _DenseOrSparse
    hashes: Array | None
    is_counted: Array | None
    nesting: NestingEvidence | None

    def count_clusters(self) -> int:
        """Return G, the number of clusters in the small-sample correction."""
        return int(self.sums.shape[0] if self.is_counted is None else self.is_counted.sum())

    def merge_chunk(self, other: _ClusterSums) -> _ClusterSums:
        """Return the sums over both chunks, adding the rows of clusters that are in both."""
        assert self.hashes is not None and other.hashes is not None
        codes, hashes = pd.factorize(np.append(self.hashes, other.hashes))
        parts = [self.sums, other.sums]
        if any(map(sparse.issparse, parts)):
            stacked = sparse.vstack(map(sparse.csr_array, parts))
        else:
            stacked = np.vstack(parts)
        aggregation = sparse.csr_array(
            (np.ones(len(codes)), (codes, np.arange(len(codes)))), (len(hashes), len(codes))
        )
        is_counted = nesting = None
        if self.is_counted is not None and other.is_counted is not None:
            is_counted = aggregation @ np.append(self.is_counted, other.is_counted) > 0
        if self.nesting and other.nesting:
            nesting = self.nesting.merge_evidence(other.nesting)
        return _ClusterSums(aggregation @ stacked, hashes, is_counted, nesting)


def compute_cluster_meat(
    fit: SupportsScores, clusters: tuple[Variable, ...], joint: JointScores | None = None
) -> ClusterMeat:
    """Return a factor for each of `clusters`, and one with sign -1 for their intersection.

    Each has its own G / (G - 1), as in sandwich. With absorbed effects the counts are fixest's,
    and all factors have the smallest G. With `joint`, `fit` is that of the first response.
    """
    groupings = [
        grouping for size in range(len(clusters)) for grouping in combinations(clusters, size + 1)
    ]
    is_streamed = not fit.require_sample().is_in_memory
    counter = (
        AbsorbedCounter(fit.absorbed, fit.find_singletons(), clusters) if fit.absorbed else None
    )
    cluster_sums = fit.map_reduce(
        partial(_summarize_chunk, groupings, is_streamed, counter, joint),
        lambda first, second: list(map(_ClusterSums.merge_chunk, first, second, strict=True)),
        [name for variable in clusters for name in variable.iterate_names()],
    )
    counts = [entry.count_clusters() for entry in cluster_sums]
    for grouping, count in zip(groupings, counts, strict=True):
        if count < 2:
            exception = " other than singletons" if counter and counter.singleton_count else ""
            raise DataError(
                f"cluster {grouping[0].label} has {'a single' if count else 'no'} group in the "
                f"rows used{exception}, but clustered standard errors require at least two. Use "
                "another cluster variable, or vcov='HC1'."
            )
    whitening = joint.expand_whitening(fit.solution.inverse_r) if joint else fit.solution.inverse_r
    factors = [
        math.sqrt(count / (count - 1)) * _factor_cluster_sums(entry.sums, whitening)
        for entry, count in zip(
            cluster_sums, [min(counts)] * len(counts) if counter else counts, strict=True
        )
    ]
    signs = [1.0 if len(grouping) % 2 else -1.0 for grouping in groupings]
    group_counts = counts[: len(clusters)]
    if counter is None:
        return ClusterMeat(factors, signs, group_counts, fit.nobs, fit.df_resid)
    row_count = fit.nobs - counter.singleton_count
    evidence = [entry.nesting for entry in cluster_sums if entry.nesting]
    df_resid = row_count - fit.rank - counter.count_effects(evidence)
    return ClusterMeat(factors, signs, group_counts, row_count, df_resid, counter.singleton_count)


def _summarize_chunk(
    groupings: list[tuple[Variable, ...]],
    is_streamed: bool,
    counter: AbsorbedCounter | None,
    joint: JointScores | None,
    rows: ScoreRows,
) -> list[_ClusterSums]:
    """Return the sums of the scores of `rows` for each of `groupings`."""
    summaries, views = [], joint.bind_responses(rows) if joint else [rows]
    for grouping in groupings:
        codes, cluster_count, hashes = _encode_clusters(rows.frame, grouping, is_streamed)
        parts = [_sum_by_cluster(view, codes, cluster_count) for view in views]
        sums, is_counted, nesting = reduce(_join_columns, parts), None, None
        if counter:
            assert rows.indicators is not None
            counted_rows = counter.find_counted_rows(rows.indicators)
            if counter.singleton_count:
                is_counted = np.bincount(codes[counted_rows], minlength=cluster_count) > 0
            if len(grouping) == 1:
                identifiers = codes if hashes is None else hashes.view(np.int64).take(codes)
                nesting = counter.collect_evidence(rows.indicators, identifiers, counted_rows)
        summaries.append(_ClusterSums(sums, hashes, is_counted, nesting))
    return summaries


def _join_columns(left: _DenseOrSparse, right: _DenseOrSparse) -> _DenseOrSparse:
    """Return the columns of `left` followed by those of `right`."""
    if sparse.issparse(left):
        return sparse.hstack([left, right], format="csr")
    return np.hstack([left, right])


def _factor_cluster_sums(sums: _DenseOrSparse, whitening: Array) -> Array:
    """Return the R factor of `sums @ whitening`: by Cholesky if it is well-conditioned, else QR."""
    cluster_count, rank = sums.shape[0], whitening.shape[1]
    blocks = split_rows(cluster_count, max(_MAX_WHITENED_CELLS // (rank + 1), 1))
    if cluster_count > rank:
        whitened = (sums[block] @ whitening for block in blocks)
        gram = reduce(add, (part.T @ part for part in whitened))
        # The accuracy of a Cholesky factor does not depend on the scales of the columns.
        norms = np.sqrt(gram.diagonal())
        is_safe = find_safe_squares(gram.diagonal()).all()
        if is_safe and (factor := try_cholesky(gram / np.outer(norms, norms))) is not None:
            return np.asarray(factor * norms)
    with limit_blas_threads(rank):
        whitened = (sums[block] @ whitening for block in blocks)
        return reduce(stack_factors, whitened, np.zeros((0, rank)))


def read_group_codes(frame: ModelFrame, variable: Variable, role: str) -> tuple[Array, Factor]:
    """Evaluate `variable` as a factor, and return its codes in the used rows, and the factor.

    Raise DataError if a label is missing. `role` names the argument in error messages.
    """
    name = variable.label if is_attached_array(variable) else f"{role} {variable.label}"
    try:
        factor = convert_to_factor(
            VariableEvaluator(variable, frame.chunk, frame.frame_spec.context).read_labels()
        )
    except (ExpressionArgumentError, ExpressionDataError) as error:
        raise DataError(f"{name}: {error}") from None
    codes = factor.codes[frame.get_row_indexer()]
    if codes.size and codes.min() < 0:
        missing_rows = frame.used_indices[codes < 0]
        raise DataError(
            f"{name} is missing in {frame.describe_rows(missing_rows)}. Assign "
            "those rows a label, or exclude them with subset=."
        )
    return codes.astype(np.intp, copy=False), factor


def _encode_clusters(
    frame: ModelFrame, grouping: tuple[Variable, ...], needs_hashes: bool
) -> tuple[Array, int, Array | None]:
    """Return each used row's cluster code, the cluster count, and a hash of each cluster's labels.

    A cluster is a combination of levels of `grouping`. The codes are consecutive from 0. The
    hashes are None unless `needs_hashes`.
    """
    if not needs_hashes and all(variable.key in frame.group_labels for variable in grouping):
        level_codes, levels = read_grouping_codes(frame, Term.from_variables(*grouping))
        return level_codes, len(levels), None
    codes: Array | None = None
    row_hashes = np.zeros(frame.row_count if needs_hashes else 0, dtype=np.uint64)
    for variable in grouping:
        level_codes, factor = read_group_codes(frame, variable, "cluster")
        if needs_hashes:
            label_hashes = pd.util.hash_array(np.array(factor.labels, dtype=object))
            row_hashes = pd.util.hash_array(row_hashes) ^ label_hashes[level_codes]
        if codes is None:
            codes = level_codes
        else:
            codes = pd.factorize(codes * len(factor.values) + level_codes)[0]
    assert codes is not None
    is_observed = np.bincount(codes) > 0
    if not is_observed.all():
        codes = (np.cumsum(is_observed) - 1)[codes]
    cluster_count = int(np.count_nonzero(is_observed))
    if not needs_hashes:
        return codes, cluster_count, None
    cluster_hashes = np.zeros(cluster_count, dtype=np.uint64)
    cluster_hashes[codes] = row_hashes
    return codes, cluster_count, cluster_hashes


def _sum_by_cluster(rows: ScoreRows, codes: Array, cluster_count: int) -> _DenseOrSparse:
    """Sum the scores of `rows` by cluster `codes`, in a sparse matrix if factors are coded."""
    matrix, layout = rows.matrix, rows.matrix.layout

    def sum_partition(row_slices: Iterable[slice]) -> tuple[Array, list[_SparseEntries]]:
        dense_sums, entries = np.zeros((cluster_count, layout.dense_count)), []
        for block in map(matrix.get_block, row_slices):
            scores, block_codes = rows.compute_scores(block)[0], codes[block.rows]
            add_grouped_sums(dense_sums, block_codes, scores, block.dense)
            for indicator, columns in zip(
                block.indicators, layout.iter_indicator_slices(), strict=True
            ):
                values = scores if indicator.values is None else scores * indicator.values
                column_indices = indicator.codes + (columns.start - layout.dense_count)
                entries.append((values, block_codes, column_indices))
        return dense_sums, entries

    block_size = choose_block_row_count(codes, layout.get_block_row_count(), layout.dense_count)
    parts = map_partitions(sum_partition, split_rows(matrix.row_count, block_size))
    sums = reduce(iadd, (dense_sums for dense_sums, _ in parts))
    if layout.coding is None:
        return sums
    all_entries = (entry for _, entries in parts for entry in entries)
    values, row_indices, column_indices = map(np.concatenate, zip(*all_entries, strict=True))
    indicator_sums = sparse.csr_array(
        (values, (row_indices, column_indices)), (cluster_count, sum(layout.cell_counts))
    )
    stacked = sparse.hstack([sparse.csr_array(sums), indicator_sums], format="csr")
    return stacked @ layout.coding
