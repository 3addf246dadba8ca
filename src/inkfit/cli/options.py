"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from inkfit.errors import RecipeError

DATA_HELP = "mnist, fashion-mnist, or a directory, zip, tar, CSV, NPZ or Parquet file."
Data = Annotated[str, Argument(help=DATA_HELP)]
ModelPath = Annotated[str, Argument(help="A run directory, its model.onnx, or digits.")]
RecipeName = Annotated[
    str | None,
    Option("--recipe", metavar="NAME|FILE.toml", help="See `inkfit recipes`. [default: auto]"),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated."),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. [default: the fastest]")]
Encoding = Annotated[
    str | None, Option(help="The encoding of a CSV file, or of an archive's file names.")
]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="A CSV file's decimal mark: point or comma.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output file.")]

_LOAD_OPTIONS = {
    "encoding": Encoding,
    "label_column": Annotated[
        str | None, Option(help="A table's label column: its heading, first or last.")
    ],
    "labels_from": Annotated[
        str | None,
        Option(
            metavar="SOURCE", help="Where images' labels are: folder:N, name:N, table or sheets."
        ),
    ],
    "decimal": Decimal,
}


def add_load_options[Command: Callable[..., None]](command: Command) -> Command:
    """Declare an option for each field of `LoadOptions`, which `**load_options` then receives."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _LOAD_OPTIONS.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)  # Typer reads this
    return command


def parse_pairs(arguments: list[str] | None, example: str = "lr=0.1") -> dict[str, str]:
    """Parse KEY=VALUE arguments."""
    for argument in arguments or []:
        if "=" not in argument:
            raise RecipeError("cli.invalid_pair", example=example, value=argument)
    return dict(argument.split("=", 1) for argument in arguments or [])


def parse_overrides(arguments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Validate and merge the --set `arguments` and those `options` that are not None."""
    from inkfit.config.schema import parse_settings

    specified = {key: value for key, value in options.items() if value is not None}
    return parse_settings(parse_pairs(arguments)) | parse_settings(specified)
