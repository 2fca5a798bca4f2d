"""Tokens that end a reply even if the file does not say so. GGUF has keys for only three: eos, eot and eom."""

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
