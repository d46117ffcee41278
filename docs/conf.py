"""The manual as a site. Build it in the repository's root with `sphinx-build -W -c docs . site`.

The pages are plain Markdown. The sidebar and the API reference are added to them here, while the site is built.
"""

import inspect
import re

from sphinx.util.inspect import signature, stringify_signature

import routelens

project, release = "routelens", routelens.__version__
extensions = ["myst_parser"]
LINKED_FILES = ["figures/**/table.md", "routelens/data/sample/LICENSE.md"]  # not in the sidebar
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md", *LINKED_FILES]
exclude_patterns = [".*", "site", "runs", "**/.ipynb_checkpoints"]
myst_enable_extensions = ["html_image"]
myst_heading_anchors = 4
smartquotes = False  # they would turn the two hyphens of an option into a dash
highlight_language = "text"
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_title = f"routelens {release}"
html_show_search_summary = False  # a browser cannot fetch the excerpts from files on disk
html_show_copyright = html_copy_source = False

NAMES = re.compile(r"^`\w+`(?:,\s`\w+`)*$", re.MULTILINE)


def sidebar(front_page):
    """The pages that the front page lists, under its headings."""
    for heading, section in re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", front_page, re.DOTALL | re.MULTILINE):
        pages = re.findall(r"^- \[(.*?)\]\((.*?)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in pages)
        yield f"\n```{{toctree}}\n:hidden:\n:caption: {heading}\n\n{entries}```\n"


def described(name, thing, is_member=False):
    """A function, class, method or property, with its signature and docstring."""
    text, fence = inspect.getdoc(thing), "````" if is_member else "`````"
    if isinstance(thing, type):
        own = {key: getattr(thing, key) for key in vars(thing) if not key.startswith("_")}
        members = {key: each for key, each in own.items() if inspect.isroutine(each) or inspect.isdatadescriptor(each)}
        is_tuple = issubclass(thing, tuple)  # its fields have docstrings that say nothing
        for key, member in members.items():
            if member.__doc__ and not (is_tuple and key in thing._fields):
                text += "\n\n" + described(key, member, is_member=True)
    if isinstance(thing, type) and issubclass(thing, Exception):
        kind = "exception"
    elif callable(thing):
        kind = "class" if isinstance(thing, type) else "method" if is_member else "function"
        arguments = stringify_signature(signature(thing), show_annotation=False)
        name += re.sub(r"^\(self,? ?", "(", arguments)
    else:
        kind = "property"
    return f"{fence}{{py:{kind}}} {name}\n\n{text}\n{fence}\n"


def reference(names):
    return "\n".join(
        described(f"routelens.{name}", getattr(routelens, name)) for name in re.findall(r"\w+", names.group())
    )


def complete(app, page, source):
    if page == root_doc:
        source[0] += "".join(sidebar(source[0]))
    elif page == "docs/api":
        source[0] = NAMES.sub(reference, source[0])
    elif page.startswith(("figures/", "routelens/")):
        source[0] = f"---\norphan: true\nnosearch: true\n---\n{source[0]}"


def setup(app):
    app.connect("source-read", complete)
