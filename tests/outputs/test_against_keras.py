"""Losses and metrics against Keras itself, on its torch backend."""

import pytest
import torch
from torch.nn import functional as F

import lightning_extras as lx
from lightning_extras.config.errors import normalize
from tests.support import require_current_keras

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


def make_data():
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=random)

    def integers(high, *shape):
        return torch.randint(high, shape, generator=random)

    logits, labels, multi = 2 * normal(24, 6), integers(6, 24), integers(2, 24, 3).float()
    return {
        "values": (normal(24, 3), normal(24, 3)),
        "maps": (normal(24, 4, 3), normal(24, 4, 3)),
        "column": (normal(24, 1), normal(24)),
        "rates": (normal(24, 3).exp(), normal(24, 3).exp()),
        "signs": (normal(24, 3), 2 * multi - 1),
        "multi_logits": (2 * normal(24, 3), multi),
        "multi": (normal(24, 3).sigmoid(), multi),
        "binary": (normal(24, 1).sigmoid(), integers(2, 24, 1).float()),
        "certain": (multi.flip(0), multi),
        "labels": (logits.softmax(-1), labels),
        "label_logits": (logits, labels),
        "one_hot": (logits.softmax(-1), F.one_hot(labels, 6).float()),
        "one_hot_logits": (logits, F.one_hot(labels, 6).float()),
        "soft": (logits.softmax(-1), normal(24, 6).softmax(-1)),
        "sequences": (normal(24, 5, 4), integers(4, 24, 5)),
        "speech": (normal(24, 9, 5), (1 + integers(4, 24, 3)) * (torch.arange(3) <= integers(3, 24, 1))),
        "embeddings": (F.normalize(normal(24, 8)), integers(12, 24)),
    }


DATA = make_data()
WEIGHTS = 2 * torch.rand(24, generator=torch.Generator().manual_seed(1))
LOGITS, PROBABILITIES = {"from_logits": True}, {"from_logits": False}
LOSSES = [
    ("BinaryCrossentropy", "multi", {}),
    ("BinaryCrossentropy", "certain", {}),
    ("BinaryCrossentropy", "multi_logits", {**LOGITS, "label_smoothing": 0.1}),
    ("BinaryFocalCrossentropy", "multi", {"label_smoothing": 0.1}),
    ("BinaryFocalCrossentropy", "multi_logits", {**LOGITS, "apply_class_balancing": True, "gamma": 1.5}),
    ("CTC", "speech", {}),
    ("CategoricalCrossentropy", "soft", PROBABILITIES),
    ("CategoricalCrossentropy", "one_hot_logits", {**LOGITS, "label_smoothing": 0.2}),
    ("CategoricalFocalCrossentropy", "one_hot", {**PROBABILITIES, "label_smoothing": 0.1}),
    ("CategoricalFocalCrossentropy", "one_hot_logits", {**LOGITS, "alpha": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}),
    ("CategoricalGeneralizedCrossEntropy", "labels", {"q": 0.7}),
    ("CategoricalHinge", "one_hot_logits", {}),
    ("Circle", "embeddings", {}),
    ("Circle", "embeddings", {"gamma": 10.0, "margin": 0.25, "remove_diagonal": False}),
    ("CosineSimilarity", "values", {}),
    ("Dice", "multi", {}),
    ("Dice", "multi", {"axis": -1}),
    ("Hinge", "signs", {}),
    ("Hinge", "multi_logits", {}),
    ("Huber", "values", {"delta": 0.5}),
    ("KLDivergence", "soft", {}),
    ("LogCosh", "values", {}),
    ("MeanAbsoluteError", "values", {"reduction": "sum"}),
    ("MeanAbsolutePercentageError", "values", {}),
    ("MeanSquaredError", "column", {}),
    ("MeanSquaredError", "values", {"reduction": "mean_with_sample_weight"}),
    ("MeanSquaredError", "values", {"reduction": "none"}),
    ("MeanSquaredLogarithmicError", "rates", {}),
    ("Poisson", "rates", {}),
    ("SparseCategoricalCrossentropy", "labels", {**PROBABILITIES, "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "label_logits", {**LOGITS, "ignore_class": 2}),
    ("SparseCategoricalCrossentropy", "sequences", {**LOGITS, "axis": -1}),
    ("SparseCategoricalFocalCrossentropy", "label_logits", {**LOGITS, "ignore_class": 1}),
    ("SquaredHinge", "signs", {}),
    ("Tversky", "multi", {"alpha": 0.3, "beta": 0.7}),
    ("Tversky", "multi", {"alpha": 0.3, "beta": 0.7, "axis": -1}),
]
METRICS = [
    ("BinaryAccuracy", "multi", {"threshold": 0.4}),
    ("BinaryAccuracy", "multi_logits", {"threshold": 0.0}),
    ("BinaryCrossentropy", "multi", {}),
    ("BinaryCrossentropy", "multi_logits", LOGITS),
    ("CategoricalAccuracy", "one_hot", {}),
    ("CategoricalCrossentropy", "soft", {}),
    ("CategoricalHinge", "one_hot_logits", {}),
    ("CosineSimilarity", "values", {}),
    ("FalseNegatives", "binary", {}),
    ("FalsePositives", "binary", {}),
    ("Hinge", "signs", {}),
    ("KLDivergence", "soft", {}),
    ("LogCoshError", "values", {}),
    ("MeanAbsoluteError", "maps", {}),
    ("MeanAbsolutePercentageError", "values", {}),
    ("MeanSquaredError", "column", {}),
    ("MeanSquaredLogarithmicError", "rates", {}),
    ("Poisson", "rates", {}),
    ("Precision", "binary", {}),
    ("Recall", "binary", {}),
    ("RootMeanSquaredError", "values", {}),
    ("SparseCategoricalAccuracy", "sequences", {}),
    ("SparseCategoricalCrossentropy", "labels", {}),
    ("SparseCategoricalCrossentropy", "label_logits", LOGITS),
    ("SparseTopKCategoricalAccuracy", "labels", {"k": 2}),
    ("SquaredHinge", "signs", {}),
    ("TopKCategoricalAccuracy", "one_hot", {}),
    ("TrueNegatives", "binary", {}),
    ("TruePositives", "binary", {}),
]


def agree(ours, theirs):
    torch.testing.assert_close(ours, torch.as_tensor(theirs).detach().float(), rtol=1e-4, atol=1e-6)


def test_every_keras_loss_is_covered_and_known_by_all_its_names(keras):
    require_current_keras()
    members = {name: getattr(keras.losses, name) for name in dir(keras.losses) if not name.startswith("_")}
    classes = {name for name, item in members.items() if isinstance(item, type)} - {"Loss", "Reduction"}
    assert classes == {name for name, _, _ in LOSSES}
    functions = members.keys() - classes - {"Loss", "Reduction", "get", "serialize", "deserialize"}
    assert set(map(normalize, functions | classes)) <= set(map(normalize, lx.names("loss")))


@pytest.mark.parametrize(("name", "data", "options"), LOSSES)
def test_loss_agrees_with_keras(keras, name, data, options):
    if name in ("Tversky", "SparseCategoricalFocalCrossentropy") or (data == "labels" and "label_smoothing" in options):
        require_current_keras()
    outputs, targets = DATA[data]
    ours, theirs = lx.build_loss(name, **options), getattr(keras.losses, name)(**options)
    agree(ours(outputs, targets), theirs(targets, outputs))
    if name in ("Dice", "Tversky") and "axis" not in options:
        return  # Keras merely scales the batch's one number by the mean weight
    weights = WEIGHTS[:, None].expand(24, 5) if data == "sequences" else WEIGHTS
    agree(ours(outputs, targets, WEIGHTS), theirs(targets, outputs, sample_weight=weights))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "data", "options"), METRICS)
def test_metric_agrees_with_keras_after_each_batch(keras, name, data, options, weighted):
    ours, theirs = lx.build_metric(name, **options), getattr(keras.metrics, name)(**options)
    for outputs, targets, weights in zip(*(item.split([13, 10, 1]) for item in (*DATA[data], WEIGHTS)), strict=True):
        ours.update(outputs, targets, weights if weighted else None)
        theirs.update_state(targets, outputs, sample_weight=weights if weighted else None)
        agree(ours.compute(), theirs.result())


def test_containers_agree_with_keras_evaluate(keras):
    outputs = {"value": DATA["values"][0], "kind": DATA["labels"][0]}
    targets = {"value": DATA["values"][1], "kind": DATA["labels"][1]}
    weights = {"value": WEIGHTS, "kind": WEIGHTS.flip(0)}
    metrics, factors = {"value": ["mae"], "kind": ["accuracy"]}, {"value": 0.25, "kind": 2.0}
    inputs = {name: keras.Input(item.shape[1:], name=name) for name, item in outputs.items()}
    model = keras.Model(inputs, {name: keras.layers.Identity()(item) for name, item in inputs.items()})
    loss = {"value": "mse", "kind": "sparse_categorical_crossentropy"}
    model.compile(loss=loss, loss_weights=factors, metrics=metrics, weighted_metrics=metrics)
    theirs = model.evaluate(outputs, targets, sample_weight=weights, batch_size=7, return_dict=True, verbose=0)

    losses = lx.LossesContainer({**loss, "kind": {"name": loss["kind"], **PROBABILITIES}}, factors)
    scores = lx.MetricsContainer(metrics, metrics)
    for start in range(0, 24, 7):
        x, y, w = ({key: item[start : start + 7] for key, item in nest.items()} for nest in (outputs, targets, weights))
        losses(x, y, sample_weight=w)
        scores.update(x, y, sample_weight=w)
    assert {name: value.item() for name, value in (losses.compute() | scores.compute()).items()} == pytest.approx(
        theirs, rel=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "data", "options"), LOSSES)
def test_loss_and_gradient_stay_finite_at_the_extremes(name, data, options, dtype):
    outputs, targets = DATA[data]
    if data in ("multi", "certain"):
        outputs = outputs.round()
    elif data in ("labels", "one_hot", "soft"):
        outputs = F.one_hot(outputs.argmax(-1), 6).float()
    elif data != "embeddings":
        outputs = (1e4 * outputs).clamp(-6e4, 6e4)
    leaf = outputs.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
        value = lx.build_loss(name, **options)(leaf.to(dtype), targets).sum()
    assert value.dtype is torch.float32 and value.isfinite()
    if dtype is not torch.float16:  # whose gradients can overflow for any loss; the scaler handles that
        assert torch.autograd.grad(value, leaf)[0].isfinite().all()
