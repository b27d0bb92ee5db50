"""Sphinx's settings. `scripts/docs` builds the site."""

from sb3_dqv import __version__

project, release, author = "sb3-dqv", __version__, "The sb3-dqv contributors"
copyright = author
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
autoclass_content, autodoc_typehints, autodoc_member_order = "both", "none", "bysource"
autodoc_inherit_docstrings = False
html_theme, html_title = "furo", f"{project} {release}"
