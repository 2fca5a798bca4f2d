"""Changes to Triton's interpreter that leave its results alone: they make it faster, and mend two of its faults."""

import dataclasses

import numpy as np
from triton.runtime import interpreter

from strata.kernels import ptx


def dot4(a, b, total, unsigned=False):
    return total + (_bytes(a).view(np.uint8 if np.any(unsigned) else np.int8).astype(np.int32) * _bytes(b)).sum(
        -1, dtype=np.int32
    )


def pick4(low, high, selector):
    named = selector[..., None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(np.concatenate([_bytes(low), _bytes(high)], -1), named & 7, -1)
    return np.where(named & 8, picked >> 7, picked).view(np.int32)[..., 0]


def mma(weights, codes, totals):
    """Thread 4g + q of a warp has bytes 4q to 4q + 3 of each run of 16, in row g."""

    def rows(quads):
        return np.concatenate([_bytes(quad).reshape(-1, 8, 16) for quad in quads], -1).astype(np.int32)

    halves = [(rows(weights[half::2]) @ rows(codes).mT).reshape(-1, 2) for half in (0, 1)]
    return tuple(total + halves[i // 2][:, i % 2] for i, total in enumerate(totals))


def _bytes(words):
    return np.ascontiguousarray(words)[..., None].view(np.int8)


# Their plain forms are dozens of operations, which would be most of a product's time. See test_instructions.py.
ON_NUMPY = {ptx.dot4.fn: dot4, ptx.pick4.fn: pick4, ptx.mma.fn: mma}


def _on_numpy(function, arguments):
    if function is mma:
        return tuple(map(_as_tensor, mma(*([each.handle.data for each in registers] for registers in arguments))))
    values = [each.handle.data if isinstance(each, tl.tensor) else getattr(each, "value", each) for each in arguments]
    return _as_tensor(function(*(array.astype(np.int32) for array in np.broadcast_arrays(*values))))


def _as_tensor(words):
    return tl.tensor(interpreter.TensorHandle(words, tl.int32), tl.block_type(tl.int32, list(words.shape)))


def _remember_types(patch):
    """The originals work out a numpy type, a block type and a shape anew for each operation."""

    def remembered(build, key):
        built = {}

        def look_up(*arguments):
            if (name := key(*arguments)) not in built:
                built[name] = build(*arguments)
            return built[name]

        return look_up

    def new_fields(kind):
        new_tensor(empty := object.__new__(core.tensor), None, kind)
        return vars(empty)

    new_tensor, fields = core.tensor.__init__, remembered(new_fields, lambda kind: kind.name)
    patch.setattr(core.tensor, "__init__", lambda self, handle, type: vars(self).update(fields(type), handle=handle))
    retyped = remembered(core.block_type.with_element_ty, lambda block, scalar: (block.name, scalar.name))
    patch.setattr(core.block_type, "with_element_ty", retyped)
    patch.setattr(interpreter, "_get_np_dtype", remembered(interpreter._get_np_dtype, lambda kind: kind.scalar.name))


def tune_interpreter(patch):
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_index(tensor, scope):
        """3.6 reads a scalar in a way that numpy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def call_device_function(self, *args, **kwargs):
        """The launch has already patched the language; doing it again for each call is most of the time."""
        if self.fn in ON_NUMPY:
            return _on_numpy(ON_NUMPY[self.fn], args)
        with np.errstate(all="ignore"):
            return self.rewrite()(*args, **kwargs)

    def splat_keeping_truth(self, kind, scalar):
        """A scalar comparison is spread out in its operands' type, which 3.9 then refuses as a mask."""
        spread = splat(self, kind, scalar)
        return interpreter.TensorHandle(spread.data != 0, tl.int1) if scalar.data.dtype == bool else spread

    _remember_types(patch)
    splat = interpreter.InterpreterBuilder.create_splat
    patch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_keeping_truth)
    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_index)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
    patch_language = interpreter._patch_lang
    patch.setattr(interpreter, "_patch_lang", lambda _: patch_language(_sees_all))
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)


def _sees_all():
    """The interpreter patches the language modules that it finds among a function's globals."""


tl, core = interpreter.tl, interpreter.tl.core
