"""The formreg command."""

from formreg.cli.commands import main

__all__ = ["main"]
