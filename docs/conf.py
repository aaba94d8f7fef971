"""Sphinx's settings. `make docs` builds the site, and fails on any warning."""

project = html_title = "natloss"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.programoutput",
]
html_theme, html_show_copyright = "sphinx_rtd_theme", False
myst_heading_anchors = 3

default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_custom_sections = [
    *("Bare arrays", "Shapes", "Weights and means", "Types", "Named axes", "Bad input"),
    *("Gradients", "Wrappers", "Data", "L-BFGS", "SGD", "Threads"),
]
