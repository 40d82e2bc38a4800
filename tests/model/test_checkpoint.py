import json
from argparse import Namespace

import pytest
import torch

from lozenge.model import CheckpointError, checkpoint, load
from lozenge.model.checkpoint import open_checkpoint, write_checkpoint
from lozenge.model.training.networks import random_network
from support import save_tiny_model, tiny_config


@pytest.mark.parametrize(("storage", "tolerance"), [("fp32", 0), ("fp16", 3e-4), ("int8", 2e-3)])
def test_weights_come_back_from_any_storage_and_many_shards(tmp_path, monkeypatch, storage, tolerance):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 10_000)
    config = tiny_config(rotary_layers=(1,))
    weights = random_network(config, 0).state_dict()
    write_checkpoint(tmp_path, config, weights.items(), storage, {})
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert open_checkpoint(tmp_path).config == config
    torch.testing.assert_close(
        open_checkpoint(tmp_path).network().state_dict(), weights, atol=tolerance, rtol=0
    )


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tmp_path):
    a, b, c = (
        open_checkpoint(save_tiny_model(tmp_path / name, seed))
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert a.fingerprint == b.fingerprint != c.fingerprint


def test_a_config_without_weights_is_never_served(tmp_path):
    (save_tiny_model(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="holds no model"):
        load(tmp_path)


def test_damaged_weights_and_newer_formats_are_refused(tmp_path):
    weights = save_tiny_model(tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        load(weights.parent)
    config = save_tiny_model(tmp_path / "new") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(CheckpointError, match="upgrade"):
        load(config.parent)


def test_pickled_code_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"cfg": Touch()}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="pickled code"):
        load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_other_architectures_and_unknown_names_are_refused_by_name(tmp_path):
    torch.save({"args": Namespace(arch="roberta_large"), "model": {}}, tmp_path / "esm1b.pt")
    with pytest.raises(CheckpointError, match="roberta_large"):
        load(tmp_path / "esm1b.pt")
    with pytest.raises(CheckpointError, match=r"no model or path 'esm2-35'.*esm2-35m"):
        load("esm2-35")
