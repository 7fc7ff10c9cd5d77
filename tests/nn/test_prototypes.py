import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from tests.support import assert_close


def closest(head):
    points = head.prototypes.numpy()
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return (points @ points.T - 3 * np.eye(len(points))).max()


# The best that can be done: a simplex, then a cross, a regular decagon, and an icosahedron.
@pytest.mark.parametrize(
    ("features", "classes", "best"),
    [(128, 65, -1 / 64), (3, 4, -1 / 3), (1, 2, -1), (8, 13, 0), (2, 10, np.cos(np.pi / 5)), (3, 12, 5**-0.5)],
)
def test_fixed_prototypes_are_well_separated(features, classes, best):
    head = nn.PrototypeHead(features, classes)
    assert not head.parameters() and closest(head) == pytest.approx(best, abs=0.01 if classes > 2 * features else 1e-6)
    assert_close(np.linalg.norm(head.prototypes.numpy(), axis=1), np.ones(classes), 1e-6)


def test_scores_and_losses(device, rng):
    head, x, labels = (
        nn.PrototypeHead(6, 5, learned=True, scale=4),
        rng.normal(size=(2, 3, 6)),
        np.array([[0, 4, -100], [2, 2, 1]]),
    )
    head.load_state_dict({"prototypes": (points := rng.normal(size=(5, 6)))})
    cosines = x @ points.T / np.linalg.norm(x, axis=2, keepdims=True) / np.linalg.norm(points, axis=1)
    program = mn.compile(lambda x, y: (s := head(x), head.loss(s, y), head.cosine_loss(s, y)), device)
    scores, softmax, squared = program(x, labels)
    rows, right = cosines[labels >= 0], cosines[labels >= 0][range(5), labels[labels >= 0]]
    assert_close(scores, 4 * cosines)
    assert_close(softmax, np.mean(np.log(np.exp(4 * rows).sum(1)) - 4 * right))
    assert_close(squared, np.mean((1 - right) ** 2))
    assert (program(0 * x, labels)[0] == 0).all()


@pytest.mark.parametrize(
    ("learned", "loss", "collapses"),
    [(False, "loss", False), (True, "loss", False), (False, "cosine_loss", False), (True, "cosine_loss", True)],
)
@pytest.mark.slow_cases("False-loss", "True-loss")
def test_only_learned_prototypes_under_the_cosine_loss_collapse(learned, loss, collapses, rng):
    x = rng.normal(size=(256, 4))
    head = nn.PrototypeHead(8, 4, learned)
    model, data = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8), head), (x, x.argmax(1))
    history = mn.fit(
        model, data, loss=getattr(head, loss), optimizer=mn.Adam(0.02), batch_size=256, epochs=1500, device="cpu"
    )
    assert (closest(head) > 0.9) == collapses
    assert history.loss[-1] < 1e-4 if collapses else (mn.compile(model, "cpu")(x).argmax(1) == data[1]).mean() > 0.95


def test_validation_weighs_the_cosine_loss_by_counted_labels(rng):
    head, x, y = nn.PrototypeHead(4, 5, learned=True), rng.normal(size=(4, 6, 4)), rng.integers(0, 5, (4, 6))
    y[0, :5] = -100
    history = mn.fit(head, (x, y), loss=head.cosine_loss, batch_size=1, validation=(x, y), device="reference")
    whole = mn.compile(lambda x, y: head.cosine_loss(head(x), y), "reference")(x, y)
    assert history.validation[-1]["loss"] == pytest.approx(whole)
