"""The flags of `shmps launch`, generated from the settings."""

from contextlib import nullcontext
from typing import Any

import click
from msgspec import inspect

from shmps.config import GROUPS, PATHS, SETTINGS, Setting

HEADINGS = ("Training a built-in model", "Reading the data", "Running any job")
NUMBERS: dict[type, type] = {inspect.IntType: int, inspect.FloatType: float}
METAVARS = {"train": "FILE...", "valid": "FILE...", "out": "RUN", "start_from": "RUN", "label": "COLUMN"}
FILE_LISTS = [setting.flag for setting in SETTINGS.values() if setting.is_list and setting.name in PATHS]


class LaunchCommand(click.Command):
    """Has a flag for each setting, and gives its callback only those that the user typed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += map(make_option, SETTINGS.values())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, repeat_file_flags(args))
        for name, setting in SETTINGS.items():
            if ctx.get_parameter_source(name) is not click.core.ParameterSource.COMMANDLINE:
                ctx.params.pop(name, None)
            elif setting.is_list and name not in PATHS:
                ctx.params[name] = ",".join(ctx.params[name])
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own = [param for param in self.params if isinstance(param, click.Option) and param.name not in SETTINGS]
        with formatter.section("Options") if own else nullcontext():
            for option in own:
                formatter.write_dl([option.get_help_record(ctx) or ("", "")])
        for group, heading in zip(GROUPS, HEADINGS, strict=True):
            options = [param for param in self.params if param.name in SETTINGS and SETTINGS[param.name].group is group]
            with formatter.section(heading):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])


def make_option(setting: Setting) -> click.Option:
    names = [setting.flag, setting.name]
    if isinstance(setting.kind, inspect.BoolType):
        return click.Option(names, is_flag=True, help=setting.description)
    has_default = setting.default not in (None, ()) and "default" not in setting.description.lower()
    return click.Option(
        names,
        type=click.Choice(setting.choices) if setting.choices else NUMBERS.get(type(setting.kind), str),
        multiple=setting.is_list,
        metavar=METAVARS.get(setting.name, "A,B" if setting.is_list else None),
        help=setting.description + (f" Default: {setting.default}." if has_default else ""),
    )


def repeat_file_flags(args: list[str]) -> list[str]:
    """A shell turns `--train *.csv` into `--train a.csv b.csv`, but click takes one value for each flag."""
    repeated: list[str] = []
    flag = None
    for arg in args:
        if arg.startswith("-"):
            flag = name if (name := arg.partition("=")[0]) in FILE_LISTS else None
        elif flag and repeated[-1] != flag and not (arg.endswith(".toml") or ".py:" in arg):
            repeated.append(flag)
        repeated.append(arg)
    return repeated
