"""The served model: from an order to the engine's requests. Nothing here needs the engine's thread."""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from strata.engine.engine import Engine
from strata.engine.requests import Request
from strata.engine.sampling import BAN, MAX_BIAS, Sampling, check_bias
from strata.formats.cache import without_digests
from strata.models import FAMILIES
from strata.serve.answer import Answer
from strata.serve.config import MAX_ANSWERS, ServerConfig
from strata.serve.constraints import ReplyRules
from strata.serve.errors import Fault, Overflow, invalid
from strata.serve.prompts import continuation, template_inputs
from strata.serve.request import Conversation, GenerationRequest, RawPrompt, Turn
from strata.serve.unread import UnknownKeys
from strata.serve.wire import Json
from strata.text.dialect import Dialect, Thinking
from strata.text.structured.backend import GrammarBackend

MAX_REPLY_ENTRIES = 2**20  # alternatives and echoed tokens. Each takes up to 800 bytes until the reply is sent
MAX_BIASED_CHARACTERS = 2**20


class Prompt(NamedTuple):
    ids: list[int]
    thinking: Thinking = "never"
    begun: Turn | None = None  # the answer's start, with which `ids` end


class ServedModel:
    """Safe to share between threads."""

    def __init__(self, engine: Engine, config: ServerConfig, log: Callable[[str], None]) -> None:
        self.path = str(engine.file.paths[0]).encode(errors="replace").decode()
        self.name = config.alias or re.sub(r".*/|(-\d{5}-of-\d{5})?\.gguf$", "", without_digests(self.path))
        self.tokenizer = engine.tokenizer
        self.template = engine.template
        self.context = engine.plan.max_context
        self.parallel = engine.config.parallel
        self.device = engine.device
        self.fingerprint = engine.fingerprint
        self.vocabulary = engine.vocabulary
        self.dialect = Dialect.of(engine.template.source, engine.tokenizer)
        self.sampling = replace(engine.sampling, **config.sampling)
        self._config = config
        self._unknown_keys = UnknownKeys(log)
        self._lexicon = GrammarBackend(engine.tokenizer, engine.vocabulary)
        family = FAMILIES.get(engine.file.metadata.string("general.architecture", ""))
        self._without_thinking = family.sampling_without_thinking if family else {}
        self.check_ids("--logit-bias", self.sampling.logit_bias)

    def prepare(self, order: GenerationRequest, abandoned: threading.Event) -> list[Answer]:
        """The answers to come, `n` for each prompt in turn. A prompt's i-th has the seed plus i.

        `abandoned` is set when the client leaves, which ends the work.
        """
        if len(order.prompts) * order.n > MAX_ANSWERS:
            raise invalid(order.prompt_field, f"and n ask for more than {MAX_ANSWERS} answers. Send fewer at once.")
        self._unknown_keys.report(order.unread_keys)
        self.check_ids("allowed_token_ids", order.allowed)
        self.check_ids("stop_token_ids", order.stop_ids)
        given = {**order.sampling, **self._biases(order)}
        prompts = self._prompts(order, abandoned)
        max_new = self._cap(order, prompts)
        rules = ReplyRules(order, self.dialect, self._lexicon, abandoned)
        answers: list[Answer] = []
        for (ids, thinking, begun), prompt in zip(prompts, order.prompts, strict=True):
            conversation = prompt if isinstance(prompt, Conversation) else None
            sampling = self._sampling(given, without_thinking=thinking == "closed" and not (begun and begun.reasoning))
            seed = secrets.randbits(31) if sampling.seed is None else sampling.seed
            for i in range(order.n):
                guide, parser = rules.for_answer(conversation, thinking)
                request = Request(
                    prompt=ids,
                    max_new=max_new,
                    sampling=replace(sampling, seed=(seed + i) % 2**64),
                    stop=order.stop,
                    stop_ids=order.stop_ids,
                    ignore_eos=order.ignore_eos,
                    logprobs=order.logprobs,
                    logits=order.score_prompt,
                    cache_prompt=order.cache_prompt,
                    cache_salt=order.cache_salt,
                    allowed=order.allowed,
                    constraint=guide,
                )
                answers.append(Answer(len(answers), ids, request, self.tokenizer, parser))
        return answers

    def encode(self, conversation: Conversation, field: str = "messages") -> Prompt:
        inputs, begun = self._inputs(conversation, field)
        ids = self.template.encode(**inputs)
        thinking = self.dialect.thinking_after(ids, self.tokenizer)
        more, thinking = continuation(begun, thinking, self.dialect, self.tokenizer)
        return Prompt(ids + more, thinking, begun)

    def render(self, conversation: Conversation) -> str:
        inputs, begun = self._inputs(conversation, "messages")
        text = self.template.render(**inputs)
        thinking = self.dialect.thinking_after(self.tokenizer.encode(text.rstrip()[-64:]), self.tokenizer)
        return text + self.tokenizer.decode(continuation(begun, thinking, self.dialect, self.tokenizer)[0])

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

    def _inputs(self, conversation: Conversation, field: str) -> tuple[Json, Turn]:
        self.check_size(sum(len(turn.text) for turn in conversation.turns), field)  # before any copy is made
        inputs, begun = template_inputs(conversation, self.dialect, field)
        self.check_size(len(json.dumps(inputs, ensure_ascii=False)) + len(begun.reasoning) + len(begun.text), field)
        return inputs, begun

    def _prompts(self, order: GenerationRequest, abandoned: threading.Event) -> list[Prompt]:
        field, prompts = order.prompt_field, []
        formatted = order.choices or any(kind is not None for kind in (order.schema, order.gbnf, order.regex))
        for given in order.prompts:
            if abandoned.is_set():
                raise Fault(499, "The client closed the connection.")
            prompt = self.encode(given, field) if isinstance(given, Conversation) else self._encode_raw(given, order)
            if formatted and prompt.begun and prompt.begun.text:
                raise invalid(field, "ends in a turn to continue. Leave out that or the format.")
            self._check_room(len(prompt.ids), self._max_new(order), field, agent=isinstance(given, Conversation))
            prompts.append(prompt)
        return prompts

    def _encode_raw(self, prompt: RawPrompt, order: GenerationRequest) -> Prompt:
        self.check_size(sum(len(item) if isinstance(item, str) else 4 for item in prompt), order.prompt_field)
        ids: list[int] = []
        for index, item in enumerate(prompt):
            ids += self.tokenizer.encode(item, add_bos=order.add_bos and not index) if isinstance(item, str) else [item]
        self.check_ids(order.prompt_field, ids)
        return Prompt(ids)

    def _biases(self, order: GenerationRequest) -> Json:
        """The biases by id, if the client gave any. As in llama-server, those that meet in one token add up."""
        biases = dict(order.sampling.get("logit_bias", {}))
        self.check_ids("logit_bias", biases)
        if sum(len(text) for text, _ in order.text_biases) > MAX_BIASED_CHARACTERS:
            raise invalid("logit_bias", f"has over {MAX_BIASED_CHARACTERS:,} characters of text. Give fewer.")
        for text, bias in order.text_biases:
            check_bias(repr(text[:100]), bias)
            for token in self.tokenizer.encode(text, special=False):
                earlier = biases.get(token, 0.0)
                biases[token] = BAN if BAN in (earlier, bias) else min(max(earlier + bias, BAN), MAX_BIAS)
        return {"logit_bias": Sampling(logit_bias=biases).logit_bias} if biases else {}  # one copy for all prompts

    def _max_new(self, order: GenerationRequest) -> int | None:
        return self._config.max_new if order.max_new is None else order.max_new

    def _cap(self, order: GenerationRequest, prompts: list[Prompt]) -> int | None:
        """The most tokens for an answer. A reply that could grow too large is refused, or capped if it names no cap."""
        max_new, lengths = self._max_new(order), [len(prompt.ids) for prompt in prompts]
        echoed = order.n * sum(lengths) * (1 + order.logprobs if order.score_prompt else 1) if order.echo else 0
        per_token = order.n * len(prompts) * (order.logprobs + len(order.allowed))
        longest = self.context - min(lengths)
        longest = longest if max_new is None else min(longest, max_new)
        if (entries := echoed + per_token * longest) <= MAX_REPLY_ENTRIES:
            return max_new
        if order.max_new is None and echoed + per_token <= MAX_REPLY_ENTRIES:
            return (MAX_REPLY_ENTRIES - echoed) // per_token
        raise Fault(
            400,
            f"The reply could list {entries:,} log-probabilities and echoed tokens, and the limit is "
            f"{MAX_REPLY_ENTRIES:,}. Lower n, logprobs or max_tokens, or send fewer prompts at once.",
            param="logprobs" if order.logprobs else "n",
        )

    def _check_room(self, tokens: int, max_new: int | None, field: str, agent: bool) -> None:
        """A cap is lowered to fit. But an agent that gets a stub of an answer asks again, and has to be told."""
        if not tokens:
            raise invalid(field, "is empty. Give at least one token.")
        least = max(1, min(256, self.context // 64)) if agent else 1
        if self.context - tokens < (least if max_new is None else min(least, max_new)):
            raise Overflow(tokens, max_new, self.context, field)

    def _sampling(self, asked: Json, *, without_thinking: bool) -> Sampling:
        given = {**self._config.sampling, **asked}
        recommended: Json = dict(self._without_thinking) if without_thinking else {}
        if given.get("temperature") == 0 or given.get("top_k") == 1:
            recommended.pop("presence_penalty", None)
        return replace(self.sampling, **recommended | given)
