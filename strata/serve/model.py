"""The served model: from a generation request to the engine's requests. Nothing here needs the engine's thread."""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from strata.engine.engine import Engine
from strata.engine.sampling import BAN, MAX_BIAS, Sampling, check_bias
from strata.formats.cache import without_digests
from strata.models import FAMILIES
from strata.serve.answer import Answer
from strata.serve.config import MAX_ANSWERS, ServerConfig
from strata.serve.constraints import ReplyRules
from strata.serve.encoding import Json
from strata.serve.errors import ApiError, ContextOverflow, invalid
from strata.serve.prompts import TemplateInputs, continuation, default_variables, template_inputs
from strata.serve.request import Conversation, GenerationRequest, RawPrompt, Turn
from strata.serve.unsupported import UnknownKeys
from strata.text.dialect import Dialect, Thinking
from strata.text.infill import Gap, InfillFormat
from strata.text.structured.backend import GrammarBackend
from strata.vision.image import Image

MAX_REPLY_ENTRIES = 2**20  # alternatives and echoed tokens. Each takes up to 800 bytes until the reply is sent
MAX_BIASED_CHARACTERS = 2**20


class Prompt(NamedTuple):
    ids: list[int]  # with a placeholder for each of the `images`
    expanded: list[int]  # as the model reads them, with each image's own tokens
    thinking: Thinking = "never"
    continued: Turn | None = None  # the assistant's unfinished turn, with which `ids` end
    images: Sequence[Image] = ()


class ServedModel:
    """What the routes need to know of the model. It is safe to share between threads."""

    def __init__(self, engine: Engine, config: ServerConfig, log: Callable[[str], None]) -> None:
        self.path = str(engine.file.paths[0]).encode(errors="replace").decode()
        self.name = config.alias or re.sub(r".*/|(-\d{5}-of-\d{5})?\.gguf$", "", without_digests(self.path))
        self.tokenizer = engine.tokenizer
        self.file = engine.file
        self.template = engine.template
        if config.chat_template:
            self.template = engine.template.replaced(config.chat_template, "--chat-template-file")
        self.infill = InfillFormat(engine.file.metadata, engine.tokenizer)
        self.image_processor = engine.image_processor
        self.sees = engine.image_processor is not None
        self.retrieval = engine.retrieval
        self.context = engine.plan.max_context
        self.parallel = engine.plan.capacity.sequences
        self.device = engine.device
        self.vram_bytes = engine.plan.total if engine.plan.on_gpu else 0
        self.fingerprint = engine.fingerprint
        self.vocabulary = engine.vocabulary
        self.dialect = Dialect.of(self.template.source, engine.tokenizer)
        self.sampling = replace(engine.sampling, **config.sampling)
        self._config = config
        self.unknown_keys = UnknownKeys(log)
        self._grammar_backend = GrammarBackend(engine.tokenizer, engine.vocabulary)
        family = FAMILIES.get(engine.file.metadata.string("general.architecture", ""))
        self._without_thinking = family.sampling_without_thinking if family else {}
        self.check_ids("--logit-bias", self.sampling.logit_bias)
        self._variables = default_variables(config, self.dialect)
        if config.chat_template:  # a broken one stops the start
            self.template.encode([{"role": "user", "content": "Hello"}], **self._variables)

    def prepare(self, request: GenerationRequest, cancelled: threading.Event) -> list[Answer]:
        """Make `n` answers for each prompt in turn, still empty. A prompt's i-th answer has the seed plus i.

        `cancelled` is set when the client leaves, which ends the work.
        """
        self.retrieval.require_output_head()
        if len(request.prompts) * request.n > MAX_ANSWERS:
            raise invalid(request.prompt_field, f"and n ask for more than {MAX_ANSWERS} answers. Send fewer at once.")
        self.unknown_keys.report(request.extra_keys)
        self.check_ids("allowed_token_ids", request.options.allowed)
        self.check_ids("stop_token_ids", request.options.stop_ids)
        given = {**request.sampling, **self._biases(request)}
        prompts = self._prompts(request, cancelled)
        options = replace(request.options, max_new=self._cap(request, prompts))
        if any(isinstance(prompt, Gap) for prompt in request.prompts):
            options = replace(options, stop_ids=[*options.stop_ids, *self.infill.stop_ids])
        conversation = self._with_default_budget(request.conversation)
        rules = ReplyRules(request, self.dialect, self._grammar_backend, cancelled)
        answers: list[Answer] = []
        for ids, expanded, thinking, continued, images in prompts:
            without_thinking = thinking == "closed" and not (continued and continued.reasoning)
            sampling = self._sampling(given, without_thinking=without_thinking)
            seed = secrets.randbits(31) if sampling.seed is None else sampling.seed
            for i in range(request.n):
                guide, parser = rules.for_answer(conversation, thinking)
                seeded = replace(sampling, seed=(seed + i) % 2**64)
                logits = options.logits and i == 0  # the first answer scores the prompt for all `n`
                engine_request = replace(
                    options, prompt=ids, images=images, sampling=seeded, constraint=guide, logits=logits
                )
                answers.append(Answer(len(answers), expanded, engine_request, self.tokenizer, parser))
                answers[-1].prompt_logprobs = answers[-1 - i].prompt_logprobs
        return answers

    def encode(self, conversation: Conversation, field: str = "messages") -> Prompt:
        inputs, images, continued = self._inputs(conversation, field)
        ids = self.template.encode(**inputs)
        thinking = self.dialect.thinking_after(ids, self.tokenizer)
        more, thinking = continuation(continued, thinking, self.dialect, self.tokenizer)
        ids += more
        expanded = self.image_processor.expand(ids, images)[0] if self.image_processor and images else ids
        return Prompt(ids, expanded, thinking, continued, images)

    def render(self, conversation: Conversation) -> str:
        inputs, _, continued = self._inputs(conversation, "messages")
        text = self.template.render(**inputs)
        thinking = self.dialect.thinking_after(self.tokenizer.encode(text.rstrip()[-64:]), self.tokenizer)
        return text + self.tokenizer.decode(continuation(continued, thinking, self.dialect, self.tokenizer)[0])

    def token_bytes(self, token: int) -> bytes:
        """A model's head may have more rows than its tokenizer has tokens."""
        return self.tokenizer.token_bytes(token) if token < self.tokenizer.size else b""

    def text_of(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def check_ids(self, field: str, ids: Iterable[int]) -> None:
        if (bad := next((token for token in ids if not 0 <= token < self.vocabulary), None)) is not None:
            shown = str(bad) if abs(bad) < 2**64 else "of many digits"
            raise invalid(field, f"has the token id {shown}, outside the vocabulary. Use 0 to {self.vocabulary - 1}.")

    def check_size(self, characters: int, field: str) -> None:
        """Refuse text that is far too long, without the seconds that it takes to tokenize."""
        if characters > max(16 * self.context, 2**20):
            raise ContextOverflow(characters // 4, None, self.context, field, about=True)

    def _with_default_budget(self, conversation: Conversation | None) -> Conversation | None:
        if conversation and conversation.thinking_budget is None and self._config.reasoning_budget >= 0:
            return replace(conversation, thinking_budget=self._config.reasoning_budget)
        return conversation

    def _inputs(self, conversation: Conversation, field: str) -> TemplateInputs:
        if not self.template.source:  # no fault of the model's: those for infill or embeddings often have none
            raise invalid(
                field,
                "needs a chat template, and this model has none. Send the prompt to /v1/completions, or start the "
                "server with --chat-template-file.",
            )
        self.check_size(sum(len(turn.text) for turn in conversation.turns), field)  # before any copy is made
        inputs, images, continued = template_inputs(conversation, self.dialect, self._variables)
        self.check_size(len(json.dumps(inputs, ensure_ascii=False)) + len(continued.reasoning + continued.text), field)
        return TemplateInputs(inputs, images, continued)

    def _prompts(self, request: GenerationRequest, cancelled: threading.Event) -> list[Prompt]:
        field, prompts = request.prompt_field, []
        for given in request.prompts:
            if cancelled.is_set():
                raise ApiError(499, "The client closed the connection.")
            prompt = self.encode(given, field) if isinstance(given, Conversation) else self._encode_raw(given, request)
            if request.has_format and prompt.continued and prompt.continued.text:
                raise invalid(field, "ends in a turn to continue. Leave out that or the format.")
            is_chat = isinstance(given, Conversation)
            self._check_room(len(prompt.expanded), self._max_new(request), field, is_chat=is_chat)
            prompts.append(prompt)
        return prompts

    def _encode_raw(self, prompt: RawPrompt | Gap, request: GenerationRequest) -> Prompt:
        if isinstance(prompt, Gap):
            self.check_size(prompt.characters, request.prompt_field)
            return Prompt(filled := self.infill.encode(prompt), filled)
        self.check_size(sum(len(item) if isinstance(item, str) else 4 for item in prompt), request.prompt_field)
        ids: list[int] = []
        for index, item in enumerate(prompt):
            add_bos = request.add_bos and index == 0
            ids += self.tokenizer.encode(item, add_bos=add_bos) if isinstance(item, str) else [item]
        self.check_ids(request.prompt_field, ids)
        return Prompt(ids, ids)

    def _biases(self, request: GenerationRequest) -> Json:
        """The biases by id, if the client gave any. As in llama-server, several biases of one token add up."""
        biases = dict(request.sampling.get("logit_bias", {}))
        self.check_ids("logit_bias", biases)
        if sum(len(text) for text, _ in request.text_biases) > MAX_BIASED_CHARACTERS:
            raise invalid("logit_bias", f"has over {MAX_BIASED_CHARACTERS:,} characters of text. Give fewer.")
        for text, bias in request.text_biases:
            check_bias(repr(text[:100]), bias)
            for token in self.tokenizer.encode(text, special=False):
                earlier = biases.get(token, 0.0)
                biases[token] = BAN if BAN in (earlier, bias) else min(max(earlier + bias, BAN), MAX_BIAS)
        return {"logit_bias": Sampling(logit_bias=biases).logit_bias} if biases else {}  # one copy for all prompts

    def _max_new(self, request: GenerationRequest) -> int | None:
        return self._config.max_new if request.options.max_new is None else request.options.max_new

    def _cap(self, request: GenerationRequest, prompts: list[Prompt]) -> int | None:
        """The most tokens for an answer. A reply that could grow too large is refused, or capped if it names no cap."""
        options, max_new = request.options, self._max_new(request)
        lengths = [len(prompt.expanded) for prompt in prompts]
        per_echoed_token = 1 + options.logprobs if options.logits else 1
        echoed = request.n * sum(lengths) * per_echoed_token if request.echo else 0
        per_token = request.n * len(prompts) * (options.logprobs + len(options.allowed))
        longest = self.context - min(lengths)
        longest = longest if max_new is None else min(longest, max_new)
        if (entries := echoed + per_token * longest) <= MAX_REPLY_ENTRIES:
            return max_new
        if options.max_new is None and echoed + per_token <= MAX_REPLY_ENTRIES:
            return (MAX_REPLY_ENTRIES - echoed) // per_token
        raise ApiError(
            400,
            f"The reply could list {entries:,} log-probabilities and echoed tokens, and the limit is "
            f"{MAX_REPLY_ENTRIES:,}. Lower n, logprobs or max_tokens, or send fewer prompts at once.",
            param="logprobs" if options.logprobs else "n",
        )

    def _check_room(self, tokens: int, max_new: int | None, field: str, is_chat: bool) -> None:
        """A token limit is lowered to fit. But an agent would only retry a very short answer, so it gets an error."""
        if not tokens:
            raise invalid(field, "is empty. Give at least one token.")
        least = max(1, min(256, self.context // 64)) if is_chat else 1
        if self.context - tokens < (least if max_new is None else min(least, max_new)):
            raise ContextOverflow(tokens, max_new, self.context, field)

    def _sampling(self, asked: Json, *, without_thinking: bool) -> Sampling:
        given = {**self._config.sampling, **asked}
        recommended: Json = dict(self._without_thinking) if without_thinking else {}
        if given.get("temperature") == 0 or given.get("top_k") == 1:
            recommended.pop("presence_penalty", None)
        return replace(self.sampling, **recommended | given)
