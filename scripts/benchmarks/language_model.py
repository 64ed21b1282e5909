"""distilgpt2's activations on WikiText-2, and its loss when they are replaced."""

from __future__ import annotations

import copy
import gzip
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from cdl_lightning.base import files

MODEL_NAME = "distilbert/distilgpt2"
# The activations are the inputs of this block of the transformer.
BLOCK = 3
CONTEXT_TOKENS = 128
CONTEXTS_PER_BATCH = 8


class Part(NamedTuple):
    """Contexts of tokens, and what enters the block for all but each context's first token."""

    contexts: Tensor
    """Token ids, of shape (contexts, tokens)."""
    activations: Tensor
    """Of shape (contexts, tokens - 1, features)."""

    @property
    def rows(self) -> Tensor:
        return self.activations.flatten(0, 1)


class Corpus(NamedTuple):
    train: Part
    validation: Part
    """Contexts of the training text that are held out."""
    test: Part


def read_text(path: Path) -> str:
    """A WikiText file, without its marks for unknown words and around punctuation in a word."""
    text = gzip.decompress(path.read_bytes()).decode().replace(" <unk>", "")
    for punctuation in "-.,":
        text = text.replace(f" @{punctuation}@ ", punctuation)
    return text


def shuffled_contexts(path: Path, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """The file's token ids, cut into contexts, in an order that is the same on every call."""
    ids = torch.tensor(tokenizer(read_text(path), verbose=False).input_ids)
    contexts = ids.unfold(0, CONTEXT_TOKENS, CONTEXT_TOKENS)
    generator = torch.Generator().manual_seed(0)
    return contexts[torch.randperm(len(contexts), generator=generator)]


def build_corpus(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text_folder: Path,
    n_test_tokens: int,
    cache: Path | None,
) -> Corpus:
    """The text "valid" for training and validation, and a sample of the text "test".

    There are as many validation contexts as test contexts. The activations are computed once, so
    that they count in no learner's time.
    """
    training_text = shuffled_contexts(text_folder / "wikitext2_valid.txt.gz", tokenizer)
    test_text = shuffled_contexts(text_folder / "wikitext2_test.txt.gz", tokenizer)
    n_held_out = max(1, n_test_tokens // CONTEXT_TOKENS)
    if 2 * n_held_out > len(training_text):
        raise SystemExit(f"the text has {training_text.numel():,} tokens: lower --test_tokens")

    def part(name: str, contexts: Tensor) -> Part:
        if cache is None:
            return Part(contexts, activations(model, contexts))
        return Part(contexts, _cached_activations(model, contexts, cache, name))

    return Corpus(
        train=part("train", training_text[n_held_out:]),
        validation=part("validation", training_text[:n_held_out]),
        test=part("test", test_text[:n_held_out]),
    )


def _cached_activations(model: PreTrainedModel, contexts: Tensor, cache: Path, name: str) -> Tensor:
    """The activations from a file, whose name has a digest of all that they depend on."""
    digest = hashlib.sha256(f"{MODEL_NAME} {BLOCK} {contexts.tolist()}".encode()).hexdigest()
    path = cache / f"{name}-{digest[:12]}.pt"
    if not path.exists():
        with files.atomic(path) as draft, draft.open("wb") as file:
            torch.save(activations(model, contexts), file)
    return torch.load(path)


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
