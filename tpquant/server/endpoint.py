"""What completions and chats share: from a checked request to the `Generator`'s sequences, and back to JSON."""

import itertools
import math
import secrets
import time
import uuid
from typing import Any, NamedTuple

from tpquant.engine.sampling import checked_sampling, token_ids
from tpquant.server.driver import Sequence
from tpquant.server.errors import ApiError
from tpquant.server.grammar import Grammar
from tpquant.server.prompts import Encoder, Prompt
from tpquant.server.protocol import MOST_LOGPROBS, Generation
from tpquant.server.readers import Reader
from tpquant.server.replies import Delta, Reply, Token
from tpquant.server.text import Vocabulary

_PASSED_ON = {"temperature", "min_p", "min_tokens", "cache_salt"}
_PASSED_ON |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class Served(NamedTuple):
    """What the HTTP side knows of the model."""

    name: str
    context: int  # the most tokens of a sequence, which the cache may limit
    most_sequences: int  # of all requests together, running or waiting
    encoder: Encoder
    vocabulary: Vocabulary
    response_template: dict[str, Any] | None  # how to parse its reasoning and tool calls
    details: dict[str, Any]  # for /v1/models

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"this server has only the model {self.name!r}", "model", 404, "model_not_found")


class Endpoint:
    """One request on its way. A subclass calls `prepare`, and says what a choice looks like."""

    id_prefix: str
    kinds: tuple[str, str]  # of the whole response, and of a stream's chunk

    def __init__(self, request: Generation, served: Served) -> None:
        served.check_name(request.model)
        if request.n > served.most_sequences:
            raise ApiError(f"n: this server's queue holds {served.most_sequences} sequences", "n")
        if "stream_options" in request.model_fields_set and not request.stream:
            raise ApiError("stream_options needs stream", "stream_options")
        self.request, self.served = request, served
        self.sequences: list[Sequence] = []
        self.replies: list[Reply] = []
        self._id, self._created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())

    def reader(self, prompt: Prompt) -> Reader:
        raise NotImplementedError

    def choice(self, reply: Reply, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError

    def prepare(
        self,
        prompts: list[Prompt],
        param: str,
        max_tokens: int | None,
        top_count: int | None,
        grammar: Grammar | None,
        scores_prompt: bool = False,
        most_calls: float = math.inf,
    ) -> None:
        """Checks the prompts, and makes `n` sequences and replies for each.

        Args:
            param: The field that the prompts came from.
            max_tokens: None for as many as the context has room for.
            top_count: How many of the likeliest tokens to report, or None for no log-probabilities.
        """
        request, served = self.request, self.served
        longest = max(len(prompt.ids) for prompt in prompts)
        most = max(served.context - longest, 1) if max_tokens is None else max_tokens
        if longest + max(most, 1) > served.context:
            raise served.encoder.too_long(f"{longest} for its prompt and {max(most, 1)} for its reply", param)
        if not all(prompt.ids for prompt in prompts):
            raise ApiError("a prompt is empty", param)
        if grammar and (request.ignore_eos or request.min_tokens):
            raise ApiError("a schema decides where a reply ends, so it goes with neither ignore_eos nor min_tokens")
        scores_prompt |= request.prompt_logprobs is not None
        tops = max(top_count or 0, request.prompt_logprobs or 0)
        room = MOST_LOGPROBS // (request.n * (tops + 1)) - sum(len(prompt.ids) for prompt in prompts) * scores_prompt
        if top_count is not None or tops:
            most = max(min(most, room), 1) if max_tokens is None else most
            room -= most * len(prompts)
        if room < 0:
            raise ApiError(f"the reply could have over {MOST_LOGPROBS} log-probabilities; lower max_tokens", "logprobs")
        settings = self._settings(max(most, 1))
        settings.update(top_logprobs=tops, prompt_logprobs=scores_prompt)
        try:
            checked_sampling(settings, served.vocabulary.size)
            for prompt in prompts:
                token_ids("a prompt", prompt.ids, served.vocabulary.size)
        except ValueError as error:
            raise ApiError(str(error), next((name for name in settings if name in str(error)), param)) from None
        for prompt, index in itertools.product(prompts, range(request.n)):
            # With seed + index, one request's second choice would be the next seed's first.
            seed = secrets.randbits(63) if request.seed is None else request.seed + (index << 65)
            self.sequences.append(Sequence(prompt.ids, settings | {"seed": seed}, grammar and grammar.copy()))
            ends = settings["stop_token_ids"]
            self.replies.append(Reply(prompt, self.reader(prompt), request, ends, most, most_calls))

    def _settings(self, max_new_tokens: int) -> dict[str, Any]:
        request = self.request
        ends = [] if request.ignore_eos else self.served.vocabulary.end_tokens
        # -100 is OpenAI's way to ban a token.
        biases = {int(token): -math.inf if bias == -100 else bias for token, bias in request.logit_bias.items()}
        return request.model_dump(include=_PASSED_ON) | {
            "max_new_tokens": max_new_tokens,
            "top_k": max(request.top_k, 0) if request.top_p else 1,  # a top_p of 0 leaves the likeliest token
            "top_p": request.top_p or 1.0,
            "stop_token_ids": [*ends, *request.stop_token_ids],
            "logit_bias": biases,
            "raw_logprobs": not request.logprobs_after_temperature,
        }

    def response(self, deltas: dict[int, Delta], fingerprint: str, has_usage: bool) -> dict[str, Any]:
        """Returns the whole response, or if the request streams, a chunk."""
        choices = [self._choice(index, delta) for index, delta in deltas.items()]
        head = {"id": self._id, "object": self.kinds[self.request.stream], "created": self._created}
        body = head | {"model": self.served.name, "system_fingerprint": fingerprint, "choices": choices}
        return body | {"usage": self._usage()} if has_usage else body

    def _choice(self, index: int, delta: Delta) -> dict[str, Any]:
        reply, count = self.replies[index], self.request.prompt_logprobs
        choice = {"index": index, **self.choice(reply, delta), "finish_reason": delta.finish_reason}
        if self.request.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
            choice["prompt_token_ids"] = reply.prompt.ids if delta.is_first else None
        if count is not None and delta.is_first:
            choice["prompt_logprobs"] = [self._as_vllm_has_it(token, count) for token in reply.scored_prompt]
        return choice

    def _as_vllm_has_it(self, token: Token, count: int) -> dict[int, Any] | None:
        if token.logprob is None:
            return None
        ranks, spelling = {each: rank for rank, each in enumerate(token.top, 1)}, self.served.vocabulary.spelling
        values = {token.id: token.logprob} | dict(itertools.islice(token.top.items(), count))
        return {
            each: {"logprob": value, "rank": ranks.get(each), "decoded_token": spelling(each)[0]}
            for each, value in values.items()
        }

    def _usage(self) -> dict[str, Any]:
        firsts, new = self.replies[:: self.request.n], sum(reply.count for reply in self.replies)
        given, cached = sum(len(reply.prompt.ids) for reply in firsts), sum(reply.cached_tokens for reply in firsts)
        counts = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
