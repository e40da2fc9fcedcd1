"""The public members of models with a cross-validated tuning parameter."""

from formreg.api.model import Model
from formreg.estimators.tuning.result import TunedResult
from formreg.tables.table import Table


class TunedModel[Result: TunedResult](Model[Result]):
    """A model with one tuning parameter."""

    @property
    def cv(self) -> Table | None:
        """The cross-validated error at each value tried; None if the value was given."""
        return self._result.build_validation_table()

    @property
    def deviance(self) -> float:
        """The deviance on the training rows, which for a Gaussian response is the RSS."""
        return self._result.deviance
