"""The tables of pairwise, planned, polynomial and interaction contrasts of marginal means."""

import math

import numpy as np

from formreg.errors import OptionError, check_choice, check_flag, check_fraction
from formreg.estimators.base import require_capability
from formreg.estimators.protocols import SupportsLikelihood, SupportsWald
from formreg.numerics.families.links import LINKS
from formreg.postestimation.back_transforms import (
    EstimateScale,
    make_log_link,
)
from formreg.postestimation.marginal.contrast_families import (
    ContrastFamily,
    ContrastsArgument,
    create_control_family,
    create_pairwise_family,
    create_requested_family,
)
from formreg.postestimation.marginal.family_tests import (
    NOTE_BY_ADJUSTMENT,
    PValueAdjustment,
    compute_family_tests,
)
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.marginal.grid_tables import (
    GridValues,
    VariableNames,
    apply_inverse_link,
    build_table,
    format_group_scope,
    get_response_label,
    list_cells,
    resolve_axes,
)
from formreg.postestimation.marginal.outcome_rows import OutcomeRows
from formreg.tables.table import Table

_RATIO_KIND_BY_LINK = {"log": "ratios", "logit": "odds ratios"}
_TITLE_BY_FAMILY = {
    "poly": "Polynomial contrasts",
    "consecutive": "Consecutive contrasts",
    "interaction": "Interaction contrasts",
}
# A larger standard error of the multivariate t probabilities gets a note.
_MAX_SILENT_INTEGRATION_ERROR = 2e-5


class MeanComparison:
    """The marginal means of `names` in each group of `by`, and tables of their contrasts.

    Each group is a separate family for the multiplicity adjustment.
    """

    def __init__(
        self,
        fit: SupportsWald,
        names: VariableNames,
        by: VariableNames,
        at: GridValues,
        level: float,
        scale: EstimateScale,
    ) -> None:
        check_fraction("level", level)
        self._fit, self._level = fit, level
        self._outcome_rows = OutcomeRows(fit, scale)
        transforms = self._outcome_rows.transforms
        self._link = transforms[0].link if transforms else None
        self._response_label = transforms[0].result_label if transforms else get_response_label(fit)
        if self._link and self._link.name not in _RATIO_KIND_BY_LINK:
            raise OptionError(
                "scale='response' can back-transform differences on the log or logit scale, but "
                f"not on the {self._link.name} scale. Use scale='link'."
            )
        self._operator = "/" if self._link else "-"
        self._grid = grid = ReferenceGrid(fit, at)
        self._focal_axes, self._group_axes = resolve_axes(fit.spec.formula, grid, names, by)
        grid.add_derived_factor_axes()
        self._levels_by_axis = {axis: grid.get_display_values(axis) for axis in self._focal_axes}
        if math.prod(map(len, self._levels_by_axis.values())) < 2:
            raise OptionError(
                f"a comparison requires 2 or more means, but names={names!r} gives 1. Name a "
                "factor, or give several values with at=."
            )

    def build_pairwise_table(
        self, adjust: PValueAdjustment | None, control: object, reverse: bool, effect_size: bool
    ) -> Table:
        """Build the table of all pairwise differences, or of those from the level `control`."""
        check_flag("reverse", reverse)
        residual_sd = self._get_residual_sd() if check_flag("effect_size", effect_size) else None
        if adjust is None:
            adjust = "tukey" if control is None else "dunnett"
        check_choice("adjust", adjust, NOTE_BY_ADJUSTMENT)
        if control is None:
            cells = list_cells(self._grid, self._focal_axes)
            family = create_pairwise_family(cells, self._operator, reverse)
        else:
            family = create_control_family(self._levels_by_axis, self._operator, control, reverse)
        kind = _RATIO_KIND_BY_LINK[self._link.name] if self._link else "differences"
        heading = f"Pairwise {kind} in {self._response_label}"
        return self._build_family_table(family, adjust, heading, residual_sd=residual_sd)

    def build_contrast_table(self, contrasts: ContrastsArgument, adjust: PValueAdjustment) -> Table:
        """Build the table of the planned `contrasts`, or of the family with that name."""
        if adjust == "tukey":
            raise OptionError(
                "adjust='tukey' applies only to pairwise(). Use adjust='dunnett', which is exact "
                "for any contrasts."
            )
        check_choice("adjust", adjust, [name for name in NOTE_BY_ADJUSTMENT if name != "tukey"])
        family = create_requested_family(self._levels_by_axis, self._operator, contrasts)
        title = _TITLE_BY_FAMILY[contrasts] if isinstance(contrasts, str) else "Planned contrasts"
        heading = f"{title} in {self._response_label}"
        if self._link:
            heading += f", as {_RATIO_KIND_BY_LINK[self._link.name]}"
        return self._build_family_table(family, adjust, heading, contrasts == "interaction")

    def _get_residual_sd(self) -> float:
        """Return the standard deviation that Cohen's d divides by, or raise OptionError."""
        fit = require_capability(self._fit, SupportsLikelihood, "effect_size=True")
        if not fit.has_common_scale:
            raise OptionError(
                f"effect_size=True is not defined for this model from {fit.estimator_name}, which "
                "has no single residual standard deviation."
            )
        family_name, link_name = fit.response.family.base_name, fit.response.link.name
        if (family_name, link_name) != ("gaussian", "identity"):
            raise OptionError(
                "effect_size=True requires family='gaussian' with link='identity', not "
                f"family={family_name!r} with link={link_name!r}. Use scale='response' for ratios."
            )
        return fit.scale

    def _build_family_table(
        self,
        family: ContrastFamily,
        adjust: PValueAdjustment,
        heading: str,
        is_interaction: bool = False,
        residual_sd: float | None = None,
    ) -> Table:
        """Build the table of `family` in each group, with Cohen's d if `residual_sd` is given."""
        fit, grid, link, group_axes = self._fit, self._grid, self._link, self._group_axes
        axes = [*group_axes, *self._focal_axes]
        design, offset = self._outcome_rows.compute_rows(grid, axes)
        columns, error = compute_family_tests(fit, design, offset, family, adjust, self._level)
        families = group_axes if self._outcome_rows.outcomes is None else ["outcome", *group_axes]
        scope = "" if adjust == "none" else format_group_scope(families)
        notes = [
            *grid.format_notes(axes),
            *grid.format_interaction_notes(self._focal_axes, axes, is_interaction),
            *family.notes,
            *self._outcome_rows.format_scale_notes(),
            f"{NOTE_BY_ADJUSTMENT[adjust]}{',' if scope else ''}{scope}.",
        ]
        if ((columns["se"] == 0) & (columns["estimate"] == 0)).any():
            notes.append("A contrast that the model's terms fix at no effect has no test.")
        if error > _MAX_SILENT_INTEGRATION_ERROR:
            notes.append(f"The numerical error of the p-values is about {error:.0e}.")
        if residual_sd is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                columns["cohens_d"] = columns["estimate"] / residual_sd
            notes.append(f"Cohen's d divides by the residual SD, {residual_sd:.4g}.")
        if link:
            # The inverse of a logarithm of any base turns a difference into a ratio.
            log_link = make_log_link(math.e) if link is LINKS[link.name] else link
            columns |= apply_inverse_link(log_link, columns)
        rows = [
            (*group, label) for group in list_cells(grid, group_axes) for label in family.labels
        ]
        index = self._outcome_rows.build_index(rows, [*group_axes, "contrast"])
        return build_table(fit, columns, index, heading, notes, self._level)
