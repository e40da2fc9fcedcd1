"""Readable names of variables and coefficients, from the `labels` option."""

import re
from collections.abc import Mapping, Sequence

from formreg.data.values import Contrast
from formreg.design.spec import DesignSpec
from formreg.formula.syntax import Name
from formreg.formula.terms import Term, Variable


def format_variable(variable: Variable, labels: Mapping[str, str], is_factor: bool = False) -> str:
    """Return the label of `variable`, or else its expression with the labels of its columns.

    A factor that only declares one column, such as C(g), has the name of that column.
    """
    for key in (variable.label, variable.display_name):
        if key in labels:
            return labels[key]
    if is_factor and (column := variable.declared_column):
        return labels.get(column, column)
    nodes = [node for node in variable.node.iterate_nodes() if isinstance(node, Name)]
    nodes.sort(key=lambda node: node.start)
    labelled_nodes = [node for node in nodes if node.name in labels]
    if not labelled_nodes:
        return variable.display_name
    parts, position = [], variable.node.start
    for node in labelled_nodes:
        parts += [variable.source[position : node.start], labels[node.name]]
        position = node.end
    return "".join(parts) + variable.source[position : variable.node.end]


def format_coefficient(
    name: str, term: Term | None, spec: DesignSpec, labels: Mapping[str, str]
) -> str:
    """Return the coefficient `name` of `term` in a form such as "Race: black × Age"."""
    if name in labels or term is None:
        return labels.get(name, name)
    pattern = ":".join(f"{re.escape(variable.display_name)}(.*?)" for variable in term.variables)
    match = re.fullmatch(pattern, name, re.DOTALL)
    if match is None:
        return name
    components = []
    for variable, suffix in zip(term.variables, match.groups(), strict=True):
        factor = spec.factors.get(variable.key)
        text = format_variable(variable, labels, factor is not None)
        level = _parse_level(suffix, factor.levels) if factor else None
        default = text + suffix if level is None else f"{text}: {level}"
        components.append(labels.get(variable.display_name + suffix, default))
    return " × ".join(components)


def list_reference_levels(
    spec: DesignSpec, variables: Sequence[Variable], labels: Mapping[str, str]
) -> list[str]:
    """Return "factor = level" for each of `variables` that has treatment contrasts."""
    entries, name_set = [], set(spec.column_names)
    for variable in variables:
        factor = spec.factors.get(variable.key)
        if factor is None or factor.contrast.kind != Contrast().kind:
            continue
        uncoded_levels = [
            level
            for level in factor.levels
            if f"{variable.display_name}[T.{level}]" not in name_set
        ]
        if len(uncoded_levels) == 1:
            entries.append(f"{format_variable(variable, labels, True)} = {uncoded_levels[0]}")
    return entries


def _parse_level(suffix: str, levels: Sequence[str]) -> str | None:
    """Return the level of an indicator's `suffix`, "[T.level]" or "[level]", or else None."""
    candidates = (suffix.removeprefix("[T.")[:-1], suffix[1:-1]) if suffix[:1] == "[" else ()
    return next((level for level in candidates if level in levels), None)
