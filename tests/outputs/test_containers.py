"""The rules of Keras' `compile`, numbered as in docs/keras-compile.md."""

import collections
import copy
import dataclasses
import json
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torchmetrics import MeanAbsoluteError, MetricCollection

import lightning_extras as lx

ZERO = torch.zeros(4, 1)
ONE, TWO, THREE = ZERO + 1, ZERO + 2, ZERO + 3
Pair = collections.namedtuple("Pair", ["z", "a"])


@dataclasses.dataclass
class Record:
    z: object
    a: object


def floats(container):
    return {name: pytest.approx(value.item()) for name, value in container.compute().items()}


def losses(config, outputs, targets=ZERO, *, weights=None, names=None, **batch):
    container = lx.LossesContainer(config, weights, names)
    total = container(outputs, targets, **batch)
    values = floats(container)
    assert (total is None and not values) or total.item() == values["loss"]
    return values


def metrics(config, outputs, targets=ZERO, *, weighted=None, names=None, **batch):
    container = lx.MetricsContainer(config, weighted, names)
    container.update(outputs, targets, **batch)
    return floats(container)


def test_1_names_of_unnamed_and_nested_outputs():
    assert losses("mae", (ONE, TWO)) == {"loss": 3, "output_1_loss": 1, "output_2_loss": 2}
    assert metrics("mae", {"a": [ONE, TWO], "b": THREE}) == {"a_1_mae": 1, "a_2_mae": 2, "b_mae": 3}
    assert metrics("mae", [ONE, {"k": Record(TWO, None)}]) == {"output_1_mae": 1, "output_2_k_z_mae": 2}


@pytest.mark.parametrize("outputs", [[TWO, THREE], (TWO, THREE), Pair(TWO, THREE), Record(TWO, THREE)])
@pytest.mark.parametrize(
    "targets", [[ZERO, ONE], (ZERO, ONE), Pair(ZERO, ONE), Record(ZERO, ONE), {"a": ONE, "z": ZERO}]
)
def test_2_mappings_go_by_name_and_lists_by_place(outputs, targets):
    expected = {"loss": 24, "z_loss": 4, "a_loss": 2}
    assert losses({"a": "mae", "z": "mse"}, outputs, targets, weights={"a": 10}, names=["z", "a"]) == expected
    assert losses(["mse", "mae"], outputs, targets, weights=(1, 10), names=["z", "a"]) == expected


def test_2_a_mapping_fits_one_output_and_the_flat_names_of_a_nest():
    assert losses({"out": "mse"}, TWO, {"out": ZERO}, names=["out"]) == {"loss": 4}
    assert metrics({"out": ["mae"]}, TWO, names=["out"]) == {"mae": 2}
    assert losses({"a_2": "mse"}, {"a": [ONE, TWO]}) == {"loss": 4, "a_2_loss": 4}


def test_3_an_unknown_name_raises():
    outputs = {"value": ONE, "kind": TWO}
    for call in (
        lambda: losses({"valeu": "mse"}, outputs),
        lambda: losses("mse", outputs, weights={"valeu": 1}),
        lambda: losses("mse", outputs, {"valeu": ZERO}),
        lambda: losses("mse", outputs, sample_weight={"valeu": ONE}),
        lambda: metrics({"valeu": "mae"}, outputs),
        lambda: metrics({"valeu": "mae"}, ONE, names=["value"]),
    ):
        with pytest.raises(ValueError, match=r"no output 'valeu'\. Did you mean 'value'"):
            call()


def test_4_a_missing_key_means_none():
    outputs = {"a": ONE, "b": TWO}
    assert losses({"b": "mse"}, outputs) == {"loss": 4, "b_loss": 4}
    assert losses("mae", outputs, weights={"a": 3}, sample_weight={"b": TWO}) == {"loss": 7, "a_loss": 1, "b_loss": 4}
    assert metrics({"a": "mae"}, outputs) == {"a_mae": 1}


def test_5_mappings_are_sorted_and_refuse_lists():
    assert list(losses("mae", {"b": ONE, "a": TWO})) == ["loss", "a_loss", "b_loss"]
    with pytest.raises(ValueError, match="is a list, but the outputs are a mapping"):
        losses(["mse", "mae"], {"b": ONE, "a": TWO})
    assert losses("mae", {"b": ONE, "a": TWO}, names=["b", "a"])["b_loss"] == 1
    with pytest.raises(ValueError, match="differs from the outputs' own"):
        losses("mae", {"b": ONE, "a": TWO}, names=["x", "y"])


def test_6_one_value_applies_to_every_output():
    assert losses("mae", [ONE, TWO], weights=0.5, sample_weight=TWO) == {
        "loss": 3,
        "output_1_loss": 2,
        "output_2_loss": 4,
    }
    assert losses("mae", [ONE, TWO], weights=[1, 10])["loss"] == 21
    with pytest.raises(ValueError, match="has 3 entries"):
        losses(["mae"] * 3, [ONE, TWO])


def test_6_each_output_finds_its_own_class_axis():
    first, last, labels = torch.randn(2, 3, 5), torch.randn(2, 5, 3), torch.randint(3, (2, 5))
    expected = F.cross_entropy(first, labels) + F.cross_entropy(last.mT, labels)
    assert losses(lx.build_loss("ce"), [first, last], labels)["loss"] == expected.item()


def test_7_a_flat_list_goes_to_every_output_and_objects_are_copied():
    expected = {"a_mean_absolute_error": 1, "a_mse": 1, "b_mean_absolute_error": 2, "b_mse": 4}
    assert metrics([MeanAbsoluteError(), "mse"], [ONE, TWO], names=["a", "b"]) == expected
    mine = MeanAbsoluteError()
    metrics(mine, TWO)
    assert mine.compute() == 2


def test_8_nested_lists_are_per_output_and_none_is_skipped():
    assert metrics([["mae", None], ["mse"]], [ONE, TWO], names=["a", "b"]) == {"a_mae": 1, "b_mse": 4}
    assert metrics([None, ["mse"]], [ONE, TWO], names=["a", "b"]) == {"b_mse": 4}


def test_9_building_waits_for_the_first_batch_and_leaves_the_arguments_alone():
    config = {"a": {"name": "huber", "options": {"delta": 2}}}
    before = copy.deepcopy(config)
    loss, metric = lx.LossesContainer(config), lx.MetricsContainer(config)
    assert (loss.metrics, metric.metrics, loss.compute(), metric.compute()) == ([], [], {}, {})
    loss({"a": ONE, "b": ONE}, ZERO)
    metric.update({"a": ONE, "b": ONE}, ZERO)
    found = [(item.name, item.compute()) for item in loss.metrics + metric.metrics]
    assert found == [("loss", 0.5), ("a_loss", 0.5), ("a_huber", 0.5)]
    assert config == before


def test_10_and_23_callables_and_losses_are_metrics_under_their_own_names():
    def gap(outputs, targets):
        return outputs - targets

    class BigGap:
        def __call__(self, outputs, targets):
            return 10 * (outputs - targets).mean()

    named = BigGap()
    named.name = "mine"
    found = metrics([gap, BigGap(), named, torch.nn.MSELoss(), lx.build_loss("mae"), "Huber"], TWO)
    assert found == {"gap": 2, "big_gap": 20, "mine": 20, "mse_loss": 4, "mae": 2, "huber": 1.5}
    assert losses([gap, BigGap()], [ONE, ONE])["loss"] == 11


def test_11_and_30_outputs_without_loss_or_target_are_skipped():
    assert losses(["mae", None], [ONE, TWO]) == {"loss": 1, "output_1_loss": 1}
    assert losses("mae", [ONE, TWO], [None, ZERO]) == {"loss": 2, "output_2_loss": 2}
    assert metrics("mae", [ONE, TWO], [None, ZERO]) == {"output_2_mae": 2}
    assert lx.LossesContainer(None)(ONE, ZERO) is None
    assert lx.LossesContainer("mse")(ONE, None) is None


def test_12_and_13_the_total_has_weights_and_regularization_and_the_entries_dont():
    config = {"a": {"name": "mae", "scale": 2}, "b": "mae"}
    outputs, extra = {"a": ONE.bfloat16(), "b": TWO.double()}, torch.tensor(0.5, dtype=torch.float16)
    found = losses(config, outputs, weights={"a": 5}, sample_weight=THREE, regularization_losses=[extra, extra])
    assert found == {"loss": 37, "a_loss": 3, "b_loss": 6}
    assert losses(None, ONE, regularization_losses={"kl": extra, "loss": 2}) == {"loss": 2.5, "kl": 0.5}
    with pytest.raises(ValueError, match=r"'kl' has shape \(4, 1\)"):
        losses("mae", ONE, regularization_losses={"kl": ONE})


def test_14_entries_exist_for_several_outputs_and_for_terms():
    both = {"name": "sum", "terms": {"l1": "mae", "l2": {"name": "mse", "scale": 0.5}}}
    assert losses("mae", [TWO]) == {"loss": 2}
    assert losses(both, TWO) == {"loss": 4, "l1_loss": 2, "l2_loss": 4}
    assert losses({"a": both}, {"a": TWO, "b": ONE}, weights=2) == {
        "loss": 8,
        "a_loss": 4,
        "a_l1_loss": 2,
        "a_l2_loss": 4,
    }


def test_15_epoch_losses_are_weighted_by_batch_size():
    container = lx.LossesContainer("mae")
    container(ONE[:3], ZERO[:3], sample_weight=TWO[:3], regularization_losses={"penalty": torch.tensor(4.0)})
    container(THREE[:1], ZERO[:1], sample_weight=10)
    assert floats(container) == {"loss": (6 + 30) / 4 + 3, "penalty": 4}


def test_17_and_18_a_function_gets_aligned_targets_of_its_outputs_type():
    seen = []

    def spy(outputs, targets):
        seen.append((tuple(targets.shape), targets.dtype))
        return outputs

    assert losses(spy, ONE.double(), torch.zeros(4), sample_weight=torch.full((4,), 2)) == {"loss": 2}
    losses(spy, ONE, torch.zeros(4, dtype=torch.int32))
    losses(spy, ONE.long(), torch.zeros(4, dtype=torch.int32))
    assert seen == [((4, 1), torch.float64), ((4, 1), torch.int32), ((4, 1), torch.int64)]


def test_19_and_20_plain_metrics_see_the_mask_and_weighted_ones_the_weights_too():
    batch = {"sample_weight": torch.tensor([3.0, 1, 1, 1]), "mask": torch.tensor([1, 1, 0, 0])}
    outputs = torch.tensor([1.0, 5, 100, 100])
    assert metrics("mae", outputs, weighted="mae", **batch) == {"mae": 3, "weighted_mae": 2}
    assert losses("mae", outputs, **batch) == {"loss": 4}


def test_21_and_22_accuracy_and_crossentropy_go_by_shape():
    chances, labels = torch.tensor([[0.8, 0.2], [0.6, 0.4], [0.3, 0.7], [0.1, 0.9]]), torch.tensor([0, 1, 1, 1])
    expected = {"acc": 0.75, "accuracy": 0.75, "ce": F.nll_loss(chances.log(), labels).item()}
    for batch in [
        (chances[:, 1:], labels),
        (chances, labels),
        (chances, labels[:, None]),
        (chances, F.one_hot(labels)),
    ]:
        assert metrics(["ACC", "Accuracy", "ce"], *batch) == expected
    container = lx.MetricsContainer("crossentropy", from_logits=[True, False])
    container.update([chances.log(), chances], labels)
    assert list(floats(container).values()) == [expected["ce"]] * 2


def test_24_and_27_names_and_their_order():
    found = metrics(["mse", "mae"], [ONE, TWO], weighted=["mae", "huber"], names=["z", "a"])
    assert list(found) == [f"{output}_{name}" for output in "za" for name in ("mse", "mae", "weighted_mae", "huber")]
    assert list(losses("mae", [ONE, TWO], names=["z", "a"])) == ["loss", "z_loss", "a_loss"]


def test_25_any_other_repeated_name_raises_and_labels_resolve_it():
    with pytest.raises(ValueError, match="two metrics are called 'huber'"):
        metrics(["huber", {"name": "huber", "delta": 2}], TWO)
    labelled = {"soft": "huber", "hard": {"name": "huber", "delta": 2}}
    assert metrics(labelled, TWO) == {"soft": 1.5, "hard": 2}
    assert metrics({"a": labelled}, {"a": TWO, "b": ONE}) == {"a_soft": 1.5, "a_hard": 2}
    assert list(metrics([labelled], {"a": TWO, "b": ONE})) == ["a_soft", "a_hard", "b_soft", "b_hard"]


def test_26_one_object_listed_twice_raises():
    mine = lx.build_metric("mae")
    for arguments in [([mine, mine],), ([[mine], [mine]],), (mine, mine)]:
        with pytest.raises(ValueError, match="listed twice"):
            lx.MetricsContainer(*arguments)


def test_28_reset():
    mine = MeanAbsoluteError()
    mine.update(THREE, ZERO)
    loss, metric = lx.LossesContainer("mae"), lx.MetricsContainer([mine, "mse"])
    for outputs in (ONE, TWO):
        loss.reset()
        metric.reset()
        assert loss.compute() == metric.compute() == {}
        loss(outputs, ZERO)
        metric.update(outputs, ZERO)
        value = outputs[0].item()
        assert floats(loss) | floats(metric) == {"loss": value, "mean_absolute_error": value, "mse": value**2}


def test_29_configs_round_trip():
    loss = lx.LossesContainer([lx.LossSpec("huber", options={"delta": 2}), "mae"], [1, 3], ["a", "b"])
    metric = lx.MetricsContainer("mae", "mae", ["a", "b"], from_logits={"a": True})
    objects = lx.MetricsContainer([[lx.build_metric("mae")], [MeanAbsoluteError()]])
    for container in (loss, metric, objects):
        getattr(container, "update", container)([ONE, TWO], ZERO)
        expected, config = floats(container), container.get_config()
        again = type(container).from_config(config if container is objects else json.loads(json.dumps(config)))
        getattr(container, "update", container)([THREE, THREE], ZERO)
        getattr(again, "update", again)([ONE, TWO], ZERO)
        assert floats(again) == expected


def test_30_ragged_targets_raise():
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    with pytest.raises(ValueError, match="pad ragged data and add a mask"):
        losses("mse", ragged, ragged)


def test_a_vector_result_is_split_by_index():
    found = metrics({"name": "recall", "average": "none"}, torch.eye(3)[[0, 1, 1, 2]], torch.tensor([0, 1, 2, 2]))
    assert found == {"recall_0": 1, "recall_1": 1, "recall_2": 0.5}


def test_a_metric_collection_is_a_mapping_of_labels():
    collection = MetricCollection({"gap": MeanAbsoluteError()})
    assert metrics(collection, [ONE, TWO], names=["a", "b"]) == {"a_gap": 1, "b_gap": 2}


@pytest.mark.parametrize(
    ("outputs", "message"),
    [({"a": ONE, "b": object()}, "'b' is of type object"), ({"a": ONE, "loss": ONE.mean()}, "'loss' is one number")],
)
def test_an_output_that_cant_be_scored_raises_only_if_it_is_asked_for(outputs, message):
    assert losses({"a": "mae"}, outputs) | metrics({"a": "mae"}, outputs) == {"loss": 1, "a_loss": 1, "a_mae": 1}
    with pytest.raises(ValueError, match=message):
        losses("mae", outputs)


def test_outputs_must_keep_their_structure():
    container = lx.LossesContainer("mae")
    container({"a": ONE, "b": ONE}, ZERO)
    assert container({"a": ONE, "b": None}, ZERO) == 1
    with pytest.raises(ValueError, match=r"are now \['a', 'c'\]"):
        container({"a": ONE, "c": ONE}, ZERO)


def test_an_epoch_in_which_nothing_counts_has_no_best_loss():
    container = lx.LossesContainer("mae")
    assert container([ONE, TWO], ZERO, mask=ZERO) == 0
    assert container.compute()["loss"].isnan()
    container([ONE, TWO], ZERO, mask=[ZERO, ONE])
    assert container.compute()["loss"] == 2 and container.compute()["output_1_loss"].isnan()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": "msee"},), "loss.a: unknown name 'msee'"),
        (("mse", {"a": "much"}), "loss_weights.a: 'much' is not a finite number"),
        ((torch.nn.MSELoss(reduction="none"),), "reduction is 'none'"),
        (("mse", None, ["a", "a"]), "output_names"),
    ],
)
def test_bad_arguments_fail_before_any_batch(arguments, message):
    with pytest.raises(ValueError, match=message):
        lx.LossesContainer(*arguments)


@pytest.mark.parametrize("seed", range(12))
def test_epoch_values_equal_those_of_the_whole_data_whatever_the_batches(seed):
    torch.manual_seed(seed)
    choose, size = random.Random(seed), 60
    outputs = {"map": torch.randn(size, 3, 4, 5), "kind": torch.randn(size, 4), "value": torch.randn(size, 1)}
    targets = {"map": torch.randint(3, (size, 4, 5)), "kind": torch.randint(4, (size,)), "value": torch.randn(size)}
    targets["map"][torch.rand(size, 4, 5) < torch.rand(size, 1, 1)] = 255
    targets["kind"][torch.rand(size) < 0.3] = -100
    weights, mask = choose.choice([None, torch.rand(size)]), choose.choice([None, torch.rand(size) < 0.7])
    terms = {"ce": {"name": "ce", "ignore_index": 255}, "dice": {"name": "tversky", "alpha": 0.2, "scale": 0.5}}
    loss = {"map": {"name": "sum", "terms": terms}, "kind": {"name": "ce", "weight": [1, 9, 0.1, 3]}, "value": "huber"}
    classes = ["accuracy", {"name": "f1", "average": "macro"}, "ce"]
    plain = {"map": [*classes, "iou", "dice"], "kind": [*classes, "auc"], "value": ["rmse", "r2", F.l1_loss]}

    def epoch(cuts):
        total = lx.LossesContainer(loss, {"value": 3})
        scores = lx.MetricsContainer(
            plain, {"kind": classes, "value": "rmse"}, from_logits=True, ignore_index={"map": 255}
        )
        for part in map(slice, [0, *cuts], [*cuts, size]):
            x, y = ({key: item[part] for key, item in nest.items()} for nest in (outputs, targets))
            batch = {
                "sample_weight": None if weights is None else weights[part],
                "mask": None if mask is None else mask[part],
            }
            value = total(x, y, **batch)
            scores.update(x, y, **batch)
        return value, total.compute() | scores.compute()

    value, whole = epoch([])
    assert_close(whole["loss"], value)
    assert_close(epoch(sorted({size - 1, *choose.sample(range(1, size), choose.randint(1, 25))}))[1], whole)
