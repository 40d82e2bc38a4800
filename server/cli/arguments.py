"""Every subcommand's flags."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from lozenge.model.errors import InputError
from lozenge.model.options import (
    DEFAULT_TOP_K,
    KeyKind,
    Pooling,
    ScoreMethod,
    Storage,
    check_choice,
    parse_positions,
)
from lozenge.server.settings import Limits, ModelSettings, ServeSettings

Settings = TypeVar("Settings")

_TRUTH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _reader(setting: dataclasses.Field[Any]) -> Callable[[str], Any]:
    """Reads a setting from its flag or its environment variable."""
    kind: Any = setting.type

    def read(text: str) -> Any:
        if "parse" in setting.metadata:
            return setting.metadata["parse"](text)
        if get_origin(kind) is Literal:
            check_choice("it", text, kind)
            return text
        try:
            value = _TRUTH[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise InputError(f"{text!r} is not {'true or false' if kind is bool else 'a number'}") from None
        if kind in (int, float) and not (0 < value < math.inf or value == setting.metadata.get("least")):
            raise InputError(f"{text} is too small")
        return value

    return read


def _variable(setting: dataclasses.Field[Any]) -> str:
    return f"LOZENGE_{setting.name.upper()}"


def _add_settings(parser: argparse.ArgumentParser, title: str, settings: Any) -> None:
    group = parser.add_argument_group(title)
    for setting in dataclasses.fields(settings):
        flag, explanation = "--" + setting.name.replace("_", "-"), setting.metadata["help"]
        if setting.type is bool:
            group.add_argument(flag, action="store_true", default=None, help=explanation)
            continue
        if shown := setting.metadata.get("shown", setting.default):
            explanation += f" (default: {shown})"
        choices = get_args(setting.type) if get_origin(setting.type) is Literal else ()
        placeholder = "|".join(choices) or setting.name.rpartition("_")[2].upper()
        group.add_argument(flag, type=_checked(_reader(setting)), metavar=placeholder, help=explanation)


def settings_from(arguments: argparse.Namespace, settings: type[Settings]) -> Settings:
    """A flag wins over its environment variable, and that over the default."""
    values = {}
    for setting in dataclasses.fields(settings):  # type: ignore[arg-type]
        if (value := getattr(arguments, setting.name, None)) is not None:
            values[setting.name] = value
        elif text := os.environ.get(_variable(setting), "").strip():
            try:
                values[setting.name] = _reader(setting)(text)
            except InputError as error:
                raise InputError(f"{_variable(setting)}: {error}") from None
    return settings(**values)


def _part(text: str) -> tuple[int, int]:
    which, _, count = text.partition("/")
    if not (which.isdecimal() and count.isdecimal() and int(which) <= int(count) > 0):
        raise InputError(f"{text!r} is not a part; write one like 3/8")
    # Slurm arrays are numbered from 0 or from 1, and either numbering covers every part once.
    return int(which) % int(count), int(count)


def _add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a FASTA file, compressed or not; - reads standard input")


def _add_output(parser: argparse.ArgumentParser, explanation: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, metavar="OUT", help=explanation)
    parser.add_argument("--force", action="store_true", help="replace a finished output")


def _add_job(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "large runs", "An interrupted run goes on when the same command is given again."
    )
    group.add_argument(
        "--skip-invalid",
        action="store_true",
        help="go on without bad records (listed in OUT.skipped.tsv) or mutants",
    )
    group.add_argument(
        "--dry-run", action="store_true", help="report records, problems, output size and time"
    )
    group.add_argument(
        "--shard", type=_checked(_part), metavar="I/N", help="compute one part; `lozenge merge` joins them"
    )
    group.add_argument(
        "--ray", metavar="ADDRESS", help="spread the work over a Ray cluster with shared storage"
    )


def _embed(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _add_output(parser, "a .h5, .npz or .parquet file; or any name, with --format")
    parser.add_argument(
        "--pooling", choices=get_args(Pooling), default="none", help="default: none, a row for each residue"
    )
    parser.add_argument(
        "--layer", type=int, default=-1, metavar="N", help="0 is the token embeddings (default: the last)"
    )
    parser.add_argument(
        "--format", choices=["h5", "npz", "parquet", "parquet-dataset", "pt"], help="default: by extension"
    )
    parser.add_argument(
        "--key", choices=get_args(KeyKind), help="what names a record (default: id; header for pt)"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16"],
        default="float32",
        help="of the stored values (default: float32)",
    )
    parser.add_argument(
        "--server", metavar="URL", help="have a Lozenge server compute; LOZENGE_API_KEY holds its key"
    )
    _add_job(parser)


def _predict(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _add_output(parser, "a JSON Lines file (default: standard output)", required=False)
    parser.add_argument(
        "--positions", type=_checked(parse_positions), action="extend", default=[], metavar="5,17,20-24",
        help="1-based, each masked alone; every <mask> is predicted too",
    )  # fmt: skip
    parser.add_argument(
        "--top-k",
        type=int,
        default=DEFAULT_TOP_K,
        metavar="K",
        help="residues listed at a position (default: %(default)s)",
    )
    _add_job(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _add_output(parser, "a CSV file (default: standard output)", required=False)
    parser.add_argument(
        "--mutants", type=Path, metavar="TABLE", help="with a column `mutant`; default: a full scan"
    )
    parser.add_argument(
        "--column", metavar="NAME", help="the table's column of mutants, if it has another name"
    )
    parser.add_argument("--id", help="the record to score, if IN has several")
    parser.add_argument(
        "--method", choices=get_args(ScoreMethod), default="masked",
        help="masked marginals (default); wild-type marginals, in one pass; or the pseudo-log-likelihood",
    )  # fmt: skip
    parser.add_argument(
        "--offset", type=int, default=1, metavar="N", help="the number of the first residue (default: 1)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="IMAGE", help="draw the scores as a heat map: .png, .svg or .pdf"
    )
    _add_job(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every flag is also an environment variable: --api-key is LOZENGE_API_KEY."
    _add_settings(parser, "server", ServeSettings)
    _add_settings(parser, "limits", Limits)


def _merge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUT", help="the output that the parts were given")
    parser.add_argument("--force", action="store_true", help="replace a finished output")


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="MODEL", help="an ESM-2 model: a name, a Hugging Face id, a folder or a .pt file"
    )
    parser.add_argument("input", metavar="IN", help="varied proteins to calibrate on, as FASTA")
    _add_output(parser, "the new model's folder")
    parser.add_argument(
        "--tokens", type=int, default=400_000, metavar="N", help="of calibration text (default: 400000)"
    )
    parser.add_argument(
        "--heads", type=int, metavar="N", help="prune to this many sub-heads (default: keep all)"
    )
    parser.add_argument(
        "--storage", choices=get_args(Storage), default="fp16", help="of the matrices (default: fp16)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _train(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="the run's folder; a run there is resumed",
    )
    parser.add_argument("--recipe", default="paper", help="paper (default), lozenge-small, or a TOML file")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="change a setting of the recipe"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    pair: dict[str, Any] = {"nargs": 2, "type": Path, "metavar": ("TRAIN", "TEST")}
    parser.add_argument(
        "input", nargs="*", type=Path, metavar="FASTA", help="masked loss and accuracy on these proteins"
    )
    parser.add_argument("--secondary-structure", **pair, help="tables of sequence, ss3 and resolved")
    parser.add_argument("--localization", **pair, help="tables of sequence and label")
    parser.add_argument("--scop", type=Path, metavar="TABLE", help="of sequence and label, like a.1.1.2")
    parser.add_argument(
        "--assays",
        nargs=2,
        type=Path,
        metavar=("FOLDER", "FASTA"),
        help="NAME.csv tables, and wild types named NAME",
    )
    parser.add_argument("--full", action="store_true", help="use every row, and not the fixed subsets")


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", nargs="?", metavar="IN", help="your own proteins to check on, as FASTA")


# Name, flags, handler, whether it loads a model, and summary.
_COMMANDS: list[tuple[str, Callable[[argparse.ArgumentParser], None], str, bool, str]] = [
    ("embed", _embed, "batch:embed", True, "write each protein's embedding to a file"),
    ("predict", _predict, "batch:predict", True, "predict masked residues"),
    ("score", _score, "score:score", True, "score mutants, or scan every substitution"),
    ("serve", _serve, "serve:run", True, "answer over HTTP"),
    ("merge", _merge, "batch:merge", False, "join the parts of a run that used --shard"),
    ("verify", _verify, "verify:verify", True, "check this machine's results against the fp32 reference"),
    ("convert", _convert, "training:convert", False, "make a dual-triangle model from ESM-2"),
    ("train", _train, "training:train", False, "train or distil a model"),
    ("evaluate", _evaluate, "evaluate:evaluate", True, "measure a model"),
]


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("lozenge"))
        parser.exit()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="lozenge", description="Protein embeddings, masked-residue predictions and variant scores."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, add_flags, handler, loads_model, summary in _COMMANDS:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(handler=handler, refuse=command.error)
        add_flags(command)
        if loads_model:
            _add_settings(command, "model", ModelSettings)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        arguments.refuse(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments
