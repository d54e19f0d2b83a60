"""The site: ``sphinx-build -W -c docs . build/site``, from the root of a clone.

The root is the source directory, so that a link works both on the site and in the repository.
"""

import inspect
import re
import shutil

from sphinx.ext.napoleon import Config, NumpyDocstring
from sphinx.util import logging

import jaxreg
from jaxreg.reports import SummaryMixin

project = "jaxreg"
release = jaxreg.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/**", "notebooks", "notebooks/*.ipynb"]
exclude_patterns = ["**/.ipynb_checkpoints"]
html_theme = "furo"
html_title = f"jaxreg {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 3
nb_execution_mode = "off"

autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
default_role = "py:obj"
nitpicky = True
# In a docstring, a lower-case name may be an argument or another library's. Others must exist.
nitpick_ignore_regex = [("py:obj", r"(?!jaxreg\.)[a-z_][a-z_0-9.]*")]

logger = logging.getLogger(__name__)


def add_toctrees(app, docname, source):
    """Build the sidebar from the index pages' tables, so that an unlisted page is an error."""
    if docname not in (root_doc, "docs/reference/index"):
        return
    for caption, section in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", source[0], re.M | re.S):
        if pages := re.findall(r"^\| \[(.*?)\]\((.*?)\)", section, re.M):
            entries = "".join(f"{title} <{path}>\n" for title, path in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def format_signature(app, object_type, name, obj, options, signature, returns):
    """Show the result class that `obj` returns, and hide the constructors of result classes."""
    if inspect.isclass(obj):
        return ("", None) if issubclass(obj, SummaryMixin) or obj is jaxreg.Status else None
    result = getattr(obj, "__annotations__", {}).get("return")
    result = getattr(result, "__name__", result)
    return (signature, f"~jaxreg.{result}") if result in jaxreg.__all__ else None


def convert_docstring(app, object_type, name, obj, options, lines):
    # As an extension, Napoleon parses the text before a property's first colon as its type.
    lines[:] = NumpyDocstring(lines, Config(napoleon_use_param=False)).lines()


def resolve_missing_reference(app, env, node, text):
    """Resolve an unqualified reference to a public object of another module."""
    target = node["reftarget"]
    python_domain = env.domains["py"]
    if target.islower() and target not in jaxreg.__all__:
        return None
    matches = [name for name in python_domain.objects if name.endswith(f".{target}")]
    if node["refdomain"] != "py" or not matches:
        return None
    return python_domain.resolve_xref(
        env, node["refdoc"], app.builder, "obj", min(matches, key=len), node, text
    )


def require_docstring(app, domain, kind, content):
    if not content.children or content[0].tagname in ("index", "desc"):
        logger.warning("%s has no docstring", content.parent[0]["fullname"])


def require_public_names(app, env):
    def iter_public_objects(module):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.ismodule(value):
                yield from iter_public_objects(value)

    public_objects = dict(iter_public_objects(jaxreg))
    documented = [
        value for name, value in public_objects.items() if name in env.domains["py"].objects
    ]
    for name, value in public_objects.items():
        if not any(value is documented_value for documented_value in documented):
            logger.warning("%s is not in the reference", name)


def copy_index_page(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_toctrees)
    app.connect("autodoc-process-signature", format_signature)
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("missing-reference", resolve_missing_reference)
    app.connect("object-description-transform", require_docstring)
    app.connect("env-check-consistency", require_public_names)
    app.connect("build-finished", copy_index_page)
