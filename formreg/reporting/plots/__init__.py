"""Plots of fitted models. Importing this package requires matplotlib."""

from formreg.errors import import_extra

import_extra("matplotlib", "plot")
