"""Upper bounds on the temporaries of a step: the widest block's activations, the logits and the sampler."""

from dataclasses import replace

from strata import numerics
from strata.cpu.processes import MOST_PROCESSES
from strata.ops import (
    ADMISSION_ROWS,
    LOGIT_ROWS,
    PACKED_ROWS,
    PAIRED_ROWS,
    SCORED_ROWS,
    SPLIT_ROWS,
    STORE_BYTES,
    Attention,
    Capacity,
    Matrix,
    Network,
    vision,
)

PAGE_TABLE_SHARE = 512  # mapping memory takes this fraction of its size, on a GPU as on the host
_PROCESS_BYTES = 256 << 20  # the interpreter, its libraries and the tokenizer
_THREAD_BYTES = 32 << 20  # the temporaries of one numpy task
_SLACK_BYTES = 112 << 20  # torch's rounding, small weights and a step's tokens
_DECODED_BYTES = 64 << 20  # a larger matrix is decoded in pieces
_GRAPH_BYTES = 24 << 10  # in one graph, for each matrix and the small kernels around it
_HEAD_MATRICES = 16  # a bound on the products for one token of a draft head
_SAMPLER_COPIES = 8  # the sampler's temporaries, in multiples of the logits that it reads


def cpu_workspace(network: Network, capacity: Capacity) -> int:
    rows = capacity.step_rows
    step = 2 * (rows * _row_bytes(network) + _sampler_bytes(network, capacity, rows))
    step += _logit_bytes(network, min(rows, LOGIT_ROWS)) + _received_bytes(network, rows)
    step += max((_unrolled_bytes(layer, capacity) for layer in network.inventory.attention), default=0)
    if network.encoder:  # beside its activations is a step, or the second copy of a result that numpy is joining
        activations = vision.activation_bytes(network.encoder, capacity.image_patches)
        step = activations + max(step, activations)
    return (
        step
        + _encoder_vector_bytes(network)
        + _expert_bias_bytes(network)
        + _PROCESS_BYTES
        + capacity.threads * _THREAD_BYTES
    )


def helper_page_tables(capacity: Capacity, weights: int) -> int:
    """Each of numpy's helper processes maps so many bytes of decoded weights."""
    return (min(capacity.threads, MOST_PROCESSES) - 1) * (weights // PAGE_TABLE_SHARE)


def gpu_workspace(network: Network, capacity: Capacity, context: int) -> tuple[Capacity, int]:
    """The capacity with the sizes of its scratch buffers, and the bytes of the whole workspace."""
    inventory, rows, row = network.inventory, capacity.step_rows, _row_bytes(network)
    partials = scores = fetched = 0  # a row's partial softmaxes and indexer scores, and a layer's host pages
    for layer in inventory.attention:
        partials = max(partials, 4 * layer.partitions(context) * layer.heads * (layer.padded_width + 2))
        fetched = max(fetched, capacity.host_pages * layer.offloadable_bytes(capacity))
        if layer.indexer:
            scores = max(scores, 8 * context // layer.indexer.ratio)
    arrays = [array.entry_bytes for *_, array in inventory.state("sequence", capacity)]
    saved_state = min(sum(arrays), STORE_BYTES + max(arrays, default=0))  # on its way to or from the prefix cache

    def forward(count: int) -> int:
        """The most that a step of up to so many rows holds while its layers run."""
        short = min(count, SPLIT_ROWS) * (row + partials + scores)
        # torch cuts temporaries from one block, which needs slack to keep a hole for the largest of them.
        long = count * row * 21 // 16 + SCORED_ROWS * scores + fetched
        return short if count <= SPLIT_ROWS else max(short, long)

    def scratch(count: int) -> int:
        sampling = _logit_bytes(network, min(count, LOGIT_ROWS)) + _sampler_bytes(network, capacity, count)
        return max(forward(count), sampling + count * row // 8, saved_state)

    # Graphs have a memory pool of their own, in which each also keeps its result.
    graphs = forward(capacity.graph_rows) + 4 * sum(capacity.buckets) * network.residual_width
    if network.drafter:
        graphs += _SAMPLER_COPIES * _logit_bytes(network, capacity.chain_buckets[-1])
    decoded = 0
    if rows > PACKED_ROWS:
        decoded = max(_decoded_bytes(matrix, rows) for matrix in [*inventory.matrices, network.head])
    # A vision encoder runs between steps, in their scratch memory. If it needs more, it counts as a still longer step.
    encoding = vision.scratch_bytes(network.encoder, capacity.image_patches) if network.encoder else 0
    most, powers = max(scratch(rows), encoding), (max(rows, capacity.sequences) - 1).bit_length() + 1
    idle = tuple(most - scratch(min(1 << power, rows)) for power in range(powers))
    capacity = replace(capacity, scratch_bytes=most, image_scratch_bytes=idle[-1], decoded_bytes=decoded)
    capacity = replace(capacity, idle_scratch=(*idle, 0) if idle[-1] else idle)
    fixed = _received_bytes(network, rows) + _expert_bias_bytes(network) + _encoder_vector_bytes(network) + _SLACK_BYTES
    return capacity, most + graphs + decoded + fixed


def beside_expert_cache(capacity: Capacity, *, lending: bool) -> Capacity:
    """The buffer for decoded weights joins the scratch memory. With `lending`, the cache uses all that lies idle."""
    idle = list(capacity.idle_scratch)
    for power in range(min(ADMISSION_ROWS.bit_length(), len(idle))):
        idle[power] += capacity.decoded_bytes
    scratch = capacity.scratch_bytes + capacity.decoded_bytes
    return replace(capacity, scratch_bytes=scratch, idle_scratch=tuple(idle), lent_bytes=idle[0] if lending else 0)


def graph_bytes(network: Network, capacity: Capacity) -> int:
    """What the driver holds for a graph of each bucket of steps, and one of each bucket and length of draft chains."""
    drafts = capacity.drafts * (capacity.drafts + 1) // 2 if network.drafter else 0
    matrices = len(capacity.buckets) * len(network.inventory.matrices)
    return (matrices + len(capacity.chain_buckets) * drafts * _HEAD_MATRICES) * _GRAPH_BYTES


def _row_bytes(network: Network) -> int:
    """For one row: the widest block's activations, then the residual streams and the gaps between temporaries."""
    dense = [matrix for matrix in network.inventory.matrices if matrix is not network.head]
    widths = [2 * (matrix.inputs + matrix.outputs) for matrix in dense]
    for layer in network.inventory.experts:
        widths.append(layer.top_k * (layer.gate_up.outputs + layer.down.inputs + layer.down.outputs))
    return 4 * max(widths) + 10 * max(matrix.inputs for matrix in dense)


def _unrolled_bytes(layer: Attention, capacity: Capacity) -> int:
    """numpy copies each sequence's window into whole partitions, and then joins those."""
    if not layer.window:
        return 0
    tokens = layer.window + (numerics.PARTITION + 1) * numerics.SEGMENT
    token_bytes = sum(ring.entry_bytes // ring.shape[0] for ring in layer.state(capacity).values())
    return 2 * min(capacity.sequences, capacity.step_rows) * tokens * token_bytes


def _expert_bias_bytes(network: Network) -> int:
    """These stay on the device wherever the experts are, and can be too large to count among the small weights."""
    matrices = [matrix for layer in network.inventory.experts for matrix in (layer.gate_up, layer.down)]
    return sum(matrix.bias.values.nbytes for matrix in matrices if matrix.bias)


def _encoder_vector_bytes(network: Network) -> int:
    """A vision encoder's norms, biases and positions, which are all that it keeps on the device between images."""
    return sum(vector.values.nbytes for vector in network.encoder.inventory.vectors) if network.encoder else 0


def _logit_bytes(network: Network, rows: int) -> int:
    """Only the last stage computes logits."""
    return 4 * rows * network.head.outputs if network.closes else 0


def _sampler_bytes(network: Network, capacity: Capacity, rows: int) -> int:
    return _SAMPLER_COPIES * _logit_bytes(network, min(capacity.sequences * (1 + capacity.drafts), rows))


def _received_bytes(network: Network, rows: int) -> int:
    """The residual rows from the stage before."""
    return 0 if network.opens else 4 * rows * network.residual_width


def _decoded_bytes(matrix: Matrix, rows: int) -> int:
    """A long product's buffer: up to 80 bytes for a group of weights, in blocks of 128 rows, and 8 for one of inputs.

    A draft head multiplies a row for each of a token's streams, of which there are at most 16.
    """
    groups = numerics.whole_groups(matrix.inputs)
    inputs = 8 * groups * max(rows, 16 * min(rows, PAIRED_ROWS)) + 256
    whole, least = (inputs + 80 * groups * outputs for outputs in (matrix.outputs + 128, 128))
    return max(min(whole, _DECODED_BYTES), least)
