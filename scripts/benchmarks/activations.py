"""A dictionary of distilgpt2's activations, beside a top-k autoencoder. It needs transformers."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import harness

import sklearn.datasets
import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import cdl_lightning as cdl

MODEL_NAME = "distilbert/distilgpt2"
# The activations are the inputs of this block of the transformer.
BLOCK = 3
CONTEXT_TOKENS = 128
CONTEXTS_PER_BATCH = 8

LEARNING_RATES = (5e-4, 2e-3, 8e-3, 3e-2)
AUTOENCODER_BATCH_ROWS = 256
# The autoencoder's rate rises over the first share of its time; revivals end at the second.
WARM_UP_SHARE = 0.02
REVIVAL_SHARE = 0.8
# A latent is dead once it has been unused for this many rows, times the number of latents.
IDLE_ROWS_PER_LATENT = 8

SHOWN_ATOMS = 8
SHOWN_TOKENS_PER_ATOM = 3
SHOWN_PRECEDING_TOKENS = 5


# The language model and its activations


class Corpus(NamedTuple):
    """Contexts of tokens, and their activations as (activation - mean) / scale."""

    train_contexts: Tensor
    """Token ids, of shape (contexts, tokens)."""
    test_contexts: Tensor
    train: Tensor
    """Of shape (contexts, tokens - 1, features), since each context's first token is left out."""
    validation_rows: Tensor
    """Of shape (rows, features)."""
    test_rows: Tensor
    mean: Tensor
    scale: Tensor

    @property
    def train_rows(self) -> Tensor:
        return self.train.flatten(0, 1)


def offline_text() -> str:
    """Python's reference and scikit-learn's descriptions of its data, less bare punctuation."""
    description_paths = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    descriptions = [path.read_text("utf-8") for path in description_paths]
    words = " ".join([*topics.values(), *descriptions]).split()
    return " ".join(word for word in words if any(map(str.isalnum, word)))


def build_corpus(model: PreTrainedModel, ids: Tensor, n_tokens: int, n_test_tokens: int) -> Corpus:
    """Cut the token ids into contexts, shuffle and split them, and compute their activations.

    There are as many validation contexts as test contexts. The activations are computed once, so
    that they count in no learner's time.
    """
    n_test = max(1, n_test_tokens // CONTEXT_TOKENS)
    if len(ids) < 3 * n_test * CONTEXT_TOKENS:
        raise SystemExit(f"the text has {len(ids):,} tokens: give more, or lower --test_tokens")
    n_held_out = 2 * n_test
    n_train = n_tokens // CONTEXT_TOKENS
    contexts = ids.unfold(0, CONTEXT_TOKENS, CONTEXT_TOKENS)
    contexts = contexts[torch.randperm(len(contexts))][: n_held_out + n_train]

    x = activations(model, contexts)
    mean = x[n_held_out:].mean(dim=(0, 1))
    scale = x[n_held_out:].var(dim=(0, 1)).sum().sqrt()
    x.sub_(mean).div_(scale)
    return Corpus(
        train_contexts=contexts[n_held_out:],
        test_contexts=contexts[:n_test],
        train=x[n_held_out:],
        validation_rows=x[n_test:n_held_out].flatten(0, 1),
        test_rows=x[:n_test].flatten(0, 1),
        mean=mean,
        scale=scale,
    )


@torch.no_grad()
def activations(model: PreTrainedModel, contexts: Tensor) -> Tensor:
    """What enters the block, without each context's first token, whose norm is far larger."""
    first_blocks = copy.deepcopy(model.transformer)
    first_blocks.h = first_blocks.h[:BLOCK]
    first_blocks.ln_f = nn.Identity()

    batches = []
    for ids in contexts.split(CONTEXTS_PER_BATCH):
        hidden = first_blocks(ids, use_cache=False).last_hidden_state
        batches.append(hidden[:, 1:])
    return torch.cat(batches)


@torch.no_grad()
def next_token_loss(
    model: PreTrainedModel, contexts: Tensor, replace: Callable[[Tensor], Tensor]
) -> float:
    """The mean loss when ``replace`` changes what enters the block, for all but the first token."""

    def splice(_block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, *other_inputs = inputs
        spliced = torch.cat([hidden[:, :1], replace(hidden[:, 1:])], dim=1)
        return spliced, *other_inputs

    with model.transformer.h[BLOCK].register_forward_pre_hook(splice):
        losses = [model(ids, labels=ids, use_cache=False).loss for ids in contexts.split(1)]
    return float(torch.stack(losses).mean())


# The two learners


def learn_dictionary(x: Tensor, n_atoms: int, sparsity: int) -> cdl.DictionaryLayer:
    """One pass of ``OnlineKSVD`` over activations of shape (contexts, tokens, features)."""
    layer = cdl.DictionaryLayer(x.shape[-1], n_atoms, cdl.OMP(sparsity, non_negative=True))
    stream = (batch for batch in x.split(CONTEXTS_PER_BATCH))
    harness.bare_trainer(max_epochs=1).fit(cdl.OnlineKSVD(layer), stream)
    return layer


class Autoencoder(nn.Module):
    """A top-k autoencoder with unit decoder rows, whose encoder starts as a copy of them."""

    def __init__(self, n_features: int, n_latents: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.encoder = nn.Linear(n_features, n_latents)
        self.decoder = nn.Parameter(nn.functional.normalize(torch.randn(n_latents, n_features)))
        self.encoder.weight.data = self.decoder.data.clone()
        self.encoder.bias.data.zero_()

    def encode(self, x: Tensor) -> cdl.Codes:
        values, indices = self.encoder(x).topk(self.k, sorted=False)
        return cdl.Codes(indices, values.relu(), len(self.decoder))

    def decode(self, codes: cdl.Codes) -> Tensor:
        return codes.decode(self.decoder)

    def fit(self, x: Tensor, learning_rate: float, cpu_seconds: float) -> Autoencoder:
        """Train with Adam on random batches, with a warm-up and a cosine decay over the time."""
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        rows_since_use = torch.zeros(len(self.decoder))
        start_time = time.process_time()
        while True:
            progress = (time.process_time() - start_time) / cpu_seconds
            if progress >= 1:
                return self
            warm_up = progress / WARM_UP_SHARE
            decay = (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = learning_rate * min(warm_up, decay)

            batch = x[torch.randint(len(x), (AUTOENCODER_BATCH_ROWS,))]
            codes = self.encode(batch)
            residual = batch - self.decode(codes)
            self._descend(optimizer, residual)

            rows_since_use += AUTOENCODER_BATCH_ROWS
            rows_since_use.masked_fill_(codes.usage() > 0, 0)
            if progress < REVIVAL_SHARE:
                self._revive_dead_latents(rows_since_use, residual.detach())
            self.decoder.data /= self.decoder.data.norm(dim=1, keepdim=True)

    def _descend(self, optimizer: torch.optim.Optimizer, residual: Tensor) -> None:
        """Take a step on the squared error, less the gradient's part along each decoder row."""
        optimizer.zero_grad()
        residual.square().sum(dim=1).mean().backward()
        decoder = self.decoder.data
        gradient = self.decoder.grad
        gradient -= (gradient * decoder).sum(dim=1, keepdim=True) * decoder
        optimizer.step()

    def _revive_dead_latents(self, rows_since_use: Tensor, residual: Tensor) -> None:
        """Point each dead latent at one of the largest residuals, and reset its count of rows."""
        is_dead = rows_since_use > IDLE_ROWS_PER_LATENT * len(self.decoder)
        dead = is_dead.nonzero()[: len(residual), 0]
        if len(dead) == 0:
            return
        worst_rows = residual.norm(dim=1).topk(len(dead)).indices
        directions = nn.functional.normalize(residual[worst_rows])
        self.decoder.data[dead] = directions
        self.encoder.weight.data[dead] = directions
        self.encoder.bias.data[dead] = 0
        rows_since_use[dead] = 0


Learner = cdl.DictionaryLayer | Autoencoder


# Scores and tables


@torch.no_grad()
def unexplained_variance(learner: Learner, x: Tensor) -> float:
    residual = x - learner.decode(learner.encode(x))
    return float(residual.square().sum() / (x - x.mean(dim=0)).square().sum())


@dataclass
class Evaluation:
    """Scores learners on the test contexts, by splicing their reconstructions into the model."""

    model: PreTrainedModel
    corpus: Corpus

    def __post_init__(self) -> None:
        self.clean_loss = self._loss(lambda hidden: hidden)
        self.ablated_loss = self._loss(self.corpus.mean.expand_as)

    def add_row(self, table: harness.Table, name: str, learner: Learner, seconds: float) -> None:
        test_rows = self.corpus.test_rows
        recovered = self._loss_recovered(learner)
        n_unused = int((learner.encode(test_rows).usage() == 0).sum())
        unexplained = unexplained_variance(learner, test_rows)
        table.add(name, f"{seconds:.1f}", unexplained, f"{recovered:.1%}", n_unused)

    def _loss_recovered(self, learner: Learner) -> float:
        """1 if the reconstruction serves as well as the activations, and 0 if as their mean."""
        mean = self.corpus.mean
        scale = self.corpus.scale

        def reconstruct(hidden: Tensor) -> Tensor:
            codes = learner.encode((hidden - mean) / scale)
            return learner.decode(codes) * scale + mean

        return (self.ablated_loss - self._loss(reconstruct)) / (self.ablated_loss - self.clean_loss)

    def _loss(self, replace: Callable[[Tensor], Tensor]) -> float:
        return next_token_loss(self.model, self.corpus.test_contexts, replace)


def compare_with_autoencoder(
    model: PreTrainedModel, corpus: Corpus, layer: cdl.DictionaryLayer, k: int, seconds: float
) -> None:
    """Print the layer's scores beside those of autoencoders with its ``seconds``, and ten times."""
    rows = corpus.train_rows

    def train_autoencoder(learning_rate: float, cpu_seconds: float) -> Autoencoder:
        return Autoencoder(rows.shape[1], layer.n_atoms, k).fit(rows, learning_rate, cpu_seconds)

    trials = {rate: train_autoencoder(rate, seconds) for rate in LEARNING_RATES}
    best_rate = min(
        trials, key=lambda rate: unexplained_variance(trials[rate], corpus.validation_rows)
    )

    evaluation = Evaluation(model, corpus)
    print(
        f"{len(rows):,} tokens. Loss {evaluation.clean_loss:.3f}; "
        f"with the mean in their place {evaluation.ablated_loss:.3f}."
    )
    print(
        f"Of the autoencoder's rates {LEARNING_RATES}, {best_rate} was best; "
        "the search is not in its time."
    )
    table = harness.Table("", "CPU seconds", "unexplained", "loss recovered", "unused", digits=3)
    longer_run = train_autoencoder(best_rate, 10 * seconds)
    evaluation.add_row(table, "`OnlineKSVD`, one pass", layer, seconds)
    evaluation.add_row(table, "top-k autoencoder", trials[best_rate], seconds)
    evaluation.add_row(table, "the same, ten times as long", longer_run, 10 * seconds)


def show_atoms(
    layer: cdl.DictionaryLayer, corpus: Corpus, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Print the strongest tokens of a few atoms, evenly spaced over the more used half."""
    codes = layer.encode(corpus.train_rows)
    usage = codes.usage()
    more_used_half = usage.argsort(descending=True, stable=True)[: layer.n_atoms // 2]
    spacing = max(1, len(more_used_half) // SHOWN_ATOMS)

    table = harness.Table("atom", "used by", "its strongest tokens")
    for atom in more_used_half[::spacing].tolist():
        texts = [
            repr(token_in_context(row, corpus.train_contexts, tokenizer))
            for row in strongest_rows(codes, atom)
        ]
        share = int(usage[atom]) / len(codes)
        table.add(atom, f"{share:.1%}", "; ".join(texts).replace("|", "\\|"))


def strongest_rows(codes: cdl.Codes, atom: int) -> list[int]:
    """The rows whose non-negative codes have the largest values for this atom, largest first."""
    rows, slots = torch.where((codes.indices == atom) & (codes.values > 0))
    order = codes.values[rows, slots].argsort(descending=True, stable=True)
    return rows[order[:SHOWN_TOKENS_PER_ATOM]].tolist()


def token_in_context(row: int, contexts: Tensor, tokenizer: PreTrainedTokenizerBase) -> str:
    """The token of a row of activations, in brackets, after the tokens that precede it."""
    context, row_in_context = divmod(row, CONTEXT_TOKENS - 1)
    position = row_in_context + 1  # A context's first token has no row.
    ids = contexts[context]
    preceding = ids[max(0, position - SHOWN_PRECEDING_TOKENS) : position]
    return f"{tokenizer.decode(preceding)}[{tokenizer.decode(ids[position])}]"


def main() -> None:
    options = harness.options(
        __doc__, data=False, text="", tokens=80_000, test_tokens=4096, atoms=2048, sparsity=16
    )
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME).eval()
    text = Path(options.text).read_text("utf-8") if options.text else offline_text()
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    corpus = build_corpus(model, ids, options.tokens, options.test_tokens)

    # A fit on one batch compiles the kernels, so that the timed fit does not.
    learn_dictionary(corpus.train[:CONTEXTS_PER_BATCH], options.atoms, options.sparsity)
    start_time = time.process_time()
    layer = learn_dictionary(corpus.train, options.atoms, options.sparsity)
    seconds = time.process_time() - start_time

    compare_with_autoencoder(model, corpus, layer, options.sparsity, seconds)
    show_atoms(layer, corpus, tokenizer)


if __name__ == "__main__":
    main()
