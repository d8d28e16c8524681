"""`LazyLogits`, against the whole logits."""

import copy
import gc
import weakref
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import lightning_extras as lx
from lightning_extras._compat.torch_internals import keeps_graph
from lightning_extras._utils.ranks import full_tensor
from lightning_extras.outputs import head_pass, linear_head
from tests.support import make_trainer, ranks
from tests.support.accelerator import install, make_device_trainer
from tests.support.regression import loader

CLASSES, WIDTH = 30, 6
WEIGHT = torch.rand(CLASSES, generator=torch.Generator().manual_seed(0)) + 0.5
OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "weights": {"weight": WEIGHT, "reduction": "mean_with_sample_weight"},
    "all": {"weight": WEIGHT, "label_smoothing": 0.1, "z_loss": 0.01, "shift": 1, "scale": 2},
    "ignored class": {"ignore_index": 7, "z_loss": 0.01, "reduction": "sum"},
    "unreduced": {"reduction": "none", "shift": 2, "label_smoothing": 0.2},
}
TOP = ["accuracy", "perplexity", {"name": "top_k_accuracy", "k": 3}, {"name": "f1_score", "average": "macro"}, "iou"]


def use_chunks(patch=setattr):
    """Make five rows a call of the head, and work on two at a time."""
    patch(head_pass, "HEAD_CHUNK", {"cpu": 5 * CLASSES, "other": 5 * CLASSES})
    patch(head_pass, "CHUNK", {"cpu": 2 * CLASSES, "other": 2 * CLASSES})


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    use_chunks(monkeypatch.setattr)


def forbid_whole_logits(patch=setattr):
    patch(lx.LazyLogits, "materialize", lambda _: pytest.fail("all logits were made"))


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def hooked(layer):
    layer.register_forward_hook(lambda *call: call[2] * 3)
    return layer


def routed(layer, rows):
    """Take the rows through the layer in two groups, as a mixture of experts does."""
    logits, is_first = rows.new_zeros(*rows.shape[:-1], CLASSES), rows[..., 0] > 0
    logits[is_first], logits[~is_first] = layer(rows[is_first]), layer(-rows[~is_first])
    return logits


HEADS = {
    "linear": lambda layer: layer,
    "frozen": lambda layer: layer.requires_grad_(False),
    "capped": lambda layer: lambda rows: 2 * (layer(rows) / 2).tanh(),
    "needs rows": lambda layer: lambda rows: layer(rows.view(len(rows), -1) if rows.ndim == 2 else rows),
    "routed": lambda layer: partial(routed, layer),
    "normed": parametrizations.weight_norm,
    "hooked": hooked,
    "pruned": pruned,
}


def problem(dtype=torch.float32, bias=True):
    labels = torch.randint(CLASSES, (4, 5))
    labels[0, 3:], labels[1, 0] = 7, 8
    return (
        2 * torch.randn(4, 5, WIDTH, dtype=dtype, requires_grad=True),
        nn.Linear(WIDTH, CLASSES, bias, dtype=dtype),
        labels,
    )


def value_and_gradients(value, hidden, layer):
    inputs = [hidden, *(param for param in layer.parameters() if param.requires_grad)]
    return value.detach(), torch.autograd.grad(value.square().sum(), inputs)


@pytest.mark.parametrize("make_head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_values_and_gradients_are_those_of_the_whole_logits(options, make_head, monkeypatch):
    forbid_whole_logits(monkeypatch.setattr)
    loss, mask, weights = lx.build_loss("cross_entropy", **options), torch.rand(4, 5) < 0.7, torch.rand(4)
    for bias, arguments, keywords in ((True, (), {}), (False, (weights,), {"mask": mask})):
        hidden, layer, labels = problem(torch.float64, bias)
        head = make_head(layer)
        found, expected = (
            value_and_gradients(loss(make(hidden), labels, *arguments, **keywords), hidden, layer)
            for make in (partial(lx.LazyLogits, head=head), head)
        )
        torch.testing.assert_close(found, expected)


def test_at_its_real_size_it_equals_torchs_own(monkeypatch):
    monkeypatch.undo()
    hidden, layer = torch.randn(200, 16, requires_grad=True), nn.Linear(16, 50_257)
    labels = torch.randint(50_257, (200,)).index_fill(0, torch.tensor(3), -100)
    nn.init.constant_(layer.bias, -100)  # as GPT-2's logits are
    found = value_and_gradients(
        lx.build_loss("ce", label_smoothing=0.1)(lx.LazyLogits(hidden, layer), labels), hidden, layer
    )
    hidden, layer = hidden.double(), layer.double()
    expected = value_and_gradients(F.cross_entropy(layer(hidden), labels, label_smoothing=0.1), hidden, layer)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "is_native"), [("linear", True), ("linear", False), ("capped", True)])
def test_it_keeps_the_autocast_under_which_it_was_made(dtype, kind, is_native, monkeypatch):
    monkeypatch.setattr(linear_head, "cpu_multiplies_bfloat16", lambda: is_native)
    monkeypatch.setitem(linear_head._TILE, "cpu", 7 * WIDTH)
    hidden, layer, labels = problem()
    with torch.autocast("cpu", dtype):
        lazy = lx.LazyLogits(hidden, HEADS[kind](layer))
        assert lazy.dtype is dtype
        whole = HEADS[kind](layer)(hidden)
    found, expected = (value_and_gradients(lx.build_loss("ce")(one, labels), hidden, layer) for one in (lazy, whole))
    torch.testing.assert_close(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=0.03, atol=0.01)


@pytest.mark.parametrize("kind", ["linear", "capped"])
def test_a_batch_of_padding_gives_every_parameter_a_gradient_of_zero(kind):
    hidden, layer, labels = problem()
    value = lx.build_loss("ce")(lx.LazyLogits(hidden, HEADS[kind](layer)), torch.full_like(labels, -100))
    assert (value, [one.any() for one in torch.autograd.grad(value, [hidden, *layer.parameters()])]) == (0, [False] * 3)


def test_weights_that_are_learned_and_second_derivatives():
    hidden, layer, labels = problem()
    loss, weights = lx.build_loss("ce", reduction="mean_with_sample_weight"), torch.rand(4, requires_grad=True)

    def derivatives(logits):
        (first,) = torch.autograd.grad(loss(logits, labels, weights), layer.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [hidden, weights, layer.weight])

    torch.testing.assert_close(derivatives(lx.LazyLogits(hidden, layer)), derivatives(layer(hidden)))
    with pytest.raises(RuntimeError, match="Give the head as a function"):
        torch.autograd.grad(loss(lx.LazyLogits(hidden, layer), labels), hidden, create_graph=True)


def test_torch_tells_whether_a_backward_pass_is_the_last():
    seen, value = [], torch.ones((), requires_grad=True)
    value.register_hook(lambda _: seen.append(keeps_graph()))
    value.exp().backward(retain_graph=True)
    value.exp().backward()
    assert seen == [True, False]


def test_torch_tells_whether_this_cpu_multiplies_bfloat16():
    assert hasattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported") or not torch.backends.mkldnn.is_available()


def test_anything_else_gets_the_whole_tensor():
    hidden, layer, labels = problem()
    whole, lazy = layer(hidden), partial(lx.LazyLogits, hidden, layer)
    uses = [
        lambda x: x[:, :-1].float().log_softmax(-1),
        lambda x: 1 - torch.cat([x, x]) / 2 + (x > 0).sum(),
        lambda x: F.cross_entropy(x.mT, labels) * x.size(-1) * len(x),
        lambda x: lx.build_loss("focal")(x, labels),
        lambda x: lx.build_loss("kld", teacher_logits=True, class_dim=-1)(whole / 2, x),
        lambda x: lx.build_loss(lambda outputs, _: torch.is_tensor(outputs) * outputs.mean())(x, labels),
        lambda x: lx.build_loss(lambda outputs, _: torch.is_tensor(outputs["x"]) * 1.0, whole=True)({"x": x}, labels),
        lambda x: lx.build_metric("auc", from_logits=True, average="weighted")(x, labels),
        lambda x: lx.build_metric(torchmetrics.text.Perplexity())(x, labels),
    ]
    torch.testing.assert_close([use(lazy()) for use in uses], [use(whole) for use in uses])
    assert torch.equal(copy.deepcopy(lx.LazyLogits(hidden.detach(), layer)).materialize(), whole)


@pytest.mark.parametrize("options", [{}, {"shift": 1}, {"ignore_index": 7}], ids=str)
@pytest.mark.parametrize("spec", [*TOP, "balanced_accuracy", "categorical_accuracy", "cohen_kappa", "ce"], ids=str)
def test_the_metrics_of_the_top_classes(spec, options, monkeypatch):
    forbid_whole_logits(monkeypatch.setattr)
    hidden, layer, _ = problem()
    with torch.no_grad():
        layer.weight[1], layer.bias[1] = layer.weight[0], layer.bias[0]  # a tie
    labels = (layer(hidden) + torch.randn(4, 5, CLASSES)).argmax(-1).roll(options.get("shift", 0), 1)
    mask, values = torch.rand(4, 5) < 0.8, []
    for logits in (lx.LazyLogits(hidden, layer), layer(hidden)):
        metric = lx.build_metric(spec, from_logits=True, **options)
        metric.update(logits, labels, mask=mask)
        metric.update(logits, labels.flip(0))  # which needs other rows and labels
        values.append(metric.compute())
    torch.testing.assert_close(*values)


def test_a_nan_shows_in_the_metrics_unless_it_is_ignored():
    hidden, layer, labels = problem()
    hidden = hidden.detach().index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(torch.nan))
    for is_ignored in (False, True):
        metrics = lx.MetricsContainer(TOP, from_logits=True)
        metrics.update(lx.LazyLogits(hidden, layer), labels, mask=~hidden.isnan().any(-1) if is_ignored else None)
        assert {value.isnan().item() for value in metrics.compute().values()} == {not is_ignored}


@pytest.mark.parametrize(
    ("hidden", "head", "words"),
    [
        ((torch.ones(2, 6),), nn.Linear(6, 3), "hidden is a tuple"),
        (torch.ones(2, 6).long(), nn.Linear(6, 3), "hidden is a Tensor of torch.int64"),
        (torch.ones(2, 6), nn.Linear(6, 3).weight, "head is a Parameter. Give the layer itself"),
        (torch.ones(2, 5), nn.Linear(6, 3), r"shape \(2, 5\), but the head takes 6 features"),
        (torch.ones(2, 5), nn.Sequential(nn.Linear(6, 3)), r"the head fails on hidden values of shape \(2, 5\)"),
        (torch.ones(2, 6).double(), nn.Linear(6, 3), "the head fails on hidden values"),
        (torch.ones(2, 6), lambda rows: rows.sum(0, keepdim=True), "a row of logits for each row"),
        (torch.ones(2, 6), lambda rows: (rows, rows), "It must give a tensor"),
        (torch.ones(3, 6), nn.Linear(6, 3), r"outputs of shape \(3, 3\) don't fit targets of shape \(2,\)"),
        (torch.ones(2, 6), nn.Linear(6, 2), "the labels run from 0 to 2, but the outputs have 2 classes"),
    ],
)
def test_what_does_not_fit_is_refused(hidden, head, words):
    with pytest.raises(ValueError, match=words):
        lx.build_loss("ce")(lx.LazyLogits(hidden, head), torch.tensor([0, 2]))


MIXERS = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True),
    "recurrent": lambda: lambda rows, layer=nn.GRU(WIDTH, WIDTH): layer(rows)[0],  # noqa: B008
    "centred": lambda: lambda rows: rows - rows.mean(0),
    "looks ahead": lambda: lambda rows: rows + rows.roll(-1, 0),
}


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("make", MIXERS.values(), ids=MIXERS)
def test_a_head_that_mixes_its_rows_is_refused(make, is_narrow):
    (hidden, layer, _), mixer = problem(), make()
    with torch.autocast("cpu", enabled=is_narrow), pytest.raises(ValueError, match="depend on other rows"):
        lx.LazyLogits(hidden, lambda rows: layer(mixer(rows)))


@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_head_that_each_call_changes_is_refused_and_the_advice_works(normed):
    hidden, layer, labels = problem()
    twin = copy.deepcopy(normed(layer))
    with pytest.raises(ValueError, match="spectral norm"):
        lx.build_loss("ce")(lx.LazyLogits(hidden, layer), labels)
    if normed is parametrizations.spectral_norm:
        head = partial(F.linear, weight=copy.deepcopy(twin).weight, bias=twin.bias)
        found = lx.build_loss("ce")(lx.LazyLogits(hidden, head), labels)
        torch.testing.assert_close(found, F.cross_entropy(twin(hidden).mT, labels))


def test_trying_a_head_leaves_its_dropout_and_its_first_weights_as_they_would_be():
    hidden, results = problem()[0], []
    for is_lazy in (True, False):
        torch.manual_seed(0)
        head = nn.Sequential(nn.LazyLinear(8), nn.Dropout(inplace=True), nn.Linear(8, CLASSES))
        results.append((lx.LazyLogits(hidden, head).materialize() if is_lazy else head(hidden), torch.rand(3)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_head_may_rule_classes_out():
    hidden, layer, labels = problem()
    barred = torch.zeros(CLASSES).index_fill(0, torch.tensor(0), -torch.inf)
    found = lx.build_loss("ce")(lx.LazyLogits(hidden, lambda rows: layer(rows) + barred), labels.clamp(min=1))
    torch.testing.assert_close(found, F.cross_entropy((layer(hidden) + barred).mT, labels.clamp(min=1)))


@pytest.mark.parametrize("trained", ["weight", "bias"])
@pytest.mark.parametrize("kind", ["linear", "capped"])
def test_after_an_update_only_what_is_already_known_is_given(kind, trained):
    hidden, layer, labels = problem()
    head = HEADS[kind](layer)
    whole, scored, kept = head(hidden).detach(), lx.LazyLogits(hidden, head), lx.LazyLogits(hidden, head)
    kept.materialize()
    lx.build_loss("ce")(scored, labels).backward()
    torch.optim.AdamW([getattr(layer, trained)], 1e-5, fused=True).step()  # which no version counter sees
    assert torch.equal(kept, whole)
    torch.testing.assert_close(lx.build_metric("perplexity")(scored, labels), F.cross_entropy(whole.mT, labels).exp())
    for use in (lambda: scored.argmax(-1), lambda: lx.build_metric("top_k_accuracy")(scored, labels)):
        with pytest.raises(ValueError, match="the head has changed since these logits were made"):
            use()


class Bigram(lx.SupervisedMixin, L.LightningModule):
    """Its head is tied to its embedding. The second term has other counts, and so its own backward passes."""

    def __init__(self, is_lazy, kind="linear", tied=True, metrics=TOP):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        if tied:
            self.head.weight = self.embedding.weight
        self.is_lazy, self.kind = is_lazy, kind
        self.set_optimizer({"name": "sgd", "lr": 0.5})
        self.set_loss({"name": "cross_entropy", "class_dim": -1, **OPTIONS["all"]})
        self.set_metrics(metrics)

    def unpack_batch(self, batch):
        return batch[0], batch[0].where(batch[0] > 1, -100)

    def forward(self, tokens):
        hidden, head = self.embedding(tokens).tanh(), HEADS[self.kind](self.head)
        return lx.LazyLogits(hidden, head) if self.is_lazy else head(hidden)

    def extra_losses(self, outputs, batch):
        return {"size": (self.embedding(batch[0]).square().mean(), (batch[0] > 3).sum())}


def text(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return loader([(torch.randint(6, (4, 5), generator=generator),) for _ in range(4)])


def fitted(trainer, model, seed=0):
    trainer.fit(model, text(seed), text(5))
    return {key: full_tensor(value).cpu() for key, value in (model.state_dict() | trainer.callback_metrics).items()}


def scaler():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**12))}


@pytest.mark.parametrize("kind", ["linear", "capped"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict, 1e-5),
        (partial(dict, accumulate_grad_batches=3, gradient_clip_val=1.0), 1e-5),
        (partial(dict, precision="bf16-mixed"), 3e-2),
        (partial(dict, precision="bf16-true"), 1e-1),
        (scaler, 3e-3),
    ],
    ids=["plain", "accumulated", "bf16-mixed", "bf16-true", "scaler"],
)
def test_a_fit_makes_the_same_updates_and_logs(options, tolerance, kind, monkeypatch):
    forbid_whole_logits(monkeypatch.setattr)
    metrics = TOP if tolerance < 1e-4 else ["perplexity"]
    found, expected = (
        fitted(make_trainer(max_epochs=2, **options()), Bigram(one, kind, metrics=metrics)) for one in (True, False)
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


class OwnSteps(Bigram):
    def training_step(self, batch):
        tokens, labels = self.unpack_batch(batch)
        loss = self.compute_loss(logits := self(tokens), labels)
        self.update_metrics(logits, labels)
        return loss

    validation_step = training_step


class ReadsLate(Bigram):
    def training_step(self, batch):
        tokens, labels = self.unpack_batch(batch)
        return {"loss": self.compute_loss(logits := self(tokens), labels), "logits": logits.detach()}

    def on_train_batch_end(self, outputs, *_):
        outputs["logits"].softmax(-1)


@pytest.mark.parametrize("kind", ["linear", "capped"])
def test_a_hook_never_gets_the_logits_of_updated_weights(kind):
    with pytest.raises(ValueError, match=r"call materialize\(\) first"):
        fitted(make_trainer(max_epochs=1), ReadsLate(True, kind))


@pytest.mark.parametrize("model", [Bigram, OwnSteps])
def test_the_rows_that_count_go_through_the_head_once(model, monkeypatch):
    rows, summarize = [], head_pass._summarize
    monkeypatch.setattr(
        head_pass, "_summarize", lambda logits, *rest: rows.append(len(logits)) or summarize(logits, *rest)
    )
    fitted(make_trainer(max_epochs=1), model(True))
    assert sum(rows) == sum((batch[0][:, 1:] > 1).sum() for seed in (0, 5) for batch in text(seed))


def test_targets_that_change_between_the_loss_and_a_metric_are_scored_anew():
    hidden, layer, labels = problem()
    lazy, perplexity = lx.LazyLogits(hidden, layer), lx.build_metric("perplexity")
    lx.build_loss("ce")(lazy, labels)
    torch.testing.assert_close(perplexity(lazy, labels.fill_(3)), F.cross_entropy(layer(hidden).mT, labels).exp())


@pytest.mark.parametrize("kind", ["linear", "capped"])
def test_no_cycle_keeps_a_batch(kind):
    gc.disable()
    try:
        hidden, layer, labels = problem()
        lx.build_loss("ce")(lx.LazyLogits(hidden, HEADS[kind](layer)), labels).backward()
        reference = weakref.ref(hidden)
        del hidden
        assert reference() is None
    finally:
        gc.enable()


def test_predictions_are_tensors():
    found, expected = (make_trainer().predict(Bigram(is_lazy), text()) for is_lazy in (True, False))
    torch.testing.assert_close(found, expected)
    tokens = torch.arange(5)
    torch.testing.assert_close(*(lx.predict_one(Bigram(is_lazy), tokens).output for is_lazy in (True, False)))


@pytest.mark.slow
def test_it_resumes_exactly():
    lx.check_resume(lambda callbacks: fitted(make_trainer(max_epochs=2, callbacks=callbacks), Bigram(True)), steps=[2])


@pytest.mark.two_ranks
def test_under_ddp():
    use_chunks()
    for kind in ("linear", "capped"):
        models = Bigram(True, kind), Bigram(False, kind)
        torch.testing.assert_close(*(fitted(ranks.ddp(accumulate_grad_batches=2), one, ranks.rank()) for one in models))


class Body(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.embedding, self.head, self.is_lazy = module.embedding, module.head, module.is_lazy

    def forward(self, tokens):
        hidden = self.embedding(tokens).tanh()
        return lx.LazyLogits(hidden, self.head) if self.is_lazy else self.head(hidden)


class Sharded(Bigram):
    extra_losses = lx.SupervisedMixin.extra_losses

    def __init__(self, is_lazy, kind, layout):
        super().__init__(is_lazy, kind, tied=layout not in ("own", "nested"))
        self.layout = layout

    def configure_model(self):
        shard = partial(fully_shard, mesh=self.device_mesh["data_parallel"])
        if self.layout == "own":
            shard(self.embedding), shard(self.head)
        else:
            if self.layout == "nested":
                shard(self.head)
            self.body = shard(Body(self), reshard_after_forward=self.layout == "ended")
            del self.embedding, self.head

    def forward(self, tokens):
        return super().forward(tokens) if self.layout == "own" else self.body(tokens)


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_under_fsdp2_where_the_ranks_have_other_numbers_of_rows():
    use_chunks()
    forbid_whole_logits()
    for kind, layout in (("linear", "own"), ("capped", "own"), ("linear", "root"), ("linear", "nested")):
        models = Sharded(True, kind, layout), Sharded(False, kind, layout)
        found, expected = (fitted(ranks.fsdp(accumulate_grad_batches=2), one, ranks.rank()) for one in models)
        torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="give it a fully_shard of its own"):
        fitted(ranks.fsdp(), Sharded(True, "linear", "ended"))


@pytest.mark.in_child
@pytest.mark.parametrize("like", ["cuda", "mps"])
def test_on_an_accelerator_it_never_waits(like):
    expected = {
        kind: fitted(make_trainer(max_epochs=2), Bigram(False, kind, False, TOP[:4])) for kind in ("linear", "capped")
    }
    use_chunks()
    install(like)
    for kind in expected:
        with pytest.raises(ValueError, match="the head has changed"):
            fitted(make_device_trainer(max_epochs=1), ReadsLate(True, kind, False, TOP[:4]))
    forbid_whole_logits()
    for kind, values in expected.items():
        torch.testing.assert_close(
            fitted(make_device_trainer(max_epochs=2), Bigram(True, kind, False, TOP[:4])), values
        )


@pytest.mark.in_child
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # torch's, at a graph break
def test_compiled():
    use_chunks()
    forbid_whole_logits()
    for make in (Bigram, OwnSteps):
        expected, graphs = fitted(make_trainer(max_epochs=2), make(False)), []

        def backend(graph, _, graphs=graphs):
            graphs.append(graph)
            return graph

        model = make(True)
        make_trainer(max_epochs=2).fit(torch.compile(model, backend=backend), text(), text(5))
        torch.testing.assert_close(model.state_dict(), {key: expected[key] for key in model.state_dict()})
        assert 1 <= len(graphs) <= 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_it_takes_a_fraction_of_the_memory_of_its_logits(dtype, monkeypatch):
    monkeypatch.undo()
    hidden, layer = torch.randn(32_768, 256, device="cuda", requires_grad=True), nn.Linear(256, 50_257, device="cuda")
    labels = torch.randint(50_257, (32_768,), device="cuda")
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        expected = value_and_gradients(30 * F.cross_entropy(layer(hidden), labels), hidden, layer)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = value_and_gradients(30 * lx.build_loss("ce")(lx.LazyLogits(hidden, layer), labels), hidden, layer)
    assert torch.cuda.max_memory_allocated() - before < 0.4 * 32_768 * 50_257 * dtype.itemsize
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.01 * expected[1][1].abs().max().item())
