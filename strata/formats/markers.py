"""What is known of published vocabularies' markers, beyond what their files say."""

from collections.abc import Collection
from typing import NamedTuple

# These end a reply in any vocabulary. GGUF has keys for only three such tokens: eos, eot and eom.
END_OF_TURN = frozenset(
    {
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's, in its distillations of Llama and Qwen
    }
)


class MarkerRoles(NamedTuple):
    """`stops` end a reply. `shown` are markup within one, even where a file makes them control tokens or stops."""

    stops: frozenset[str]
    shown: frozenset[str] = frozenset()


HARMONY = MarkerRoles(
    stops=frozenset({"<|return|>", "<|call|>", "<|endoftext|>"}),
    shown=frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}),
)
GEMMA4 = MarkerRoles(
    stops=frozenset({"<eos>", "<turn|>", "<|tool_response>"}),
    shown=frozenset({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}),
)


def roles_of(markers: Collection[str]) -> MarkerRoles:
    """The roles in a vocabulary that has these markers."""
    for roles in (HARMONY, GEMMA4):
        if all(marker in markers for marker in roles.shown):
            return MarkerRoles(END_OF_TURN | roles.stops, roles.shown)
    return MarkerRoles(END_OF_TURN)
