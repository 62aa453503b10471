"""NCP: next concept prediction (arXiv 2609.10715).

Meaning spans several tokens, so NCP also predicts at a coarser scale. The backbone is cut into an encoder and a
decoder. Between them, the states of every k tokens are averaged into a "concept", and a small transformer predicts the
next concept from the earlier ones. It cannot predict just any vector, only a weighted average of the entries of learned
codebooks, a vocabulary of concepts. The decoder reads the prediction, so all of this stays after training.

    tokens -> encoder -> y -------------------------------------------------> decoder -> h -> next token
                          \\-> pool -> c -> concept module -> c^ -> spread ->/

    pool     c_m      = LN(the mean of y over chunk m)
    predict  c^_{m+1} = sum_e softmax(scores_m)_e d_e,   in each of S segments; the concept module makes the scores
    inject   the decoder starts from LN(y) + a LN(spread(c^)), and adds b LN(spread(c^)) after each block

    ntp  = E_t[ -log p(x_{t+1} | h_t) ]
    ncp  = mean (c^_m - sg[c_m])^2
    vq   = mean (sg[c_m] - its nearest entries)^2
    loss = ntp + alpha ncp + beta vq + revive

    x_t         the token at position t
    y, h        the encoder's output, and the decoder's after the final norm
    r           the residual stream: what each block reads and adds to
    a, b        a learned number, and a learned vector for each of the decoder's blocks
    chunk       k consecutive tokens; a sequence of T tokens has M = T // k whole chunks
    c, c^       a chunk's concept, and its prediction (`c_hat`)
    segment     one of the S equal parts of a concept, each C = D / S wide and with a codebook of its own
    d_e         entry e of a codebook of E entries
    ntp, ncp    the losses for predicting the next token, and the next concept
    vq          vector quantisation: matching a vector to the nearest entry. Here that only trains the entries
    revive      our addition: each entry's squared error to its nearest sg[c]. Without it most entries go unused
    LN, sg[ ]   LayerNorm, and stop-gradient: .detach()
    E_t[ ]      the mean over positions
    B, T, D     sequences in a batch, positions in one, and the model's width

Part 1 of this file is the model and part 2 trains it. Leave the rest for a second reading: part 3 has the paper's
extra residual connections (--residuals, on by default), part 4 the cache for decoding, and part 5 the ablations.
"""

from collections.abc import Iterator, Sequence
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
    mtp_variant: Literal["parallel", "deepseek"] = nf.flag("parallel", "their kind; the paper's table 8 has DeepSeek's")
    mtp_weight: float = nf.flag(1.0, "weight of each of those heads' losses")
    concept_gate: bool = nf.flag(False, "let those heads read the predicted concept")
    graft: bool = nf.flag(False, "start as the plain backbone; --init-from a model without concepts turns it on")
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
        self.require(self.residuals != "attnres" or not self.graft, "attnres cannot start as the plain backbone")

    @classmethod
    def task_defaults(cls, task: nf.Task, size: str) -> dict[str, Any]:
        short = task.prompt + task.answer < 2 * cls.concept_size
        return {"seq_len": 2 * cls.concept_size} if short and task.aligned else {}  # room for two concepts

    @classmethod
    def init_defaults(cls, script: str, flags: dict[str, Any]) -> dict[str, Any]:
        return {"graft": "--concept-size" not in script or "--graft" in script}  # that run's script, with its flags


# Part 1: the model.


def LN(v: Tensor) -> Tensor:
    """LayerNorm with no gain, so that every concept has the same scale."""
    return F.layer_norm(v, v.shape[-1:])


class Chunks:
    """Goes between T tokens and their M whole chunks. With k = 4:

    position   0  1  2  3  4  5  6  7  8  9
    pool       [ chunk 0 ] [ chunk 1 ] .  .     an unfinished chunk has no concept
    spread     .  .  .  0  0  0  0  1  1  1     chunk 0 is complete at position 3; any sooner, it would leak the future
    """

    cache: nf.Cache | None = None  # see part 4

    def __init__(self, k: int, T: int) -> None:
        self.k, self.T = k, T

    def pool(self, y: Tensor) -> Tensor:
        B, T, D = y.shape
        M = T // self.k
        chunks = y[:, : M * self.k].view(B, M, self.k, D)
        return LN(chunks.mean(2))  # (B, M, D)

    def spread(self, c_hat: Tensor) -> Tensor:
        """Gives each position what was made from the last chunk that is complete there, or zeros: the causal shift."""
        repeated = c_hat.repeat_interleave(self.k, dim=1)  # (B, M k, D)
        shifted = F.pad(repeated, (0, 0, self.k - 1, 0))  # k-1 positions of zeros go in front
        return shifted[:, : self.T]  # (B, T, D)


class Quantiser(nn.Module):
    """The vocabulary of concepts: S codebooks of E entries, which make E^S combinations (product quantisation)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        S = cfg.codebooks or cfg.heads
        self.softmax = cfg.mixture == "softmax"
        self.codebooks = nn.Parameter(torch.randn(S, cfg.entries, cfg.width // S))  # (S, E, C)
        self.heads = nf.linear(cfg.width, S * cfg.entries)  # a score for every entry, like logits for tokens

    def forward(self, r: Tensor) -> Tensor:
        """c^, (B, M, D). It mixes the entries instead of picking the best, so that it has a gradient."""
        if r.size(1) == 0:  # in decoding, most tokens complete no chunk
            return r
        S, E, _ = self.codebooks.shape
        scores = self.heads(r).unflatten(-1, (S, E))  # (B, M, S, E)
        weights = scores.softmax(-1) if self.softmax else scores
        segments = torch.einsum("bmse,sec->bmsc", weights, self.codebooks)  # summed over the entries, (B, M, S, C)
        return segments.flatten(2).to(r.dtype)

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

        # revive: each entry is pulled by its nearest segment in the sequence, so all of them move.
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
    """The backbone, whose first half encodes and whose second half decodes, with the concept module between them."""

    added = ("concept_blocks", "concept_norm", "quantiser", "a", "encoder_links", "concept_links", "decoder_links")
    has_crcs: bool  # see part 3

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)  # embed, blocks, norm and head
        self.k, self.half_way = cfg.concept_size, cfg.layers // 2
        concept_depth = max(cfg.layers // 4, 1)  # the paper has 16 + 8 + 16 layers
        self.concept_blocks = nn.ModuleList(nf.Block(cfg) for _ in range(concept_depth))
        self.concept_norm = nf.RMSNorm(cfg.width)
        self.quantiser = Quantiser(cfg)
        self.a = nn.Parameter(torch.tensor(0.1))
        add_connections(self, cfg)  # b, and the weights of part 3
        self.graft = cfg.graft
        if cfg.graft:
            start_as_identity(self)  # see part 5

    def states_and_concepts(
        self,
        tokens: Tensor,
        cache: nf.Cache | None = None,
        positions: Tensor | None = None,
        layers: list[Tensor] | None = None,
    ) -> tuple[nf.States, Tensor, Tensor]:
        """The decoder's states, then c and c^, each (B, M, D). c^[:, m] is the prediction of c[:, m+1].

        `extra` adds the residual connections of part 3. Without them, `extra.within(block, r)` is `block(r)`, and
        `start` and `across` return r as it is. The last three arguments are as in nf.Transformer, and None in training.
        """
        T = tokens.size(1)
        chunks = CachedChunks(self.k, T, cache) if cache else Chunks(self.k, T)
        extra = Residuals(self, chunks, cache, positions, layers)
        encoder, decoder = list(self.blocks)[: self.half_way], list(self.blocks)[self.half_way :]

        # Pool. The encoder reads the tokens, and each chunk of its output becomes a concept.
        r = self.embed_input(tokens, nf.position_ids(tokens, cache, positions))  # (B, T, D)
        r = extra.start("encoder", r)
        for block in encoder:
            r = extra.within(block, r)
            r = extra.across(r)
        y = r
        c = chunks.pool(y)  # (B, M, D)

        # Predict. The concept module reads the concepts so far, and mixes codebook entries into the next one.
        r = extra.start("concept", c)
        for block in self.concept_blocks:
            r = extra.within(block, r)
            r = extra.across(r)
        c_hat = self.quantiser(self.concept_norm(r))  # (B, M, D)

        # Inject. The decoder reads the encoder's output plus the latest prediction, and is reminded after each block.
        latest_c_hat = chunks.spread(c_hat)  # (B, T, D)
        concept = LN(latest_c_hat)
        r = y if self.graft else LN(y)  # a decoder that was trained without concepts expects y itself
        r = r + self.a * concept  # (B, T, D)
        r = extra.start("decoder", r)
        for block in decoder:
            z = r  # as in every script, z ends up as the input of the last block
            r = extra.within(block, r)
            r = r + extra.b * concept
            r = extra.across(r)
        h = self.norm(r)  # (B, T, D)
        return {"h": h, "z": z, "c_hat": latest_c_hat}, c, c_hat

    def states(
        self,
        tokens: Tensor,
        cache: nf.Cache | None = None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        every_layer: bool = False,
    ) -> nf.States:
        assert mask is None, "concepts pool across whatever a mask would keep apart"
        layers: list[Tensor] = []
        states, _, _ = self.states_and_concepts(tokens, cache, positions, layers if every_layer else None)
        if every_layer:
            states["layers"] = torch.stack(layers)
        return states


# Part 2: the objective.


class NCP(nf.Objective):
    cfg: Config
    lm: ConceptLM
    heads: nn.ModuleList
    g: nn.Parameter | None

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lm = ConceptLM(cfg)
        add_ablations(self, cfg)  # nothing by default: see part 5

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

        if cfg.future_tokens > 1:  # see part 5
            terms["mtp"] = mtp_loss(self, states, batch)
            loss = loss + cfg.mtp_weight * terms["mtp"]
        return loss, terms

    def fit(self, run: nf.Run) -> None:
        """The training loop. Every command that trains runs this one, so an edit here takes effect."""
        optimizer = nf.Optimizer(self)  # AdamW, or Muon for the matrices: see nanofuture/optim.py
        for step in run.steps(optimizer):  # from 0, or from the checkpoint when resuming
            # Gradient accumulation: the batch comes in parts that fit in memory, each with its fraction of the whole.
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

    # Training needs nothing more of this class.

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """For `sample --draft`: the extra heads' states. Their guesses are then checked by `lm`, all in one pass."""
        return head_states(self, states, ahead, cache)

    def inspect(self, batch: nf.Batch, view: nf.View) -> None:
        """For `inspect`: the chunks of other text that are nearest to the predicted concept, and the codes."""

        def codes(c: Tensor) -> Tensor:
            return self.lm.quantiser.distances(c).argmin(dim=3)  # the nearest entry in each codebook, (B, M, S)

        states, c, c_hat = self.lm.states_and_concepts(batch.inputs)
        _, other_c, _ = self.lm.states_and_concepts(view.other_text.inputs)
        view.nearest_chunks("predicted concept", c_hat, other_c, size=self.cfg.concept_size)
        view.explain(
            "The concept module predicts the mean state of the next token's chunk, and the decoder reads that. "
            "These chunks of other text have the nearest concepts."
        )
        view.codes(codes(c_hat), codes(c), codes(other_c), size=self.cfg.concept_size)
        for i, state in enumerate(head_states(self, states, batch.input_ahead), start=2):
            view.guess(f"head {i}", self.lm.head(state), ahead=i)

    def evaluate(self, batches: list[nf.Batch]) -> dict[str, float]:
        """Logs how much of the codebooks is in use, and whether the concepts have collapsed."""
        c = torch.cat([self.lm.states_and_concepts(batch.inputs)[1] for batch in batches])  # (all sequences, M, D)
        codes = self.lm.quantiser.distances(c).argmin(dim=3)  # (all sequences, M, S)
        counts = F.one_hot(codes, self.cfg.entries).sum((0, 1))  # how often each entry is the nearest, (S, E)
        p = counts / counts.sum(1, keepdim=True)
        entropy = torch.special.entr(p).sum(1)  # -sum p log p, (S,)
        return {
            "codebook_used": (counts > 0).float().mean().item(),
            "codebook_perplexity": entropy.exp().mean().item(),  # E if all entries are used equally
            **nf.latent_health("c", [c.flatten(0, 1)]),
        }


# Part 3: the extra residual connections, within each of the three modules and across them.
#
#   --residuals  IRC, intra-module residual connections    CRC, cross-module residual connections
#   none         no                                        no
#   irc          after each block                          no
#   irc+input    after each block                          at the module's input
#   full         after each block                          after each block
#   attnres      Block AttnRes instead: see part 5         after each block


def mix(weights: Tensor, vs: Sequence[Tensor]) -> Tensor:
    """sum_j weights[..., j] vs[j], for weights (B, T, n) and n tensors (B, T, D). Stacking them would copy them all."""
    columns = weights.chunk(len(vs), dim=-1)  # each (B, T, 1)
    total = columns[0] * vs[0]
    for j in range(1, len(vs)):
        total = torch.addcmul(total, columns[j], vs[j])  # total + weight * v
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
    """What the stream r takes from an earlier module: a softmax-weighted sum of its n blocks' outputs."""

    def __init__(self, D: int, n: int) -> None:
        super().__init__()
        self.scores = nn.Sequential(nf.RMSNorm(D), nf.linear(D, n)) if n > 1 else None
        self.scale = nn.Parameter(torch.full((D,), 0.02))  # small, so that the model starts near the plain backbone

    def forward(self, r: Tensor, outputs: list[Tensor]) -> Tensor:
        if self.scores is None:  # one block leaves no choice
            return self.scale * outputs[0]
        weights = self.scores(r).softmax(-1)  # (B, T, n)
        return self.scale * mix(weights, outputs)


class CRCs(nn.ModuleList):
    """Adds to the stream what it takes from each earlier module, through one CRC for each."""

    def forward(self, r: Tensor, earlier: list[list[Tensor]]) -> Tensor:
        for crc, outputs in zip(self, earlier):
            r = r + crc(r, outputs)
        return r


class Link(nn.Module):
    """Holds the weights that act on a module's stream after its block `depth`. Depth 0 is the module's input."""

    def __init__(self, cfg: Config, depth: int, earlier: list[int], inject: bool) -> None:
        """`earlier` has the number of blocks in each earlier module. With `inject`, this holds a b too."""
        super().__init__()
        after_block = depth > 0
        self.irc = IRC(cfg.width, depth + 1) if after_block and cfg.residuals not in ("none", "attnres") else None
        self.crcs = CRCs()
        if cfg.residuals in (("full", "attnres") if after_block else ("irc+input",)):
            self.crcs.extend(CRC(cfg.width, n) for n in earlier)
        self.injection = nn.Parameter(torch.full((cfg.width,), 0.05)) if after_block and inject else None


def add_connections(lm: ConceptLM, cfg: Config) -> None:
    """Gives each module a link for its input, and one for each of its blocks."""
    depths = {"encoder": lm.half_way, "concept": len(lm.concept_blocks), "decoder": cfg.layers - lm.half_way}
    kind = AttnResLink if cfg.residuals == "attnres" else Link
    lm.has_crcs = cfg.residuals not in ("none", "irc")
    earlier: list[int] = []
    for module, blocks in depths.items():
        links = nn.ModuleList([Link(cfg, 0, earlier, inject=False)])
        links.extend(kind(cfg, depth, earlier, inject=module == "decoder") for depth in range(1, blocks + 1))
        lm.add_module(f"{module}_links", links)
        earlier.append(blocks)


@dataclass
class Residuals:
    """Follows one forward pass through the three modules, and remembers what each block gave."""

    lm: ConceptLM
    chunks: Chunks
    cache: nf.Cache | None
    positions: Tensor | None
    layers: list[Tensor] | None
    attnres: "AttnResLink | None" = None

    def start(self, module: str, r: Tensor) -> Tensor:
        """Call it with a module's input."""
        self.module, self.links = module, list(getattr(self.lm, f"{module}_links"))
        if module == "encoder":
            self.outputs: dict[str, list[Tensor]] = {"encoder": [], "concept": [], "decoder": []}
            if self.layers is not None:
                self.layers.append(r)

        # What this module's CRCs read: the outputs of the earlier modules' blocks, normed and at its own time scale.
        self.earlier: list[list[Tensor]] = []
        if self.lm.has_crcs and module == "concept":
            self.earlier.append([self.chunks.pool(v) for v in self.outputs["encoder"]])  # each (B, M, D)
        if self.lm.has_crcs and module == "decoder":
            self.earlier.append([LN(v) for v in self.outputs["encoder"]])  # each (B, T, D)
            self.earlier.append([self.chunks.spread(LN(v)) for v in self.outputs["concept"]])

        self.link = self.links[0]
        if self.earlier:
            r = self.link.crcs(r, self.earlier)
        self.history = [r]  # the module's input, and then each block's output
        return r

    def within(self, block: nn.Module, r: Tensor) -> Tensor:
        """block(r), and then the IRC."""
        if r.size(1) == 0:  # in decoding, the concept module has nothing to read until a chunk is complete
            return r
        cache, positions = (self.chunks.cache, None) if self.module == "concept" else (self.cache, self.positions)
        self.link = self.links[len(self.history)]
        if isinstance(self.link, AttnResLink):
            self.attnres, self.link = self.link, self.link.cross
            return self.attnres(block, r, self.history, cache, positions)
        r = block(r, cache, None, positions)
        self.history.append(r)
        if self.link.irc is not None:
            r = self.link.irc(self.history)
        return r

    @property
    def b(self) -> Tensor:
        """That of the decoder's present block, (D,)."""
        return self.link.injection

    def across(self, r: Tensor) -> Tensor:
        """Adds the CRCs, which ends a block."""
        if self.earlier and r.size(1) > 0:
            r = self.link.crcs(r, self.earlier)
        if self.attnres is not None and r.size(1) > 0:  # so far r is only what the block wrote
            self.history.append(r)
            r = self.attnres.after_block(self.history)
        self.outputs[self.module].append(self.history[-1] if self.attnres is None else r)
        if self.layers is not None and self.module != "concept":
            self.layers.append(r)
        return r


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

    def pool(self, y: Tensor) -> Tensor:
        """Only the chunks that the new tokens complete, which is often none."""
        self.calls += 1
        so_far = self.token_cache.extend(("chunks", self.calls), y)  # (B, start + T, D)
        unpooled = so_far[:, self.cache.length * self.k :]
        if unpooled.size(1) < self.k:
            return unpooled[:, :0]
        return super().pool(unpooled)

    def spread(self, c_hat: Tensor) -> Tensor:
        self.calls += 1
        so_far = self.cache.extend(("chunks", self.calls), c_hat)  # (B, all whole chunks, D)
        if self.T == 1 and so_far.size(1) > 0:  # the usual case: one new token, which reads the latest chunk
            return so_far[:, -1:]
        so_far = F.pad(so_far, (0, 0, 1, 0))  # zeros, for the positions before any chunk is complete
        positions = torch.arange(self.start, self.start + self.T, device=c_hat.device)
        return so_far[:, (positions + 1) // self.k]  # (B, T, D)


# Part 5: the paper's ablations and side experiments. The defaults use none of this.


def add_ablations(model: NCP, cfg: Config) -> None:
    # --future-tokens: heads for x_{t+2}, x_{t+3}, ... --concept-gate: a gate for each, through which it reads c^.
    head = DeepSeekModule if cfg.mtp_variant == "deepseek" else nf.Block
    model.heads = nn.ModuleList(head(cfg) for _ in range(cfg.future_tokens - 1))
    model.g = nn.Parameter(torch.zeros(len(model.heads), cfg.width)) if cfg.concept_gate else None

    # --adapt: the paper adapts a trained model to new text by training only its quantiser, and compares that with
    # low-rank adapters (LoRA) of the same size.
    if cfg.adapt != "full":
        model.requires_grad_(False)
    if cfg.adapt == "vq":
        model.lm.quantiser.requires_grad_(True)
    if cfg.adapt == "lora":
        nf.add_lora(model.lm, parameters=sum(p.numel() for p in model.lm.quantiser.parameters()))


def start_as_identity(lm: ConceptLM) -> None:
    """--graft: a, b and the CRCs start at 0, so that the model computes what its backbone alone would."""
    for name, p in lm.named_parameters():
        if name == "a" or (name.startswith("decoder_links") and name.endswith(("injection", "scale"))):
            nn.init.zeros_(p)


class DeepSeekModule(nn.Module):
    """As in mtp.py: a head that reads the state of the head before it, and that head's target."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D = cfg.width
        self.e_norm = nf.RMSNorm(D)
        self.h_norm = nf.RMSNorm(D)
        self.M = nf.linear(2 * D, D)
        self.block = nf.Block(cfg)
        self.norm = nf.RMSNorm(D)

    def forward(self, h: Tensor, e: Tensor, cache: nf.Cache | None) -> Tensor:
        x = torch.cat([self.e_norm(e), self.h_norm(h)], dim=-1)  # (B, T, 2D)
        x = self.M(x).to(h.dtype)  # (B, T, D); under autocast M gives bf16, but a residual stream stays in fp32
        return self.norm(self.block(x, cache))


def head_states(model: NCP, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
    """The states that predict x_{t+2}, x_{t+3}, ..., each (B, T, D)."""
    chained = model.cfg.mtp_variant == "deepseek"
    state = states["h"]
    for i, head in enumerate(model.heads):
        x = state if chained else states["z"]  # (B, T, D)
        if model.g is not None:
            concept = F.rms_norm(states["c_hat"], x.shape[-1:], eps=1e-6)  # (B, T, D)
            x = x + model.g[i].tanh() * concept  # the gate starts shut, at 0
        if chained:
            e = model.lm.embed(ahead(i + 1))  # of the token that the head before it predicts
            state = head(x, e, cache)
        else:
            state = model.lm.norm(head(x, cache))
        yield state


def mtp_loss(model: NCP, states: nf.States, batch: nf.Batch) -> Tensor:
    """The sum of the extra heads' cross-entropies, as in mtp.py."""
    losses = []
    for i, state in enumerate(head_states(model, states, batch.input_ahead), start=2):
        losses.append(model.lm.head.cross_entropy(state, batch.ahead(i), batch.valid(i)))
    return torch.stack(losses).sum()


class AttnRes(nn.Module):
    """Attention over depth: sum_i softmax_i(w . RMSNorm(v_i)) v_i, for tensors v_i, (B, T, D), and a query w."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(D))  # at 0 it takes the mean: the usual residual sum, but for its scale

    def forward(self, history: list[Tensor]) -> Tensor:
        scores = []
        for v in history:
            key = F.rms_norm(v, self.w.shape, eps=1e-6)  # or the largest tensor would win
            scores.append(key @ self.w)  # (B, T)
        return mix(torch.stack(scores, dim=-1).softmax(-1), history)


class AttnResLink(nn.Module):
    """Block Attention Residuals (arXiv 2603.15031), which the paper compares with IRC. It replaces a block's `r +`.

    There is no running sum. `history` keeps the module's input and, apart, what each block wrote. Every attention and
    every MLP reads a weighted mean of those that is its own. In that paper a "block" is a group of layers; ours has one
    attention and one MLP, and `written` is its partial sum.
    """

    def __init__(self, cfg: Config, depth: int, earlier: list[int], inject: bool) -> None:
        super().__init__()
        self.before_mlp = AttnRes(cfg.width)
        self.after_block = AttnRes(cfg.width)  # for the next block's attention, or for the module's output
        self.cross = Link(cfg, depth, earlier, inject)  # the concept and the CRCs are added to what the block wrote

    def forward(self, block: nf.Block, r: Tensor, history: list[Tensor], *options: Any) -> Tensor:
        """What the block writes, in r's shape. `options` are the cache and the position ids."""
        history = history.copy()  # it grows later, and a recomputation must see it as it is now
        if block.recompute and torch.is_grad_enabled():  # --recompute, as in nf.Block
            return checkpoint(self.sublayers, block, r, history, *options, use_reentrant=False)
        return self.sublayers(block, r, history, *options)

    def sublayers(
        self, block: nf.Block, r: Tensor, history: list[Tensor], cache: nf.Cache | None, positions: Tensor | None
    ) -> Tensor:
        written = block.attention(block.attention_norm(r), cache, None, positions).to(r.dtype)
        r = self.before_mlp([*history, written])
        return written + block.mlp(block.mlp_norm(r))


if __name__ == "__main__":
    nf.main(NCP)
