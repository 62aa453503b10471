"""Conversations, written out by the model's own template. Only the assistant's turns are scored."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nanofuture import UserError
from nanofuture.base.console import notice
from nanofuture.data.examples import Encoded
from nanofuture.data.files import Roles
from nanofuture.data.pairs import PairCorpus
from nanofuture.data.sources import RECORDS, kind, read_records, whole_characters
from nanofuture.data.task import Example
from nanofuture.data.tokenizer import Tokenizer

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
SHAREGPT = {"human": "user", "gpt": "assistant"}
NO_CHAT = 'it needs "messages": a list of turns, each with a "role", and text as "content" or named "tool_calls"'
Turns = list[dict[str, Any]]


def is_chat(record: dict[str, Any]) -> bool:
    """A record with turns is one, unless its "text" holds all that they say."""
    if not isinstance(record.get("text"), str):
        return "messages" in record or "conversations" in record
    try:
        text = _squeezed(record["text"])
        return not all(_holds(text, part) for turn in _as_plain(record)[0] for _, part in _parts(turn))
    except UserError:  # a faulty chat, if these are turns at all
        turns = record.get("messages") or record.get("conversations")
        return isinstance(turns, list) and any(isinstance(x, dict) and x.keys() & {"role", "value"} for x in turns)


def holds_chats(files: list[Path], encoding: str, is_chat: Callable[[dict[str, Any]], bool] = is_chat) -> bool:
    """The first record decides."""
    each = (read_records(path, encoding, lambda record: record) for path in files if kind(path) in RECORDS)
    first = next(itertools.chain.from_iterable(each), None)
    return isinstance(first, dict) and is_chat(first)


def _as_plain(record: Any) -> tuple[Turns, Any]:
    """The turns and the tools in OpenAI's or ShareGPT's record, in the form that templates expect."""
    try:
        turns = [*map(_plain_turn, record.get("messages") or record["conversations"])]
        system = _plain_turn({"role": "system", "content": record.get("system") or ""})
        if system["content"] and not any(turn.items() >= system.items() for turn in turns[:1]):
            turns.insert(0, system)
        return turns, _decoded(record.get("tools")) or None
    except json.JSONDecodeError as error:
        raise UserError(f"its tools or arguments are not JSON, {error.doc!r:.60}; mend or drop it") from error
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(NO_CHAT) from error


def _plain_turn(given: dict[str, Any]) -> dict[str, Any]:
    turn = {key: value for key, value in given.items() if value not in (None, [])}
    role = turn.get("role") or SHAREGPT.get(turn["from"], turn["from"])
    if role not in ROLES:  # such a reply would not train
        raise UserError(f"a turn has the role {role!r:.40}; use one of {', '.join(ROLES)}")
    if turn.get("weight", 1) not in (0, 1):
        raise UserError(f"a turn has the weight {turn['weight']!r:.40}; use 0 for a reply that is only read, or 1")
    if "function_call" in turn:  # OpenAI's earlier name for it
        turn.setdefault("tool_calls", [turn["function_call"]])
    if "tool_calls" in turn:
        turn["tool_calls"] = [*map(_plain_call, _decoded(turn["tool_calls"]))]
    content: Any = turn.get("content", turn.get("value", "" if "tool_calls" in turn else None))
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return turn | {"role": role, "content": text}


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _decoded(function.get("arguments") or {})
    return call | {"function": {"name": function["name"], "arguments": {**arguments}}}


def _decoded(value: Any) -> Any:
    """A template would encode a string of JSON a second time."""
    return json.loads(value) if value and isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all those in its column, with nulls for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _parts(turn: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a turn says, each with its name. Templates lay out the tags around reasoning in their own way."""
    for part in re.split("</?think>", turn["content"]):
        yield "content", part
    for key in ("reasoning_content", "reasoning", "thinking"):
        yield key, turn.get(key)
    for call in turn.get("tool_calls", []):
        for part in (call["function"]["name"], *call["function"]["arguments"].values()):
            yield "tool call", part


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _holds(squeezed: str, part: Any) -> bool:
    """A template may trim a text, or quote it as JSON. Other values have too many spellings to look for."""
    if not isinstance(part, str) or _squeezed(whole_characters(part)) in squeezed:
        return True
    return _squeezed(json.dumps(whole_characters(part), ensure_ascii=False)[1:-1]) in squeezed


class Chat(tuple[str, str]):
    """A pair: its answer is the last reply, and its prompt is all that comes before."""

    starts: list[int]  # where in its text each reply begins
    scored: set[int]  # those of them that are not only read

    def __new__(cls, prompt: str, answer: str, starts: list[int]) -> "Chat":
        chat = super().__new__(cls, (prompt, answer))
        chat.starts, chat.scored = starts, set(starts)
        return chat

    def __repr__(self) -> str:
        """The data's fingerprint is made from this, so it tells which replies are only read."""
        return repr((*self, *(start for start in self.starts if start not in self.scored)))


class ChatCorpus(PairCorpus):
    noun, has_accuracy = "chats", False  # a reply is not wrong for differing from the file's

    def __init__(self, roles: Roles, encoding: str, tokenizer: Tokenizer) -> None:
        tokenizer.require_template()
        if tokenizer.model.turn_end is None:
            raise UserError(f"the chat template of {tokenizer.name} ends a reply with no special token to stop at")
        self.end = tokenizer.model.spelled(tokenizer.model.turn_end)
        request = tokenizer.model.rendered([{"role": "user", "content": "REQUEST"}], reply_next=True)
        self.handover = re.compile(re.escape(request.rpartition("REQUEST")[2]))  # from a request to its reply
        super().__init__(roles, ([], []), encoding, tokenizer)

    def key(self, prompt: str) -> str:
        return _squeezed(prompt)  # the ends of the turns are inside it

    def keys(self, example: Example) -> list[str]:
        """Digests, since the prompts themselves would grow with the square of the replies."""
        starts = sorted(example.scored) if isinstance(example, Chat) else [len(example[0])]
        digest, found = hashlib.sha256(), []
        for done, start in itertools.pairwise([0, *starts]):
            digest.update(self.key(example[0][done:start]).encode())
            found.append(digest.hexdigest())
        return found

    def without(self, pairs: list[Any], tested: list[Example]) -> list[Example]:
        """Chats that only open as a tested one does, as with a greeting, still train on their later replies."""
        held = {key for chat in tested for key in self.keys(chat)}
        kept: list[Any] = super().without(pairs, tested)
        shared = 0
        for chat in kept:
            theirs = {start for start, key in zip(sorted(chat.scored), self.keys(chat)) if key in held}
            chat.scored -= theirs
            shared += len(theirs)
        if shared:
            notice(f"{shared:,} early replies in training chats have a prompt that is tested, and are not scored")
        return kept

    def turns_of(self, record: Any, path: Path) -> tuple[Turns, Any]:
        return _as_plain(_without_nulls(record) if kind(path) == ".parquet" else record)

    def _pairs_in(self, path: Path) -> Iterator[Example]:
        return read_records(path, self.encoding, lambda record: self._answered(*self.turns_of(record, path)))

    def _unanswered_in(self, path: Path) -> Iterator[Example]:
        for turns, tools in read_records(path, self.encoding, lambda record: self.turns_of(record, path)):
            answered = turns and turns[-1]["role"] == "assistant"
            prompt = self._text(turns[:-1] if answered else turns, tools, reply_next=True)
            yield Chat(prompt, "", [*(found.end() for found in self.handover.finditer(prompt)), len(prompt)])

    def _text(self, turns: Turns, tools: Any, reply_next: bool = False) -> str:
        return whole_characters(self.tokenizer.model.rendered(turns, reply_next, tools))

    def _answered(self, turns: Turns, tools: Any) -> Chat:
        """A reply begins where the template would hand over to the model, so the template needs no marks."""
        replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant" and i > 0]
        while replies and not turns[replies[-1]].get("weight", 1):  # no loss depends on what follows the last scored
            replies.pop()
        if not replies:
            raise UserError('it has no reply with the role "assistant" to train on; mend or drop it')
        turns = turns[: replies[-1] + 1]
        text, prompts = self._text(turns, tools), [self._text(turns[:-1], tools, reply_next=True)]
        starts = [found.end() for found in self.handover.finditer(prompts[-1])]
        if len(starts) != len(replies):  # a turn quotes the handover, or the template has others; this way is slower
            prompts = [self._text(turns[:i], tools, reply_next=True) for i in replies]
            starts = [*map(len, prompts)]
        if not all(map(text.startswith, prompts)) or self.end not in text[starts[-1] :]:
            raise UserError(
                "the model's template writes a turn differently once a reply follows it, so the replies cannot be "
                "found; train on pairs of templated text, with --prompt-field and --answer-field"
            )
        if any(self.end in (turns[i].get("content") or "") for i in replies):
            raise UserError(f"a reply holds {self.end}, which the template adds itself; take it out")
        if lost := next(self.left_out(turns, tools, text, starts), None):
            raise UserError(f"the model's template leaves out {lost}; take that out, or use a model that writes it")
        chat = Chat(prompts[-1], text[starts[-1] :].partition(self.end)[0], starts)
        chat.scored -= {start for start, i in zip(starts, replies) if not turns[i].get("weight", 1)}
        return chat

    def left_out(self, turns: Turns, tools: Any, text: str, starts: list[int]) -> Iterator[str]:
        """Each part is looked for in its own place: in its reply, or between the two replies around it."""
        cuts = [0, *(cut for start in starts for cut in (start, text.index(self.end, start)))]
        places, passed = [_squeezed(text[a:b]) for a, b in itertools.pairwise(cuts)], 0
        for i, turn in enumerate(turns):
            is_reply = turn["role"] == "assistant" and i > 0
            for name, part in _parts(turn):
                if not _holds(places[2 * passed + is_reply], part):
                    yield f"the {name} of turn {i + 1} ({turn['role']}), {part!r:.40}"
            passed += is_reply
        if tools and text == self._text(turns, None):
            yield 'its "tools"'

    def encoded(self, example: Any) -> Encoded:
        """No token reaches across a special one, so each piece is encoded after the end token before it alone."""
        tokenizer, text = self.tokenizer, "".join(example) + self.end
        tokens, scored, done = list[int](), list[bool](), 0
        for start in example.starts:
            stop = text.index(self.end, start) + len(self.end)
            before = self.end if done else ""
            prompt = before + text[done:start]
            read = tokenizer.encode(prompt).tolist()[bool(before) :]
            answer, end = tokenizer.encode_answer(prompt[max(prompt.rfind(self.end), 0) :], text[start:stop])
            tokens += [*read, *answer, end]
            scored += [False] * len(read) + [start in example.scored] * (len(answer) + 1)
            done = stop
        return Encoded(tokens, tokens, answer, scored)
