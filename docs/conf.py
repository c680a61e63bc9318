"""Build with: sphinx-build -W docs docs/_build"""

import re

import jaxsched

project = "jaxsched"
release = jaxsched.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.mathjax"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True


def hide_class_field(app, what, name, obj, options, signature, returns):
    """Every state has a private field that holds its class."""
    return signature and re.sub(r"(\*, )?_class=<class '[\w.]+'>(, )?", "", signature), returns


def setup(app):
    app.connect("autodoc-process-signature", hide_class_field)
