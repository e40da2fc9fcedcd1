"""Connected components of the bipartite graph that a cross-tabulation defines."""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from formreg.numerics.arrays import Array


class Components(NamedTuple):
    """The component index of each row and each column of a table.

    An empty row or column has the index `component_count`.
    """

    component_count: int
    row_labels: Array
    column_labels: Array


def label_components(node_count: int, tails: Array, heads: Array) -> Array:
    """Return the component index of each node of the graph with edges from `tails` to `heads`."""
    shape = (node_count, node_count)
    graph = sparse.coo_array((np.ones(len(tails)), (tails, heads)), shape=shape).tocsr()
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], dtype=np.intp)


def find_table_components(table: sparse.csr_array, has_entries: Array) -> Components:
    """Return the components of `table`, whose nonempty columns are marked in `has_entries`."""
    degrees, column_count = np.diff(table.indptr), table.shape[1]
    rows = degrees.nonzero()[0]
    first_columns = table.indices[table.indptr[rows]]
    # One edge from each row usually connects the whole graph, which makes the others irrelevant.
    # Its position rotates, since the columns of a row are sorted.
    offsets = rows % np.maximum(degrees[rows] - 1, 1)
    tails, heads = first_columns, table.indices[table.indptr[rows + 1] - 1 - offsets]
    is_edge = tails != heads
    labels = label_components(column_count, tails[is_edge], heads[is_edge])
    if len(rows) and np.ptp(labels[has_entries]):
        tails, heads = labels[first_columns].repeat(degrees[rows]), labels[table.indices]
        is_edge = tails != heads
        labels = label_components(column_count, tails[is_edge], heads[is_edge])[labels]
    distinct_labels, observed_labels = np.unique(labels[has_entries], return_inverse=True)
    component_count = len(distinct_labels)
    column_labels = np.full(column_count, component_count)
    column_labels[has_entries] = observed_labels
    row_labels = np.full(len(degrees), component_count)
    row_labels[rows] = column_labels[first_columns]
    return Components(component_count, row_labels, column_labels)
