"""The report as one offline page, and as files for papers."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from warpcert import __version__
from warpcert.errors import WarpcertError
from warpcert.progress import Progress
from warpcert.report.figures import FIGURE, rendered
from warpcert.report.opening import Opening
from warpcert.report.sections import Picture, Section
from warpcert.report.tables import Table
from warpcert.storage import MARK, Output

PAGE = Output("a warpcert report", rb"(?s)\A<!doctype html>.{0,400}<title>warpcert report</title>")
_MEDIA = {"svg": "image/svg+xml", "png": "image/png"}


def write_report(
    opening: Opening, sections: Sequence[Section], acr: Sequence[Table], path: Path, folder: Path | None
) -> None:
    if not sections:
        raise WarpcertError("there are no finished objects to report yet")
    pictures = [picture for section in sections for picture in section.figures]
    latex = [table.latex("tab:acr" if number == 1 else f"tab:acr-{number}") for number, table in enumerate(acr, 1)]
    tables = {
        "acr.md": "\n".join([*(table.markdown() for table in acr), f"<!-- {MARK} -->\n"]),
        "acr.tex": "\n".join([*latex, f"% {MARK}\n"]),
    }
    # Every name is checked before anything is drawn or replaced.
    PAGE.check(path)
    if folder:
        for name in [*tables, *(f"{picture.name}.{kind}" for picture in pictures for kind in _formats(picture))]:
            FIGURE.check(folder / name)
        for name, text in tables.items():
            FIGURE.write(folder / name, text.encode())
    images = {}
    with Progress("Drawing", len(pictures)) as progress:
        for picture in pictures:
            images[picture.name] = _drawn(picture, folder)
            progress.advance()
    loader = jinja2.PackageLoader("warpcert.report", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")
    page = template.render(sections=sections, images=images, opening=opening, version=__version__, acr=acr, latex=latex)
    PAGE.write(path, page.encode())


def _formats(picture: Picture) -> list[str]:
    """The first is the one that the page shows."""
    return ["svg", "pdf", "png"] if picture.vector else ["png"]


def _drawn(picture: Picture, folder: Path | None) -> str:
    """Writes the picture's files, and returns it as an address for the page."""
    figure, (shown, *others) = picture.draw(), _formats(picture)
    content = rendered(figure, shown)
    if folder:
        FIGURE.write(folder / f"{picture.name}.{shown}", content)
        for kind in others:
            FIGURE.write(folder / f"{picture.name}.{kind}", rendered(figure, kind))
    return f"data:{_MEDIA[shown]};base64,{base64.b64encode(content).decode()}"
