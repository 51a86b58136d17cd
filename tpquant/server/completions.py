"""`/v1/completions`"""

import itertools
from typing import Any

from tpquant.server import grammar, protocol
from tpquant.server.endpoint import Endpoint, Served
from tpquant.server.errors import ApiError
from tpquant.server.prompts import Prompt
from tpquant.server.readers import PlainReader, Reader
from tpquant.server.replies import Delta, Reply, Token
from tpquant.server.text import Detokenizer


class Completions(Endpoint):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    request: protocol.CompletionRequest

    def __init__(self, body: bytes, served: Served) -> None:
        super().__init__(request := protocol.parse(protocol.CompletionRequest, body), served)
        prompts = served.encoder.prompts(request, served.most_sequences // request.n)
        if request.best_of not in (None, request.n):
            raise ApiError("best_of is not supported, unless it equals n", "best_of", code="unsupported_parameter")
        shape = grammar.for_format(request.response_format, served.vocabulary)
        scores_prompt = request.echo and request.logprobs is not None
        self.prepare(prompts, "prompt", request.max_tokens, request.logprobs, shape, scores_prompt)
        for index, prompt in enumerate(map(self._with_text, prompts) if request.echo else ()):
            for reply in self.replies[index * request.n : (index + 1) * request.n]:
                reply.prompt = prompt

    def reader(self, prompt: Prompt) -> Reader:
        return PlainReader(Detokenizer(self.served.vocabulary, self.request.skip_special_tokens, prompt.ids))

    def _with_text(self, prompt: Prompt) -> Prompt:
        if prompt.text is not None:
            return prompt
        detokenizer = Detokenizer(self.served.vocabulary, skips_special=False)
        pieces = [*map(detokenizer.feed, prompt.ids), detokenizer.flush()]
        return Prompt(prompt.ids, "".join(pieces), [0, *itertools.accumulate(map(len, pieces))])

    def choice(self, reply: Reply, delta: Delta) -> dict[str, Any]:
        echoed = (reply.prompt.text or "") if self.request.echo else ""
        text = echoed + delta.content if delta.is_first else delta.content
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens, offsets = delta.tokens, [len(echoed) + token.offset for token in delta.tokens]
        if self.request.echo and delta.is_first:
            tokens = reply.scored_prompt + tokens
            offsets = (reply.prompt.offsets or [])[: len(reply.scored_prompt)] + offsets
        logprobs = {
            "tokens": [self.served.vocabulary.spelling(token.id)[0] for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: Token) -> dict[str, float] | None:
        """Returns the likeliest tokens and the one that was taken. Of two with one text, the likelier stays."""
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for each, logprob in [*itertools.islice(token.top.items(), self.request.logprobs), (token.id, token.logprob)]:
            top.setdefault(self.served.vocabulary.spelling(each)[0], logprob)
        return top
