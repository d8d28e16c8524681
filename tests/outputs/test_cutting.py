"""Which batches `Batching(micro_batch=)` cuts, and how. A part must be what the loader would make of its samples."""

import collections
import dataclasses

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate

import lightning_extras as lx
from lightning_extras.outputs.cutting import joined
from tests.support import make_trainer

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    names: list
    task: str = "parity"


class Wrapping(collections.abc.MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    __getitem__, __len__ = (lambda self, key: self.inner[key]), (lambda self: len(self.inner))
    __iter__, __delitem__ = (lambda self: iter(self.inner)), (lambda self, key: self.inner.__delitem__(key))

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __repr__(self):
        return f"Wrapping({self.inner})"


def rows(indices, width=4):
    return torch.tensor(indices)[:, None] + torch.arange(width) / 8


def image(index):
    return torch.full((3, 1 + index % 2, 2), float(index))


def boxes(index):
    return {"boxes": torch.full((index % 3, 4), float(index)), "id": index}


COLLATES = {
    "tuple": lambda some: (rows(some), torch.tensor(some)),
    "two alike": lambda some: [rows(some), rows(some) + 1],
    "three alike": lambda some: (rows(some), rows(some) + 1, rows(some) + 2),
    "nested": lambda some: {"x": {"a": rows(some), "b": None}, "y": np.array(some), "texts": list(map(str, some))},
    "shared": lambda some: {"x": rows(some), "positions": torch.arange(7)[None], "t": torch.ones(()), "to": [9] * 7},
    "named": lambda some: Pair(rows(some), rows(some)),
    "dataclass": lambda some: Fields(rows(some), list(map(str, some))),
    "own mapping": lambda some: Wrapping({"x": rows(some), "y": collections.UserDict(z=rows(some))}),
    "detection": lambda some: (tuple(map(image, some)), tuple(map(boxes, some))),
    "samples": lambda some: [boxes(index) for index in some],
    "pairs": lambda some: [(rows([index])[0], index) for index in some],
    "list of rows": lambda some: (list(rows(some)), torch.tensor(some)),
    "views": lambda some: ([rows(some), rows(some, 2)], torch.tensor(some)),
}


class Listening(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.parts = nn.Parameter(torch.ones(1)), []
        self.set_loss("mse")

    def unpack_batch(self, batch):
        self.parts.append(repr(batch))
        return self.weight, torch.zeros(1)

    def forward(self, x):
        return x


def parts_of(loader, size):
    make_trainer(callbacks=lx.Batching(micro_batch=size)).validate(model := Listening(), loader, verbose=False)
    return model.parts


@pytest.mark.parametrize("name", COLLATES)
@pytest.mark.parametrize(("size", "count"), [(4, 11), (3, 8), (5, 7)])
def test_a_part_is_the_batch_of_its_samples(name, size, count):
    batches = [list(range(count))[start : start + size] for start in range(0, count, size)]
    expected = [
        repr(COLLATES[name](batch[start : start + 2])) for batch in batches for start in range(0, len(batch), 2)
    ]
    assert parts_of(DataLoader(range(count), size, collate_fn=COLLATES[name]), 2) == expected


def test_a_short_first_batch_is_not_taken_for_time_steps():
    for name in ("two alike", "dataclass"):
        expected = [repr(COLLATES[name](some)) for some in ([0, 1], [2])]
        assert parts_of(DataLoader(range(3), 4, collate_fn=COLLATES[name]), 2) == expected


def test_a_step_that_changes_its_samples_gets_them_anew():
    class Changing(Listening):
        def unpack_batch(self, batch):
            found = super().unpack_batch([sample.pop("id") for sample in batch])
            if len(batch) > 2:
                raise torch.OutOfMemoryError
            return found

    trainer, model = make_trainer(callbacks=lx.Batching(micro_batch="auto")), Changing()
    with pytest.warns(UserWarning, match="out of memory"):
        trainer.validate(model, DataLoader(range(4), 4, collate_fn=COLLATES["samples"]), verbose=False)
    assert model.parts == ["[0, 1, 2, 3]", "[0, 1]", "[2, 3]"]


def test_the_default_collates_lists_are_fields_but_for_texts():
    samples = [([rows([index], 2)[0]] * 2, f"text {index}") for index in range(4)]
    assert parts_of(DataLoader(samples, 2), 1) == [repr(default_collate([sample])) for sample in samples]


@pytest.mark.parametrize(
    ("collate", "cause"),
    [
        (
            lambda some: {"x": rows(some), "edges": torch.ones(2, 9)},
            r"batch\['edges'\] has shape \(2, 9\), in a batch of 4",
        ),
        (lambda some: (rows(some, 7).T, torch.tensor(some)), r"batch\[0\] has shape \(7, 4\)"),
        (
            lambda some: (rows(some, 3).T, rows(some, 3).T.long()),
            "its first axis has 3 entries, and its loader's batch_size is 4",
        ),
        (lambda some: (rows(some).ravel(), rows(some).ravel().long()), "its first axis has 16 entries"),
        (lambda some: (pack_sequence(list(rows(some))), torch.tensor(some)), r"batch\[0\] is a PackedSequence"),
        (lambda some: (rows(some).to_sparse(), torch.tensor(some)), r"batch\[0\] is a sparse or nested tensor"),
        (lambda some: (object(), torch.tensor(some)), r"batch\[0\] is a object"),
    ],
)
@pytest.mark.parametrize("size", [2, "auto"])
def test_what_can_not_be_cut_is_refused_at_once(collate, cause, size):
    with pytest.raises(ValueError, match=f"micro_batch can't cut this batch, since {cause}"):
        parts_of(DataLoader(range(8), 4, collate_fn=collate), size)


def test_as_many_views_as_samples_are_refused_and_a_short_batch_of_them_stays_whole():
    with pytest.raises(ValueError, match=r"batch\[0\] may hold its 2 samples, or 2 views of them"):
        parts_of(DataLoader(range(4), 2, collate_fn=COLLATES["views"]), 1)
    with pytest.raises(ValueError, match="may hold its 4 samples, or 4 views"):
        parts_of(DataLoader(range(4), 4, collate_fn=lambda some: {"views": [rows(some)] * 4}), 1)
    assert parts_of(DataLoader(range(2), 4, collate_fn=COLLATES["views"]), 1) == [repr(COLLATES["views"]([0, 1]))]


@pytest.mark.parametrize("name", ["tuple", "two alike", "named", "samples", "pairs"])
def test_outputs_are_joined(name):
    make = COLLATES[name]
    assert repr(joined([make([0, 1]), make([2, 3])], [2, 2])) == repr(make([0, 1, 2, 3]))


def test_outputs_that_can_not_be_joined():
    with pytest.raises(ValueError, match=r"can't join the parts' predictions, since outputs\['loss'\] has no entry"):
        joined([{"loss": torch.ones(())}] * 2, [2, 2])
