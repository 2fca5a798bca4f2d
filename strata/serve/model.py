"""The served model: from an order to the engine's requests. Nothing here needs the engine's thread."""

import json
import re
import secrets
import threading
from collections.abc import Iterable
from dataclasses import replace

from strata.engine.engine import Engine
from strata.engine.requests import Request
from strata.engine.sampling import Sampling
from strata.formats.cache import without_digests
from strata.serve.answer import Answer
from strata.serve.constraints import ReplyRules
from strata.serve.faults import Fault, Overflow, invalid
from strata.serve.order import Conversation, Order, RawPrompt
from strata.serve.prompts import template_inputs
from strata.serve.settings import MAX_ANSWERS, Settings
from strata.serve.wire import Json
from strata.text.dialect import Dialect, Thinking
from strata.text.lexicon import Lexicon

# A file holds one set of sampling settings. These are the model card's for answers without reasoning, by architecture.
_WITHOUT_THINKING = {"qwen4exp": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}}


class ServedModel:
    """Safe to share between threads."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.path = str(engine.file.paths[0]).encode(errors="replace").decode()
        self.name = settings.alias or re.sub(r".*/|(-\d{5}-of-\d{5})?\.gguf$", "", without_digests(self.path))
        self.tokenizer = engine.tokenizer
        self.template = engine.template
        self.context = engine.plan.max_context
        self.parallel = engine.config.parallel
        self.device = engine.device
        self.fingerprint = engine.fingerprint
        self.vocabulary = engine.vocabulary
        self.dialect = Dialect.of(engine.template.source, engine.tokenizer)
        self.sampling = replace(engine.sampling, **settings.sampling)
        self._settings = settings
        self._lexicon = Lexicon(engine.tokenizer, engine.vocabulary)
        self._without_thinking = _WITHOUT_THINKING.get(engine.file.metadata.string("general.architecture", ""), {})
        self.check_ids("--logit-bias", self.sampling.logit_bias)

    def prepare(self, order: Order, abandoned: threading.Event | None = None) -> list[Answer]:
        """The answers to come, `n` for each prompt in turn. A prompt's i-th has the seed plus i.

        `abandoned` is set when the client leaves, which ends the work.
        """
        if len(order.prompts) * order.n > MAX_ANSWERS:
            raise invalid(order.prompt_field, f"and n ask for more than {MAX_ANSWERS} answers. Send fewer at once.")
        self.check_ids("allowed_token_ids", order.allowed)
        self.check_ids("logit_bias", order.sampling.get("logit_bias", ()))
        rules = ReplyRules(order, self.dialect, self._lexicon, abandoned)
        answers: list[Answer] = []
        for prompt in order.prompts:
            if abandoned and abandoned.is_set():
                raise Fault(499, "The client closed the connection.")
            start, begun = self._encode(prompt, order.prompt_field)
            if begun and (order.schema is not None or order.gbnf is not None):
                raise invalid(order.prompt_field, "ends in a turn to continue. Leave out that or the format.")
            ids, conversation = start + begun, prompt if isinstance(prompt, Conversation) else None
            max_new = self._settings.max_new if order.max_new is None else order.max_new
            self._check_room(len(ids), max_new, order.prompt_field, agent=conversation is not None)
            thinking = self.dialect.thinking_after(start, self.tokenizer) if conversation else "never"
            sampling = self._sampling(order, thinking)
            seed = secrets.randbits(31) if sampling.seed is None else sampling.seed
            for i in range(order.n):
                guide, parser = rules.for_answer(conversation, thinking)
                request = Request(
                    prompt=ids,
                    max_new=max_new,
                    sampling=replace(sampling, seed=(seed + i) % 2**64),
                    stop=order.stop,
                    ignore_eos=order.ignore_eos,
                    logprobs=order.logprobs,
                    logits=order.score_prompt,
                    cache_prompt=order.cache_prompt,
                    allowed=order.allowed,
                    constraint=guide,
                )
                answers.append(Answer(len(answers), ids, request, self.tokenizer, parser))
        return answers

    def count(self, conversation: Conversation) -> int:
        return sum(map(len, self._encode(conversation, "messages")))

    def render(self, conversation: Conversation) -> str:
        inputs, begun = self._inputs(conversation, "messages")
        return self.template.render(**inputs) + begun

    def spelling(self, token: int) -> bytes:
        """A model's head may have more rows than its tokenizer has tokens."""
        return self.tokenizer.token_bytes(token) if token < self.tokenizer.size else b""

    def check_ids(self, field: str, ids: Iterable[int]) -> None:
        if (bad := next((token for token in ids if not 0 <= token < self.vocabulary), None)) is not None:
            shown = str(bad) if abs(bad) < 2**64 else "of many digits"
            raise invalid(field, f"has the token id {shown}, outside the vocabulary. Use 0 to {self.vocabulary - 1}.")

    def check_size(self, characters: int, field: str) -> None:
        """Refuse text that is far too long, without the seconds that it takes to tokenize."""
        if characters > max(16 * self.context, 2**20):
            raise Overflow(characters // 4, None, self.context, field, about=True)

    def _encode(self, prompt: RawPrompt | Conversation, field: str) -> tuple[list[int], list[int]]:
        """The ids up to the answer, and those with which it is to begin."""
        if isinstance(prompt, Conversation):
            inputs, begun = self._inputs(prompt, field)
            return self.template.encode(**inputs), self.tokenizer.encode(begun, special=False)
        self.check_size(sum(len(item) if isinstance(item, str) else 4 for item in prompt), field)
        ids: list[int] = []
        for index, item in enumerate(prompt):
            ids += self.tokenizer.encode(item, add_bos=not index) if isinstance(item, str) else [item]
        self.check_ids(field, ids)
        return ids, []

    def _inputs(self, conversation: Conversation, field: str) -> tuple[Json, str]:
        inputs, begun = template_inputs(conversation, self.dialect)
        self.check_size(len(json.dumps(inputs, ensure_ascii=False)) + len(begun), field)
        return inputs, begun

    def _check_room(self, tokens: int, max_new: int | None, field: str, agent: bool) -> None:
        """A cap is lowered to fit. But an agent that gets a stub of an answer asks again, and has to be told."""
        if not tokens:
            raise invalid(field, "is empty. Give at least one token.")
        least = max(1, min(256, self.context // 64)) if agent else 1
        if self.context - tokens < (least if max_new is None else min(least, max_new)):
            raise Overflow(tokens, max_new, self.context, field)

    def _sampling(self, order: Order, thinking: Thinking) -> Sampling:
        given = {**self._settings.sampling, **order.sampling}
        card: Json = dict(self._without_thinking) if thinking == "closed" else {}
        if given.get("temperature") == 0 or given.get("top_k") == 1:
            card.pop("presence_penalty", None)
        return replace(self.sampling, **card | given)
