"""Sphinx configuration. Build the site with `sphinx-build -W docs build/site`."""

import inspect

import formreg

project = "formreg"
release = formreg.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"

# Types are described in each docstring's Parameters section, so signatures omit them.
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "show-inheritance": True,
    # scikit-learn generates these methods, with references to its own site.
    "exclude-members": "set_fit_request, set_score_request",
}
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False


def insert_exports(app, page_name, source):
    """Replace each placeholder of the reference page with a directive for each export."""
    for directive, predicate in (("function", inspect.isfunction), ("class", inspect.isclass)):
        names = [name for name in formreg.__all__ if predicate(getattr(formreg, name))]
        directives = "\n".join(f".. auto{directive}:: formreg.{name}" for name in names)
        source[0] = source[0].replace(f"{{each exported {directive}}}", directives)


def hide_private_signature(app, kind, name, target, options, signature, return_annotation):
    """Omit the constructor of a model class, whose parameters are private."""
    return ("", None) if kind == "class" and (signature or "").startswith("(_") else None


def setup(app):
    """Connect the handlers above. Sphinx calls this function by name."""
    app.connect("source-read", insert_exports)
    app.connect("autodoc-process-signature", hide_private_signature)
