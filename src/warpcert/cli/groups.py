"""Options in groups: a command takes a few typed values, and `--help` shows each group as a panel."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

from typer.core import TyperCommand


class Gathered:
    """In `Annotated[T, Gathered(build)]`: `build`'s parameters become options, and the command gets its result."""

    def __init__(self, build: Callable[..., Any], **defaults: Any) -> None:
        self.build = build
        self.parameters = [
            parameter.replace(default=defaults.get(name, parameter.default))
            for name, parameter in inspect.signature(build).parameters.items()
        ]


class IfGiven(Gathered):
    """Without the group's first option, the command gets None."""

    def __init__(self, build: Callable[..., Any]) -> None:
        first = next(iter(inspect.signature(build).parameters))
        super().__init__(build, **{first: None})
        self.build = lambda **given: build(**given) if given[first] else None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer wants it, with one flat list of options. Groups may share an option."""
    flat, groups = {}, {}
    for name, parameter in inspect.signature(command).parameters.items():
        group = next((extra for extra in get_args(parameter.annotation) if isinstance(extra, Gathered)), None)
        if group:
            groups[name] = group
        for option in group.parameters if group else [parameter]:
            flat[option.name] = option.replace(kind=option.KEYWORD_ONLY)

    @wraps(command)
    def run(**given: Any) -> None:
        built = {
            name: group.build(**{own.name: given[own.name] for own in group.parameters})
            for name, group in groups.items()
        }
        command(**{name: (given | built)[name] for name in inspect.signature(command).parameters})

    run.__signature__ = inspect.Signature(list(flat.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: option.annotation for name, option in flat.items()}
    return run


class Panels(TyperCommand):
    """Typer draws panels only through Rich, which would make `--help` three times slower to start."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                panels.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title in sorted(panels, key=lambda title: {"Arguments": 0, "Options": 1}.get(title, 2)):
            with formatter.section(title):
                formatter.write_dl(panels[title])
