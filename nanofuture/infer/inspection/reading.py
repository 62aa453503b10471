"""Has a model read one text, and collects what it and its script's hook predict."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from html import escape

import torch

from nanofuture.base.errors import UserError, notice
from nanofuture.batch import Batch
from nanofuture.data.corpus import Corpus, TaskCorpus
from nanofuture.data.tasks import Star, find_task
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
    tokenizer, task = Tokenizer(cfg.tokenizer or "bytes"), find_task(cfg.data)
    corpus = functools.cache(open_data)
    if task and text is None:
        text = tokenizer.decode(TaskCorpus(task).test[0])

    graph = None
    with evaluating(model):
        if isinstance(task, Star):
            arms, path = task.read(str(text))
            text = str(text).strip()[: task.prompt] + path
            graph = Graph(arms, path, *_node_by_node(model, lm, TaskCorpus(task)))
        ids = _held_out(model, corpus) if text is None else _encoded(model, tokenizer, text)

        # A row needs a token after its last input. That is a target only where a task's answer ends.
        prompt = min(task.prompt, len(ids)) if task else 1
        scored = torch.arange(len(ids) + 1) >= (prompt if task else 0)
        scored[-1] = task is not None and len(ids) == task.prompt + task.answer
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
    ids, most = tokenizer.encode(text), min(model.cfg.seq_len, MOST_TOKENS)
    if len(ids) > most:
        why = "the model's context" if most == model.cfg.seq_len else "inspect's limit"
        notice(f"the text has {len(ids):,} tokens; only the first {most:,} are shown, which is {why}")
    return ids[:most].tolist()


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
