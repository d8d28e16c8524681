"""Which layer each parameter is found in, on real models."""

import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lightning_extras as lx
from tests.support.recipes import Blocks


def depths(model, **fields):
    """Return the power of the factor on each parameter's rate."""
    optimizer = lx.build_optimizer(model, "sgd", lr=1.0, layer_decay=0.5, **fields)
    rates = {param: group["lr"] for group in optimizer.param_groups for param in group["params"]}
    return {name: -torch.tensor(rates[p]).log2().item() for name, p in model.named_parameters() if p in rates}


def as_in_mae(model, layers, first):
    """The rule of MAE's and BEiT's scripts, which goes by the names."""

    def depth(name):
        if match := re.search(r"(?:layers?|h|blocks)\.(\d+)\.", name):
            return layers - int(match[1])
        return layers + 1 if re.search(first, name) else 0

    return {name: depth(name) for name, _ in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 2, 4])
@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "ViTForImageClassification", "GPT2LMHeadModel"])
def test_hugging_faces_models_need_no_layers(kind, layers):
    import transformers

    model_class = getattr(transformers, kind)
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": layers, "intermediate_size": 4}
    model = model_class(model_class.config_class(**sizes, image_size=16))
    assert depths(model) == as_in_mae(model, layers, "embeddings|wte|wpe")


def test_a_model_like_timms_needs_none_whatever_wraps_its_blocks():
    model = Blocks()
    model.head = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))  # longer, but plain layers
    expected = list(as_in_mae(model, 3, "position|embed").values())
    assert list(depths(model).values()) == expected
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    assert list(depths(torch.compile(model, backend="eager")).values()) == expected


@pytest.mark.parametrize("layers", ["blocks", ["blocks"], "blocks.*", ["blocks.0", "blocks.1", "blocks.2"]])
def test_each_way_to_name_the_layers(layers):
    assert depths(Blocks(), layers=layers) == depths(Blocks())


def test_what_lies_between_listed_layers_goes_with_the_next():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(5)))
    assert list(depths(model, layers=["1", "3"]).values()) == [3, 2, 1, 1, 0]


def test_a_tie_asks_unless_one_stack_is_frozen():
    model = nn.ModuleDict({"encoder": Blocks(), "decoder": Blocks()})
    with pytest.raises(ValueError, match=r"'encoder\.blocks' \(3 Sequential\), 'decoder\.blocks' .* in `layers`"):
        depths(model, layers=None)
    model.encoder.requires_grad_(False)
    assert depths(model)["decoder.blocks.0.1.weight"] == 3


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def module_of(**parts):
    model = nn.Module()
    for name, part in parts.items():
        model.add_module(name, part)
    return model


def stack(count):
    return nn.Sequential(*(block() for _ in range(count)))


def test_the_stages_of_a_residual_network_are_one_stack():
    stages = {f"layer{index}": stack(count) for index, count in enumerate((2, 1, 3, 2), 1)}
    found = depths(module_of(conv1=nn.Linear(4, 4), **stages, fc=nn.Linear(4, 3)))
    assert list(dict.fromkeys(found.values())) == list(range(9, -1, -1))


@pytest.mark.parametrize("name", ["head", "classifier", "fc"])
def test_a_head_has_the_whole_rate_wherever_it_is_registered(name):
    found = depths(module_of(**{name: nn.Linear(4, 3)}, blocks=stack(3), embedding=nn.Embedding(9, 4)))
    assert (found[f"{name}.weight"], found["blocks.2.0.weight"], found["embedding.weight"]) == (0, 1, 4)


@pytest.mark.slow
def test_hugging_faces_models_with_stages_follow_their_depth_and_two_towers_ask():
    import transformers

    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 3], layer_type="basic")
    swin = transformers.SwinConfig(embed_dim=4, depths=[2, 2], num_heads=[1, 1], image_size=16, window_size=2)
    for model in (transformers.ResNetForImageClassification(resnet), transformers.SwinForImageClassification(swin)):
        found = depths(model)
        blocks = {name: re.search(r"\.(\d)\.(?:layers|blocks)\.(\d)\.", name) for name in found}
        order = sorted({(*match.groups(), found[name]) for name, match in blocks.items() if match})
        assert [depth for *_, depth in order] == [4, 3, 2, 1]
        assert (next(iter(found.values())), next(reversed(found.values()))) == (5, 0)

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    text, vision = sizes | {"num_hidden_layers": 2}, sizes | {"num_hidden_layers": 3, "image_size": 32}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    with pytest.raises(ValueError, match="several stacks of layers.*text_model.*vision_model.*`layers`"):
        depths(clip)
    assert depths(clip, params="text_model.*", layers=None)["text_model.encoder.layers.1.mlp.fc1.weight"] == 1


def test_it_multiplies_a_groups_own_rate():
    groups = {"biases": {"params": "*.bias", "lr": 4.0}}
    assert depths(Blocks(), groups=groups, no_decay=True)["blocks.2.1.bias"] == -1


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        (Blocks, {"layer_decay": 1.5}, r"layer_decay: 1\.5 is too large"),
        (Blocks, {"layer_decay": 0}, "would stop all layers"),
        (Blocks, {"layers": "blocks"}, "has no use without `layer_decay`"),
        (Blocks, {"layer_decay": 0.5, "layers": "block"}, r"layers: 'block' matches no module.*Did you mean 'blocks'"),
        (lambda: nn.Linear(1, 1), {"layer_decay": 0.5}, "Linear has no ModuleList or Sequential"),
    ],
)
def test_mistakes(model, fields, message):
    with pytest.raises(ValueError, match=message):
        lx.build_optimizer(model(), "sgd", **fields)
