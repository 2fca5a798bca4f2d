"""The flags and variables of the C++ Strata and of llama-server, so that a pasted command line starts the server."""

import os
import re
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from strata.cli.flags import FlagError
from strata.config import MAX_WINDOW

Translate = Callable[[str], list[str]]  # from a flag's value to Strata's arguments; none if it is not needed


class Foreign(NamedTuple):
    """How to read one flag of another program."""

    value: str | None  # a pattern for the next argument, if that can be the flag's value
    translate: Translate
    lacking: Callable[[str], str | None] = lambda value: None  # what this value asks for that Strata does not do


def _nothing(value: str) -> list[str]:
    return []


_ANY = ".*"
_SECOND_CACHE = "--expert-cache-device1"
_YARN_DETAILS = "YaRN keeps the ramp and the magnitude that the model's file implies"
_SWITCH = Foreign(None, _nothing)
_UNNEEDED = Foreign(_ANY, _nothing)
_FREE_TEXT = ("--alias", "--api-key")  # our flags whose value may look like a flag


def _to(flag: str, change: Callable[[str], str] = str, *, unless: str = "(?!)", value: str = _ANY) -> Foreign:
    return Foreign(value, lambda given: [] if re.fullmatch(unless, given) else [flag, change(given)])


def _lacks(consequence: str, *, value: str | None = _ANY, unless: str = "(?!)") -> Foreign:
    """A feature that Strata does not have. The server starts without it, and says what that means."""
    return Foreign(value, _nothing, lambda given: None if re.fullmatch(unless, given) else consequence)


def _window(count: str) -> str:
    return str(min(int(count) + 1, MAX_WINDOW)) if re.fullmatch(r"\d{1,9}", count) else count


def _kv(name: str) -> str:
    """The nearest format that is at least as fine."""
    if re.fullmatch(r"b?fp?(16|32)", name):
        return "int16"
    return "int8" if re.fullmatch(r"i?q[458]_(0|1|nl)|k8v4", name) else name


def _rope_scaling(kind: str) -> list[str]:
    return ["--rope-scale", "1"] if kind == "none" else []


def _other_than_yarn(kind: str) -> str | None:
    return None if kind in ("none", "yarn") else "--rope-scale always stretches the context by YaRN"


def _reciprocal(number: str) -> str:
    try:
        return str(1 / float(number))
    except (ValueError, ZeroDivisionError):
        return number


def _devices(given: str) -> list[str]:
    """Takes llama-server's names for devices, or Strata's."""
    if given != "CUDA0" and re.fullmatch(r"CUDA\d+(,CUDA\d+)*", given):
        return ["--devices", given.replace("CUDA", "cuda:")]
    return ["--device", {"CUDA0": "cuda", "none": "cpu"}.get(given, given)]


def _cache_ram(mib: str) -> list[str]:
    return [] if mib == "-1" else ["--prompt-cache", mib if mib == "0" else f"{mib}MiB"]


def _largest(margins: str) -> str:
    """llama-server takes a margin for each GPU, and Strata one for all."""
    return max(re.split("[,/]", margins), key=lambda margin: (len(margin), margin))


def _pooling(kind: str) -> list[str]:
    return [] if kind == "none" else ["--pooling", "first" if kind == "cls" else kind]


def _reranking(switch: str) -> list[str]:
    """As a variable, the switch has a value."""
    return [] if switch.lower() in ("0", "false", "off", "disabled") else ["--pooling", "rank"]


def _reasoning(switch: str) -> list[str]:
    enabled = "false" if switch.lower() in ("0", "false", "off", "disabled") else "true"
    return [] if switch == "auto" else ["--chat-template-kwargs", f'{{"enable_thinking": {enabled}}}']


def _second_gpu(experts: str) -> list[str]:
    return [] if experts in ("0", "off") else ["--devices", "cuda:0,cuda:1"]


def _head(given: str) -> list[str]:
    """The C++ Strata is given `mtp/rt`, a folder in a format of its own, which its setup made from `mtp/mtp-*.gguf`."""
    folder = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not os.path.isfile(folder / "experts.bin"):  # noqa: PTH113 (Path.is_file raises for a bad name)
        return ["--mtp", given]
    for head in [*sorted(folder.glob("mtp*.gguf")), *sorted(folder.absolute().parent.glob("mtp*.gguf"))]:
        return ["--mtp", str(head)]
    warnings.warn(
        f"{given} is in the C++ Strata's own format, with no mtp-q2_0.gguf beside it, so answers will be slower. "
        "Give --mtp that file, or the model's checkpoint, such as Qwen/Qwen3.8-Flash-Next.",
        stacklevel=1,
    )
    return []


_FLAGS = {
    # Strata
    "--native": _to("--model"),
    "--ple-gguf": _to("--model"),  # any shard opens all of them
    "--kv": _to("--kv", _kv),
    "--prefill": _to("--prefill", unless=r"auto(:\d+)?"),  # N is only a ceiling, which a small GPU cannot reach
    "--mtp": Foreign(_ANY, _head),
    _SECOND_CACHE: Foreign(_ANY, _second_gpu),
    "--pool-workers": _to("--threads", unless="0"),
    "--batch": _to("--parallel"),
    "--slots": Foreign(  # a switch in llama-server
        r"\d+",
        lambda count: ["--parallel", count] if count else [],
        lambda count: None if count else "there is no /slots, but /status counts the running requests",
    ),
    "--tokens-file": _lacks("a server takes its prompts from requests, and `strata run` takes this flag"),
    "--ram-keep-gib": _lacks("Strata leaves a tenth of the free RAM, unless --ram sets its budget"),
    "--serve --kv-grow --mmap-experts --resident-experts": _SWITCH,
    "--adapt-every --adapt-swaps --lookup-chain --ple-inflight": _UNNEEDED,
    "--adapt-async --adapt-decay --expert-profile --expert-profile-save --pack": _UNNEEDED,
    "--conversation-cache-mib": _UNNEEDED,
    # llama-server
    "-hf -hfr --hf-repo": _to("--model"),
    "-md --model-draft --spec-draft-model": _to("--mtp"),
    "-mm --mmproj": _to("--mmproj"),
    "--mmproj-auto": Foreign(None, lambda given: [] if given in ("0", "false", "off") else ["--vision"]),
    "-mmu --mmproj-url": _lacks("only text is read, unless --mmproj names the encoder's file or repository"),
    "-mmdev --mmproj-device": _UNNEEDED,
    "--image-min-tokens": _to("--image-min-tokens", unless="-1|0"),
    "--image-max-tokens": _to("--image-max-tokens", unless="-1|0"),
    "--no-mmproj-auto --mmproj-offload --no-mmproj-offload": _SWITCH,
    "--spec-type": Foreign(_ANY, lambda kind: ["--spec", "1"] if kind == "none" else []),
    "--spec-draft-n-max --draft-max --draft": _to("--spec", _window),
    "--spec-draft-p-min --draft-p-min": _to("--spec-min-p"),
    "-ctxcp --ctx-checkpoints": _to("--prompt-cache"),
    "-cram --cache-ram": Foreign(_ANY, _cache_ram),
    "-c --ctx-size": _to("--max-context"),
    "--rope-scaling": Foreign(_ANY, _rope_scaling, _other_than_yarn),
    "--rope-freq-scale": _to("--rope-scale", _reciprocal, unless=r"0(\.0*)?"),
    "--yarn-orig-ctx": _to("--yarn-orig-ctx", unless="0"),
    "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow": _lacks(_YARN_DETAILS, unless=r"-?1(\.0*)?"),
    "--yarn-beta-fast": _lacks(_YARN_DETAILS, unless=r"(-1|32)(\.0*)?"),
    "-ub --ubatch-size": _to("--prefill"),
    "-ctk -ctv --cache-type-k --cache-type-v": _to("--kv", _kv),
    "-dev --device": Foreign(_ANY, _devices),
    "-ts --tensor-split": _to("--split"),
    "-ngl --gpu-layers --n-gpu-layers": _to("--device", lambda _: "cpu", unless="(?!0$).*"),
    "-np --parallel": _to("--parallel", unless="-1"),
    "-t --threads": _to("--threads", unless="-1|0"),
    "-n --predict --n-predict": _to("--max-new", unless="-[12]"),
    "-s --seed": _to("--seed", unless="-1"),
    "--repeat-last-n": _to("--penalty-last-n"),
    "-a": _to("--alias"),
    "-fitt --fit-target": _to("--vram-reserve-mib", _largest),
    "--pooling": Foreign(_ANY, _pooling, lambda kind: "a text gets one vector" if kind == "none" else None),
    "--rerank --reranking": Foreign(None, _reranking),
    "--embedding --embeddings": _SWITCH,
    "--embd-normalize": _lacks("a vector always has a length of 1", unless="2"),
    "--slot-save-path": _to("--prompt-cache-dir"),
    "--reasoning-format": _lacks("reasoning is always apart from the content", unless="auto|deepseek"),
    "-rea --reasoning": Foreign(_ANY, _reasoning),
    "--sleep-idle-seconds": _to("--sleep-idle", unless="-1"),
    "--no-ui --no-webui": _lacks("the chat page is always served", value=None),
    "-fa --flash-attn": Foreign("on|off|auto|0|1", _nothing),
    "--jinja --metrics --mlock --no-mmap --no-warmup -cb --cont-batching -cmoe --cpu-moe -v": _SWITCH,
    "-ngld --gpu-layers-draft --n-gpu-layers-draft -devd --device-draft -ot -ncmoe": _UNNEEDED,
    "--n-cpu-moe --moe-cache-mib -b --batch-size -tb --threads-batch -fit --fit -lm -lv --verbosity": _UNNEEDED,
    "--override-tensor --load-mode --log-verbosity -sm --split-mode --numa --prio": _UNNEEDED,
    "--cache-reuse -dt --defrag-thold --threads-http -to --timeout": _UNNEEDED,
    "--no-context-shift -kvu --kv-unified --swa-full --no-mmproj --verbose --log-verbose": _SWITCH,
}
FLAGS = {name: foreign for names, foreign in _FLAGS.items() for name in names.split()}

VARIABLES: Mapping[str, Translate] = {
    "STRATA_SPEC_PROB": lambda given: ["--spec-accept", "reject"] if given == "1" else [],
    **dict.fromkeys(("STRATA_IQ_MT_MIN", "STRATA_PCIE_FRAC_DEFAULT", "STRATA_PREFILL_CPU_SHARE"), _nothing),
    **dict.fromkeys(("STRATA_ROUTE_TAIL_SKIP", "STRATA_SPEC_COUPLED", "STRATA_SPEC_PROB_GATE"), _nothing),
}

_LLAMA_PREFIX = "LLAMA_ARG_"
# Each of llama-server's other variables is named after its flag, as LLAMA_ARG_CTX_SIZE is after --ctx-size.
_LLAMA_FLAGS = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "ENDPOINT_METRICS": "--metrics",
}
_SHARED_FLAGS = (  # the same in both programs
    *("--model", "--alias", "--port", "--temperature", "--top-k", "--top-p", "--min-p"),
    *("--repeat-penalty", "--presence-penalty", "--frequency-penalty", "--rope-scale"),
    *("--chat-template-file", "--chat-template-kwargs", "--reasoning-budget"),
)


def translate(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """`strata serve`'s arguments, and the names that are not needed. Of two that set one thing, the later wins.

    What asks for a feature that Strata lacks is not among those names, but gets a warning of its own.
    """
    defaults: list[str] = []  # these go first, so that any flag overrides them
    translated: list[str] = []
    dropped: list[str] = []
    for name, convert in VARIABLES.items():
        if name in environment:
            defaults += (meant := convert(environment[name]))
            dropped += [] if meant else [name]
    variables = _llama_variables(environment)
    arguments = [*variables, *arguments]
    rest, second_cache = deque(arguments), None
    while rest:
        argument = rest.popleft()
        name, equals, value = argument.partition("=")
        free_text = bool(translated) and translated[-1] in _FREE_TEXT
        if free_text or not (foreign := FLAGS.get(name)):
            if _is_short_flag(name) and not free_text:
                raise FlagError(f"No such option: {name}. Leave it out.")
            translated.append(argument)
            continue
        if not equals and foreign.value and rest and re.fullmatch(foreign.value, rest[0], re.DOTALL):
            value = rest.popleft()
        elif not equals and foreign.value == _ANY:
            raise FlagError(f"{name} needs a value.")
        (defaults if name == "--ple-gguf" else translated).extend(meant := foreign.translate(value))
        shown = variables.get(argument) or (name if foreign.translate is _nothing else f"{name} {value}".strip())
        if consequence := foreign.lacking(value):
            warnings.warn(f"{shown} is not supported: {consequence}.", stacklevel=1)
        elif not meant:
            dropped.append(shown)
        second_cache = value if name == _SECOND_CACHE and meant else second_cache
    names_model = any(word.startswith(("--model", "-m")) for word in defaults + translated)
    if _last_value("--pack", arguments) and not names_model:
        raise FlagError("--pack is in the C++ Strata's own format. Name the model's GGUF file with --native or -m.")
    shares = _last_value("-ts", arguments) or _last_value("--tensor-split", arguments)
    if shares and not (_last_value("--device", translated) or _last_value("--devices", translated)):
        translated += ["--devices", ",".join(f"cuda:{index}" for index in range(shares.count(",") + 1))]
    if second_cache:
        translated += ["--expert-cache", f"{_last_value('--expert-cache', translated) or 'auto'},{second_cache}"]
    return defaults + translated, list(dict.fromkeys(dropped))


def _llama_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The argument that each of llama-server's variables stands for, with the variable's name.

    One that has no flag here gets a warning. It cannot stop the start as a flag does: it may be meant for llama-server.
    """
    arguments, unknown = {}, []
    for name, value in sorted(environment.items()):
        if not (name.startswith(_LLAMA_PREFIX) and value) or name == "LLAMA_ARG_API_KEY_FILE":  # `serve` reads that
            continue
        word = name.removeprefix(_LLAMA_PREFIX)
        flag = _LLAMA_FLAGS.get(word, f"--{word.lower().replace('_', '-')}")
        if word == "HOST":  # llama.cpp's images set it to every network
            warnings.warn(f"{name} is ignored, so that no variable opens the server. Pass --host.", stacklevel=1)
        elif flag in FLAGS or flag in _SHARED_FLAGS:
            arguments[f"{flag}={value}"] = name
        else:
            unknown.append(name)
    if unknown:
        warnings.warn(f"Not supported, so answers may differ from llama-server's: {', '.join(unknown)}.", stacklevel=1)
    return arguments


def _is_short_flag(word: str) -> bool:
    """Whether it looks like llama-server's `-mg` or `-hff`, which the parser would take for `-m g` and `-h`."""
    return bool(re.fullmatch("-[A-Za-z][a-z]{1,4}", word)) and not (word.startswith("-m") and Path(word[2:]).exists())


def _last_value(flag: str, arguments: Sequence[str]) -> str | None:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    return next((value for name, value in reversed([*pairwise(words)]) if name == flag), None)
