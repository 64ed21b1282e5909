"""A dictionary of distilgpt2's activations, beside a top-k autoencoder, and in SAELens.

It needs transformers, and sae-lens for the last comparison.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import harness

import torch
from autoencoder import Autoencoder
from language_model import (
    CONTEXT_TOKENS,
    CONTEXTS_PER_BATCH,
    MODEL_NAME,
    Corpus,
    Part,
    build_corpus,
    next_token_loss,
)
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import cdl_lightning as cdl

TIMED_ROWS = 2048
SAE_LENS_BATCH_ROWS = 512

SHOWN_ATOMS = 8
SHOWN_TOKENS_PER_ATOM = 3
SHOWN_PRECEDING_TOKENS = 5

Learner = cdl.DictionaryLayer | Autoencoder


def standardise(corpus: Corpus) -> tuple[Tensor, Tensor]:
    """Give the training rows mean 0 and total variance 1, in place. Return their mean and scale."""
    mean = corpus.train.rows.mean(dim=0)
    scale = corpus.train.rows.var(dim=0).sum().sqrt()
    for part in corpus:
        part.activations.sub_(mean).div_(scale)
    return mean, scale


def learn_dictionary(x: Tensor, n_atoms: int, sparsity: int) -> cdl.OnlineKSVD:
    """One pass of ``OnlineKSVD`` over activations of shape (contexts, tokens, features)."""
    layer = cdl.DictionaryLayer(x.shape[-1], n_atoms, cdl.OMP(sparsity, non_negative=True))
    module = cdl.OnlineKSVD(layer)
    harness.silence_lightning()
    stream = (batch for batch in x.split(CONTEXTS_PER_BATCH))
    harness.bare_trainer(max_epochs=1).fit(module, stream)
    return module


# Scores


def unexplained_variance(x: Tensor, estimate: Tensor) -> float:
    return float((x - estimate).square().sum() / (x - x.mean(dim=0)).square().sum())


def reconstruct(learner: Learner, x: Tensor) -> Tensor:
    return learner.decode(learner.encode(x))


@dataclass
class Evaluation:
    """Scores learners on the test contexts, and prints a table's row for each."""

    model: PreTrainedModel
    test: Part
    mean: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        self.clean_loss = self._loss(lambda hidden: hidden)
        self.ablated_loss = self._loss(self.mean.expand_as)
        print(f"Loss {self.clean_loss:.3f}; with the mean activation {self.ablated_loss:.3f}.")
        self.table = harness.Table(
            "", "CPU seconds", "unexplained", "loss recovered", "unused", digits=4
        )

    @torch.no_grad()
    def add_row(self, name: str, learner: Learner, seconds: float) -> float:
        """Print the learner's scores, and return its unexplained variance."""
        codes = learner.encode(self.test.rows)
        estimate = learner.decode(codes)
        unexplained = unexplained_variance(self.test.rows, estimate)
        n_unused = int((codes.usage() == 0).sum())
        recovered = self._loss_recovered(estimate)
        self.table.add(name, f"{seconds:.0f}", unexplained, f"{recovered:.1%}", n_unused)
        return unexplained

    def _loss_recovered(self, estimate: Tensor) -> float:
        """1 if this estimate of the test rows serves as well as they, and 0 if as their mean."""
        in_own_units = estimate * self.scale + self.mean
        by_context = iter(in_own_units.view_as(self.test.activations).split(1))
        loss = self._loss(lambda _hidden: next(by_context))
        return (self.ablated_loss - loss) / (self.ablated_loss - self.clean_loss)

    def _loss(self, replace: Callable[[Tensor], Tensor]) -> float:
        return next_token_loss(self.model, self.test.contexts, replace)


# The comparisons


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def tuned_autoencoder(corpus: Corpus, options: argparse.Namespace, seconds: float) -> Autoencoder:
    """Of one run of this length for each rate and batch size, the best on the validation rows."""
    rows = corpus.train.rows
    validation_rows = corpus.validation.rows
    settings = itertools.product(numbers(options.rates), numbers(options.batches))
    runs = (
        Autoencoder(rows.shape[1], options.atoms, options.sparsity).fit(
            rows, rate, int(batch_rows), seconds
        )
        for rate, batch_rows in settings
    )
    return min(
        runs,
        key=lambda run: unexplained_variance(validation_rows, reconstruct(run, validation_rows)),
    )


def race_autoencoder(
    corpus: Corpus,
    evaluation: Evaluation,
    options: argparse.Namespace,
    our_seconds: float,
    our_unexplained: float,
) -> Autoencoder:
    """Train afresh for each multiple of our time, until one run reaches our unexplained variance.

    The rate decays over a run, so a longer run's first part says nothing about a shorter run.
    """
    lower_bound = 0.0
    for multiple in sorted(numbers(options.budgets)):
        seconds = multiple * our_seconds
        autoencoder = tuned_autoencoder(corpus, options, seconds)
        name = f"top-k autoencoder, {multiple:g} times as long"
        if evaluation.add_row(name, autoencoder, seconds) <= our_unexplained:
            bound = f"between {lower_bound:g} and {multiple:g}"
            break
        lower_bound = multiple
    else:
        bound = f"more than {lower_bound:g}, the longest run"
    print(f"\nThe autoencoder's time to reach our unexplained variance, over ours: {bound}.")
    return autoencoder


@torch.no_grad()
def compare_encoding(layer: cdl.DictionaryLayer, autoencoder: Autoencoder, x: Tensor) -> None:
    shortlist = cdl.ShortlistOMP(autoencoder.k, non_negative=True)
    encoders: dict[str, Learner] = {
        "`OMP`": layer,
        "`ShortlistOMP`": cdl.DictionaryLayer.from_atoms(layer.atoms, shortlist),
        "top-k autoencoder": autoencoder,
    }
    table = harness.Table("encoder", "tokens a CPU second", "unexplained", digits=4)
    for name, encoder in encoders.items():
        unexplained = unexplained_variance(x, reconstruct(encoder, x))  # This compiles too.
        timed_rows = x[:TIMED_ROWS]
        start_time = time.process_time()
        encoder.encode(timed_rows)
        speed = len(timed_rows) / (time.process_time() - start_time)
        table.add(name, f"{speed:,.0f}", unexplained)


@torch.no_grad()
def compare_in_sae_lens(model: cdl.Model, x: Tensor, our_unexplained: float) -> None:
    """Save the model, open it, export it with no rows, and let SAELens itself code ``x``."""
    if importlib.util.find_spec("sae_lens") is None:
        print("\nsae-lens is not installed, so the export is not checked.")
        return
    from sae_lens import SAE

    with tempfile.TemporaryDirectory() as folder:
        cdl.save(model, Path(folder, "model.safetensors"))
        export = cdl.export_sae(cdl.load(folder), folder, verbose=False)
        sae = SAE.load_from_disk(folder)

    estimates = []
    n_active = 0
    for batch in x.split(SAE_LENS_BATCH_ROWS):
        latents = sae.encode(batch)
        estimates.append(sae.decode(latents))
        n_active += int(latents.count_nonzero())
    unexplained = unexplained_variance(x, torch.cat(estimates))
    print(
        f"\nIn SAELens: unexplained {unexplained:.4f}, with a mean L0 of {n_active / len(x):.1f}. "
        f"Over ours: {unexplained / our_unexplained:.3f}; "
        f"the export had estimated {export.error_ratio:.3f}."
    )


# What the atoms stand for


def show_atoms(layer: cdl.DictionaryLayer, part: Part, tokenizer: PreTrainedTokenizerBase) -> None:
    """Print the strongest tokens of a few atoms, evenly spaced over the more used half."""
    codes = layer.encode(part.rows)
    usage = codes.usage()
    more_used_half = usage.argsort(descending=True, stable=True)[: layer.n_atoms // 2]
    spacing = max(1, len(more_used_half) // SHOWN_ATOMS)

    table = harness.Table("atom", "used by", "its strongest tokens")
    for atom in more_used_half[::spacing].tolist():
        texts = [
            repr(token_in_context(row, part.contexts, tokenizer))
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
        __doc__,
        cache="",  # A folder that keeps the activations for the next run.
        test_tokens=8192,
        atoms=8192,
        sparsity=32,
        budgets="1,3,10,30",  # The autoencoder's times, as multiples of ours.
        rates="2e-3",
        batches="512",
    )
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME).eval()
    cache = Path(options.cache) if options.cache else None
    corpus = build_corpus(model, tokenizer, options.data / "text", options.test_tokens, cache)
    mean, scale = standardise(corpus)
    print(f"{len(corpus.train.rows):,} training tokens, and {len(corpus.test.rows):,} test tokens.")

    # A fit on one batch compiles the kernels, so that the timed fit does not.
    learn_dictionary(corpus.train.activations[:CONTEXTS_PER_BATCH], options.atoms, options.sparsity)
    start_time = time.process_time()
    module = learn_dictionary(corpus.train.activations, options.atoms, options.sparsity)
    seconds = time.process_time() - start_time

    evaluation = Evaluation(model, corpus.test, mean, scale)
    unexplained = evaluation.add_row("`OnlineKSVD`, one pass", module.layer, seconds)
    autoencoder = race_autoencoder(corpus, evaluation, options, seconds, unexplained)
    compare_encoding(module.layer, autoencoder, corpus.test.rows)
    compare_in_sae_lens(module.model, corpus.test.rows, unexplained)
    show_atoms(module.layer, corpus.test, tokenizer)


if __name__ == "__main__":
    main()
