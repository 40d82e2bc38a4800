"""`convert` and `train`."""

from argparse import Namespace
from pathlib import Path

from lozenge.model.checkpoint import open_checkpoint
from lozenge.model.devices import choose_device
from lozenge.model.errors import InputError
from lozenge.model.files import published
from lozenge.model.training import conversion, loop
from lozenge.model.training.data import Corpus
from lozenge.model.training.recipe import read_recipe
from lozenge.model.weight_files import read_json, weight_files
from lozenge.server.cli.streams import check_output, note, proteins_in


def _is_checkpoint_file(path: Path) -> bool:
    if path.name == "config.json":
        return read_json(path).get("model_type") == "lozenge"
    return path in weight_files(path.parent) and path.with_name("config.json").exists()


def convert(arguments: Namespace) -> None:
    output = arguments.output
    check_output(output, arguments.force, arguments.source, is_own=_is_checkpoint_file)
    if arguments.seed < 0:
        raise InputError("the seed cannot be negative")
    corpus, teacher = Corpus(proteins_in(arguments.input)), open_checkpoint(arguments.source)
    options = {name: getattr(arguments, name) for name in ("tokens", "heads", "storage", "seed")}
    with published(output) as draft:
        conversion.convert(teacher, corpus, draft, device=choose_device(arguments.device), **options)
    note(f"wrote the model; use it with --model {output}")


def train(arguments: Namespace) -> None:
    recipe = read_recipe(arguments.recipe, arguments.set)
    try:
        loop.train(recipe, Corpus(proteins_in(arguments.input)), arguments.output, arguments.device)
    except KeyboardInterrupt as error:
        error.add_note("The same command goes on from the last save")
        raise
    note(f"wrote the model; use it with --model {arguments.output}")
