"""Gated DeltaNet: linear attention with a recurrent state of fixed size."""

from strata.layers.linear import Linear
from strata.layers.reader import Reader
from strata.layers.rope import MAX_HEAD_WIDTH
from strata.ops import Batch, Convolution, DeltaNet, Ops, Quantized, T


class GatedDeltaNet:
    """The output's gate is SiLU, unless `sigmoid_gate`."""

    def __init__(self, reader: Reader, *, sigmoid_gate: bool = False) -> None:
        key_heads, heads = reader.count("ssm.group_count"), reader.count("ssm.time_step_rank")
        width = reader.count("ssm.state_size", least=8, most=MAX_HEAD_WIDTH)
        if width.bit_count() > 1:
            reader.refuse(f"has DeltaNet heads of {width} values, where a power of two is needed")
        channels = (2 * key_heads + heads) * width
        outputs = reader.merged("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": heads * width})
        outputs |= reader.merged("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        self.projection = Linear(reader, reader.width, outputs)
        self.output = Linear(reader, heads * width, {"ssm_out": reader.width})
        kernel = reader.floats("ssm_conv1d", channels, reader.count("ssm.conv_kernel", least=2, most=16))
        self.rule = DeltaNet(
            key_heads=key_heads,
            value_heads=heads,
            width=width,
            convolution=Convolution(kernel.T.copy()),
            decay_rates=reader.floats("ssm_a", heads, suffix=""),
            time_biases=reader.floats("ssm_dt", heads, suffix=".bias"),
            norm_weight=reader.floats("ssm_norm", width),
            epsilon=reader.epsilon,
            sigmoid_gate=sigmoid_gate,
        )
        reader.inventory.stateful.append(self.rule)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return self.output(ops, ops.quantize(ops.delta_net(self.projection(ops, x), self.rule, batch)))
