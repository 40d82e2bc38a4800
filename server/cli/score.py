"""`score`: the mutants of a table, or a full scan."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lozenge.model.errors import InputError
from lozenge.model.files import published
from lozenge.model.mutants import parse_mutant
from lozenge.model.operations import Score, joined_scores
from lozenge.model.proteins import Protein, as_proteins
from lozenge.model.results import Scores
from lozenge.model.tasks import Task
from lozenge.server.cli.arguments import settings_from
from lozenge.server.cli.batch import run_job, streamed
from lozenge.server.cli.streams import check_output, counted, note, progress, proteins_in
from lozenge.server.formats import score_table
from lozenge.server.formats.outputs import check_suffix
from lozenge.server.formats.tables import Table, read_table, write_rows
from lozenge.server.settings import ModelSettings

MUTANT_COLUMNS = ("mutant", "mutation", "mutants", "mutations", "variant", "variants", "hgvs_pro")
SEQUENCE_COLUMNS = ("mutated_sequence", "sequence")
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def score(arguments: Namespace) -> None:
    check_suffix(arguments.output, "csv")
    operation = Score(arguments.method, arguments.offset)
    if arguments.mutants or arguments.id or arguments.plot:
        _score_one(arguments, operation)
    elif arguments.column:
        raise InputError("--column names a column of the table; give that with --mutants")
    elif arguments.output or arguments.dry_run:
        run_job(arguments, operation, "csv")
    else:
        write_rows(sys.stdout, score_table.rows(streamed(arguments, operation), operation.method))


def _score_one(arguments: Namespace, operation: Score) -> None:
    if arguments.shard or arguments.ray or arguments.dry_run:
        raise InputError(
            "--shard, --ray and --dry-run are for whole files; leave out --mutants, --id and --plot"
        )
    if arguments.plot and (operation.method == "pll" or arguments.plot.suffix.lower() not in _IMAGE_SUFFIXES):
        raise InputError(
            f"--plot draws masked or wild-type marginals to a file ending in {', '.join(_IMAGE_SUFFIXES)}"
        )
    outputs = [path for path in (arguments.output, arguments.plot) if path]
    for output in outputs:
        check_output(output, arguments.force, arguments.input, arguments.mutants)
    protein = _wild_type(arguments.input, arguments.id)
    names = (
        [arguments.column]
        if arguments.column
        else MUTANT_COLUMNS + SEQUENCE_COLUMNS * (operation.method == "pll")
    )
    table = read_table(arguments.mutants, names) if arguments.mutants else None

    engine = settings_from(arguments, ModelSettings).load()
    tasks: list[Task[Any]]
    unscored: set[int] = set()
    if table is None:
        tasks = [operation.task(protein, engine.config)]
    elif (
        operation.method == "pll" and not arguments.column and (sequences := table.column(*SEQUENCE_COLUMNS))
    ):
        tasks = [operation.task(each, engine.config) for each in as_proteins(sequences)]
    else:
        mutants = table.column(*names) or []
        unscored = _invalid_rows(mutants, protein, operation.offset, arguments.skip_invalid)
        valid = [mutant for row, mutant in enumerate(mutants) if row not in unscored]
        tasks = list(operation.mutant_tasks(protein, engine.config, valid))
    with progress("computing", "tokens", total=sum(task.tokens for task in tasks)) as bar:
        scores = joined_scores(protein.id, engine.run(tasks, bar.update))

    for text in scores.notes:
        note(f"note: {text}")
    with _table_file(arguments.output) as file:
        rows = (
            score_table.rows([scores], operation.method)
            if table is None
            else _with_scores(table, scores, unscored)
        )
        write_rows(file, rows)
    if arguments.plot:
        from lozenge.server.formats.heat_map import draw

        with published(arguments.plot) as draft:
            draw(draft, arguments.plot.suffix[1:].lower(), protein, scores, operation.offset, engine.name)
    if written := " and ".join(map(str, outputs)):
        note(
            f"wrote {counted(len(scores.scores), 'score')} to {written}, with {engine.name} in {engine.precision}"
        )


def _invalid_rows(mutants: list[str], protein: Protein, offset: int, skip: bool) -> set[int]:
    problems = {}
    for row, mutant in enumerate(mutants):
        try:
            parse_mutant(mutant, protein.sequence, offset)
        except InputError as error:
            problems[row] = f"in row {row + 1} below the header, {error}"
    if problems:
        share, first = f"{len(problems):,} of {counted(len(mutants), 'row')}", problems[min(problems)]
        if not skip or len(problems) == len(mutants):
            advice = "" if skip else ". --skip-invalid leaves their scores empty"
            raise InputError(f"{share} cannot be scored: {first}{advice}")
        note(f"note: {share} got no score: {first}")
    return set(problems)


def _wild_type(name: str, wanted: str | None) -> Protein:
    found = (protein for protein in proteins_in(name) if wanted in (None, protein.id))
    protein = next(found, None)
    if protein is None:
        ids = (
            (each.id for each in proteins_in(name) if str(wanted) in each.id) if Path(name).is_file() else ()
        )
        example = next((f", such as {each[:80]!r}" for each in ids), "")
        raise InputError(f"{name} has no record {wanted!r}; an id is the first word of a header{example}")
    if next(found, None):
        raise InputError(
            f"{name} has several records; choose the wild type with --id, as in --id '{protein.id[:80]}'"
        )
    return protein


def _with_scores(table: Table, scores: Scores, unscored: set[int]) -> Iterator[Iterable[object]]:
    # An assay's own measurements are often under `score`, and two columns of one name would hide one.
    heading = "score"
    while heading in (column.strip().casefold() for column in table.columns):
        heading = f"lozenge_{heading}"
    if heading != "score":
        note(f"note: the table has a column `score` already, so the model's are under `{heading}`")
    yield [*table.columns, heading]
    values = iter(scores.scores)
    yield from ([*cells, "" if row in unscored else next(values)] for row, cells in enumerate(table.rows))


@contextmanager
def _table_file(output: Path | None) -> Iterator[IO[str]]:
    if output is None:
        yield sys.stdout
    else:
        with published(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file
