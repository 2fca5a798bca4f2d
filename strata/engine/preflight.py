"""All that can refuse a model before a weight is read. It runs on the headers before a download, and on the file."""

from typing import NamedTuple

from strata.config import Config
from strata.engine.hosts import find_sites
from strata.engine.retrieval import Retrieval
from strata.engine.sampling import Sampling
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


class Checked(NamedTuple):
    network: Network
    tokenizer: Tokenizer
    template: ChatTemplate
    sampling: Sampling
    retrieval: Retrieval
    plan: Plan
    stages: list[Stage]


def preflight(file: ModelFile, config: Config, progress: Progress) -> Checked:
    """Check a model and its draft head, and plan their memory. A head is fetched only if its own header passes."""

    def check(headed: ModelFile) -> Checked:
        network = read_network(with_rope_scale(headed, config), drafting=config.uses_head)
        tokenizer = Tokenizer(file.metadata)
        template, sampling = ChatTemplate(file.metadata, tokenizer), Sampling.recommended(file.metadata)
        retrieval = Retrieval(file, network, tokenizer, config.pooling)
        plan, stages = plan_stages(network, config, find_sites(config), free_ram())
        return Checked(network, tokenizer, template, sampling, retrieval, plan, stages)

    if not config.uses_head:
        return check(file)
    return check(with_head(file, config.mtp, progress, check) if config.mtp else canonical(file))
