"""A dictionary of distilgpt2's activations, beside a top-k autoencoder. It needs transformers."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import harness

import sklearn.datasets
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import cdl_lightning as cdl
from cdl_lightning.jobs.features.report import Strongest

MODEL, BLOCK, CONTEXT = "distilbert/distilgpt2", 3, 128
RATES, BATCH = (5e-4, 2e-3, 8e-3, 3e-2), 256


def offline_text() -> str:
    descriptions = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    text = " ".join([*topics.values(), *(path.read_text("utf-8") for path in descriptions)])
    return " ".join(word for word in text.split() if any(map(str.isalnum, word)))


@torch.no_grad()
def activations(model: Any, contexts: Tensor) -> Tensor:
    """What enters the block, without each context's first token, whose norm is far larger."""
    front = copy.deepcopy(model.transformer)
    front.h, front.ln_f = front.h[:BLOCK], nn.Identity()
    return torch.cat([front(ids, use_cache=False)[0][:, 1:] for ids in contexts.split(8)])


@torch.no_grad()
def next_token_loss(model: Any, contexts: Tensor, replace: Callable[[Tensor], Tensor]) -> float:
    def splice(_: Any, inputs: tuple) -> tuple:
        return torch.cat([inputs[0][:, :1], replace(inputs[0][:, 1:])], 1), *inputs[1:]

    with model.transformer.h[BLOCK].register_forward_pre_hook(splice):
        losses = [model(ids, labels=ids, use_cache=False).loss for ids in contexts.split(1)]
    return float(torch.stack(losses).mean())


def learn_dictionary(x: Tensor, n_atoms: int, sparsity: int) -> cdl.DictionaryLayer:
    layer = cdl.DictionaryLayer(x.shape[-1], n_atoms, cdl.OMP(sparsity, non_negative=True))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet)
    trainer.fit(cdl.OnlineKSVD(layer), (batch for batch in x.split(8)))
    return layer


class Autoencoder(nn.Module):
    """Top-k, with a tied start and unit decoder rows. Dead latents restart from residuals."""

    def __init__(self, n_features: int, n_latents: int, k: int) -> None:
        super().__init__()
        self.k, self.encoder = k, nn.Linear(n_features, n_latents)
        self.decoder = nn.Parameter(nn.functional.normalize(torch.randn(n_latents, n_features)))
        self.encoder.weight.data, self.encoder.bias.data[:] = self.decoder.data.clone(), 0

    def encode(self, x: Tensor) -> cdl.Codes:
        values, indices = self.encoder(x).topk(self.k, sorted=False)
        return cdl.Codes(indices, values.relu(), len(self.decoder))

    def decode(self, codes: cdl.Codes) -> Tensor:
        return codes.decode(self.decoder)

    def fit(self, x: Tensor, rate: float, seconds: float) -> Autoencoder:
        """Adam, with a warm-up and cosine decay over so many CPU seconds."""
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        idle_rows, began = torch.zeros(len(self.decoder)), time.process_time()
        while (done := (time.process_time() - began) / seconds) < 1:
            factor = min(done / 0.02, (1 + math.cos(math.pi * done)) / 2)
            optimizer.param_groups[0]["lr"] = rate * factor
            batch = x[torch.randint(len(x), (BATCH,))]
            left = batch - self.decode(codes := self.encode(batch))
            optimizer.zero_grad()
            left.square().sum(1).mean().backward()
            decoder, gradient = self.decoder.data, self.decoder.grad
            gradient -= (gradient * decoder).sum(1, keepdim=True) * decoder
            optimizer.step()
            idle_rows = (idle_rows + BATCH) * (codes.usage() == 0)
            if done < 0.8 and len(dead := (idle_rows > 8 * len(decoder)).nonzero()[:BATCH, 0]):
                worst = left.detach()[left.norm(dim=1).topk(len(dead)).indices]
                decoder[dead] = self.encoder.weight.data[dead] = nn.functional.normalize(worst)
                self.encoder.bias.data[dead], idle_rows[dead] = 0, 0
            decoder /= decoder.norm(dim=1, keepdim=True)
        return self


@torch.no_grad()
def unexplained(coder: Any, x: Tensor) -> float:
    left = x - coder.decode(coder.encode(x))
    return float(left.square().sum() / (x - x.mean(0)).square().sum())


def show_atoms(layer: cdl.DictionaryLayer, x: Tensor, contexts: Tensor, tokenizer: Any) -> None:
    strongest = Strongest(layer.n_atoms, 3)
    strongest.add(layer.encode(x), range(len(x)))
    table, ranked = harness.Table("atom", "used by", "its strongest tokens"), strongest.ranked()
    for atom, share, rows in ranked[: len(ranked) // 2 : max(1, len(ranked) // 16)]:
        seen = [contexts[row // (CONTEXT - 1), : row % (CONTEXT - 1) + 2] for row in rows]
        texts = [f"{tokenizer.decode(ids[-6:-1])}[{tokenizer.decode(ids[-1])}]" for ids in seen]
        table.add(atom, f"{share:.1%}", "; ".join(map(repr, texts)).replace("|", "\\|"))


def main() -> None:
    sizes = {"tokens": 80_000, "test_tokens": 4096, "atoms": 2048, "sparsity": 16}
    options = harness.options(__doc__, data=False, text="", **sizes)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    text = Path(options.text).read_text("utf-8") if options.text else offline_text()
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    n_test = max(1, options.test_tokens // CONTEXT)
    if len(ids) < 3 * n_test * CONTEXT:
        raise SystemExit(f"the text has {len(ids):,} tokens: give more, or lower --test_tokens")
    contexts = ids.unfold(0, CONTEXT, CONTEXT)
    contexts = contexts[torch.randperm(len(contexts))][: 2 * n_test + options.tokens // CONTEXT]
    # The activations are computed once, so that every learner's time is its own.
    x = activations(model, contexts)
    mean, scale = x[2 * n_test :].mean((0, 1)), x[2 * n_test :].var((0, 1)).sum().sqrt()
    test, validation, train = x.sub_(mean).div_(scale).tensor_split([n_test, 2 * n_test])
    test, validation, rows = (part.flatten(0, 1) for part in (test, validation, train))

    learn_dictionary(train[:8], options.atoms, options.sparsity)  # This compiles the kernels.
    began = time.process_time()
    layer = learn_dictionary(train, options.atoms, options.sparsity)
    seconds = time.process_time() - began

    def autoencoder(rate: float, seconds: float) -> Autoencoder:
        return Autoencoder(x.shape[-1], options.atoms, options.sparsity).fit(rows, rate, seconds)

    trials = {rate: autoencoder(rate, seconds) for rate in RATES}
    rate = min(RATES, key=lambda rate: unexplained(trials[rate], validation))
    clean = next_token_loss(model, contexts[:n_test], lambda h: h)
    ablated = next_token_loss(model, contexts[:n_test], mean.expand_as)
    print(f"{len(rows):,} tokens. Loss {clean:.3f}; with the mean in their place {ablated:.3f}.")
    print(f"Of the autoencoder's rates {RATES}, {rate} was best; the search is not in its time.")
    table = harness.Table("", "CPU seconds", "unexplained", "loss recovered", "unused", digits=3)
    for name, coder, spent in (
        ("`OnlineKSVD`, one pass", layer, seconds),
        ("top-k autoencoder", trials[rate], seconds),
        ("the same, ten times as long", autoencoder(rate, 10 * seconds), 10 * seconds),
    ):

        def rebuilt(h: Tensor, coder: Any = coder) -> Tensor:
            return coder.decode(coder.encode((h - mean) / scale)) * scale + mean

        recovered = (ablated - next_token_loss(model, contexts[:n_test], rebuilt)) / (
            ablated - clean
        )
        unused = int((coder.encode(test).usage() == 0).sum())
        table.add(name, f"{spent:.1f}", unexplained(coder, test), f"{recovered:.1%}", unused)
    show_atoms(layer, rows, contexts[2 * n_test :], tokenizer)


if __name__ == "__main__":
    main()
