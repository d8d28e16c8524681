"""Sphinx's settings for `make docs`."""

from importlib import metadata

project = "lightning_extras"
release = metadata.version("lightning-extras")
html_title = f"{project} {release}"
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["style.css"]
html_show_copyright = False
html_copy_source = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3  # as GitHub spells them, so that a link works in both places
default_role = "code"  # the docstrings quote code with single backticks
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the unions are long, and each description says what it takes
toc_object_entries_show_parents = "hide"
