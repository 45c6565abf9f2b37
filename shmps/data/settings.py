"""How the user's files are to be read. Flags and TOML are generated from this, so it imports nothing heavy."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class DataSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the user says about the data. Whatever is left out is inferred."""

    label: Annotated[
        str | None, Meta(description="The column to predict. Default: the one named label, target or y.")
    ] = None
    no_header: Annotated[bool, Meta(description="The files have no header; columns are named 0, 1, 2 and so on.")] = (
        False
    )
    ignore: Annotated[tuple[str, ...], Meta(description="Columns to leave out.")] = ()
    categorical: Annotated[tuple[str, ...], Meta(description="Columns whose numbers are codes, not quantities.")] = ()
    numeric: Annotated[tuple[str, ...], Meta(description="Columns whose numbers are quantities, not codes.")] = ()
    format: Annotated[
        Literal["csv", "parquet", "libsvm", "libffm", "vw"] | None,
        Meta(description="csv is any delimited text. Default: from the file."),
    ] = None
    task: Annotated[
        Literal["binary", "regression", "multiclass"] | None,
        Meta(description="What to predict. Default: from the labels."),
    ] = None
    positive: Annotated[
        str | None, Meta(description="The label of the positive class. Default: 1, yes or true, else the rarer one.")
    ] = None
    separator: Annotated[
        str | None, Meta(description="The character between columns, or 'tab'. Default: from the file.")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Meta(description="The decimal mark, which decides 1,234. Default: from the file.")
    ] = None
    weight: Annotated[str | None, Meta(description="The column that says how much each row counts.")] = None
    cross: Annotated[tuple[str, ...], Meta(description="Combinations of columns to learn, such as user:item.")] = ()
    multi_valued: Annotated[
        tuple[str, ...], Meta(description="Columns that hold several values, such as a|b|c. Default: inferred.")
    ] = ()
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, Meta(description="Decides 01/02/2024. Default: from the file.")
    ] = None
    numbers: Annotated[
        Literal["shaped", "scaled"] | None,
        Meta(description="shaped gives numbers bins or curves, scaled one standardised value. Default: by the model."),
    ] = None
    skip_bad_rows: Annotated[bool, Meta(description="Leave out rows that cannot be read, and count them.")] = False
