"""Write the manual's page of names from the registry: each thing once, with its aliases, in groups."""

import lightning_extras as lx
from lightning_extras.config import registry

HEAD = """\
# All names

<!-- Generated from the registry by `python -m tests.test_docs`. -->

These are the names that a [spec](specs.md) takes. Aliases follow in brackets. Case, `_`, `-` and spaces don't
matter. `lx.names("loss")` lists a kind, with any names that you or other packages have added.
"""

# The names that lead each group. A group's other members, and whatever is in no group, are placed by their module.
GROUPS = {
    "optimizer": {
        "Adam and its kin": "adamw adam adamax nadam radam sparseadam",
        "Other adaptive ones": "adafactor adagrad adadelta rmsprop rprop",
        "Plain and averaged descent": "sgd asgd",
        "For matrices": "muon",
        "With a closure": "lbfgs",
    },
    "scheduler": {
        "Curves over the run": "constant linear cosine polynomial wsd inverse_sqrt one_cycle",
        "Drops": "step multistep exponential plateau",
    },
    "loss": {
        "Classes": "cross_entropy focal categorical_crossentropy categorical_focal_crossentropy "
        "categorical_generalized_cross_entropy kl_divergence",
        "Yes or no": "bce_with_logits binary_crossentropy binary_focal_crossentropy",
        "Values": "mse mae huber log_cosh quantile poisson mape msle",
        "Overlap": "dice jaccard tversky",
        "Margins": "hinge squared_hinge categorical_hinge",
        "Embeddings": "cosine_similarity circle",
        "Sequences": "ctc",
        "Several at once": "sum",
    },
    "metric": {
        "Accuracy": "accuracy balanced_accuracy top_k_accuracy binary_accuracy categorical_accuracy",
        "Counts": "precision recall f1_score true_positives false_positives true_negatives false_negatives",
        "Ranking": "auc average_precision",
        "Values": "rmse r2_score pearson_correlation concordance_correlation cosine_similarity",
        "Images": "iou psnr ssim",
        "Language": "perplexity word_error_rate char_error_rate bleu_score",
        "Detection": "mean_average_precision",
    },
    "initializer": {
        "Keras', scaled by the layer's size": "he_normal he_uniform glorot_normal glorot_uniform lecun_normal "
        "lecun_uniform variance_scaling",
        "torch's, scaled by the layer's size": "kaiming_normal kaiming_uniform xavier_normal xavier_uniform",
        "Of a fixed scale": "normal truncated_normal uniform",
        "Constants": "zeros ones constant",
        "Structured": "orthogonal identity stft",
    },
    "activation": {
        "Rectifiers": "relu relu6 leaky_relu prelu rrelu threshold",
        "Smooth rectifiers": "gelu silu mish elu celu selu softplus squareplus sparse_plus hard_swish",
        "Bounded": "sigmoid tanh softsign hard_sigmoid hard_tanh sparse_sigmoid",
        "Over an axis": "softmax log_softmax softmin sparsemax softmax2d glu",
        "Shrinking": "hard_shrink soft_shrink tanh_shrink",
        "Others": "linear exponential log_sigmoid",
    },
}
MODULES = {
    "torch.": "torch's other classes",
    "torchmetrics.classification": "torchmetrics: classes",
    "torchmetrics.regression": "torchmetrics: values",
    "torchmetrics.segmentation": "torchmetrics: segmentation",
    "torchmetrics.image": "torchmetrics: images",
    "torchmetrics.text": "torchmetrics: texts",
    "torchmetrics.audio": "torchmetrics: sound",
    "torchmetrics.clustering": "torchmetrics: clusters",
    "torchmetrics.nominal": "torchmetrics: association",
}
SECTIONS = {
    "optimizer": ("Optimizers", "These are torch's classes. See [Optimizers and schedules](optimizers.md)."),
    "scheduler": ("Schedules", "[Schedules](optimizers.md#schedules) has their formulas and options."),
    "loss": ("Losses", "[Choosing a loss](losses.md) has their outputs, targets and options."),
    "metric": (
        "Metrics",
        "See [Choosing a metric](metrics.md). Any loss is one too; `log_cosh_error` is `log_cosh`.",
    ),
    "initializer": ("Initializers", "See [Initializers and activations](initializers.md)."),
    "activation": ("Activations", "These have torch's defaults and options."),
}
TASKS = ("binary_", "multiclass_", "multilabel_")
TASKS_HEAD = "torchmetrics also has a class for each task. Put its prefix before the name, as in `binary_auroc`:"


def factory(kind, name):
    return registry.lookup(kind, name, kind)[1]


def spellings(kind):
    """Return the names of each thing of a kind, the shortest first."""
    things = {}
    for name in sorted(lx.names(kind), key=len):
        things.setdefault(factory(kind, name), []).append(name)
    return things


def entry(name, names):
    aliases = ", ".join(f"`{alias}`" for alias in names if alias != name)
    return f"`{name}` ({aliases})" if aliases else f"`{name}`"


def cell(entries):
    """Give long names, and those with aliases, a line each."""
    return ("<br>" if any(len(text) > 25 or "(" in text for text in entries) else ", ").join(entries)


def table(heading, rows):
    lines = [f"| {key} | {cell(row)} |\n" for key, row in rows.items()]
    return f"| {heading} | Names |\n|---|---|\n" + "".join(lines)


def by_task(names):
    """Return a table that has each name once without its prefix, under the prefixes that it takes."""
    rows = {}
    for stem in sorted({name.split("_", 1)[1] for name in names}):
        rows.setdefault(", ".join(f"`{task}`" for task in TASKS if task + stem in names), []).append(f"`{stem}`")
    return table("Prefixes", dict(sorted(rows.items(), key=lambda row: -len(row[1]))))


def section(kind):
    things = spellings(kind)
    rows = {
        group: [entry(name, things.pop(factory(kind, name))) for name in names.split()]
        for group, names in GROUPS[kind].items()
    }
    if kind == "metric":
        losses = {factory("loss", name) for name in lx.names("loss")}
        things = {thing: names for thing, names in things.items() if thing not in losses}
    for_tasks = {names[0] for names in things.values() if names[0].startswith(TASKS)}
    rest = sorted(names for names in things.values() if names[0] not in for_tasks)
    for module, group in MODULES.items():
        if members := [names for names in rest if factory(kind, names[0]).__module__.startswith(module)]:
            rows[group] = [entry(names[0], names) for names in members]
    title, note = SECTIONS[kind]
    text = f"\n## {title}\n\n{note}\n\n{table('Group', rows)}"
    return f"{text}\n{TASKS_HEAD}\n\n{by_task(for_tasks)}" if for_tasks else text


def names_page():
    return HEAD + "".join(map(section, registry.KINDS))
