"""Masked loss by length, for each way of reading a protein that is longer than a window."""

import argparse
import math
from itertools import pairwise
from pathlib import Path

from harness import print_header, print_row

from lozenge.model import load
from lozenge.model.training.masked_loss import masked_scores, summarise
from lozenge.server.formats.fasta import read_fasta

EDGES = (1022, 1150, 1300, 1600, 2048, math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    parser.add_argument("--models", nargs="+", default=["lozenge-small", "esm2-35m", "esm2-8m"])
    parser.add_argument("--methods", nargs="+", default=["full", "windows", "band"])
    parser.add_argument("--full-up-to", type=int, default=2048, help="a full pass takes quadratic time")
    arguments = parser.parse_args()
    proteins = [each for each in read_fasta(arguments.fasta) if each.length > EDGES[0]]
    bands = list(pairwise(EDGES))
    counts = [sum(low < each.length <= high for each in proteins) for low, high in bands]
    titles = [f"to {high:,}" if high < math.inf else "longer" for _, high in bands]
    print_header(
        "model", "method", *(f"{title} ({count})" for title, count in zip(titles, counts, strict=True)), "all"
    )
    for model in arguments.models:
        engine = load(model)
        for method in arguments.methods:
            chosen = [each for each in proteins if method != "full" or each.length <= arguments.full_up_to]
            scores = list(masked_scores(engine, chosen, method))
            groups = [[each for each in scores if low < each.length <= high] for low, high in bands]
            print_row(
                model,
                method,
                *(
                    f"{summarise(each)['loss']:.3f}" if each else ""
                    for each in [*groups, scores * (chosen == proteins)]
                ),
            )


if __name__ == "__main__":
    main()
