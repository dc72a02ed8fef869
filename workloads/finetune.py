"""Fine-tunes the top layers of a pretrained text encoder from Hugging Face, to sort texts into classes.

The frozen layers reach each worker once, and only the others travel at each step. It needs the extra:
pip install '.[finetune]'
"""

import argparse
import importlib
import inspect
import sys

import common
import numpy as np
from sklearn import datasets

try:
    import torch
    import transformers
except ImportError as error:
    sys.exit(f"error: this needs {error.name}. Install it with: pip install '.[finetune]'")

from coded_exec.torch import DataParallel

PACKAGES = "networkx", "scipy.stats", "scipy.linalg", "scipy.signal"
MAX_TOKENS, BATCH_SIZE, HELD_OUT_SHARE = 48, 32, 0.2


def read_texts(folder):
    """The texts, the number of each one's class, and the classes' names."""
    if folder:
        found = datasets.load_files(folder, encoding="utf-8-sig", decode_error="replace")
        if len(set(found.target)) < 2 or len(found.data) < 10:
            raise ValueError(
                f"{folder} needs at least 10 text files, in a subfolder for each of 2 or more classes"
            )
        return found.data, found.target, found.target_names
    # The default task needs no download: to tell a function's package from the first line of its docstring.
    labels = {
        function.__doc__.strip().splitlines()[0]: label
        for label, package in enumerate(PACKAGES)
        for _, function in inspect.getmembers(importlib.import_module(package), inspect.isroutine)[:150]
        if (function.__doc__ or "").strip()
    }
    return list(labels), list(labels.values()), PACKAGES


def freeze_lower_layers(model, trained):
    """Leaves the top `trained` layers of the encoder trainable, and all that comes after them."""
    count = model.config.num_hidden_layers
    stacks = [
        each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count
    ]
    if not stacks or trained > count:
        raise ValueError(
            f"this model has no stack of {trained} or more layers. Try fewer --layers, or another --model."
        )
    model.base_model.embeddings.requires_grad_(False)
    stacks[0][: count - trained].requires_grad_(False)


def loss(model, batch):
    return model(**batch).loss


def correct(model, batch):
    return (model(**batch).logits.argmax(dim=1) == batch["labels"]).sum().item()


@common.plain_errors()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", help="text files, in a subfolder for each class (default: some docstrings)")
    add(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a name or a folder (default: %(default)s)",
    )
    add("--layers", type=common.count, default=1, help="how many top layers to train (default: %(default)s)")
    add("--epochs", type=common.count, default=3, help="(default: %(default)s)")
    add("--rate", type=float, default=1e-3, help="the learning rate (default: %(default)s)")
    add("--workers", type=common.count, default=2, help="(default: %(default)s)")
    add("--address", help="a running Ray: auto or host:port (default: start one on this machine)")
    add("--log", help="append each job's record to this file")
    add("--save", help="a folder for the trained model")
    args = parser.parse_args(argv)

    texts, labels, classes = read_texts(args.folder)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(classes))
    )
    freeze_lower_layers(model, args.layers)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    print(f"{len(texts):,} texts in {len(classes)} classes")
    print(f"{sum(map(torch.numel, weights)):,} of {model.num_parameters():,} weights are trained")
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    samples = {**tokens, "labels": torch.as_tensor(labels)}
    order = np.random.default_rng(0).permutation(len(texts))
    held_out, training = (
        {name: tensor[rows] for name, tensor in samples.items()}
        for rows in np.split(order, [round(HELD_OUT_SHARE * len(texts))])
    )

    with common.start(args) as cluster:
        data, checks = (cluster.scatter(each, parts=args.workers) for each in (training, held_out))
        parallel = DataParallel(model.train(), data, loss, batch_size=BATCH_SIZE)
        optimizer, steps = torch.optim.AdamW(weights, args.rate), parallel.steps_per_epoch
        for epoch in range(args.epochs):
            losses = []
            for step in range(epoch * steps, (epoch + 1) * steps):
                optimizer.zero_grad()
                losses.append(parallel.backward(step))
                optimizer.step()
            found = parallel.evaluate(correct, checks)
            accuracy = found / len(held_out["labels"])
            print(
                f"epoch {epoch + 1}: loss {np.mean(losses):.3f}, held-out accuracy {accuracy:.1%}", flush=True
            )

    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    with torch.no_grad():
        here = correct(model.eval(), held_out)
    # Batches of another size round differently, which can tip a text that is all but tied.
    common.check({"evaluation": found}, lambda ours: abs(ours - here), 1, "one process")


if __name__ == "__main__":
    main()
