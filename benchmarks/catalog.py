"""All workloads, in the order of the table in docs/performance.md."""

from benchmarks import (
    absorbed,
    absorbed_glm,
    categorical,
    files,
    inference,
    instrumental,
    linear,
    mixed,
    multivariate,
    regularized,
    remedies,
    resampling,
    selection,
)

_MODULES = (
    *(linear, inference, selection, regularized, mixed, absorbed, absorbed_glm, instrumental),
    *(remedies, categorical, multivariate, resampling, files),
)
WORKLOADS = [workload for module in _MODULES for workload in module.WORKLOADS]
