"""The plot kinds that each model supports, and the entry point of `Model.plot`."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure
lazy from matplotlib import pyplot

from formreg.errors import OptionError, check_choice
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import (
    SupportsCoefficients,
    SupportsRandomEffects,
    SupportsScores,
    SupportsWald,
)
from formreg.estimators.regularized.result import PenalizedResult
from formreg.estimators.tuning.result import TunedResult
from formreg.postestimation.classification import has_binary_response
from formreg.postestimation.level_results import LevelResult, split_by_outcome
from formreg.reporting.context import ReportContext
from formreg.reporting.plots import (
    classification,
    effects,
    estimates,
    partial_regression,
    residuals,
    selection_paths,
)
from formreg.reporting.plots.canvas import AxesLike, FigureSpec
from formreg.reporting.plots.outcomes import combine_outcome_plots
from formreg.reporting.plots.random_effects import build_random_effects_plot

_KINDS_WITH_BY = ("fit", "effects")
_KINDS_WITH_X = (*_KINDS_WITH_BY, "added_variable", "partial_residual")


def _get_response_plot_builders(
    result: FitResult, x: str | None, by: str | None
) -> dict[str, Callable[[], FigureSpec]]:
    """Return the builders of the plots that show one response, by kind."""
    builders = {
        "diagnostics": lambda: residuals.build_diagnostics_plot(result),
        "fit": lambda: effects.build_fit_plot(result, x, by),
        "effects": lambda: effects.build_effects_plot(result, x, by),
        "residual_order": lambda: residuals.build_residual_order_plot(result),
    }
    if score_result := get_capability(result, SupportsScores):
        builders["added_variable"] = partial(
            partial_regression.build_added_variable_plot, score_result, x
        )
        builders["partial_residual"] = partial(
            partial_regression.build_partial_residual_plot, score_result, x
        )
    if has_binary_response(result):
        builders["roc"] = partial(classification.build_roc_plot, result)
        builders["calibration"] = partial(classification.build_calibration_plot, result)
        builders["binned_residuals"] = partial(classification.build_binned_residual_plot, result)
    if get_capability(result, LevelResult):
        # The residuals of single indicators show no pattern but their two values.
        builders["diagnostics"] = builders["binned_residuals"]
    return builders


def get_plot_builders(
    context: ReportContext, x: str | None = None, by: str | None = None
) -> dict[str, Callable[[], FigureSpec]]:
    """Return a function that builds each plot that the model of `context` supports, by kind."""
    result, selection = context.result, context.selection
    builders = _get_response_plot_builders(result, x, by)
    if outcome_results := split_by_outcome(result):
        by_outcome = {
            name: _get_response_plot_builders(part, x, by) for name, part in outcome_results.items()
        }
        builders = {
            kind: partial(
                combine_outcome_plots, {name: by_outcome[name][kind] for name in by_outcome}
            )
            for kind in next(iter(by_outcome.values()))
        }
    if coefficient_result := get_capability(result, SupportsCoefficients):
        builders["coefficients"] = partial(estimates.build_coefficient_plot, coefficient_result)
    if wald_result := get_capability(result, SupportsWald):
        builders["correlations"] = partial(estimates.build_correlation_plot, wald_result)
    if mixed_result := get_capability(result, SupportsRandomEffects):
        builders["random_effects"] = partial(build_random_effects_plot, mixed_result)
    if selection:
        builders["path"] = lambda: selection_paths.build_search_path_plot(
            selection.path, selection.searches[-1].criterion
        )
    if isinstance(result, PenalizedResult):
        builders["path"] = partial(selection_paths.build_penalty_path_plot, result)
    if isinstance(result, TunedResult) and (curve := result.validation_curve):
        builders["cv"] = partial(selection_paths.build_tuning_curve_plot, result, curve)
    return builders


def plot_model(
    context: ReportContext, kind: str, x: str | None, by: str | None, ax: AxesLike | None
) -> Figure:
    """Validate the options, and draw the plot `kind` of the model of `context`."""
    builders = get_plot_builders(context, x, by)
    check_choice(f"kind, for a model from {context.result.estimator_name},", kind, builders)
    if by and kind not in _KINDS_WITH_BY:
        raise OptionError(f"kind={kind!r} does not accept by={by!r}.")
    if x and kind not in _KINDS_WITH_X:
        raise OptionError(f"kind={kind!r} does not accept x={x!r}.")
    figure_spec = builders[kind]()
    if not figure_spec.panels:
        missing = f"variable {x!r}" if x else "terms"
        raise OptionError(f"the model has no {missing} that plot({kind!r}) can show.")
    return draw_figure(figure_spec, ax)


def draw_figure(figure_spec: FigureSpec, ax: AxesLike | None) -> Figure:
    """Draw `figure_spec` on `ax`, or else on a new pyplot figure, which `pyplot.show` displays."""
    if ax is not None:
        return figure_spec.draw_panels(ax)
    return figure_spec.create_figure(pyplot.figure)
