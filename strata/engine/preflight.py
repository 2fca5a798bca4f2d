"""All that can refuse a model before a weight is read. It runs on the headers before a download, and on the file."""

import warnings
from functools import partial
from typing import NamedTuple

from strata.config import Config
from strata.convert.encoder_sources import find_encoder, locate_encoder
from strata.engine.hosts import find_sites
from strata.engine.retrieval import Retrieval
from strata.engine.sampling import Sampling
from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.heads import canonical, with_head
from strata.formats.progress import Progress
from strata.memory.machine import free_ram
from strata.memory.partition import Stage, plan_stages
from strata.memory.plan import Plan
from strata.models import read_network
from strata.models.yarn import with_rope_scale
from strata.ops import Network
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer
from strata.vision.families import holds_encoder
from strata.vision.processor import ImageProcessor


class NoEncoderWarning(UserWarning):
    """`--vision` found no encoder that fits. Its one argument is the error that says why."""

    def __str__(self) -> str:
        return f"--vision has no effect, and only text is read. {self.args[0]}"


class Checked(NamedTuple):
    network: Network
    tokenizer: Tokenizer
    template: ChatTemplate
    sampling: Sampling
    retrieval: Retrieval
    plan: Plan
    stages: list[Stage]
    image_processor: ImageProcessor | None
    encoder_file: ModelFile | None


def preflight(file: ModelFile, config: Config, progress: Progress) -> Checked:
    """Check a model, its draft head and its vision encoder, and plan their memory.

    A head or an encoder is fetched only if its own header passes.
    """

    def check(headed: ModelFile, encoder_file: ModelFile | None = None) -> Checked:
        network = read_network(with_rope_scale(headed, config), drafting=config.uses_head, encoder_file=encoder_file)
        tokenizer = Tokenizer(file.metadata)
        processor = None
        if network.encoder:
            processor = network.encoder.processor(tokenizer, config.image_min_tokens, config.image_max_tokens)
        template, sampling = ChatTemplate(file.metadata, tokenizer, processor), Sampling.recommended(file.metadata)
        retrieval = Retrieval(file, network, tokenizer, config.pooling)
        plan, stages = plan_stages(network, config, find_sites(config), free_ram())
        return Checked(network, tokenizer, template, sampling, retrieval, plan, stages, processor, encoder_file)

    headed = file
    if config.uses_head:
        headed = with_head(file, config.mtp, progress, check) if config.mtp else canonical(file)
    if config.mmproj:
        return check(headed, ModelFile.open(locate_encoder(config.mmproj, progress, partial(check, headed))))
    if holds_encoder(file):
        return check(headed, file)
    if not config.vision:
        return check(headed)
    try:
        return check(headed, ModelFile.open(find_encoder(file, progress, partial(check, headed))))
    except ModelError as error:  # the C++ Strata's command lines have the flag whatever the model
        checked = check(headed)
        warnings.warn(NoEncoderWarning(error), stacklevel=1)
        return checked
