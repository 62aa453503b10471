"""Countdown, as in the NextLat paper (arXiv 2511.05963): reach a target from four numbers, using each of them once.

    python nextlat.py --data examples/countdown.py

    14,83,88,91,23|________83-14=69,91-88=3,69/3=23

The prompt has the numbers, the target, and eight pause tokens, which give the model room to think. The first equation
already commits to a plan for all three. Any equations that reach the target are right.
"""

import re

from numpy.random import RandomState

import nanofuture as nf

NUMBERS = 4
LARGEST_GIVEN = 99
LARGEST = 999  # of a result along the way
PAUSE = "_" * 8


def result(a: int, sign: str, b: int) -> int | None:
    """If it is a whole number from 1 to LARGEST."""
    if sign == "/" and a % b:
        return None
    c = {"+": a + b, "-": a - b, "*": a * b, "/": a // b}[sign]
    return c if 1 <= c <= LARGEST else None


class Countdown(nf.Task):
    vocabulary = [str(number) for number in range(1, LARGEST + 1)] + list("+-*/=,|_")  # a number is one token
    tiny = dict(layers=4, width=64, ffn=128, batch_size=64, steps=2000, lr=1e-2, eval_every=500, eval_tokens=30_000)

    def example(self, rng: RandomState, split: str) -> tuple[str, str]:
        """Combines random numbers at random, until that ends in a target of two digits."""
        while True:
            numbers = sorted(rng.randint(1, LARGEST_GIVEN + 1, NUMBERS).tolist())
            left, equations = numbers.copy(), []
            for u, v, w in rng.rand(NUMBERS - 1, 3).tolist():
                a, b = left.pop(int(u * len(left))), left.pop(int(v * len(left)))
                possible = [(sign, c) for sign in "+-*/" if (c := result(max(a, b), sign, min(a, b)))]
                if not possible:
                    break
                sign, c = possible[int(w * len(possible))]
                left.append(c)
                equations.append(f"{max(a, b)}{sign}{min(a, b)}={c}")
            if len(equations) == NUMBERS - 1 and 10 <= left[0] <= 99:
                return ",".join(map(str, [*numbers, left[0]])) + "|" + PAUSE, ",".join(equations)

    def score(self, prompt: str, written: str, answer: str) -> bool:
        *left, target = map(int, prompt.partition("|")[0].split(","))
        for equation in written.split(","):
            if not (match := re.fullmatch(r"(\d{1,4})([-+*/])(\d{1,4})=(\d{1,4})", equation)):
                return False
            a, sign, b, c = int(match[1]), match[2], int(match[3]), int(match[4])
            for number in (a, b):
                if number not in left:
                    return False
                left.remove(number)
            if result(a, sign, b) != c:
                return False
            left.append(c)
        return left == [target]
