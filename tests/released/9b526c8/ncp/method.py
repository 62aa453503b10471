"""NCP: next concept prediction (arXiv 2609.10715).

Meaning spans several tokens, so NCP also predicts at a coarser scale. The backbone is cut into an encoder and a
decoder. Between them, the states of every k tokens are averaged into a "concept", and a small transformer predicts the
next concept from the earlier ones. It cannot predict just any vector, only a weighted average of the entries of learned
codebooks, a vocabulary of concepts. The decoder reads the prediction, so all of this stays after training.

    tokens -> encoder -> h -------------------------------------------------> decoder -> next token
                          \\-> pool -> c -> concept module -> c^ -> spread ->/

    c_m      = LN(the mean of h over chunk m)
    c^_{m+1} = sum_e softmax(scores_m)_e d_e,   in each of S segments; the concept module makes the scores
    x        = LN(h) + a LN(spread(c^)),        the decoder's input; a is learned

    ntp  = E_t[ -log p(x_{t+1} | x_0 ... x_t) ]
    ncp  = mean (c^_m - sg[c_m])^2
    vq   = mean (sg[c_m] - its nearest entries)^2
    loss = ntp + alpha ncp + beta vq + revive

    h           the encoder's output
    chunk       k tokens in a row; a row of T tokens has M = T // k whole chunks
    c, c^       a chunk's concept, and its prediction (`c_hat`)
    segment     one of the S equal parts of a concept, each C = D / S wide and with a codebook of its own
    d_e         entry e of a codebook of E entries
    ntp, ncp    the losses for predicting the next token, and the next concept
    vq          vector quantisation: matching a vector to the nearest entry. Here that only trains the entries
    revive      our addition: each entry's squared error to its nearest sg[c]. Without it most entries go unused
    LN, sg[ ]   LayerNorm, and stop-gradient: .detach()
    E_t[ ]      the mean over positions
    B, T, D     rows in a batch, positions in a row, and the model's width

Part 1 of this file is the model and part 2 trains it. Leave the rest for a second reading: part 3 has the paper's
extra residual connections (--residuals, on by default), and part 4 the cache for decoding.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import nanofuture as nf


@dataclass
class Config(nf.Config):
    concept_size: int = nf.flag(4, "k, tokens in a concept", least=1)
    codebooks: int | None = nf.flag(None, "S, segments of a concept; unset: as many as --heads", least=1)
    entries: int = nf.flag(128, "E, entries in each codebook", least=2)
    mixture: Literal["softmax", "raw"] = nf.flag("softmax", "weigh entries as the paper does, or as its released model")
    residuals: Literal["none", "irc", "irc+input", "full", "attnres"] = nf.flag(
        "full",
        "irc: intra-module residual connections; irc+input and full add some across modules; "
        "attnres: as full, with attention over earlier layers in place of irc",
    )
    alpha: float = nf.flag(1.0, "weight of the next-concept loss")
    beta: float = nf.flag(1.0, "weight of the codebooks' loss")
    revive_weight: float = nf.flag(1.0, "weight of the pull that keeps entries in use; 0 is the paper")
    future_tokens: int = nf.flag(1, "above 1, adds multi-token prediction heads as in mtp.py", least=1)
    mtp_weight: float = nf.flag(1.0, "weight of each of those heads' losses")
    concept_gate: bool = nf.flag(False, "let those heads read the predicted concept")
    adapt: Literal["vq", "lora", "full"] = nf.flag(
        "full", "with --init-from: train the quantiser, low-rank adapters, or everything", inherited=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.layers >= 2, "NCP needs --layers 2 or more: an encoder and a decoder")
        self.require(self.seq_len >= 2 * self.concept_size, "--seq-len must hold two concepts of --concept-size")
        self.require(self.width % (self.codebooks or self.heads) == 0, "--width must be a multiple of --codebooks")
        self.require(self.future_tokens > 1 or not self.concept_gate, "--concept-gate needs --future-tokens above 1")
        self.require(self.adapt == "full" or self.init_from, f"--adapt {self.adapt} needs --init-from RUN")


# Part 1: the model.


def LN(x: Tensor) -> Tensor:
    """LayerNorm with no gain, so that every concept has the same scale."""
    return F.layer_norm(x, x.shape[-1:])


class Chunks:
    """Goes between T tokens and their M whole chunks. With k = 4:

    position   0  1  2  3  4  5  6  7  8  9
    pool       [ chunk 0 ] [ chunk 1 ] .  .     an unfinished chunk has no concept
    spread     .  .  .  0  0  0  0  1  1  1     chunk 0 is complete at position 3; any sooner, it would leak the future
    """

    cache: nf.Cache | None = None  # see part 4

    def __init__(self, k: int, T: int) -> None:
        self.k, self.T = k, T

    def pool(self, x: Tensor) -> Tensor:
        B, T, D = x.shape
        M = T // self.k
        x = x[:, : M * self.k].view(B, M, self.k, D)
        return LN(x.mean(2))  # (B, M, D)

    def spread(self, x: Tensor) -> Tensor:
        """Gives each position what was made from the last chunk that is complete there, or zeros: the causal shift."""
        x = x.repeat_interleave(self.k, dim=1)  # (B, M k, D)
        x = F.pad(x, (0, 0, self.k - 1, 0))  # k-1 positions of zeros go in front
        return x[:, : self.T]  # (B, T, D)


class Quantiser(nn.Module):
    """The vocabulary of concepts: S codebooks of E entries, which make E^S combinations (product quantisation)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        S = cfg.codebooks or cfg.heads
        self.softmax = cfg.mixture == "softmax"
        self.codebooks = nn.Parameter(torch.randn(S, cfg.entries, cfg.width // S))  # (S, E, C)
        self.heads = nf.linear(cfg.width, S * cfg.entries)  # a score for every entry, like logits for tokens

    def forward(self, x: Tensor) -> Tensor:
        """c^, (B, M, D). It mixes the entries instead of picking the best, so that it has a gradient."""
        if x.size(1) == 0:  # in decoding, most tokens complete no chunk
            return x
        S, E, _ = self.codebooks.shape
        scores = self.heads(x).unflatten(-1, (S, E))  # (B, M, S, E)
        weights = scores.softmax(-1) if self.softmax else scores
        segments = torch.einsum("bmse,sec->bmsc", weights, self.codebooks)  # summed over the entries, (B, M, S, C)
        return segments.flatten(2).to(x.dtype)

    def errors(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """vq and revive, for concepts c, (B, M, D). Both pull the entries towards the concepts."""
        S, E, C = self.codebooks.shape
        segments = c.unflatten(-1, (S, C))  # (B, M, S, C)
        distances = self.distances(c)  # (B, M, S, E)

        # vq: each segment pulls its nearest entry. An entry that is nearest to none gets no pull.
        codes = distances.argmin(dim=3)  # (B, M, S)
        all_entries = self.codebooks.view(S * E, C)  # codebook s begins at row s E
        rows = codes + E * torch.arange(S, device=c.device)  # (B, M, S)
        nearest_entries = F.embedding(rows, all_entries)  # (B, M, S, C)
        vq = F.mse_loss(nearest_entries, segments)

        # revive: each entry is pulled by its nearest segment in the row, so all of them move.
        nearest_chunks = distances.argmin(dim=1)[..., None]  # (B, S, E, 1)
        nearest_segments = segments.transpose(1, 2).take_along_dim(nearest_chunks, dim=2)  # (B, S, E, C)
        revive = (self.codebooks - nearest_segments).square().mean()
        return vq, revive

    @torch.no_grad()  # they only decide which is nearest
    def distances(self, c: Tensor) -> Tensor:
        """|c - d|^2 = |c|^2 - 2 c.d + |d|^2, from each segment to each entry of its codebook, (B, M, S, E)."""
        S, _, C = self.codebooks.shape
        segments = c.unflatten(-1, (S, C))  # (B, M, S, C)
        with torch.autocast(c.device.type, enabled=False):  # bf16 is too coarse to rank them
            dots = torch.einsum("bmsc,sec->bmse", segments, self.codebooks)
        return segments.square().sum(-1, keepdim=True) - 2 * dots + self.codebooks.square().sum(-1)


class ConceptLM(nf.Transformer):
    """The backbone, whose first half encodes and whose second half decodes, with the concept module between them.

    `run_module(blocks, links, x, ...)` is `for block in blocks: x = block(x)`. It returns x before each block and after
    the last, so `streams[-1]` is the output. The decoder's links add the predicted concept after each block. All else
    about `links`, `sources` and `*_layers` can wait for part 3. `cache` is None in training.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)  # embed, blocks, norm and head
        self.k, self.half_way = cfg.concept_size, cfg.layers // 2
        concept_depth = max(cfg.layers // 4, 1)  # the paper has 16 + 8 + 16 layers
        self.concept_blocks = nn.ModuleList(nf.Block(cfg) for _ in range(concept_depth))
        self.concept_norm = nf.RMSNorm(cfg.width)
        self.quantiser = Quantiser(cfg)
        self.a = nn.Parameter(torch.tensor(0.1))  # how much of the prediction goes into the decoder's input

        self.crosses = cfg.residuals not in ("none", "irc")  # whether a module reads the layers of those before it
        self.encoder_links = links(cfg, self.half_way, sources=[])
        self.concept_links = links(cfg, concept_depth, sources=[self.half_way])
        self.decoder_links = links(cfg, cfg.layers - self.half_way, sources=[self.half_way, concept_depth], inject=True)

    def states_and_concepts(self, tokens: Tensor, cache: nf.Cache | None = None) -> tuple[nf.States, Tensor, Tensor]:
        """The decoder's states, then c and c^, each (B, M, D). c^[:, m] is the prediction of c[:, m+1]."""
        T = tokens.size(1)
        chunks = CachedChunks(self.k, T, cache) if cache else Chunks(self.k, T)
        encoder, decoder = list(self.blocks)[: self.half_way], list(self.blocks)[self.half_way :]

        # The encoder reads the tokens. Each chunk of its states becomes a concept.
        streams, encoder_layers = run_module(encoder, self.encoder_links, self.embed(tokens), cache, sources=[])
        h = streams[-1]  # (B, T, D)
        c = chunks.pool(h)  # (B, M, D)

        # The concept module reads the concepts so far, and predicts the next.
        sources = self.concept_sources(encoder_layers, chunks)
        streams, concept_layers = run_module(self.concept_blocks, self.concept_links, c, chunks.cache, sources)
        c_hat = self.quantiser(self.concept_norm(streams[-1]))  # (B, M, D)
        latest_c_hat = chunks.spread(c_hat)  # (B, T, D)

        # The decoder reads the encoder's states plus that prediction, which is added again after each of its blocks.
        sources = self.decoder_sources(encoder_layers, concept_layers, chunks)
        concept = LN(latest_c_hat)  # (B, T, D)
        x = LN(h) + self.a * concept  # (B, T, D)
        streams, _ = run_module(decoder, self.decoder_links, x, cache, sources, concept)

        # As in every script, "h" is what the head reads, and "z" is the input of the last block.
        states = {"h": self.norm(streams[-1]), "z": streams[-2], "c_hat": latest_c_hat}
        return states, c, c_hat

    def states(self, tokens: Tensor, cache: nf.Cache | None = None, mask: Tensor | None = None) -> nf.States:
        assert mask is None, "concepts pool across whatever a mask would keep apart"
        return self.states_and_concepts(tokens, cache)[0]

    def concept_sources(self, encoder_layers: list[Tensor], chunks: Chunks) -> list[list[Tensor]]:
        """For part 3: each encoder layer's output, pooled to (B, M, D)."""
        if not self.crosses:
            return []
        return [[chunks.pool(x) for x in encoder_layers]]

    def decoder_sources(
        self, encoder_layers: list[Tensor], concept_layers: list[Tensor], chunks: Chunks
    ) -> list[list[Tensor]]:
        """For part 3: each encoder layer's output, and each concept layer's, all normed and (B, T, D)."""
        if not self.crosses:
            return []
        from_concepts = [chunks.spread(LN(x)) for x in concept_layers]
        from_encoder = [LN(x) for x in encoder_layers]
        return [from_encoder, from_concepts]


# Part 2: the objective.


class NCP(nf.Objective):
    cfg: Config
    lm: ConceptLM

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lm = ConceptLM(cfg)

        # Off by default: heads for x_{t+2}, x_{t+3}, ..., and a gate for each, through which it reads c^.
        self.heads = nn.ModuleList(nf.Block(cfg) for _ in range(cfg.future_tokens - 1))
        self.g = nn.Parameter(torch.zeros(len(self.heads), cfg.width)) if cfg.concept_gate else None

        # The paper adapts a trained model to new text by training only its quantiser, and compares that with
        # low-rank adapters (LoRA) of the same size.
        if cfg.adapt != "full":
            self.requires_grad_(False)
        if cfg.adapt == "vq":
            self.lm.quantiser.requires_grad_(True)
        if cfg.adapt == "lora":
            nf.add_lora(self.lm, parameters=sum(p.numel() for p in self.lm.quantiser.parameters()))

    def forward(self, batch: nf.Batch) -> nf.Loss:
        cfg = self.cfg
        states, c, c_hat = self.lm.states_and_concepts(batch.inputs)
        ntp = self.lm.head.cross_entropy(states["h"], batch.ahead(1), batch.valid(1))

        sg_c = c.detach()  # a target must stay put, or the encoder could meet both losses by making all concepts equal
        error = (c_hat[:, :-1] - sg_c[:, 1:]).square()  # each prediction against the next concept, (B, M-1, D)
        k, M = cfg.concept_size, c.size(1)
        document = batch.document[:, k - 1 : M * k : k]  # the document that each chunk ends in, (B, M)
        same_document = document[:, :-1] == document[:, 1:]  # nothing can predict the next document, (B, M-1)
        ncp = nf.masked_mean(error, same_document)
        vq, revive = self.lm.quantiser.errors(sg_c)

        loss = ntp + cfg.alpha * ncp + cfg.beta * vq + cfg.revive_weight * revive
        terms = {"ntp": ntp, "ncp": ncp, "vq": vq, "revive": revive}

        if cfg.future_tokens > 1:
            losses = []
            for i in range(2, cfg.future_tokens + 1):
                state = self.head(i, states)  # (B, T, D)
                losses.append(self.lm.head.cross_entropy(state, batch.ahead(i), batch.valid(i)))
            terms["mtp"] = torch.stack(losses).sum()
            loss = loss + cfg.mtp_weight * terms["mtp"]
        return loss, terms

    def fit(self, run: nf.Run) -> None:
        """The training loop. Every command that trains runs this one, so an edit here takes effect."""
        optimizer = nf.Optimizer(self)  # AdamW, or Muon for the matrices: see nanofuture/optim.py
        for step in run.steps(optimizer):  # from 0, or from the checkpoint when resuming
            # Gradient accumulation: the batch comes in parts that fit in memory, each with its share of the whole.
            for batch, share in run.micro_batches(step):
                with run.autocast():  # mixed precision, if --dtype is bfloat16
                    loss, terms = run.model(batch)  # calls `forward`, and keeps torchrun's processes in step
                (loss * share).backward()
                run.record(loss, terms, share)  # for the log

            norm = nf.clip_gradients(self, self.cfg.clip)
            rate = nf.schedule(self.cfg, step)  # warm-up, then decay, as a fraction of the peak learning rate
            optimizer.step(rate)
            optimizer.zero_grad()
            run.finish(step, norm)  # logs, validates and saves, whichever is due

    def head(self, i: int, states: nf.States, cache: nf.Cache | None = None) -> Tensor:
        """With --future-tokens: the state that predicts x_{t+i}, for i from 2."""
        z = states["z"]  # (B, T, D)
        if self.g is not None:
            concept = F.rms_norm(states["c_hat"], z.shape[-1:], eps=1e-6)  # (B, T, D)
            z = z + self.g[i - 2].tanh() * concept  # the gate starts shut, at 0
        return self.lm.norm(self.heads[i - 2](z, cache))

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """For `sample --draft`: the extra heads' states. Their guesses are then checked by `lm`, all in one pass."""
        for i in range(2, self.cfg.future_tokens + 1):
            yield self.head(i, states, cache)

    def inspect(self, batch: nf.Batch, view: nf.View) -> None:
        """For `inspect`: each chunk's codes, predicted and true, and other chunks that share them."""

        def codes(c: Tensor) -> Tensor:
            return self.lm.quantiser.distances(c).argmin(dim=3)  # the nearest entry in each codebook, (B, M, S)

        states, c, c_hat = self.lm.states_and_concepts(batch.inputs)
        _, other_c, _ = self.lm.states_and_concepts(view.other_text.inputs)
        view.codes(codes(c_hat), codes(c), codes(other_c), size=self.cfg.concept_size)
        for i in range(2, self.cfg.future_tokens + 1):
            view.guess(f"head {i}", self.lm.head(self.head(i, states)), ahead=i)

    def evaluate(self, batches: list[nf.Batch]) -> dict[str, float]:
        """Logs how much of the codebooks is in use, and whether the concepts have collapsed."""
        c = torch.cat([self.lm.states_and_concepts(batch.inputs)[1] for batch in batches])  # (all rows, M, D)
        codes = self.lm.quantiser.distances(c).argmin(dim=3)  # (all rows, M, S)
        counts = F.one_hot(codes, self.cfg.entries).sum((0, 1))  # how often each entry is the nearest, (S, E)
        p = counts / counts.sum(1, keepdim=True)
        entropy = torch.special.entr(p).sum(1)  # -sum p log p, (S,)
        return {
            "codebook_used": (counts > 0).float().mean().item(),
            "codebook_perplexity": entropy.exp().mean().item(),  # E if all entries are used equally
            **nf.latent_health("c", [c.flatten(0, 1)]),
        }


# Part 3: the residual connections. A link after each block changes the residual stream before the next block reads it.
#
#   --residuals  IRC, intra-module residual connections    CRC, cross-module residual connections
#   none         no                                        no
#   irc          after each block                          no
#   irc+input    after each block                          at the module's input
#   full         after each block                          after each block
#   attnres      Block AttnRes instead: see AttnResLink    after each block


def run_module(
    blocks: Iterable[nn.Module],
    links: nn.ModuleList,
    x: Tensor,
    cache: nf.Cache | None,
    sources: list[list[Tensor]],
    concept: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the stream before each block and after the last, and what other modules may read of each block.

    That is the block's own output or, with attnres, the stream after it. All have x's shape.
    """
    if x.size(1) == 0:  # the concept module has nothing to read until a chunk is complete
        return [x], [x for _ in blocks]
    first_link, *later_links = links
    x = first_link([x], sources, concept)
    streams, history, outputs = [x], [x], []
    for block, link in zip(blocks, later_links):
        if isinstance(link, AttnResLink):
            x, written = link(block, x, history, cache, sources, concept)
            history = [*history, written]
            outputs.append(x)
        else:
            history = [*history, block(x, cache)]
            x = link(history, sources, concept)  # the block's output, plus whatever its link adds
            outputs.append(history[-1])
        streams.append(x)
    return streams, outputs


run = run_module  # another name for it, which programs may import


def mix(weights: Tensor, xs: Sequence[Tensor]) -> Tensor:
    """sum_j weights[..., j] xs[j], for weights (B, T, n) and n tensors (B, T, D). Stacking xs would copy them all."""
    columns = weights.chunk(len(xs), dim=-1)  # each (B, T, 1)
    total = columns[0] * xs[0]
    for j in range(1, len(xs)):
        total = torch.addcmul(total, columns[j], xs[j])  # total + weight * x
    return total


class IRC(nn.Module):
    """Replaces the stream with a weighted sum of the module's input and its blocks' outputs so far: n in all."""

    def __init__(self, D: int, n: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nf.RMSNorm(D), nf.linear(D, n), nn.GELU(), nf.linear(n, n, std=0))
        self.bias = nn.Parameter(torch.eye(n)[-1].clone())  # (0, ..., 0, 1); as `net` starts at 0, nothing changes yet

    def forward(self, history: list[Tensor]) -> Tensor:
        weights = self.net(history[-1]) + self.bias  # each position chooses its own, (B, T, n)
        return mix(weights, history)


class CRC(nn.Module):
    """What the stream x takes from an earlier module: a softmax-weighted sum of its n layers' outputs."""

    def __init__(self, D: int, n: int) -> None:
        super().__init__()
        self.scores = nn.Sequential(nf.RMSNorm(D), nf.linear(D, n)) if n > 1 else None
        self.scale = nn.Parameter(torch.full((D,), 0.02))  # small, so that the model starts near the plain backbone

    def forward(self, x: Tensor, sources: list[Tensor]) -> Tensor:
        if self.scores is None:  # one layer leaves no choice
            return self.scale * sources[0]
        weights = self.scores(x).softmax(-1)  # (B, T, n)
        return self.scale * mix(weights, sources)


class Link(nn.Module):
    """What happens to a module's stream after its block `depth`. Depth 0 is the module's input."""

    def __init__(self, cfg: Config, depth: int, sources: list[int], inject: bool) -> None:
        """`sources` has the number of layers in each earlier module. `inject` adds the predicted concept."""
        super().__init__()
        after_block = depth > 0
        self.irc = IRC(cfg.width, depth + 1) if after_block and cfg.residuals not in ("none", "attnres") else None
        self.crcs = nn.ModuleList()
        if cfg.residuals in (("full", "attnres") if after_block else ("irc+input",)):
            self.crcs.extend(CRC(cfg.width, n) for n in sources)
        self.injection = nn.Parameter(torch.full((cfg.width,), 0.05)) if after_block and inject else None

    def forward(self, history: list[Tensor], sources: list[list[Tensor]], concept: Tensor | None) -> Tensor:
        x = history[-1]  # the block's output
        if self.irc is not None:
            x = self.irc(history)
        if self.injection is not None and concept is not None:
            x = x + self.injection * concept
        for crc, layers in zip(self.crcs, sources):
            x = x + crc(x, layers)
        return x


class AttnRes(nn.Module):
    """Attention over depth: sum_i softmax_i(w . RMSNorm(b_i)) b_i, for tensors b_i, (B, T, D), and a query w."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(D))  # at 0 it takes the mean: the usual residual sum, but for its scale

    def forward(self, history: list[Tensor]) -> Tensor:
        scores = []
        for x in history:
            key = F.rms_norm(x, self.w.shape, eps=1e-6)  # or the largest tensor would win
            scores.append(key @ self.w)  # (B, T)
        return mix(torch.stack(scores, dim=-1).softmax(-1), history)


class AttnResLink(nn.Module):
    """Block Attention Residuals (arXiv 2603.15031), which the paper compares with IRC. It replaces a block's `x +`.

    There is no running sum. `history` keeps the module's input and, apart, what each block wrote. Every attention and
    every MLP reads a weighted mean of those that is its own. In that paper a "block" is a group of layers; ours has one
    attention and one MLP, and `written` is its partial sum.
    """

    def __init__(self, cfg: Config, depth: int, sources: list[int], inject: bool) -> None:
        super().__init__()
        self.before_mlp = AttnRes(cfg.width)
        self.after_block = AttnRes(cfg.width)  # for the next block's attention, or for the module's output
        self.cross = Link(cfg, depth, sources, inject)

    def forward(self, block: nf.Block, *inputs: Any) -> tuple[Tensor, Tensor]:
        """`inputs` are those of `sublayers`."""
        if block.recompute and torch.is_grad_enabled():  # --recompute, as in nf.Block
            return checkpoint(self.sublayers, block, *inputs, use_reentrant=False)
        return self.sublayers(block, *inputs)

    def sublayers(
        self,
        block: nf.Block,
        x: Tensor,
        history: list[Tensor],
        cache: nf.Cache | None,
        sources: list[list[Tensor]],
        concept: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The next block's input, and what this one wrote. Both have x's shape."""
        written = block.attention(block.attention_norm(x), cache, None).to(x.dtype)
        x = self.before_mlp([*history, written])
        written = written + block.mlp(block.mlp_norm(x))
        written = self.cross([written], sources, concept)  # adds the concept, and the cross connections
        return self.after_block([*history, written]), written


def links(cfg: Config, layers: int, sources: list[int], inject: bool = False) -> nn.ModuleList:
    """A link for a module's input, and one for each of its blocks."""
    kind = AttnResLink if cfg.residuals == "attnres" else Link
    first = Link(cfg, 0, sources, inject)
    return nn.ModuleList([first, *(kind(cfg, depth, sources, inject) for depth in range(1, layers + 1))])


# Part 4: decoding.


class CachedChunks(Chunks):
    """`Chunks` for T new tokens, which follow `cache.length` earlier ones and may begin or end inside a chunk.

    Each call keeps its inputs so far in the cache. Every pass makes the same calls, so a call's number is its key.
    """

    cache: nf.Cache

    def __init__(self, k: int, T: int, cache: nf.Cache) -> None:
        super().__init__(k, T)
        self.start, self.calls = cache.length, 0
        self.token_cache = cache
        self.cache = nf.Cache(cache.capacity // k, cache.length // k, cache.buffers)  # the same store, in chunks

    def pool(self, x: Tensor) -> Tensor:
        """Only the chunks that the new tokens complete, which is often none."""
        self.calls += 1
        so_far = self.token_cache.extend(("chunks", self.calls), x)  # (B, start + T, D)
        unpooled = so_far[:, self.cache.length * self.k :]
        if unpooled.size(1) < self.k:
            return unpooled[:, :0]
        return super().pool(unpooled)

    def spread(self, x: Tensor) -> Tensor:
        self.calls += 1
        so_far = self.cache.extend(("chunks", self.calls), x)  # (B, all whole chunks, D)
        if self.T == 1 and so_far.size(1) > 0:  # the usual case: one new token, which reads the latest chunk
            return so_far[:, -1:]
        so_far = F.pad(so_far, (0, 0, 1, 0))  # zeros, for the positions before any chunk is complete
        positions = torch.arange(self.start, self.start + self.T, device=x.device)
        return so_far[:, (positions + 1) // self.k]  # (B, T, D)


if __name__ == "__main__":
    nf.main(NCP)
