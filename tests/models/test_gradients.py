"""Every model's arithmetic against a plain float64 reference and its finite differences."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax

from shmps.data.batch import Batch
from shmps.data.schema import VERSION, Column, Label, Schema
from shmps.data.settings import DataSettings
from shmps.models.fields import FieldLayer
from shmps.models.model import Model
from shmps.models.objective import Objective
from shmps.models.plan import choose_plan
from shmps.models.scratch import Scratch
from shmps.models.settings import TrainingSettings

ROWS, FIELDS = 40, 3
NOTHING = np.empty(0, np.float32)
LABELS = {
    "binary": Label("y", "binary", 0.2, 0.4, ("0", "1")),
    "regression": Label("y", "regression", 250.0, 40.0),
    "multiclass": Label("y", "multiclass", 0.0, 1.0, ("a", "b", "c"), shares=(0.5, 0.3, 0.2)),
}
SHAPES = {
    "lr": {},
    "fm": {"factors": 16},
    "deepfm": {"factors": 16, "hidden": ("7", "5")},
    "mlp": {"hidden": ("64", "5")},
}


def make_batch(rng, task, distinct, plain):
    lengths = rng.integers(0, 9, ROWS)  # with empty rows, and ids that repeat in a row
    offsets = np.r_[0, lengths.cumsum()].astype(np.uint32)
    index, fields = rng.integers(distinct, size=offsets[-1]), rng.integers(FIELDS, size=offsets[-1])
    values = NOTHING if plain else rng.normal(size=len(index)).astype(np.float32)
    weights = NOTHING if plain else rng.uniform(0, 3, ROWS).astype(np.float32)
    labels = rng.normal(250, 40, ROWS) if task == "regression" else rng.integers(len(LABELS[task].classes), size=ROWS)
    ids = np.arange(distinct, dtype=np.uint64)
    return Batch(ids, offsets, index.astype(np.uint32), values, fields.astype(np.uint16), labels * 1.0, weights)


def reference_scores(name, weights, batch, row):
    span = slice(*batch.offsets[row : row + 2])
    index = batch.index[span]
    values = (batch.values[span] if len(batch.values) else np.ones(len(index)))[:, None]
    scores = (weights["weights"][index] * values).sum(0) + weights["weights"][-1]
    if name == "lr":
        return scores
    terms = weights["embeddings"][index] * values
    if name != "mlp":
        left, right = np.triu_indices(len(terms), 1)
        pairs = (terms[left] * terms[right]).sum(0)
        scores = scores + (pairs @ weights["pairs"] if "pairs" in weights else pairs.sum())
    if name == "fm":
        return scores
    by_field = np.concatenate([terms[batch.fields[span] == field].sum(0) for field in range(FIELDS)])
    first = terms.sum(0) if name == "mlp" else by_field @ weights["layer-1"]
    second = (first + weights["bias-1"]).clip(0) @ weights["layer-2"] + weights["bias-2"]
    return scores + second.clip(0) @ weights["output"]


def reference_loss(name, task, weights, batch):
    scores = np.array([reference_scores(name, weights, batch, row) for row in range(ROWS)])
    if task == "regression":
        losses = (scores[:, 0] - (batch.labels - 250) / 40) ** 2
    else:
        logits = np.c_[np.zeros(ROWS), scores] + np.log([0.8, 0.2]) if task == "binary" else scores + np.log([5, 3, 2])
        losses = -log_softmax(logits, axis=1)[np.arange(ROWS), batch.labels.astype(int)]
    return losses @ (batch.weights if len(batch.weights) else np.ones(ROWS))


@pytest.mark.parametrize(("distinct", "plain"), [(6, False), (60, False), (60, True)])  # six ids make a dense batch
@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("name", SHAPES)
def test_the_loss_and_its_gradients_match_the_reference(name, task, distinct, plain):
    rng = np.random.default_rng(0)
    check_gradients(name, SHAPES[name], task, make_batch(rng, task, distinct, plain), rng)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("factors", "fields_of_ids"), [(16, [0] * 17 + [1] * 8 + [2] * 3), (24, [2, 0, 2, 2, 0])])
def test_deepfm_matches_it_too_where_each_id_is_multiplied_once(factors, fields_of_ids, plain):
    rng = np.random.default_rng(0)
    mixed = make_batch(rng, "binary", len(fields_of_ids), plain)
    batch = mixed._replace(fields=np.array(fields_of_ids, np.uint16)[mixed.index])
    layer, vectors = FieldLayer(factors, FIELDS, 64), np.zeros((len(batch.ids), factors), np.float32)
    assert layer.arrange(vectors, batch, Scratch()) and not layer.arrange(vectors, mixed, Scratch())
    for each in (batch, mixed):
        check_gradients("deepfm", {"factors": factors, "hidden": ("64", "5")}, "binary", each, rng)


def check_gradients(name, shape, task, batch, rng):
    distinct = len(batch.ids)
    columns = tuple(Column(f"c{number}", "category") for number in range(FIELDS))
    plan = choose_plan(TrainingSettings(model=name, **shape), rows=ROWS, width=4, workers=1, from_scratch=True)
    model = Model(name, Schema(VERSION, LABELS[task], columns, (), DataSettings()), plan)
    shapes = {table: first.shape for table, first in model.first_dense_weights().items()}
    shapes |= {table: (distinct + (table == "weights"), spec.dim) for table, spec in model.keyed_tables().items()}
    weights = {table: rng.normal(0, 0.3, shape).astype(np.float32) for table, shape in shapes.items()}
    gradients = {table: np.full(shape, np.nan, np.float32) for table, shape in shapes.items()}

    scores, backward = model.forward(weights, batch, Scratch())
    loss = model.objective.differentiate(scores, batch.labels, batch.weights)
    backward(scores, gradients)

    exact = {table: array.astype(float) for table, array in weights.items()}
    assert loss == pytest.approx(reference_loss(name, task, exact, batch), rel=1e-5)
    for table, gradient in gradients.items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        up, down = (reference_loss(name, task, exact | {table: exact[table] + each}, batch) for each in (step, -step))
        change = (up - down) / (4 if task == "regression" else 2)
        assert (gradient * step).sum() == pytest.approx(change, abs=1e-11 * math.hypot(*gradient.flat)), table


def test_a_confident_mistake_has_a_finite_loss_and_a_slope_of_one():
    scores = np.array([[5000], [-3000]], np.float32)
    loss = Objective("binary", np.zeros(1)).differentiate(scores, np.array([0.0, 1.0]), NOTHING)
    assert (loss, scores.tolist()) == (8000, [[1], [-1]])
    scores = np.array([[5000, 0, -3000]], np.float32)
    assert Objective("multiclass", np.zeros(3)).differentiate(scores, np.array([2.0]), NOTHING) == pytest.approx(8000)
    np.testing.assert_allclose(scores, [[1, 0, -1]], atol=1e-9)
