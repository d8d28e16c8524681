"""The blank of `ctc`, the classes of the overlap losses, and the teacher of `kld`, against torch's own formulas."""

import pytest
import torch
from torch.nn import functional as F

import lightning_extras as lx


@pytest.mark.parametrize(
    ("options", "blank", "padding"),
    [({}, 0, 0), ({"blank": 4}, 4, 4), ({"blank": -1}, 4, -100), ({"blank": 2, "ignore_index": 9}, 2, 9)],
)
def test_ctc_with_any_blank_and_with_input_lengths(options, blank, padding):
    logits, frames = torch.randn(2, 9, 5, requires_grad=True), torch.tensor([9, 6])
    a, b, c = [label for label in range(5) if label != blank][:3]
    labels = torch.tensor([[a, b, c], [c, a, padding]])
    logs = logits.log_softmax(-1).transpose(0, 1)
    right = F.ctc_loss(logs, torch.tensor([a, b, c, c, a]), frames, torch.tensor([3, 2]), blank, "none").mean()
    found = lx.build_loss("ctc", **options)(logits, labels, mask=torch.arange(9) < frames[:, None])
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, logits)], [right, *torch.autograd.grad(right, logits)]
    )


@pytest.mark.parametrize(
    ("options", "labels", "mask", "words"),
    [
        ({}, [1, 0, 2], None, "a label follows padding or the blank, which is class 0. Set `blank`"),
        ({"blank": 5}, [1, 2, 3], None, "blank: is 5, but there are 5 classes"),
        ({}, [1, 2, 0], [[False] + [True] * 8], "the mask leaves out a frame before one that counts"),
    ],
)
def test_ctc_refuses_what_it_would_misread(options, labels, mask, words):
    with pytest.raises(ValueError, match=words):
        lx.build_loss("ctc", **options)(torch.randn(1, 9, 5), torch.tensor([labels]), mask=mask)


@pytest.mark.parametrize(("name", "alpha", "beta"), [("dice", 0.5, 0.5), ("jaccard", 1, 1), ("tversky", 0.5, 0.5)])
@pytest.mark.parametrize("axis", [None, [0, 2, 3], [2, 3], [1, 2, 3]], ids=str)
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"include_background": False}, [0, 1, 1]),
        ({"weight": [1, 2, 5]}, [1, 2, 5]),
        ({"include_background": False, "weight": [2, 5]}, [0, 2, 5]),
        ({"include_background": False, "weight": [9, 2, 5]}, [0, 2, 5]),
    ],
    ids=str,
)
def test_the_classes_of_an_overlap_loss(name, alpha, beta, axis, options, weights):
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    labels[0, 0] = 255
    known, weights = (labels != 255)[:, None], torch.tensor(weights).view(1, 3, 1, 1)
    probs, rows = logits.softmax(1) * known, F.one_hot(labels.clamp(max=2), 3).movedim(-1, 1) * known
    axes = axis or [0, 1, 2, 3]
    factor, shares = (weights, torch.ones(())) if 1 in axes else (1, weights.sum(axes))
    hits, extra, missed = ((factor * part).sum(axes) for part in (probs * rows, probs * (1 - rows), (1 - probs) * rows))
    each = 1 - hits / (hits + alpha * extra + beta * missed)
    loss = lx.build_loss(name, axis=axis, from_logits=True, ignore_index=255, **options)
    torch.testing.assert_close(loss(logits, labels), (each * shares).sum() / shares.expand_as(each).sum())


def test_the_background_of_probabilities_with_the_classes_last():
    probs, rows = torch.rand(2, 6, 3).softmax(-1), F.one_hot(torch.randint(3, (2, 6)), 3).float()
    found = lx.build_loss("dice", include_background=False, class_dim=-1)(probs, rows, torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(found, lx.build_loss("dice")(probs[..., 1:], rows[..., 1:], torch.tensor([1.0, 2.0])))


@pytest.mark.parametrize(
    ("options", "shape", "words"),
    [
        ({"include_background": False}, (2, 1, 4, 4), "need a class axis"),
        ({"weight": [1, 2]}, (2, 3, 4, 4), "weight: has 2 numbers, but there are 3 classes"),
        ({"weight": [0, 0, 0]}, (2, 3, 4, 4), "not only zeros"),
        ({"include_background": False, "weight": [1, 0, 0]}, (2, 3, 4, 4), "only the background"),
    ],
)
def test_classes_that_do_not_fit_are_refused(options, shape, words):
    with pytest.raises(ValueError, match=words):
        lx.build_loss("dice", from_logits=True, **options)(torch.randn(shape), torch.zeros(2, 4, 4).long())


@pytest.mark.parametrize("temperature", [1, 4, 0.5])
@pytest.mark.parametrize("given", ["logits", "probabilities", "teacher's probabilities"])
def test_kld_distils_a_teacher(temperature, given):
    student, teacher, mask = torch.randn(2, 5, 7, requires_grad=True), 3 * torch.randn(2, 5, 7), torch.rand(2, 5) < 0.7
    teacher[..., 0] = -torch.inf
    logs, rows = (student[mask] / temperature).log_softmax(-1), (teacher[mask] / temperature).softmax(-1)
    right = F.kl_div(logs, rows, reduction="batchmean") * temperature**2
    options = {"logits": {"teacher_logits": True}, "probabilities": {}}.get(given, {"from_logits": True})
    loss = lx.build_loss("kld", temperature=temperature, class_dim=-1, **options)
    outputs = student.softmax(-1) if given == "probabilities" else student
    found = loss(outputs, teacher if given == "logits" else teacher.softmax(-1), mask=mask)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, student)], [right, *torch.autograd.grad(right, student)]
    )


@pytest.mark.parametrize(
    ("options", "words"), [({"temperature": 0}, "must be above 0"), ({"teacher_logits": True}, "targets are labels")]
)
def test_kld_refuses_a_bad_teacher(options, words):
    with pytest.raises(ValueError, match=words):
        lx.build_loss("kld", **options)(torch.randn(2, 3), torch.tensor([0, 1]))
