"""Sphinx's settings. `make docs` builds the site, and fails on any warning."""

project = html_title = "natloss"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.programoutput",
]
html_theme, html_show_copyright = "sphinx_rtd_theme", False
html_static_path = html_css_files = ["site.css"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_default_options = {
    "members": True,
    # scikit-learn adds these, with links into its own manual.
    "exclude-members": "set_fit_request, set_partial_fit_request, set_score_request",
}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_custom_sections = [
    *("Bare arrays", "Shapes", "Weights and means", "Types", "Named axes", "Bad input"),
    *("Gradients", "Wrappers", "Data", "L-BFGS", "SGD", "Threads"),
]
