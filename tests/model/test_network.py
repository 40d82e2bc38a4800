import numpy as np
import pytest
import torch

from lozenge.model import load
from lozenge.model.alphabet import encode
from lozenge.model.oracles import reference_rows
from lozenge.model.packing import PackedBatch, Segment
from lozenge.model.training.networks import random_network
from support import protein, save_tiny_model, tiny_config

POSITIONS = [
    {"positions": "rotary"},
    {"positions": "rotary", "rotary_width": 8, "rotary_layers": (2,)},
    {"positions": "learned"},
    {"positions": "none"},
]


@torch.no_grad()
def states(network, *sequences):
    batch = PackedBatch([Segment(encode(sequence)) for sequence in sequences])
    return network(batch).split(batch.lengths.tolist())


@pytest.mark.parametrize("kind", ["dual_triangle", "bidirectional", "causal"])
@pytest.mark.parametrize("positions", POSITIONS)
def test_a_saved_network_serves_the_reference_values(kind, positions, tmp_path):
    engine = load(save_tiny_model(tmp_path, attention=kind, **positions), device="cpu", precision="fp32")
    sequences = [protein(70), "M", protein(33)]
    rows = np.concatenate([each.embedding for each in engine.embed(sequences)])
    np.testing.assert_allclose(rows, reference_rows(engine.checkpoint, sequences), atol=1e-5)


def test_each_position_mode_gives_other_values():
    weights = random_network(tiny_config(), 0).state_dict()
    outputs = []
    for positions in [*POSITIONS, {"rotary_width": 8}]:
        network = random_network(tiny_config(**positions), 0)
        network.load_state_dict({k: v for k, v in weights.items() if k != "rotary_frequencies"}, strict=False)
        outputs.append(states(network, protein(40))[0])
    assert all((a - b).abs().max() > 1e-3 for n, a in enumerate(outputs) for b in outputs[:n])


@pytest.mark.parametrize("kind", ["dual_triangle", "bidirectional", "causal"])
def test_no_protein_sees_its_neighbour(kind):
    network = random_network(tiny_config(attention=kind, token_dropout=True), 0)
    one = states(network, protein(45), protein(50), protein(20))[1]
    other = states(network, "<mask>" * 5 + protein(40, 1), protein(50), protein(20, 1))[1]
    assert torch.equal(one, other)


@pytest.mark.parametrize(
    ("kind", "blind"), [("bidirectional", True), ("dual_triangle", False), ("causal", False)]
)
def test_without_positions_only_bidirectional_attention_is_blind_to_order(kind, blind):
    network = random_network(tiny_config(attention=kind, positions="none"), 0)
    sequence, order = protein(60), np.random.default_rng(0).permutation(60)
    plain, shuffled = states(network, sequence, "".join(sequence[at] for at in order))
    difference = (plain[order] - shuffled).abs().max()
    assert difference < 1e-5 if blind else difference > 1e-1
