"""R's lm, summary, anova and step for Python."""

from formreg.api.comparison import compare, cross_validate, report
from formreg.api.description import describe
from formreg.api.estimators.absorbed import AbsorbedLinearModel
from formreg.api.estimators.absorbed_glm import AbsorbedGeneralisedModel
from formreg.api.estimators.aov import StrataModel, aov
from formreg.api.estimators.categorical import MultinomialModel, OrdinalModel, multinom, polr
from formreg.api.estimators.glm import GeneralisedModel, glm
from formreg.api.estimators.gls import GlsModel, gls
from formreg.api.estimators.group_lasso import GroupLassoModel, group_lasso
from formreg.api.estimators.instrumental import InstrumentalModel
from formreg.api.estimators.linear import LinearModel, lm
from formreg.api.estimators.mixed import GeneralisedMixedModel, LinearMixedModel, glmer, lmer
from formreg.api.estimators.multivariate import MultivariateModel
from formreg.api.estimators.neighbors import NeighboursModel, knn
from formreg.api.estimators.quantile import QuantileModel, rq
from formreg.api.estimators.regularized import (
    ComponentsModel,
    PenalisedModel,
    elastic_net,
    lasso,
    pcr,
    ridge,
)
from formreg.api.estimators.robust import RobustModel, rlm
from formreg.api.loading import load
from formreg.api.model import Model
from formreg.api.model_matrix import model_matrix
from formreg.api.regression import anova
from formreg.data.files import File
from formreg.errors import (
    ComparisonError,
    DataError,
    FitError,
    FormregError,
    FormregWarning,
    FormulaError,
    MissingExtraError,
    OptionError,
)
from formreg.formula.formula import Formula
from formreg.tables.table import Table

__version__ = "0.2.0"

__all__ = [
    "AbsorbedGeneralisedModel",
    "AbsorbedLinearModel",
    "ComparisonError",
    "ComponentsModel",
    "DataError",
    "File",
    "FitError",
    "FormregError",
    "FormregWarning",
    "Formula",
    "FormulaError",
    "GeneralisedMixedModel",
    "GeneralisedModel",
    "GlsModel",
    "GroupLassoModel",
    "InstrumentalModel",
    "LinearMixedModel",
    "LinearModel",
    "MissingExtraError",
    "Model",
    "MultinomialModel",
    "MultivariateModel",
    "NeighboursModel",
    "OptionError",
    "OrdinalModel",
    "PenalisedModel",
    "QuantileModel",
    "RobustModel",
    "StrataModel",
    "Table",
    "anova",
    "aov",
    "compare",
    "cross_validate",
    "describe",
    "elastic_net",
    "glm",
    "glmer",
    "gls",
    "group_lasso",
    "knn",
    "lasso",
    "lm",
    "lmer",
    "load",
    "model_matrix",
    "multinom",
    "pcr",
    "polr",
    "report",
    "ridge",
    "rlm",
    "rq",
]
