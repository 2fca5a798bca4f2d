"""Prompts that ask a code model to fill in the middle of a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.errors import RequestError
from strata.formats.metadata import Metadata
from strata.text.tokenizer import Tokenizer, named_id

# For each role: the names of its key in a GGUF file, and its spellings in vocabularies whose files have no such key.
_ROLES = {
    "prefix": (
        ("fim_pre", "prefix"),
        ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<|code_prefix|>", "<\uff5cfim\u2581begin\uff5c>"),
    ),
    "suffix": (
        ("fim_suf", "suffix"),
        ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<|code_suffix|>", "<\uff5cfim\u2581hole\uff5c>"),
    ),
    "middle": (
        ("fim_mid", "middle"),
        ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<|code_middle|>", "<\uff5cfim\u2581end\uff5c>"),
    ),
    "padding": (("fim_pad",), ("<|fim_pad|>", "<fim_pad>", "<fim-pad>")),
    "repository": (("fim_rep",), ("<|repo_name|>", "<repo_name>", "<reponame>")),
    "file": (("fim_sep",), ("<|file_sep|>", "<file_sep>", "<filename>")),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap:
    """The text before and after what is to be written, and other `files` to go by, each as its name and its text."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()

    @property
    def characters(self) -> int:
        return len(self.prefix) + len(self.suffix) + sum(len(name) + len(text) for name, text in self.files)


class InfillFormat:
    """A vocabulary's fill-in-the-middle markers. Any of them ends an answer, since it would begin another task."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, int] = {}
        for role, (keys, spellings) in _ROLES.items():
            found = [*(named_id(metadata, key, tokenizer.size) for key in keys), *map(tokenizer.markers.get, spellings)]
            if (token := next((token for token in found if token is not None), None)) is not None:
                self._ids[role] = token
        self.supported = {"prefix", "suffix", "middle"} <= self._ids.keys()
        self.stop_ids = list(self._ids.values())

    def encode(self, gap: Gap) -> list[int]:
        """The other files, the prefix, the suffix, and the opening of the middle. No text can spell a marker."""
        if not self.supported:
            raise RequestError(
                "This model has no fill-in-the-middle tokens. Use a code model that has them, or leave out the suffix."
            )
        own = [*self._marked("prefix", gap.prefix), *self._marked("suffix", gap.suffix), self._ids["middle"]]
        return self._tokenizer.with_bos(self._other_files(gap.files) + own)

    def _other_files(self, files: Sequence[tuple[str, str]]) -> list[int]:
        """As a repository, which is how code models are trained. Its name and the last file's are made up."""
        if not files:
            return []
        ids = self._marked("repository", "project\n") if "repository" in self._ids else []
        for name, text in files:
            ids += self._marked("file", f"{name}\n{text}".removesuffix("\n") + "\n")
        return ids + self._marked("file", "current\n")

    def _marked(self, role: str, text: str) -> list[int]:
        marker = [self._ids[role]] if role in self._ids else []
        return marker + self._tokenizer.encode(text, special=False)
