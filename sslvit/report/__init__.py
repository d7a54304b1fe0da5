"""What all reports share: one offline page frame, and the style of their charts."""

import base64
from pathlib import Path

import jinja2

from sslvit.runtime import storage


def render(template: str, path: Path, **values: object) -> None:
    """Fill one of `templates/`, with all text escaped, and write it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__), autoescape=True, trim_blocks=True
    )
    page = environment.get_template(template).render(**values)
    with storage.new_file(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def as_uri(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
