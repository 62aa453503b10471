"""A text with two time scales, made to show what HiLP's upper level and NCP's concepts could add.

    python examples/topics.py > topics.txt
    python hilp.py --data topics.txt

Fast: a word is three letters and a space, and its first letter decides the rest. Slow: a hidden topic, which lasts
about eight words, makes three of the 24 words likelier. So the topic matters to the next token at one position in four,
and next-token prediction is free to forget it at the others. `reproduce.py topics` trains on it, and calls `measure`.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import nanofuture as nf

TOPICS, WORDS_IN_A_TOPIC = 8, 3
STAY = 7 / 8  # the probability that the next word has the same topic
ON_TOPIC = 0.6  # that a word is drawn from its topic's own, and not from all of them
WORDS = [first + "aeiou"[i % 5] + "lmnrstk"[i % 7] + " " for i, first in enumerate("ABCDEFGHIJKLMNOPQRSTUVWX")]

# NEXT_TOPIC[i, j] = p(topic j | topic i), and WORD[i, w] = p(word w | topic i).
NEXT_TOPIC = STAY * np.eye(TOPICS) + (1 - STAY) / (TOPICS - 1) * (1 - np.eye(TOPICS))
WORD = ON_TOPIC / WORDS_IN_A_TOPIC * np.eye(TOPICS).repeat(WORDS_IN_A_TOPIC, 1) + (1 - ON_TOPIC) / len(WORDS)


def draw(B: int, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of n words: each word's topic, and its index in WORDS. Both are (B, n)."""
    rng = np.random.RandomState(seed)
    moves = np.where(rng.rand(B, n) < STAY, 0, rng.randint(1, TOPICS, (B, n)))
    topics = (rng.randint(TOPICS, size=(B, 1)) + moves.cumsum(1)) % TOPICS
    own = WORDS_IN_A_TOPIC * topics + rng.randint(WORDS_IN_A_TOPIC, size=(B, n))
    return topics, np.where(rng.rand(B, n) < ON_TOPIC, own, rng.randint(len(WORDS), size=(B, n)))


def spelled(words: np.ndarray) -> Tensor:
    """The bytes of words, (B, n), as tokens, (B, 4 n)."""
    return torch.tensor([list(word.encode()) for word in WORDS])[words].flatten(1)


def text() -> str:
    """1 MB of it."""
    _, words = draw(1, 250_000, seed=0)
    return "".join(WORDS[word] for word in words[0])


def ideal_beliefs(words: np.ndarray) -> np.ndarray:
    """p(a word's topic | the words up to it), by Bayes' rule, (B, n, TOPICS). No probe can know more."""
    prior, beliefs = np.full((len(words), TOPICS), 1 / TOPICS), []
    for word in words.T:
        joint = prior * WORD[:, word].T  # (B, TOPICS)
        beliefs.append(joint / joint.sum(1, keepdims=True))
        prior = beliefs[-1] @ NEXT_TOPIC
    return np.stack(beliefs, axis=1)


def information(a: Tensor, b: Tensor) -> float:
    """The mutual information of two equally long lists of labels, in bits."""

    def entropy(*labels: Tensor) -> float:
        counts = torch.stack(labels).flatten(1).unique(dim=1, return_counts=True)[1]
        return torch.special.entr(counts / counts.sum()).sum().item() / math.log(2)

    return entropy(a) + entropy(b) - entropy(a, b)


def references() -> tuple[dict[str, float], dict[str, float]]:
    """What needs no model: the accuracy of guessing the topic, and the bits that a word tells about it."""
    topics, words = draw(1024, 16, seed=1)
    guesses = {"the word alone": WORD.argmax(0)[words], "the most possible": ideal_beliefs(words).argmax(-1)}
    bits = information(torch.from_numpy(words), torch.from_numpy(topics))
    return {name: (guess == topics).mean().item() for name, guess in guesses.items()}, {"the word alone": bits}


@torch.no_grad()
def measure(model: Any, B: int = 1024) -> dict[str, float]:
    """What a model of bytes knows about the topic, on fresh sequences that begin with a whole word."""
    word_topics, words = draw(B, model.cfg.seq_len // 4, seed=1)
    tokens, topics = spelled(words), torch.from_numpy(word_topics)  # (B, T), and (B, T / 4)
    states = model.lm.states(tokens)

    # Inside a word, after its first three tokens, the next token does not depend on the topic.
    inside = torch.arange(tokens.size(1)) % 4 < 3  # (T,)
    x, test_x = states["h"][:, inside].flatten(0, 1).chunk(2)  # each (positions, D)
    y, test_y = topics.repeat_interleave(3, dim=1).flatten().chunk(2)
    found = {"probe": nf.linear_probe(x, y, test_x, test_y, TOPICS)[0]}

    # From the end of each word, a rollout reads the next two words, and predicts the first letter of the third.
    rollout = [state for _, state in zip(range(8), model.draft(states, lambda k: nf.shift(tokens, k)))]
    if len(rollout) == 8:
        logits = model.lm.head(rollout[-1][:, 3:-9:4])  # (B, T / 4 - 3, V)
        found["rollout"] = F.cross_entropy(logits.transpose(1, 2), tokens[:, 12::4]).item()

    if hasattr(model.lm, "quantiser") and model.cfg.concept_size == 4:  # each chunk is then one word
        _, c, _ = model.lm.states_and_concepts(tokens)
        codes = torch.cat([model.lm.quantiser.distances(part).argmin(-1) for part in c.split(64)])  # (B, T / 4, S)
        found["code_bits"] = max(information(code, topics) for code in codes.unbind(-1))
    return found


if __name__ == "__main__":
    print(text(), end="")
