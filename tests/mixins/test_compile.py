"""The whole module under `torch.compile`, against the same module without it."""

import lightning as L
import pytest
import torch
from torch import nn

import lightning_extras as lx
from tests.support import make_trainer, ranks, resuming
from tests.support.regression import loader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),  # from torch.compile
]


class Graphs(list):
    """A backend that notes the operators of each graph."""

    def __call__(self, module, inputs):
        self.append(" ".join(str(node.target) for node in module.graph.nodes if node.op.startswith("call")))
        return module.forward


@pytest.fixture
def graphs():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield Graphs()
    torch.compiler.reset()


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, loss="cross_entropy", metrics=("accuracy", "perplexity"), arrange=lambda x: x, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.arrange = nn.Linear(4, 5), arrange
        self.set_optimizer({"name": "sgd", "lr": 0.1})
        self.set_loss(loss, **options)
        self.set_metrics(list(metrics))

    def forward(self, x):
        return self.arrange(self.net(x))

    def unpack_batch(self, batch):
        return tuple(batch)


def batches(targets=lambda labels: [labels], seed=0):
    """Sequences, in which only some batches have padding."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (4, 3, 6), generator=generator)
    labels[1, 0, 2:] = labels[3, :, 5] = -100
    return [(torch.randn(3, 6, 4, generator=generator), *targets(one)) for one in labels]


def assert_as_uncompiled(build, data, backend, trainer=make_trainer, **options):
    plain, compiled = build(), build()
    for model in (plain, torch.compile(compiled, backend=backend)):
        trainer(max_epochs=2, limit_val_batches=0, **options).fit(model, loader(data))
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
    torch.testing.assert_close(dict(compiled.trainer.callback_metrics), dict(plain.trainer.callback_metrics))


def floats(labels):
    return (labels > 2).float()[..., None].expand(-1, -1, 5)


CASES = {
    "plain": ({}, lambda labels: [labels], "cross_entropy"),
    "options": (
        {"loss": {"name": "cross_entropy", "shift": 1, "weight": [1, 2, 3, 4, 5], "label_smoothing": 0.1}},
        lambda labels: [labels, torch.arange(3.0), labels != 1],
        "log_softmax",
    ),
    "outputs": (
        {
            "loss": {"a": {"name": "sum", "terms": {"x": "focal", "y": {"name": "dice"}}}, "b": "mse"},
            "weights": {"b": 0.5},
            "normalize": "batch",
            "metrics": (),
            "arrange": lambda x: {"a": x, "b": x.tanh()},
        },
        lambda labels: [{"a": labels, "b": floats(labels)}],
        "mse_loss",
    ),
    "binary": (
        {"loss": {"name": "bce_with_logits", "pos_weight": [1, 2, 3, 4, 5]}, "metrics": ["binary_accuracy"]},
        lambda labels: [floats(labels)],
        "log_sigmoid",
    ),
}


@pytest.mark.parametrize(("options", "targets", "operator"), CASES.values(), ids=CASES)
def test_the_loss_is_in_the_one_graph_of_the_model_and_nothing_compiles_again(graphs, options, targets, operator):
    assert_as_uncompiled(lambda: Net(**options), batches(targets), graphs, accumulate_grad_batches=2)
    (graph,) = graphs
    assert "linear" in graph
    assert operator in graph


def test_a_step_of_ones_own_has_the_loss_in_a_second_graph(graphs):
    class Own(Net):
        def training_step(self, batch, batch_idx):
            outputs = self(batch[0])
            self.update_metrics(outputs, batch[1])
            return self.compute_loss(outputs, batch[1])

    assert_as_uncompiled(Own, batches(), graphs)
    assert ["linear" in graphs[0], "cross_entropy" in graphs[1], len(graphs)] == [True, True, 2]


def test_weights_that_change_at_each_step_compile_nothing_again(graphs):
    class Annealed(Net):
        def on_train_batch_start(self, *_):
            self.set_loss("cross_entropy", weights=1 / (1 + self.global_step))

    assert_as_uncompiled(Annealed, batches(), graphs)
    assert len(graphs) == 1


def test_a_loss_function_stays_outside(graphs):
    assert_as_uncompiled(lambda: Net(lambda x, y: (x - y).abs().mean(), ()), batches(lambda y: [floats(y)]), graphs)
    assert len(graphs) == 1
    assert "abs" not in graphs[0]


def test_each_stage_gets_its_own_loss():
    values = []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="eager")):
        model = Net()
        model.set_loss("focal", stages="val")
        model.set_loss({"name": "cross_entropy", "scale": 3}, stages="test")
        trainer, wrapped, data = make_trainer(max_epochs=1), wrap(model), loader(batches())
        trainer.fit(wrapped, data, data)
        values.append(dict(trainer.callback_metrics) | trainer.test(wrapped, data, verbose=False)[0])
    torch.compiler.reset()
    torch.testing.assert_close(*values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "loss: outputs of shape .* don't fit"),
        ({"loss": "kl_divergence"}, "loss: takes probabilities"),
    ],
)
def test_mistakes_get_their_usual_message(graphs, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(max_epochs=1).fit(torch.compile(Net(**options), backend=graphs), loader(batches()))


def test_a_compiled_run_resumes_exactly():
    def fit(folder, crash=-1):
        trainer = make_trainer(max_epochs=2, callbacks=[lx.AutoResume(folder, 1), resuming.At(crash)])
        trainer.fit(torch.compile(model := Net(), backend="aot_eager"), loader(batches()), loader(batches()))
        return model.state_dict(), dict(trainer.callback_metrics)

    with pytest.raises(resuming.Crash):
        fit("resumed", 6)
    torch.testing.assert_close(fit("resumed"), fit("whole"), rtol=0, atol=0)
    torch.compiler.reset()


@pytest.mark.two_ranks
def test_terms_with_different_counts_are_exact_on_two_ranks():
    options, targets, _ = CASES["outputs"]
    data = batches(targets, ranks.rank())[ranks.rank() :][:3]
    assert_as_uncompiled(lambda: Net(**options | {"normalize": "update"}), data, "aot_eager", ranks.ddp)
