"""Updates and logged values are those of one big batch, whatever form the batches have and however they are split."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from sklearn.metrics import jaccard_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer, on_cpu
from tests.support.ranks import ddp, rank
from tests.support.resuming import At, expect_crash

CLASSES, LONGEST = 3, 6


class Graphs:
    """Joins its samples along one axis, as the batches of graph libraries do."""

    def __init__(self, samples):
        self.num_graphs, self.sizes = len(samples), [len(x) for x, _ in samples]
        self.x, self.tags = map(torch.cat, zip(*samples, strict=True))


def padded(x, tags):
    return F.pad(x, (0, 0, 0, LONGEST - len(x))), F.pad(tags, (0, LONGEST - len(x)), value=-100)


def as_dicts(samples):
    return [{"x": x, "tags": tags} for x, tags in samples]


def as_lists(samples):
    return [x for x, _ in samples], [tags for _, tags in samples]


def as_packed(samples):
    return [pack_sequence(column, enforce_sorted=False) for column in as_lists(samples)]


# How each form is collated, and how to get its inputs and its tags back, by sample.
FORMS = {
    "stacked": (None, tuple),
    "mapping": (None, lambda batch: (batch["x"], batch["tags"])),
    "ready": (None, tuple),
    "lists": (as_lists, tuple),
    "pairs": (list, as_lists),
    "dicts": (as_dicts, lambda batch: as_lists([(one["x"], one["tags"]) for one in batch])),
    "detection": (lambda all: (as_lists(all)[0], as_dicts(all)), lambda b: (b[0], [one["tags"] for one in b[1]])),
    "packed": (as_packed, lambda batch: tuple(map(unpack_sequence, batch))),
    "graphs": (Graphs, lambda batch: (batch.x.split(batch.sizes), batch.tags.split(batch.sizes))),
}


@dataclass(frozen=True)
class Case:
    seed: int = 0
    form: str = "stacked"
    terms: tuple = ("tags",)  # the configured loss, and the extra terms "energy" (bare) and "size" (with a count)
    is_flat: bool = False  # whether the outputs have one row for each position
    weight: float = 1.0  # of "size"
    batch_size: int = 2
    accumulate: int = 2
    ranks: int = 1
    crashes: bool = False

    @classmethod
    def draw(cls, seed, ranks=1, forms=tuple(FORMS)):
        pick = random.Random(seed).choice
        accumulate = pick([1, 2, 3])
        terms = [("tags",), ("energy", "size"), ("tags", "size"), ("size",)]
        # Under accumulation, a bare term beside a configured loss is weighted with its batch.
        terms = pick([("tags", "energy", "size")] if accumulate == 1 else terms)
        flags = pick([False, True]), pick([1.0, 0.25]), pick([1, 2, 3, 4])
        return cls(seed, forms[seed % len(forms)], terms, *flags, accumulate, ranks, pick([False, True]))

    def samples(self, count):
        generator, samples = torch.Generator().manual_seed(self.seed + count), []
        for _ in range(count):
            length = int(torch.randint(1, LONGEST + 1, (), generator=generator))
            tags = torch.randint(-1, CLASSES, (length,), generator=generator)
            samples.append((torch.randn(length, 4, generator=generator), tags.masked_fill(tags < 0, -100)))
        return samples

    def loader(self, samples, *, is_training=False):
        if self.form in ("stacked", "mapping", "ready"):
            samples = [padded(*sample) for sample in samples]
        items, size = as_dicts(samples) if self.form == "mapping" else samples, self.batch_size
        if self.form == "ready":
            items, size = list(DataLoader(samples, size)), None
        is_split = is_training and self.ranks > 1  # Lightning's own sampler would shuffle
        sampler = DistributedSampler(items, self.ranks, rank(), shuffle=False) if is_split else None
        return DataLoader(items, size, sampler=sampler, collate_fn=FORMS[self.form][0])


def make_net():
    torch.manual_seed(0)
    return nn.Linear(4, CLASSES)


class Tagger(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.net = case, make_net()
        self.set_optimizer({"name": "sgd", "lr": 0.5})
        loss = {"name": "ce", "class_dim": -1} if "tags" in case.terms else None
        self.set_loss(loss, weights={"size": case.weight} if "size" in case.terms else None)
        self.set_metrics([{"name": "accuracy", "class_dim": -1}])

    def columns(self, batch):
        x, tags = FORMS[self.case.form][1](batch)
        return pad_sequence(list(x), batch_first=True), pad_sequence(list(tags), True, -100)

    def unpack_batch(self, batch):
        x, tags = self.columns(batch)
        return (x.flatten(0, 1), tags.flatten()) if self.case.is_flat else (x, tags)

    def forward(self, x):
        return self.net(x)

    def extra_losses(self, outputs, batch):
        x, tags = self.columns(batch)
        outputs, chosen = outputs.view(*tags.shape, CLASSES), x[..., 0] > 0
        size = outputs[..., 0].abs().where(chosen, 0).sum() / chosen.sum()  # NaN if none is chosen
        terms = {"energy": outputs[:, 0].square().mean(), "size": (size, chosen.sum())}
        return {name: terms[name] for name in terms if name in self.case.terms}


def plain_sums(net, samples):
    """Return each value's numerator and denominator over these samples."""
    x, tags = map(torch.cat, zip(*samples, strict=True))
    logits, firsts = net(x), net(torch.stack([one[0] for one, _ in samples]))
    return {
        "tags": (F.cross_entropy(logits, tags, reduction="sum"), (tags >= 0).sum()),
        "energy": (firsts.square().mean(1).sum(), len(samples)),
        "size": (logits[x[:, 0] > 0, 0].abs().sum(), (x[:, 0] > 0).sum()),
        "accuracy": ((logits.argmax(1) == tags).sum(), (tags >= 0).sum()),
    }


def plain_values(case, parts, stage):
    means = {name: sum(one[name][0] for one in parts) / max(sum(one[name][1] for one in parts), 1) for name in parts[0]}
    loss = sum(means[name] * (case.weight if name == "size" else 1) for name in case.terms)
    shown = {name: means[name] for name in (*case.terms, "accuracy") if name != "tags"}
    return {f"{stage}_{name}": value for name, value in {"loss": loss, **shown}.items()}


def plain_run(case, training, validation):
    net, parts, size = make_net(), [], case.batch_size * case.accumulate * case.ranks
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for start in range(0, len(training), size):
        parts.append(plain_sums(net, training[start : start + size]))
        optimizer.zero_grad()
        plain_values(case, parts[-1:], "train")["train_loss"].backward()
        optimizer.step()
    values = plain_values(case, parts, "train") | plain_values(case, [plain_sums(net, validation)], "val")
    return net.state_dict(), values | {"train_loss_step": plain_values(case, parts[-1:], "train")["train_loss"]}


def check(case, make=make_trainer, **options):
    count = case.batch_size * case.ranks * (case.accumulate + 2) - (0 if case.form == "ready" else case.ranks)
    training, validation = case.samples(count), case.samples(4 * case.batch_size + 1)
    for crash in [[At(case.accumulate + 1)], []] if case.crashes else [[]]:
        callbacks = [*crash, lx.AutoResume(f"run{case.seed}", every=1)] if case.crashes else []
        trainer = make(max_epochs=1, accumulate_grad_batches=case.accumulate, callbacks=callbacks, **options)
        with expect_crash(callbacks):
            trainer.fit(model := Tagger(case), case.loader(training, is_training=True), case.loader(validation))
    actual = on_cpu([model.net.state_dict(), dict(trainer.callback_metrics)])
    expected = plain_run(case, training, validation)
    torch.testing.assert_close(actual, list(expected), check_dtype=False, msg=lambda text: f"{case}\n{text}")


@pytest.mark.parametrize("seed", range(36))
def test_any_form_of_batch_gives_the_values_of_one_big_batch(seed):
    check(Case.draw(seed))


@pytest.mark.two_ranks
def test_on_two_ranks_too_and_the_repeated_sample_counts_nowhere():
    for seed in range(100, 100 + len(FORMS)):
        check(Case.draw(seed, ranks=2), ddp, use_distributed_sampler=True)


@pytest.mark.in_child
def test_counting_waits_for_no_accelerator():
    install()
    for seed in range(4):
        check(Case.draw(seed, forms=("stacked", "lists", "dicts", "detection")), make_device_trainer, busy=range(3))
    check(Case(form="pairs", terms=("tags", "size")), make_device_trainer)


class Opaque:
    def __init__(self, samples):
        self.x = torch.cat([x for x, _ in samples])


class Energy(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def unpack_batch(self, batch):
        return batch, None

    def forward_batch(self, inputs):
        return inputs

    def extra_losses(self, outputs, batch):
        return {"energy": self.term(batch)}


def validate(model, loaders, make=make_trainer, **options):
    return make(**options).validate(model, loaders, verbose=False)[0]


def test_a_batch_whose_samples_cannot_be_counted_needs_a_count():
    samples = Case().samples(5)
    loader = DataLoader([Opaque(samples[:2]), Opaque(samples[2:])], None)
    with pytest.raises(ValueError, match=r"extra_losses: .* count can't be told .*\(value, count\)"):
        validate(Energy(lambda batch: batch.x.mean()), loader)
    logged = validate(Energy(lambda batch: (batch.x.mean(), batch.x.numel())), loader)
    assert logged["val_energy"] == pytest.approx(Opaque(samples).x.mean().item(), abs=1e-6)


def test_pictures_of_other_sizes_are_counted_by_picture_even_in_a_batch_of_three():
    shapes = [(3, 4, 4), (3, 6, 4), (3, 4, 8), (3, 5, 5), (3, 2, 2)]
    pictures = [torch.full(shape, float(index)) for index, shape in enumerate(shapes)]
    model = Energy(lambda batch: torch.stack([picture.mean() for picture in batch]).mean())
    for batch_size in (1, 2, 3, 4):
        assert validate(model, DataLoader(pictures, batch_size, collate_fn=list))["val_loss"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("count", "message"), [(-1, "negative or NaN"), (math.nan, "negative or NaN"), (torch.ones(2), r"has shape \(2,\)")]
)
def test_a_bad_count_is_refused(count, message):
    with pytest.raises(ValueError, match=f"the count of the term 'energy' .*{message}"):
        validate(Energy(lambda batch: (batch.mean(), count)), DataLoader(torch.ones(4, 2), 2))


def test_a_models_own_loss_over_tokens_is_asked_for_its_count():
    case = Case(terms=("energy",))
    with pytest.raises(ValueError, match=r"'energy' has no count.*\(labels != -100\).sum\(\)"):
        validate(Tagger(case), case.loader(case.samples(4)))


@pytest.mark.parametrize(("terms", "weights"), [(("size",), {"sise": 2}), (("tags", "size"), {"sise": 2})])
def test_a_weight_that_fits_no_term_is_refused(terms, weights):
    model = Tagger(case := Case(terms=terms))
    model.set_loss({"name": "ce", "class_dim": -1} if "tags" in terms else None, weights=weights)
    with pytest.raises(ValueError, match="weights.*sise"):
        validate(model, case.loader(case.samples(4)))


def token_loss(logits, tags):
    return F.cross_entropy(logits.flatten(0, 1), tags.flatten(), reduction="sum") / (tags >= 0).sum(), (tags >= 0).sum()


class Turns(lx.AlternatingMixin, L.LightningModule):
    def __init__(self, is_named):
        super().__init__()
        self.net, self.is_named = make_net(), is_named
        self.set_optimizer({"net": {"name": "sgd", "lr": 0.5}})
        self.set_phases(["net"])

    def phase_loss(self, phase, batch):
        logits = self.net(batch[0])
        pair = token_loss(logits, batch[1])
        return {"tags": pair, "energy": logits[:, 0].square().mean()} if self.is_named else pair


@pytest.mark.parametrize("source", ["phase", "named phase", "whole"])
def test_a_phase_and_a_whole_loss_may_give_a_count(source):
    case = Case(terms=("tags", "energy") if source == "named phase" else ("tags",), batch_size=3, accumulate=3)
    samples, model = case.samples(16), Tagger(case) if source == "whole" else Turns(source == "named phase")
    if source == "whole":
        model.set_loss({"name": token_loss, "whole": True})
    (trainer := make_trainer(max_epochs=1, accumulate_grad_batches=3)).fit(model, case.loader(samples))
    weights, values = plain_run(case, samples, samples)
    torch.testing.assert_close(model.net.state_dict(), weights)
    logged = trainer.callback_metrics["train_loss" if source == "whole" else "train_net_loss"]
    torch.testing.assert_close(logged, values["train_loss"], check_dtype=False)


class InOrder(BatchSampler):
    pass


class ByLength(BatchSampler):
    """Gives its batches in another order, as one that sorts by length does."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
def test_the_repeated_sample_is_left_out_under_any_batch_sampler():
    case = Case(terms=("tags", "energy", "size"), is_flat=True)
    for count, kind in ((7, ByLength), (9, ByLength), (1, InOrder), (5, InOrder)):
        samples = case.samples(count)
        batches = kind(SequentialSampler(samples), 2, drop_last=False)
        loader = DataLoader([padded(*sample) for sample in samples], batch_sampler=batches)
        expected = plain_values(case, [plain_sums(make_net(), samples)], "val")
        logged = validate(Tagger(case), loader, ddp, use_distributed_sampler=True)
        assert logged == pytest.approx({name: value.item() for name, value in expected.items()}, abs=1e-6), count


class Normed(lx.SupervisedMixin, L.LightningModule):
    """DDP shares its buffers in a forward pass, which a rank without batches doesn't make."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(make_net(), nn.BatchNorm1d(CLASSES))
        self.set_optimizer({"name": "sgd", "lr": 0.1, "scheduler": "plateau"})
        self.set_loss("ce")
        self.set_metrics(["iou", "auc", "accuracy", "cohen_kappa", {"name": "f1_score", "average": "macro"}])

    def forward(self, x):
        return self.net(x)


class OnlyOn(IterableDataset):
    def __init__(self, owner, rows):
        self.owner, self.rows = owner, rows

    def __iter__(self):
        return iter(self.rows if rank() == self.owner else ())


@pytest.mark.two_ranks
def test_a_rank_without_targets_or_batches_gets_the_values_of_one_process():
    x, y = torch.randn(12, 4, generator=torch.Generator().manual_seed(1)), torch.arange(12) % CLASSES
    rows, unlabelled = list(zip(x, y, strict=True)), [(one, torch.tensor(-100)) for one in x]
    epochs = Counter()
    for owner in (0, 1):
        for own in (OnlyOn(owner, rows), rows if rank() == owner else unlabelled):
            model, trainer = Normed(), ddp(num_sanity_val_steps=2 * owner)
            trainer.fit(model, DataLoader(rows[rank() :: 2], 3), DataLoader(own, 5))
            logits, logged = model.eval()(x).detach(), trainer.callback_metrics
            assert logged["val_loss"] == pytest.approx(F.cross_entropy(logits, y).item())
            assert logged["val_iou"] == pytest.approx(jaccard_score(y, logits.argmax(1), average="macro"))
            assert logged["val_auc"] == pytest.approx(roc_auc_score(y, logits.softmax(1), multi_class="ovr"))
            epochs[trainer.current_epoch] += 1
    assert epochs == {2: 4}
