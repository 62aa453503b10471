"""Has a model read one text, and collects what it and its script's hook predict."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from html import escape

import torch

from nanofuture.base.errors import UserError, notice
from nanofuture.batch import Batch
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.finding import is_task
from nanofuture.data.puzzles import Star
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.evaluate import SAMPLE_TOKENS, evaluating
from nanofuture.infer.inspection.findings import Findings, Graph, Token
from nanofuture.infer.inspection.page import as_page
from nanofuture.infer.inspection.terminal import as_text
from nanofuture.infer.inspection.view import View, completed, spell
from nanofuture.model import LanguageModel
from nanofuture.objective import Objective

MOST_TOKENS = 1024  # a hook makes whole logits for all of them
UNASKED_TOKENS = 48  # of the validation split, when no text is given
TEST_GRAPHS = 1024


@dataclass(repr=False)
class Inspection(Findings):
    """Print it for tables. As the value of a notebook's cell, it shows as the page."""

    def __repr__(self) -> str:
        return as_text(self, shutil.get_terminal_size((120, 24)).columns)

    def html(self) -> str:
        return as_page(self)

    def _repr_html_(self) -> str:
        page = escape(self.html())
        return f'<iframe title="inspect" width="100%" height="480" style="border:0" srcdoc="{page}"></iframe>'


def read(model: Objective, open_data: Callable[[], Corpus], text: str | None, head: str) -> Inspection:
    """`open_data` gives the run's data, and is called only if that is needed."""
    cfg, lm = model.cfg, model.language_model(head)
    tokenizer, corpus = Tokenizer(cfg.tokenizer or "bytes"), functools.cache(open_data)
    task, example, graph = corpus() if is_task(cfg) else None, None, None
    with evaluating(model):
        if isinstance(task, TaskCorpus):
            example = task.tests["test"][0] if text is None else None
            if isinstance(task.task, Star):
                question, arms, path = task.task.read(example[0] if example else str(text))
                example, graph = (question, path), Graph(arms, path, *_node_by_node(model, lm, task))
        if isinstance(task, TaskCorpus) and example:
            batch = task.padded([example], len(task.encoded(example)[0]) - 1).to(model.device)
            ids, prompt = batch.inputs[0].tolist(), int(batch.scored[0].long().argmax())
        else:  # a sequence needs a token after its last input, but that one is no target
            ids, prompt = _held_out(model, corpus) if text is None else _encoded(model, tokenizer, text), 1
            scored = torch.arange(len(ids) + 1) < len(ids)
            if isinstance(task, TaskCorpus) and task.task.aligned:  # typed text has no labels
                scored[:] = False
            batch = Batch.of(torch.tensor([[*ids, tokenizer.eot]]), tokenizer.eot, scored[None]).to(model.device)

        nodes = "".join(graph.arms) if graph else ""
        view = View(batch, tokenizer, lambda: _other_text(model, corpus, batch), nodes)
        view.guess("next token" if head == "ntp" else f"next token, {head}", lm(batch.inputs), ahead=1)
        model.inspect(batch, view)
    tokens = [Token(i, spell(tokenizer, [i]), piece) for i, piece in zip(ids, completed(tokenizer, ids))]
    return Inspection(type(model).__name__, tokens, prompt - 1, view.panels, graph)


def _encoded(model: Objective, tokenizer: Tokenizer, text: str) -> list[int]:
    model.cfg.require(text, "--text is empty; give some, or leave it out for a piece of the validation split")
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError("--text is not valid UTF-8") from error
    ids, most = tokenizer.encode_prompt(text), min(model.cfg.seq_len, MOST_TOKENS)
    if len(ids) > most:
        why = "the model's context" if most == model.cfg.seq_len else "inspect's limit"
        notice(f"the text has {len(ids):,} tokens; only the first {most:,} are shown, which is {why}")
    return ids[:most]


def _held_out(model: Objective, corpus: Callable[[], Corpus]) -> list[int]:
    try:
        return corpus().val.read(0, min(model.cfg.seq_len, UNASKED_TOKENS)).tolist()
    except UserError as error:
        raise UserError(f"the run's data cannot be opened ({error}); give some --text") from error


def _other_text(model: Objective, corpus: Callable[[], Corpus], inspected: Batch) -> Batch:
    try:
        parts = list(corpus().validation(model.cfg, SAMPLE_TOKENS))
    except UserError as error:
        notice(f"the run's data cannot be opened ({error}), so the text is compared with itself alone")
        return inspected
    tokens, scored = torch.cat([part.tokens for part in parts]), torch.cat([part.scored for part in parts])
    rows = Batch.of(tokens, corpus().tokenizer.eot, scored).to(model.device)
    return rows[1:] if len(rows) > 1 else rows  # the first is what is inspected when no text is given


def _node_by_node(model: Objective, lm: LanguageModel, corpus: TaskCorpus) -> tuple[int, list[float], list[float]]:
    """Under teacher forcing: the graphs tested, how often each node is the likeliest, and its mean probability."""
    path = slice(corpus.task.prompt - 1, corpus.task.prompt - 1 + corpus.task.answer)  # the positions that predict it
    right, p = [], []
    for batch in corpus.validation(model.cfg, TEST_GRAPHS * model.cfg.seq_len):
        batch = batch.to(model.device)
        true = batch.ahead(1)[:, path]  # (B, nodes)
        nats, best = lm.head.score(lm.states(batch.inputs)[lm.reads][:, path], true)
        right.append((best == true).float())
        p.append((-nats).exp())
    return sum(map(len, right)), torch.cat(right).mean(0).tolist(), torch.cat(p).mean(0).tolist()
