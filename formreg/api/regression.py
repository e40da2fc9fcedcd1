"""The public members of models with standard errors: inference, diagnostics and selection."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from formreg.api.entry_points import mark_public
from formreg.api.model import Model
from formreg.errors import ComparisonError, FormregError, OptionError, check_flag, emit_warning
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import (
    SupportsLikelihood,
    SupportsResponses,
    SupportsScores,
    SupportsWald,
)
from formreg.estimators.tuning.folds import FoldOptions, FoldsArgument
from formreg.labels import create_outcome_columns, create_string_index
from formreg.numerics.arrays import Array
from formreg.postestimation.diagnostics.collinearity import (
    build_correlation_table,
    build_vif_table,
    format_alias_equations,
)
from formreg.postestimation.hypothesis.manova import MultivariateTest
from formreg.postestimation.hypothesis.wald import (
    FTest,
    compute_coefficient_tests,
    compute_overall_test,
)
from formreg.postestimation.marginal.contrasts import MeanComparison
from formreg.selection.criteria import Criterion
from formreg.tables.table import Table
lazy from formreg.postestimation.back_transforms import EstimateScale
lazy from formreg.postestimation.diagnostics.checks import build_check_table
lazy from formreg.postestimation.diagnostics.influence import (
    INFLUENCE_MEASURES,
    compute_dfbetas,
    compute_influence_measures,
)
lazy from formreg.postestimation.hypothesis.anova import create_anova_table
lazy from formreg.postestimation.hypothesis.delta_method import Expressions, build_estimate_table
lazy from formreg.postestimation.hypothesis.linear_hypotheses import (
    Hypotheses,
    run_linear_hypothesis_test,
)
lazy from formreg.postestimation.hypothesis.nested_models import create_nested_anova_table
lazy from formreg.postestimation.marginal.average_effects import (
    build_average_predictions_table,
    build_marginal_effects_table,
)
lazy from formreg.postestimation.marginal.contrast_families import ContrastsArgument
lazy from formreg.postestimation.marginal.family_tests import PValueAdjustment
lazy from formreg.postestimation.marginal.grid_tables import GridValues, VariableNames
lazy from formreg.postestimation.marginal.means import build_means_table, build_slopes_table
lazy from formreg.postestimation.marginal.outcome_tables import build_by_response
lazy from formreg.selection.moves import build_add1_table, build_drop1_table
lazy from formreg.selection.scope import TermsArgument, format_terms_argument
lazy from formreg.selection.stepwise import Direction, StepwiseSearch

type AnovaType = Literal[1, 2, 3]
type RowPolicy = Literal["same", "common"]

_DEFAULT_THRESHOLD = 0.05


class RegressionModel[Result: SupportsWald](Model[Result]):
    """A model whose coefficients have standard errors."""

    @property
    def coef(self) -> "pd.Series[float]":
        """The coefficients; NaN for a column that is a linear combination of earlier ones."""
        return self._create_coefficient_series(self._result.coefficients, "estimate")

    @property
    def se(self) -> "pd.Series[float]":
        """The standard errors of the coefficients."""
        return self._create_coefficient_series(self._result.standard_errors, "se")

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance matrix of the coefficients."""
        result, index = self._result, self._coefficient_index
        is_aliased = np.isnan(result.coefficients)[:, None]
        whitened = np.where(is_aliased, np.nan, result.whitened_coefficients)
        return pd.DataFrame(result.covariance.compute_matrix(whitened), index.view(), index.view())

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self._result.total_rank

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self._result.df_resid

    @property
    def f_test(self) -> FTest:
        """The Wald test that every coefficient but the constant is zero."""
        return compute_overall_test(self._result)

    @property
    def path(self) -> Table:
        """The moves of the search that selected this model."""
        if self._selection is None:
            raise _NoPathError("only a model from step() or best_subsets() has a path.")
        return self._selection.path

    def _create_coefficient_frame(self, columns: Mapping[str, Array]) -> pd.DataFrame:
        """Return `columns` as a DataFrame indexed by design column."""
        return pd.DataFrame(
            np.array(list(columns.values())).T,
            self._coefficient_index.view(),
            create_string_index(columns),
            copy=False,
        )

    def _list_score_results(self, operation: str) -> Sequence[SupportsScores]:
        """Return the result for each response, or raise OptionError naming `operation`."""
        if multivariate := get_capability(self._result, SupportsResponses):
            return multivariate.response_results
        return [require_capability(self._result, SupportsScores, operation)]

    def _collect_statistics(self, *names: str) -> dict[str, float]:
        """Return the row count, the rank, the residual df and the public attributes `names`."""
        return {name: getattr(self, name) for name in ("nobs", "rank", "df_resid", *names)}

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Compute Wald confidence intervals for the coefficients.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        DataFrame
            The columns lower and upper, with one row for each coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).confint(0.9).round(2)
                   lower  upper
        Intercept  -0.37   0.63
        x           0.82   1.12
        """
        columns = compute_coefficient_tests(self._result, level)
        return self._create_coefficient_frame({end: columns[end] for end in ("lower", "upper")})

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients with their Wald tests and confidence intervals.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        DataFrame
            The columns estimate, se, statistic, p_value, lower and upper, with one row for each
            coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).tidy().loc["x", ["estimate", "se"]].round(3).tolist()
        [0.97, 0.064]
        """
        return self._create_coefficient_frame(compute_coefficient_tests(self._result, level))

    @abstractmethod
    def glance(self) -> pd.DataFrame:
        """Return the fit's statistics.

        Returns
        -------
        DataFrame
            One row, with the columns nobs, rank, df_resid and those of the estimator.
        """

    def anova(
        self,
        *others: RegressionModel[Any],
        type: AnovaType | None = None,
        rows: RowPolicy = "same",
        test: MultivariateTest | None = None,
    ) -> Table:
        """Test this model's terms, or compare it with nested models.

        Parameters
        ----------
        *others : Model
            Models to compare with this one. Without any, the terms of this model are tested.
        type : {1, 2, 3}, optional
            As in `formreg.anova`. The default is 1.
        rows : {"same", "common"}, default "same"
            As in `formreg.anova`.
        test : {"pillai", "wilks", "hotelling", "roy"}, optional
            As in `formreg.anova`.

        Returns
        -------
        Table
            As from `formreg.anova`.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).anova(type=2)["statistic"].dropna().round(1).to_dict()
        {'x': 56.1, 'g': 13.4}
        """
        return anova(self, *others, type=type, rows=rows, test=test)

    def test(self, hypothesis: Hypotheses, rhs: ArrayLike | None = None) -> FTest:
        """Run a joint Wald test of linear equations in the coefficients.

        Parameters
        ----------
        hypothesis : str, sequence of str, array-like or DataFrame
            One or more equations in the coefficient names, such as ``"x1 = 2 * x2"``, or the
            matrix L of ``L @ coef = rhs``. The columns of a DataFrame are matched by name, and
            omitted ones are 0.
        rhs : float or array-like, optional
            For a matrix, the value of each row under the hypothesis. The default is 0.

        Returns
        -------
        FTest

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> print(fr.lm("y ~ x", data).test("x = 1").format_line())
        F-statistic: 0.2195 on 1 and 3 DF,  p-value: 0.6714
        """
        return run_linear_hypothesis_test(self._result, hypothesis, rhs)

    def estimate(self, expressions: Expressions, *, level: float = 0.95) -> Table:
        """Estimate functions of the coefficients, with standard errors by the delta method.

        Parameters
        ----------
        expressions : str, sequence of str, or mapping of str to str
            Expressions in the coefficient names, such as ``"x1 / x2"``, optionally by label. They
            may use ``+ - * / ^`` and functions such as exp, log, sqrt, plogis and pnorm. If a
            coefficient is named ``log(x)``, that text means the coefficient.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        Table
            The columns estimate, se, statistic, p_value, lower and upper, with one row for each
            expression. The test is of the value 0.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).estimate({"root": "-Intercept / x"})["estimate"].round(3).to_dict()
        {'root': -0.134}
        """
        return build_estimate_table(self._result, expressions, level)

    def marginal_effects(
        self,
        variables: VariableNames = None,
        by: VariableNames = None,
        *,
        weighted: bool | None = None,
        level: float = 0.95,
    ) -> Table:
        """Estimate each variable's effect on the predicted mean, averaged over the rows used.

        The effect of a covariate is a derivative, through every term and offset that reads it.
        That of a factor or a 0/1 column is each level's difference from the first level.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Columns, or derived factors such as ``"cut(x, 3)"``. The default is all columns.
        by : str or sequence of str, optional
            Columns of the data, whose observed values define groups of rows to average over.
        weighted : bool, optional
            Weight the average by the fit's weights, times any binomial trial counts. The default
            is True for the frequencies of `polr` and `multinom`, and otherwise False.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        Table
            The columns estimate, se, statistic, p_value, lower and upper, indexed by term,
            `by` and contrast. An effect that is not estimable is NaN.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x * g", data).marginal_effects()["estimate"].round(3).to_dict()
        {('x', 'dY/dX'): 1.125, ('g', 'b - a'): 1.875}
        """
        return build_by_response(
            self._result, build_marginal_effects_table, variables, by, weighted, level
        )

    def average_predictions(
        self,
        variables: VariableNames = None,
        by: VariableNames = None,
        *,
        weighted: bool | None = None,
        level: float = 0.95,
    ) -> Table:
        """Estimate the mean prediction over the rows used, with every row set to each level.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Factors or 0/1 columns, which are set to each combination of their levels. By default,
            the rows keep their observed values.
        by : str or sequence of str, optional
            Columns of the data, whose observed values define groups of rows to average over.
        weighted : bool, optional
            Weight the average by the fit's weights, times any binomial trial counts. The default
            is True for the frequencies of `polr` and `multinom`, and otherwise False.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        Table
            The columns estimate, se, lower and upper, on the response scale, indexed by
            `variables` and `by`. A mean that is not estimable is NaN.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x * g", data).average_predictions("g")["estimate"].round(2).to_dict()
        {'a': 3.83, 'b': 5.71}
        """
        return build_by_response(
            self._result, build_average_predictions_table, variables, by, weighted, level
        )

    def means(
        self,
        names: VariableNames = None,
        by: VariableNames = None,
        *,
        at: GridValues = None,
        level: float = 0.95,
        scale: EstimateScale = "link",
        letters: bool = False,
    ) -> Table:
        """Estimate marginal means, which average equally over the levels of the other factors.

        Parameters
        ----------
        names : str or sequence of str, optional
            Factors, or covariates in `at`, whose combinations get a mean. The default is one
            overall mean.
        by : str or sequence of str, optional
            Further variables that define groups of means.
        at : mapping, optional
            One or more values for each named variable of the reference grid. By default, factors
            take all their levels and covariates are held at their means.
        level : float, default 0.95
            Confidence level.
        scale : {"link", "response"}, default "link"
            "response" inverts the link, and a logarithm or square root of the response.
        letters : bool, default False
            Whether to add the column letters. Two means of one group share a letter exactly when
            Tukey's test at the significance level ``1 - level`` does not separate them.

        Returns
        -------
        Table
            The columns estimate, se, df, lower and upper, with one row for each mean.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).means("g", at={"x": 3})["estimate"].round(2).to_dict()
        {'a': 3.33, 'b': 5.21}
        """
        return build_by_response(
            self._result, build_means_table, names, by, at, level, scale, letters
        )

    def pairwise(
        self,
        names: VariableNames,
        by: VariableNames = None,
        adjust: PValueAdjustment | None = None,
        *,
        control: object = None,
        reverse: bool = False,
        effect_size: bool = False,
        at: GridValues = None,
        level: float = 0.95,
        scale: EstimateScale = "link",
    ) -> Table:
        """Estimate and test the pairwise differences of marginal means.

        Parameters
        ----------
        names : str or sequence of str
            Factors, or covariates in `at`, whose means are compared.
        by : str or sequence of str, optional
            Variables that define groups. Each group is a separate family of comparisons.
        adjust : str, optional
            The multiplicity adjustment of p-values and intervals: "tukey" (the default), "dunnett"
            (the multivariate t, and the default with `control`), "sidak", "scheffe", "holm",
            "bonferroni", "fdr" or "none". "holm" and "fdr" use Bonferroni intervals.
        control : str, number or tuple, optional
            The level to subtract from each other level, instead of comparing all pairs. For
            several factors, it is a tuple with one level of each.
        reverse : bool, default False
            Whether to subtract the earlier level from the later, or each level from `control`.
        effect_size : bool, default False
            Whether to add the column cohens_d: the difference divided by the residual standard
            deviation. This requires a Gaussian model with one such deviation.
        at : mapping, optional
            Values of the reference grid, as in `means`.
        level : float, default 0.95
            Confidence level.
        scale : {"link", "response"}, default "link"
            "response" converts differences on a log or logit scale to ratios or odds ratios.

        Returns
        -------
        Table
            The columns estimate, se, df, statistic, p_value, lower and upper, with one row for
            each pair in each group.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).pairwise("g")["estimate"].round(2).to_dict()
        {'a - b': -1.87}
        """

        def build_table(fit: SupportsWald) -> Table:
            comparison = MeanComparison(fit, names, by, at, level, scale)
            return comparison.build_pairwise_table(adjust, control, reverse, effect_size)

        return build_by_response(self._result, build_table)

    def contrasts(
        self,
        names: VariableNames,
        contrasts: ContrastsArgument,
        by: VariableNames = None,
        adjust: PValueAdjustment = "none",
        *,
        at: GridValues = None,
        level: float = 0.95,
        scale: EstimateScale = "link",
    ) -> Table:
        """Estimate and test weighted sums of marginal means.

        Parameters
        ----------
        names : str or sequence of str
            Factors, or covariates in `at`, whose means are combined.
        contrasts : mapping or {"poly", "consecutive", "interaction"}
            A mapping gives the weights of each contrast by its label: a dict by level, in which
            omitted levels have weight 0, or a list in the order of `means`. For several factors, a
            level is a tuple. "poly" gives orthogonal polynomials on equally spaced levels,
            "consecutive" each level minus the previous one, and "interaction" every product of
            pairwise differences of two or more factors.
        by : str or sequence of str, optional
            Variables that define groups. Each group is a separate family of contrasts.
        adjust : str, default "none"
            The multiplicity adjustment: any of `pairwise` except "tukey".
        at : mapping, optional
            Values of the reference grid, as in `means`. It also selects and orders levels.
        level : float, default 0.95
            Confidence level.
        scale : {"link", "response"}, default "link"
            "response" converts contrasts on a log or logit scale to ratios or odds ratios.

        Returns
        -------
        Table
            The columns estimate, se, df, statistic, p_value, lower and upper, with one row for
            each contrast in each group. A contrast that is not estimable is NaN.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"g": list("abcabc"), "y": [1, 4, 4, 2, 5, 9]}
        >>> planned = {"treated - a": {"a": -1, "b": 0.5, "c": 0.5}}
        >>> fr.lm("y ~ g", data).contrasts("g", planned)["estimate"].round(2).to_dict()
        {'treated - a': 4.0}
        """

        def build_table(fit: SupportsWald) -> Table:
            comparison = MeanComparison(fit, names, by, at, level, scale)
            return comparison.build_contrast_table(contrasts, adjust)

        return build_by_response(self._result, build_table)

    def slopes(
        self, name: str, by: VariableNames = None, *, at: GridValues = None, level: float = 0.95
    ) -> Table:
        """Estimate the derivative of the linear predictor with respect to a covariate.

        Parameters
        ----------
        name : str
            The covariate to differentiate by.
        by : str or sequence of str, optional
            Factors, or covariates in `at`, that define groups. The default is one overall slope.
        at : mapping, optional
            Values of the reference grid, as in `means`. The default is each covariate's mean.
            A covariate with several values gets a row for each.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        Table
            The columns estimate, se, df, lower and upper, with one row for each group.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x * g", data).slopes("x", by="g")["estimate"].round(2).to_dict()
        {'a': 1.0, 'b': 1.25}
        """
        return build_by_response(self._result, build_slopes_table, name, by, at, level)

    def influence(self) -> pd.DataFrame:
        """Compute the leverage, scaled residuals and case-deletion measures of each row.

        This requires a model from `lm` or `glm`.

        Returns
        -------
        DataFrame
            The columns leverage, standardized, studentized, cooks_d, dffits and covratio, with
            one row for each row used.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).influence()["cooks_d"].round(2).tolist()
        [0.46, 0.22, 0.1, 0.33, 0.66]
        """
        results = self._list_score_results("influence")
        measures = np.stack(list(map(compute_influence_measures, results)), axis=1)
        columns: pd.Index[Any] = create_string_index(INFLUENCE_MEASURES)
        if multivariate := get_capability(self._result, SupportsResponses):
            columns = create_outcome_columns(INFLUENCE_MEASURES, multivariate.outcomes)
        values = measures.reshape(len(columns), -1).T
        return pd.DataFrame(values, self._get_row_index("influence"), columns, copy=False)

    def dfbetas(self) -> pd.DataFrame:
        """Compute each row's influence on each coefficient, in standard errors.

        This requires a model from `lm` or `glm`.

        Returns
        -------
        DataFrame
            The estimate minus the estimate without the row, scaled as by R's `dfbetas`. It has
            one row for each row used, and one column for each coefficient.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x", data).dfbetas().shape
        (5, 2)
        """
        changes = np.concatenate(list(map(compute_dfbetas, self._list_score_results("dfbetas"))))
        return pd.DataFrame(
            changes.T, self._get_row_index("dfbetas"), self._coefficient_index.view(), copy=False
        )

    def vif(self) -> Table:
        """Compute the generalised variance inflation factor of each term.

        Returns
        -------
        Table
            The columns vif and df, with one row for each term. If a term has several columns,
            there is also vif_per_df, which is ``vif ** (1 / df)``.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).vif()["vif"].round(2).to_dict()
        {'x': 1.09, 'g': 1.09}
        """
        return build_vif_table(self._result)

    def correlations(self) -> Table:
        """Compute the correlations between the design columns, with the fit's weights.

        Returns
        -------
        Table
            A square matrix, without the intercept.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x + g", data).correlations()["x"].round(2).to_dict()
        {'x': 1.0, 'g[T.b]': 0.29}
        """
        return build_correlation_table(self._result)

    def aliases(self) -> dict[str, str]:
        """Express each aliased column as a linear combination of the other columns.

        Returns
        -------
        dict of str to str
            The combination, by the name of the aliased column. It is empty at full rank.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ x + I(2 * x)", data).aliases()
        {'I(2 * x)': '2 * x'}
        """
        return format_alias_equations(self._result)

    def check(self) -> Table:
        """Test the model's assumptions.

        The tests cover constant variance, autocorrelation, normality, linearity, outliers,
        collinearity, leverage and overdispersion, where they apply. This requires a model from
        `lm` or `glm`.

        Returns
        -------
        Table
            The columns statistic, p_value and finding, with one row for each test.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> round(float(fr.lm("y ~ x", data).check()["statistic"]["durbin_watson"]), 2)
        3.48
        """
        return build_check_table(self._result)

    def drop1(self, *, protect_powers: bool = True) -> Table:
        """Test the deletion of each term that is not a margin of another.

        Parameters
        ----------
        protect_powers : bool, default True
            Treat lower powers as margins, so that ``I(x**2)`` requires ``x``.

        Returns
        -------
        Table
            The columns df, statistic and p_value, with one row for each term. A model with a
            likelihood also has sum_sq, rss or deviance, and aic.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x * g", data).drop1().index.tolist()
        ['<none>', 'x:g']
        """
        return build_drop1_table(self._result, protect_powers)

    def add1(self, scope: TermsArgument, *, protect_powers: bool = True) -> Table:
        """Test the addition of each term of `scope` whose margins are in the model.

        Parameters
        ----------
        scope : str, Formula or iterable of str
            The candidate terms. A dot means the model's terms or, if it has none, all other
            columns.
        protect_powers : bool, default True
            Treat lower powers as margins, so that ``I(x**2)`` requires ``x``.

        Returns
        -------
        Table
            The columns of `drop1`, with one row for each candidate.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [1, 4, 4, 6, 5, 9]}
        >>> fr.lm("y ~ x", data).add1("~ x * g").index.tolist()
        ['<none>', 'g']
        """
        return build_add1_table(self._result, scope, protect_powers)

    def step(
        self,
        direction: Direction | None = None,
        criterion: Criterion = "aic",
        scope: TermsArgument = None,
        keep: TermsArgument = None,
        *,
        enter: float = _DEFAULT_THRESHOLD,
        stay: float = _DEFAULT_THRESHOLD,
        protect_powers: bool = True,
        trace: bool = False,
        folds: FoldsArgument = None,
        seed: int = 0,
    ) -> Self:
        """Select whole terms by a stepwise search that respects the hierarchy.

        Parameters
        ----------
        direction : {"backward", "forward", "both"}, optional
            The moves allowed. The default is "both" with a `scope`, and "backward" without.
            "forward" without a `scope` starts from the intercept and adds this model's terms.
        criterion : {"aic", "bic", "cp", "adj_r2", "cv", "p"}, default "aic"
            What ranks the moves. "cv" is the cross-validated loss, and "p" a term's p-value.
            "aic" and "bic" require a likelihood; "cp" and "adj_r2" require least squares.
        scope : str, Formula or iterable of str, optional
            Terms that may be added. A dot means the model's terms or, if it has none, all other
            columns.
        keep : str, Formula or iterable of str, optional
            Terms that are never dropped.
        enter : float, default 0.05
            For "p", the p-value below which a term is added.
        stay : float, default 0.05
            For "p", the p-value above which a term is dropped.
        protect_powers : bool, default True
            Treat lower powers as margins, so that ``I(x**2)`` requires ``x``.
        trace : bool, default False
            Print the candidate moves at each step.
        folds : int, str or array-like, optional
            For "cv", the folds, as in `cross_validate`.
        seed : int, default 0
            For "cv", the seed of the random assignment of rows to folds.

        Returns
        -------
        Model
            The selected model, of the same class. Its `path` lists the moves.

        Examples
        --------
        >>> import formreg as fr
        >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
        >>> fr.lm("y ~ 1", data).step(scope="~ x", criterion="bic").terms
        ['x']
        """
        if direction is None:
            direction = "backward" if scope is None else "both"
        if criterion != "p" and not enter == stay == _DEFAULT_THRESHOLD:
            emit_warning(
                f"enter and stay have no effect unless criterion='p', and it is {criterion!r}."
            )
        search = StepwiseSearch(
            direction,
            criterion,
            format_terms_argument(scope, "scope"),
            format_terms_argument(keep, "keep"),
            enter,
            stay,
            protect_powers,
            FoldOptions(folds, seed),
        )
        result, path = search.run_search(self._result, check_flag("trace", trace))
        return self._create_selected_model(search, result, path)


class LikelihoodModel[Result: SupportsLikelihood](RegressionModel[Result]):
    """A model fitted by maximum likelihood or quasi-likelihood."""

    @property
    def deviance(self) -> float:
        """The residual deviance, which for a linear model is the residual sum of squares."""
        return self._result.deviance

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood; NaN for a quasi family."""
        return self._result.log_likelihood

    @property
    def aic(self) -> float:
        """Akaike's information criterion, as R's `AIC`."""
        return self._result.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, as R's `BIC`."""
        return self._result.bic


class _NoPathError(FormregError, AttributeError):
    """Raised by `path`, so that `hasattr` is False for a model that was not selected."""


@mark_public
def anova(
    *models: RegressionModel[Any],
    type: AnovaType | None = None,
    rows: RowPolicy = "same",
    test: MultivariateTest | None = None,
) -> Table:
    """Test one model's terms, or test between nested models.

    The tests are F or likelihood-ratio tests. With a robust covariance, or without a likelihood,
    they are Wald tests.

    Parameters
    ----------
    *models : Model
        One model with standard errors, or several nested models with the same response, weights,
        offset and estimation method.
    type : {1, 2, 3}, optional
        For one model, test each term after the terms above it (1, the default), after all terms
        that do not contain it (2), or after all others, with sum-to-zero coding (3).
    rows : {"same", "common"}, default "same"
        For several models, require the same rows, or refit the models on their common rows.
    test : {"pillai", "wilks", "hotelling", "roy"}, optional
        For several responses, the multivariate test. The default is Pillai's trace, and the
        columns are df, value, statistic (an approximate F), num_df, den_df and p_value.

    Returns
    -------
    Table
        One row for each term or model, with the columns df, statistic and p_value. Where there
        is a sum of squares or a change in deviance, it is in sum_sq.

    Raises
    ------
    ComparisonError
        If the models are not nested or not comparable.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> table = fr.anova(fr.lm("y ~ 1", data), fr.lm("y ~ x", data))
    >>> round(float(table["statistic"].iloc[1]), 1)
    229.5
    """
    if any(isinstance(model, int) for model in models):
        raise OptionError("give the table's type by name, as in anova(type=2).")
    for model in models or [None]:
        if not isinstance(model, RegressionModel):
            raise ComparisonError(
                "anova takes models with standard errors, such as those from lm and glm, not "
                f"{model.__class__.__name__}. Compare other models with fr.cross_validate."
            )
    if len(models) == 1:
        return create_anova_table(models[0]._result, 1 if type is None else type, test)
    if type is not None:
        raise OptionError("type is for the table of one model, not for a comparison.")
    results = list(dict.fromkeys(model._result for model in models))
    return create_nested_anova_table(results, rows, test=test)
