"""The training loop: seeded, resumable, on one device or under torchrun on several."""

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from lozenge.model.checkpoint import open_checkpoint, write_checkpoint
from lozenge.model.config import Config
from lozenge.model.devices import choose_device, has_fast_bf16
from lozenge.model.engine import load
from lozenge.model.errors import CheckpointError, InputError
from lozenge.model.files import remove, replace_durably
from lozenge.model.network import Network
from lozenge.model.training.data import BatchStream, Corpus
from lozenge.model.training.networks import drop_positions, random_network
from lozenge.model.training.objectives import AttentionMatching, Distillation, MaskedModelling
from lozenge.model.training.optimiser import Optimiser
from lozenge.model.training.recipe import DEFAULTS, Recipe
from lozenge.model.training.stages import check_unchanged, converted_teacher
from lozenge.model.weight_files import read_torch_file, weight_files

STATE_VERSION = 1
STATE_FILE = "training-state.pt"
LOG_FILE = "metrics.jsonl"
# Settings that may differ when a run is resumed.
_ADJUSTABLE = {"steps", "decay_share", "save_every_seconds", "storage"}
_MODELS = ("start", "teacher")


def train(recipe: Recipe, corpus: Corpus, folder: Path, device: str = "auto") -> None:
    """Train into `folder`, or go on from the state there. The model appears when the last step is done."""
    with _process_group(choose_device(device)) as own_device:
        _Run(recipe, corpus, folder, own_device).finish()


@contextmanager
def _process_group(device: torch.device) -> Iterator[torch.device]:
    if "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The others wait while the first process converts a teacher, which can take hours.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


class _Run:
    def __init__(self, recipe: Recipe, corpus: Corpus, folder: Path, device: torch.device) -> None:
        self.recipe, self.corpus, self.folder, self.device = recipe, corpus, folder, device
        self.several = distributed.is_initialized()
        self.rank, self.world = (
            (distributed.get_rank(), distributed.get_world_size()) if self.several else (0, 1)
        )
        recipe.check_divides(self.world)
        self.bf16 = has_fast_bf16(device) if recipe.precision == "auto" else recipe.precision == "bf16"
        state = self._saved_state()
        self.network = (self._resumed_network(state) if state else self._first_network()).to(device)
        if recipe.drop_positions_at < 1 and self.network.config.positions == "learned":
            raise InputError("drop_positions_at removes rotary positions, and this network's are learned")
        self.optimiser = Optimiser(self.network, recipe)
        self.stream = BatchStream(corpus, recipe.batch_tokens, self.network.config.window, recipe.seed)
        self.step = self.tokens = self.log_bytes = 0
        if state:
            self.optimiser.load_state_dict(state["optimiser"])
            self.step, self.tokens, self.log_bytes, self.stream.cursor = state["progress"]
        self.objective: nn.Module = MaskedModelling(self.network)
        if recipe.teacher:
            teacher = load(recipe.teacher, device=str(device), precision="auto" if self.bf16 else "fp32")
            self.objective = (
                AttentionMatching(self.network, teacher)
                if recipe.match_attention
                else Distillation(self.network, teacher, recipe)
            )
        if self.several:
            self.objective = DistributedDataParallel(self.objective)

    def _identity(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.recipe.by_name().items() if key not in _ADJUSTABLE}
        return settings | {"the training sequences": self.corpus.digest}

    def _saved_state(self) -> dict[str, Any] | None:
        config = self.folder / "config.json"
        if not (self.folder / STATE_FILE).exists():
            for file in (config, self.folder / LOG_FILE, *weight_files(self.folder)):
                if file.exists():
                    raise InputError(f"{self.folder} already holds {file.name}; choose another folder")
            return None
        state: dict[str, Any] = read_torch_file(self.folder / STATE_FILE)
        if state["version"] != STATE_VERSION:
            raise CheckpointError(
                f"the run in {self.folder} was saved by a newer Lozenge; upgrade to resume it"
            )
        taken = state["progress"][0]
        if not taken and not config.exists():
            return None  # nothing is lost, so a setting that stopped the run at once may be put right
        # A setting that is newer than the run had its default there.
        check_unchanged(self.folder, DEFAULTS | state["identity"], self._identity())
        if taken > self.recipe.steps:
            raise InputError(f"the run in {self.folder} has taken {taken} steps; steps cannot be fewer")
        return state

    @staticmethod
    def _resumed_network(state: dict[str, Any]) -> Network:
        network = Network(Config.from_dict(state["config"]))
        network.load_state_dict(state["network"])
        return network

    def _first_network(self) -> Network:
        recipe = self.recipe
        if recipe.start:
            return open_checkpoint(recipe.start).network()
        if recipe.network:
            try:
                config = Config.from_dict(
                    {"full_pass_limit": recipe.network.get("window", 1022), **recipe.network}
                )
            except TypeError as error:
                raise InputError(f"the recipe's network is wrong: {str(error).partition(' ')[2]}") from None
            return random_network(config, recipe.seed)
        model = converted_teacher(recipe, self.corpus, self.folder, self.device, self._train_stage)
        return open_checkpoint(model).network()

    def _train_stage(self, stage: Recipe, folder: Path) -> None:
        _Run(stage, self.corpus, folder, self.device).finish()

    def finish(self) -> None:
        if self.rank:
            while self.step < self.recipe.steps:
                self._take_step()
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.step:
            self._save_state()  # which marks the folder, and the log in it, as this run's
        saved_at = time.monotonic()
        bar = tqdm(desc="training", total=self.recipe.steps, initial=self.step, unit="step", disable=None)
        with bar, (self.folder / LOG_FILE).open("ab") as log:
            # Steps after the last save are about to be taken again.
            self.log_bytes = log.truncate(min(self.log_bytes, log.tell()))
            while self.step < self.recipe.steps:
                figures = self._take_step()
                self.log_bytes += log.write(json.dumps(figures).encode() + b"\n")
                log.flush()
                bar.set_postfix(loss=f"{figures['loss']:.3f}", refresh=False)
                bar.update()
                if (
                    self.step == self.recipe.steps
                    or time.monotonic() - saved_at >= self.recipe.save_every_seconds
                ):
                    self._save_state()
                    saved_at = time.monotonic()
        self._save_model()

    def _take_step(self) -> dict[str, float]:
        recipe, started = self.recipe, time.perf_counter()
        if self.step >= recipe.drop_positions_at * recipe.steps:
            drop_positions(self.network)
        batches = list(islice(self.stream, recipe.batches_per_step))
        own = range(self.rank, len(batches), self.world)
        totals: Counter[str] = Counter()
        for index in own:
            random = np.random.default_rng([recipe.seed, 2, self.step, index])
            inputs = batches[index].banded(self.network.config.band, recipe.banded_share, random)
            waiting = isinstance(self.objective, DistributedDataParallel) and index != own[-1]
            with self.objective.no_sync() if waiting else nullcontext():  # type: ignore[operator]
                with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
                    loss, figures = self.objective(batches[index], inputs)
                (loss / len(own)).backward()
            totals.update(
                {name: value.detach() / len(batches) for name, value in {"loss": loss, **figures}.items()}
            )
        means = torch.stack(list(totals.values()))  # type: ignore[arg-type]
        if self.several:
            distributed.all_reduce(means)
        norm = self.optimiser.step(self.step)
        tokens = sum(len(batch.inputs) for batch in batches)
        self.step, self.tokens = self.step + 1, self.tokens + tokens
        return {
            "step": self.step,
            "tokens": self.tokens,
            **dict(zip(totals, means.tolist(), strict=True)),
            "gradient_norm": norm,
            "tokens_per_second": round(tokens / (time.perf_counter() - started)),
        }

    def _save_state(self) -> None:
        state = {
            "version": STATE_VERSION,
            "identity": self._identity(),
            "config": dataclasses.asdict(self.network.config),
            "network": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "progress": (self.step, self.tokens, self.log_bytes, self.stream.cursor),
        }
        draft = self.folder / f".{STATE_FILE}.partial"
        torch.save(state, draft)
        replace_durably(draft, self.folder / STATE_FILE)

    def _save_model(self) -> None:
        settings = dataclasses.asdict(self.recipe)
        settings |= {key: Path(settings[key]).name for key in _MODELS if Path(settings[key]).exists()}
        origin = {"recipe": settings, "tokens": self.tokens, "corpus_sha256": self.corpus.digest}
        draft = self.folder / ".model.partial"
        remove(draft)
        write_checkpoint(
            draft, self.network.config, self.network.state_dict().items(), self.recipe.storage, origin
        )
        # The config goes first and comes last, so that no mixture of old and new weights ever loads.
        for old in (self.folder / "config.json", *weight_files(self.folder)):
            if old.suffix != ".bin":  # never a run's own
                remove(old)
        for file in (*weight_files(draft), draft / "config.json"):
            replace_durably(file, self.folder / file.name)
        remove(draft)
