"""Command-line options that several estimators share."""

import click
from click.testing import CliRunner

from formreg.cli.estimator_options import create_estimator_options
from formreg.estimators.glm.estimator import GlmEstimator
from formreg.estimators.mixed.generalized import GeneralizedMixedEstimator
from formreg.estimators.ordinal.estimator import OrdinalEstimator


def test_shared_option_has_the_choices_and_help_of_every_estimator():
    command = click.Command("fit", callback=lambda link, **options: click.echo(link))
    for add_option in create_estimator_options(
        [OrdinalEstimator, GeneralizedMixedEstimator, GlmEstimator]
    ):
        add_option(command)
    assert CliRunner().invoke(command, ["--link", "cauchit"]).output == "cauchit\n"
    help_text = " ".join(CliRunner().invoke(command, ["--help"]).output.split())
    assert "For polr" in help_text
    assert help_text.count("if not R's default") == 1
    assert "MISSING" not in help_text
