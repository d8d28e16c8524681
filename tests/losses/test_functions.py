"""The user's own losses that need the shape of a batch: `whole`, an `ignore_index` attribute, and the warning."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import lightning_extras as lx

CE = {"name": "ce", "ignore_index": 255}


def maps():
    logits, labels = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    labels[0, 0] = 255
    return logits, labels


def dice_of_each_image(logits, labels):
    known = (labels != 255).unsqueeze(1)
    scores, rows = logits.softmax(1) * known, F.one_hot(labels % 255, 3).movedim(-1, 1) * known
    return 1 - 2 * (scores * rows).flatten(1).sum(1) / (scores.square() + rows).flatten(1).sum(1)


def mean_dice(logits, labels):
    return dice_of_each_image(logits, labels).mean()


class Dice(nn.Module):
    ignore_index = 255

    def forward(self, logits, labels):
        return mean_dice(logits, labels)


@pytest.mark.parametrize("own", [{"name": mean_dice, "whole": True}, {"name": dice_of_each_image, "whole": True}, Dice])
def test_a_spatial_loss_can_keep_its_shape(own):
    logits, labels = maps()
    expected = F.cross_entropy(logits, labels, ignore_index=255) + mean_dice(logits, labels)
    assert_close(lx.build_loss("sum", terms={"ce": CE, "own": own})(logits, labels), expected)


@pytest.mark.parametrize("own", [mean_dice, dice_of_each_image])
def test_a_spatial_loss_that_would_be_flattened_or_lose_samples_asks_for_whole(own):
    with pytest.raises(ValueError, match="whole: true"):
        lx.build_loss(own, ignore_index=255)(*maps())
    lx.build_loss(own, ignore_index=255, whole=False)(*maps())


def test_a_metric_raises_only_if_flattening_changes_it():
    lx.build_metric(lambda x, y: (x.argmax(1) == y).float().mean(), ignore_index=255)(*maps())
    with pytest.raises(ValueError, match="flattened"):
        lx.build_metric(mean_dice, ignore_index=255)(*maps())


def test_a_loss_with_its_own_ignore_index_gets_that_label_where_nothing_counts():
    class Own(nn.CrossEntropyLoss):
        def forward(self, logits, labels):
            assert logits.ndim == 4
            return super().forward(logits, labels)

    (logits, labels), mask = maps(), torch.rand(2, 4, 5) > 0.3
    kept = mask & (labels != 255)
    spoilt = logits.where(mask.unsqueeze(1), torch.nan)
    result = lx.build_loss(Own(), ignore_index=255).evaluate(spoilt, labels.byte(), None, mask)
    assert_close((result.value, result.size), (F.cross_entropy(logits.movedim(1, -1)[kept], labels[kept]), kept.sum()))
    nothing = lx.build_loss(Dice())(logits, labels, mask=torch.zeros(2))
    assert_close((nothing, *torch.autograd.grad(nothing, logits)), (torch.tensor(0.0), torch.zeros_like(logits)))


def test_a_whole_loss_gets_the_very_objects_whatever_their_form():
    seen = []

    def detection(outputs, targets):
        seen.append((outputs, targets))
        return sum(box.sum() for box in outputs["boxes"])

    losses = lx.LossesContainer({"name": detection, "whole": True}, 2)
    for images in (3, 1):
        outputs = {"boxes": [torch.ones(1, dtype=torch.bfloat16)] * images, "note": "text"}
        targets = [{"boxes": torch.zeros(7, 4)}] * images
        assert losses(outputs, targets) == 2 * images
        assert seen[-1][0] is outputs and seen[-1][1] is targets
    assert losses.compute() == {"loss": 2 * (3 * 3 + 1 * 1) / 4}


def test_a_whole_loss_can_take_a_part_of_the_outputs():
    def gaussian(outputs, targets):
        return F.gaussian_nll_loss(outputs[0], targets, outputs[1])

    config = {"size": {"name": gaussian, "whole": True}, "weight": "mse"}
    mean, variance, size, weight = torch.rand(4, 6)
    outputs, losses = {"size": (mean, variance), "weight": weight}, lx.LossesContainer(config, {"size": 3})
    losses(outputs, {"size": size, "weight": size})
    parts = {"size_loss": F.gaussian_nll_loss(mean, size, variance), "weight_loss": F.mse_loss(weight, size)}
    assert_close(losses.compute(), {"loss": 3 * parts["size_loss"] + parts["weight_loss"], **parts})
    with pytest.raises(ValueError, match="share a whole loss"):
        lx.LossesContainer(config, {"size_2": 3})(outputs, size)
    with pytest.raises(ValueError, match="some of its terms are whole"):
        lx.LossesContainer({"name": "sum", "terms": config})(outputs, size)
    with pytest.raises(ValueError, match="can't take a mask"):
        losses(outputs, size, mask=torch.ones(6))


def test_an_argument_with_the_name_of_a_shared_option_reaches_the_function():
    def own(outputs, targets, shift=0, whole=None, **others):
        return outputs.mean() + shift + whole

    assert lx.build_loss(own, shift=2, whole=3)(torch.zeros(2, 4), torch.zeros(2, 4)) == 5


def test_the_trial_of_a_loss_leaves_its_statistics_and_the_random_state_alone():
    class Noisy(nn.Module):
        calls = 0

        def forward(self, logits, labels):
            self.calls += 1
            return F.cross_entropy(logits, labels) * torch.rand(())

    logits, labels = maps()
    loss = lx.build_loss(noisy := Noisy(), ignore_index=255)
    loss(logits, labels % 255)
    noisy.calls = 0
    torch.manual_seed(0)
    value = loss(logits, labels)
    torch.manual_seed(0)
    assert_close(value, F.cross_entropy(logits, labels, ignore_index=255) * torch.rand(()))
    assert noisy.calls == 1
