"""Lesson 1's solutions."""

import math

import torch

import nanofuture as nf


def solve(question: str) -> str:
    edges, start, goal = question[:-4], question[-3], question[-2]
    leads_to = dict(zip(edges[1::2], edges[::2]))  # for each node, the one before it
    path = goal
    while path[0] != start:
        path = leads_to[path[0]] + path
    return path


def shortcut_loss(arms: int, nodes: int) -> float:
    """One guess among the arms, shared over the answer's tokens. The harder the puzzle, the better that can look."""
    return math.log(arms) / (nodes + 1)


def answer(model: nf.Objective, question: str) -> str:
    """Even a wrong path ends at the goal, by an edge that does not exist.

    The trained model follows an edge to node 3, but copies node 4 from the question: a second shortcut.
    """
    tokens = [ord(character) for character in question]
    for _ in range(4):
        logits = model.lm(torch.tensor([tokens]))  # (1, T, vocabulary)
        tokens.append(int(logits[0, -1].argmax()))
    return "".join(map(chr, tokens[-4:]))
