"""The cross-entropy in chunks, against torch's own in float64 and against the ordinary path."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_extras as lx
from lightning_extras.losses import large_logits
from lightning_extras.outputs import head_pass
from tests.support import make_trainer, ranks
from tests.support.accelerator import install, make_device_trainer, no_waits
from tests.support.regression import loader

CLASSES = 300
WEIGHT = torch.rand(CLASSES, generator=torch.Generator().manual_seed(0)) + 0.5
OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "weights": {"weight": WEIGHT},
    "all": {"weight": WEIGHT, "label_smoothing": 0.1, "z_loss": 0.01, "shift": 1},
    "ignored class": {"ignore_index": 7, "z_loss": 0.01, "reduction": "sum"},
    "unreduced": {"reduction": "none", "shift": 2},
}
ARRANGEMENTS = {
    "rows": lambda x: x,
    "a slice": lambda x: torch.cat([x, x], 1)[:, :5],
    "classes second": lambda x: x.transpose(1, 2),
}


def use_chunks(patch=setattr):
    """Make three rows a chunk, so that these small logits count as large."""
    patch(head_pass, "CHUNK", {"cpu": 3 * CLASSES, "other": 3 * CLASSES})


@pytest.fixture
def chunks(monkeypatch):
    use_chunks(monkeypatch.setattr)


def problem(dtype=torch.float32):
    labels = torch.randint(CLASSES, (4, 5))
    labels[0, 3:] = 7
    return (3 * torch.randn(4, 5, CLASSES) + 20).to(dtype), labels


def value_and_gradient(loss, logits, *arguments, arrange=ARRANGEMENTS["rows"], **keywords):
    logits = logits.clone().requires_grad_()
    value = loss(arrange(logits), *arguments, **keywords)
    return value.detach(), torch.autograd.grad(value.square().sum(), logits)[0]


def is_chunked(value):
    nodes, found = [value.grad_fn], False
    while nodes and not found:
        found = "RowCosts" in (node := nodes.pop()).name()
        nodes += [following for following, _ in node.next_functions if following is not None]
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_values_and_gradients_are_those_of_the_ordinary_path(options, arrange, dtype, monkeypatch):
    (logits, labels), mask, weights = problem(dtype), torch.rand(4, 5) < 0.8, torch.rand(4)
    holed = logits.masked_fill(~mask[..., None], torch.nan) if "shift" not in options else logits
    calls = [(logits, labels), (holed, labels, weights)]
    loss = lx.build_loss("cross_entropy", **options)

    def results():
        masks = ({}, {"mask": mask})
        return [value_and_gradient(loss, *call, arrange=arrange, **one) for call, one in zip(calls, masks, strict=True)]

    expected = results()
    use_chunks(monkeypatch.setattr)
    assert is_chunked(loss(arrange(logits.clone().requires_grad_()), labels))
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype is torch.float32 else {}
    torch.testing.assert_close(results(), expected, **tolerance)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_at_its_real_size_it_equals_torchs_own(smoothing):
    logits, labels = 5 * torch.randn(12, 50_257), torch.randint(50_257, (12,)).index_fill(0, torch.tensor(3), -100)
    loss = lx.build_loss("cross_entropy", label_smoothing=smoothing)
    assert is_chunked(loss(logits.clone().requires_grad_(), labels))
    expected = value_and_gradient(nn.CrossEntropyLoss(label_smoothing=smoothing), logits.double(), labels)
    torch.testing.assert_close(
        value_and_gradient(loss, logits, labels), expected, check_dtype=False, rtol=2e-5, atol=1e-9
    )


def test_ruled_out_classes_and_a_batch_of_padding(chunks):
    logits, labels = problem()
    logits[..., 0], labels = -torch.inf, labels.clamp(min=1)
    loss = lx.build_loss("cross_entropy")
    expected = value_and_gradient(lambda x, y: F.cross_entropy(x.transpose(1, 2), y), logits, labels)
    torch.testing.assert_close(value_and_gradient(loss, logits, labels), expected)
    value, gradient = value_and_gradient(loss, logits, torch.full_like(labels, -100))
    assert (value.item(), gradient.any().item()) == (0, False)


def test_a_label_out_of_range_in_a_later_batch_raises(chunks):
    (logits, labels), loss = problem(), lx.build_loss("cross_entropy")
    loss(logits, labels)
    with pytest.raises(ValueError, match="the labels run from"):
        loss(logits, labels + CLASSES)


def test_second_derivatives_and_transforms(monkeypatch):
    (logits, labels), mask = problem(torch.float64), torch.rand(4, 5) < 0.8
    loss = lx.build_loss("cross_entropy", **OPTIONS["all"])

    def function(x):
        return loss(x, labels, mask=mask)

    def derivatives():
        direction = logits.sin()
        product = torch.autograd.functional.vhp(function, logits, direction)[1]
        return product, torch.func.grad(function)(logits), torch.func.vmap(function)(torch.stack([logits, direction]))

    function(logits)  # the checks of the first batch read its values
    expected = derivatives()
    use_chunks(monkeypatch.setattr)
    torch.testing.assert_close(derivatives(), expected)


def test_labels_under_vmap_are_not_read():
    loss, logits, labels = lx.build_loss("cross_entropy"), torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [1, -100, 3]])
    expected = torch.stack([loss(*batch) for batch in zip(logits, labels, strict=True)])
    torch.testing.assert_close(torch.func.vmap(loss)(logits, labels), expected)


class Bigram(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES))
        self.set_optimizer({"name": "sgd", "lr": 0.5})
        self.set_loss({"name": "cross_entropy", "shift": 1, **options})
        self.set_metrics(["accuracy", "perplexity"])

    def forward(self, x):
        return self.net(x)

    def unpack_batch(self, batch):
        return batch[0], batch[0], None, (batch[0] > 0).long()


def text(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return loader([(torch.randint(6, (4, 5), generator=generator),) for _ in range(4)])


def fitted(trainer, seed=0, **options):
    trainer.fit(model := Bigram(**options), text(seed), text(5))
    return {key: value.cpu() for key, value in (model.state_dict() | trainer.callback_metrics).items()}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.1}], ids=["plain", "weighted"])
def test_a_fit_logs_the_same_and_its_perplexity_shares_the_losses_work(options, precision, monkeypatch):
    settings = {"max_epochs": 2, "precision": precision, "accumulate_grad_batches": 2}
    expected, calls, forward = fitted(make_trainer(**settings), **options), [], large_logits._RowCosts.forward
    use_chunks(monkeypatch.setattr)
    monkeypatch.setattr(large_logits._RowCosts, "forward", lambda *given: calls.append(0) or forward(*given))
    torch.testing.assert_close(fitted(make_trainer(**settings), **options), expected, rtol=1e-4, atol=1e-5)
    assert len(calls) == 16


def test_logits_that_an_override_changes_in_place_are_scored_anew(chunks):
    class Flattening(Bigram):
        def update_metrics(self, outputs, targets, **keywords):
            super().update_metrics(outputs.zero_(), targets, **keywords)

    (logged,) = make_trainer().validate(Flattening(), text(), verbose=False)
    assert logged["val_perplexity"] == pytest.approx(CLASSES)


@pytest.mark.slow
def test_it_resumes_exactly(chunks):
    lx.check_resume(lambda callbacks: fitted(make_trainer(max_epochs=2, callbacks=callbacks)), steps=[2])


@pytest.mark.two_ranks
def test_on_two_ranks():
    expected = fitted(ranks.ddp(), ranks.rank())
    use_chunks()
    torch.testing.assert_close(fitted(ranks.ddp(), ranks.rank()), expected)


@pytest.mark.in_child
@pytest.mark.parametrize("like", ["cuda", "mps"])
def test_on_the_accelerator_it_never_waits(like):
    options = {key: value for key, value in OPTIONS["all"].items() if key != "shift"}
    expected = fitted(make_trainer(max_epochs=2), **options)
    use_chunks()
    device = install(like)
    torch.testing.assert_close(fitted(make_device_trainer(max_epochs=2), **options), expected)
    logits, labels = (tensor.to(device) for tensor in problem(torch.bfloat16))
    (loss := lx.build_loss("cross_entropy"))(logits, labels)
    with no_waits():
        value = loss(logits.requires_grad_(), labels)
        value.backward()
    assert is_chunked(value)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_it_takes_little_more_memory_than_its_gradient(dtype):
    logits, labels = (
        torch.randn(8192, 50_257, device="cuda", dtype=dtype),
        torch.randint(50_257, (8192,), device="cuda"),
    )
    expected = value_and_gradient(lambda x, y: F.cross_entropy(x.float(), y), logits, labels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + logits.nbytes  # with the copy that gets the gradient
    found = value_and_gradient(lx.build_loss("cross_entropy"), logits, labels)
    assert torch.cuda.max_memory_allocated() - before < 1.3 * logits.nbytes
    torch.testing.assert_close(found, expected)
