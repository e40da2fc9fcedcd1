"""Results that compare by deviance and by information criteria."""

import math
from abc import abstractmethod
from functools import partial

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.protocols.wald import SupportsWald
from formreg.estimators.refit_submodels import RefitSubmodelEvaluator
from formreg.estimators.submodels import SubmodelEvaluator, SubmodelStatistics
from formreg.numerics.arrays import Array


class SupportsLikelihood(SupportsWald):
    """A result that maximizes a likelihood or quasi-likelihood, so that deviances compare."""

    @property
    @abstractmethod
    def log_likelihood(self) -> float:
        """The maximized log-likelihood; NaN for a quasi-likelihood."""

    @property
    @abstractmethod
    def scale(self) -> float:
        """The square root of the dispersion."""

    @property
    @abstractmethod
    def estimates_dispersion(self) -> bool:
        """Whether the dispersion is estimated, which selects F tests over chi-squared tests."""

    @property
    def estimates_shape(self) -> bool:
        """Whether each submodel has its own variance function, so only likelihoods compare."""
        return False

    @property
    def has_common_scale(self) -> bool:
        """Whether `scale` is the standard deviation, if any, of every error with weight 1."""
        return True

    @property
    def classical_covariance(self) -> Covariance:
        """The inverse of the information matrix, times the dispersion."""
        return Covariance(self.scale, self.df_resid if self.estimates_dispersion else math.inf)

    def estimate_dispersion(self) -> float:
        """Return the square of `scale`."""
        return self.scale**2

    @property
    def uses_wald_tests(self) -> bool:
        """Whether terms are tested by Wald statistics, as a robust covariance requires."""
        return self.robust_covariance is not None

    @property
    def min_df_resid(self) -> int:
        """1 to estimate the dispersion; 0 if it is known, since a saturated fit is then valid."""
        return int(self.estimates_dispersion)

    @property
    def extra_parameter_count(self) -> int:
        """1 if the dispersion or a shape is estimated, and 0 otherwise."""
        return int(self.estimates_dispersion or self.estimates_shape)

    def compute_information_criterion(
        self, penalty: float, statistics: SubmodelStatistics | None = None
    ) -> Array:
        """Return -2 log L + `penalty` * parameter count, of this model or of each submodel."""
        model = statistics or self
        rank = statistics.rank if statistics else self.total_rank
        parameter_count = rank + self.extra_parameter_count
        return np.asarray(-2 * model.log_likelihood + penalty * parameter_count)

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return float(self.compute_information_criterion(2))

    @property
    def bic(self) -> float:
        """Schwarz's Bayesian information criterion."""
        penalty = math.log(self.count_observations(self.row_counts))
        return float(self.compute_information_criterion(penalty))

    def create_submodel_evaluator(
        self, spec: DesignSpec, sample: Sample | None
    ) -> SubmodelEvaluator:
        """Return an evaluator that refits each submodel. Override this with a faster one."""
        return RefitSubmodelEvaluator(
            self.estimator_name,
            spec,
            partial(self._resolve_sample, sample),
            self.refit,
            lambda result: (result.rank, result.deviance, result.log_likelihood),
        )


class SupportsLikelihoodRatio(SupportsLikelihood):
    """A result whose likelihood is also maximized over parameters of the errors' covariance.

    Its terms have Wald tests, and nested models are compared by maximum likelihood.
    """

    @abstractmethod
    def refit_by_maximum_likelihood(self) -> SupportsLikelihoodRatio:
        """Return this model with an unrestricted likelihood, refitting it if necessary."""

    @property
    def error_description(self) -> str:
        """The part of the errors' covariance that the formula does not show, if there is one."""
        return ""

    def explain_unnested_errors(
        self, full: SupportsWald, frame: ModelFrame, full_frame: ModelFrame
    ) -> str | None:
        """Return the part of `error_description` that `full` cannot reproduce, or None.

        `frame` and `full_frame` hold the same rows of the two models, in the same order.
        """
        return None

    def verify_sample(self) -> None:
        """Raise DataError if the sample gives the errors another covariance than in the fit."""


class SupportsLoss(SupportsLikelihood):
    """A result whose `deviance` is a loss that it minimizes, and is not of an exponential family.

    Its likelihood only serves information criteria, so every test is a Wald test.
    """

    uses_wald_tests = True
    has_common_scale = False

    @property
    @abstractmethod
    def loss_name(self) -> str:
        """The name of a table column of the loss, such as "check_loss"."""

    @property
    def loss_title(self) -> str:
        """The printed title of that column."""
        return self.loss_name.replace("_", " ").capitalize()
