"""From a jaxpr to a `program.Block`: the one file that knows the shape of jaxprs."""

import re
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import jaxprs_in_params

from common.tpu.errors import KernelError, Site
from common.tpu.program import (
    HBM,
    SEMAPHORES,
    SMEM,
    VMEM,
    Block,
    Index,
    Kernel,
    Mesh,
    Part,
    Recast,
    Step,
    Value,
    Window,
)

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "remat"}
_SPACES = {
    "any": HBM,
    "hbm": HBM,
    "vmem": VMEM,
    "smem": SMEM,
    "semaphore_mem": SEMAPHORES,
}
_NOWHERE = Site("", 0)
_PIPELINE_NAME = re.compile(r".*\[(\d+)\]\.window_ref")
_LIBRARIES = (str(Path(jax.__file__).parent), str(Path(__file__).parent))
_SHIPPED_KERNELS = str(Path(pl.__file__).parent / "ops")


def translate(jaxpr: Any) -> Block:
    """A traced function as a block of steps."""
    return _Translator().block(jaxpr)


def blame(error: BaseException) -> Site:
    """The reader's line behind an error that JAX raised while tracing or lowering."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for frame, _ in frames:
        eqn = frame.f_locals.get("eqn")
        if hasattr(eqn, "source_info") and _site(eqn) != _NOWHERE:
            return _site(eqn)
    return _first_of_reader(Site(f.f_code.co_filename, line) for f, line in frames)


def _site(eqn: Any) -> Site:
    trace = eqn.source_info.traceback
    codes, offsets = trace.raw_frames() if trace else ((), ())
    return _first_of_reader(
        Site(code.co_filename, trace.code_addr2line(code, offset))
        for code, offset in zip(codes, offsets, strict=True)
        if _is_readers(code.co_filename)
    )


def _in_emit_pipeline(eqn: Any) -> bool:
    """Whether `emit_pipeline` made this equation, and not the body that it calls."""
    for code in eqn.source_info.traceback.raw_frames()[0]:
        if _is_readers(code.co_filename):
            return False
        if code.co_filename.endswith("pipeline.py"):
            return True
    return False


def _first_of_reader(sites: Iterable[Site]) -> Site:
    return next((s for s in sites if _is_readers(s.file)), _NOWHERE)


@cache
def _is_readers(file: str) -> bool:
    if file.startswith(_SHIPPED_KERNELS):
        return True
    return not file.startswith(_LIBRARIES) and not file.endswith("contextlib.py")


def _scopes(eqn: Any) -> tuple[str, ...]:
    """The `named_scope`s around an equation, less those that `einsum` adds."""
    stack = eqn.source_info.name_stack.stack
    names = (entry.name for entry in stack if type(entry).__name__ == "Scope")
    return tuple(name for name in names if not ("," in name and "->" in name))


def _bits(dtype: Any) -> int:
    return jax.dtypes.itemsize_bits(dtype) if isinstance(dtype, np.dtype) else 32


def _constant(value: Any) -> Value:
    return value if isinstance(value, Value) else Value(constant=value)


class _Translator:
    def __init__(self) -> None:
        self.values: dict[Any, Value] = {}
        self.blocks: dict[Any, Block] = {}
        self.in_hbm: set[Any] = set()  # Refs that are in HBM unless they say otherwise
        self.used: set[Any] = set()
        self.site = _NOWHERE  # of the equation that we are inside

    def value(self, var: Any, name: str = "", constant: Any = None) -> Value:
        if hasattr(var, "val"):
            literal = np.asarray(var.val)
            return self.declare(
                var.aval, "", literal if literal.ndim else literal.item()
            )
        if var not in self.values:
            default = HBM if var in self.in_hbm else VMEM
            self.values[var] = self.declare(var.aval, name, constant, default)
        return self.values[var]

    def declare(
        self, aval: Any, name: str = "", constant: Any = None, default: str = VMEM
    ) -> Value:
        space = None
        if hasattr(aval, "inner_aval"):
            space = _SPACES.get(str(aval.memory_space).lower(), default)
        dtype, shape = getattr(aval, "dtype", None), getattr(aval, "shape", ())
        return Value(shape, dtype, _bits(dtype), space, name, constant)

    def block(self, closed: Any, scoped: bool = False) -> Block:
        """The constants of a `run_scoped` body become its first inputs."""
        if closed in self.blocks:
            return self.blocks[closed]
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = () if scoped else getattr(closed, "consts", ())
        for var, const in zip(jaxpr.constvars, consts, strict=False):
            self.value(var, constant=const)
        names = [
            _PIPELINE_NAME.sub(r"pipeline_buffer_\1", name)
            for name in jaxpr.debug_info.arg_names or ()
        ]
        names = [""] * (len(jaxpr.invars) - len(names)) + names
        inputs = [self.value(var) for var in jaxpr.constvars[len(consts) :]]
        inputs += map(self.value, jaxpr.invars, names)
        reads = [jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)]
        self.used.update(v for vs in reads for v in vs if not hasattr(v, "val"))
        steps = tuple(map(self.step, jaxpr.eqns))
        block = Block(tuple(inputs), steps, tuple(map(self.value, jaxpr.outvars)))
        for step in block.fallback_reads():
            step.params["fallback"] = True
        return self.blocks.setdefault(closed, block)

    def step(self, eqn: Any) -> Step:
        inputs = tuple(map(self.value, eqn.invars))
        outputs = tuple(map(self.value, eqn.outvars))
        # In `pl.when(c)(copy.start)`, only the branch has a line of the reader's.
        outer, site = self.site, _site(eqn)
        site = self.site = outer if site == _NOWHERE else site
        kind, params, jaxprs = self.decode(eqn, inputs)
        bodies = tuple(self.block(jaxpr, kind == "run_scoped") for jaxpr in jaxprs)
        self.site = outer
        inner = (step.kinds for body in bodies for step in body.steps)

        def evaluate(*args: Any) -> list[Any]:
            typed = map(np.asarray, args, (value.dtype for value in inputs))
            result = eqn.primitive.bind(*typed, **eqn.params)
            return list(result) if eqn.primitive.multiple_results else [result]

        pure = not eqn.effects and all(
            isinstance(value.dtype, np.dtype) for value in (*inputs, *outputs)
        )
        return Step(
            kind=kind,
            inputs=inputs,
            outputs=outputs,
            site=site,
            scopes=_scopes(eqn),
            params=params,
            bodies=bodies,
            evaluate=evaluate if pure else None,
            kinds=frozenset([kind]).union(*inner),
        )

    def decode(
        self, eqn: Any, inputs: tuple[Value, ...]
    ) -> tuple[str, dict[str, Any], Iterable[Any]]:
        """An equation's kind, its parameters in our terms, and its inner jaxprs."""
        kind, params = eqn.primitive.name, eqn.params
        match kind:
            case "mpmd_map" if len(params["meshes"]) == 1:
                kernel = self.core_kernel(eqn, *params["meshes"], *params["jaxprs"])
                return "kernel", {"kernel": kernel}, params["jaxprs"]
            case "core_map":
                kernel = self.core_kernel(eqn, params["mesh"], params["jaxpr"])
                return "kernel", {"kernel": kernel}, [params["jaxpr"]]
            case "mpmd_map":
                raise KernelError(
                    f"cannot follow the kernel at {self.site}: it has several meshes."
                )
            case "pallas_call":
                return "kernel", {"kernel": self.grid_kernel(eqn)}, [params["jaxpr"]]
            case "shard_map":
                return kind, self.shard_map(params), [params["jaxpr"]]
            case "scan":
                if "ft_in" in params:
                    consts, carried = map(len, params["ft_in"].unpack()[:2])
                else:
                    consts, carried = params["num_consts"], params["num_carry"]
                counts = {"consts": consts, "carried": carried}
                return kind, params | counts, [params["jaxpr"]]
            case "while":
                return kind, params, [params["cond_jaxpr"], params["body_jaxpr"]]
            case "cond":
                return kind, params, params["branches"]
            case "run_scoped":
                return kind, {"pipeline": _in_emit_pipeline(eqn)}, [params["jaxpr"]]
            case _ if kind in _CALLS:
                return "call", params, [params.get("jaxpr") or params["call_jaxpr"]]
        inner = jaxprs_in_params(params)
        return kind, self.operands(kind, params, inputs) or params, inner

    def operands(
        self, kind: str, params: dict[str, Any], inputs: tuple[Value, ...]
    ) -> dict[str, Any]:
        """The named operands of an operation on Refs, which JAX keeps flattened."""
        match kind:
            case "get" | "swap" | "addupdate":
                indices = inputs[1 if kind == "get" else 2 :]
                return {"part": _part(inputs[0], params["tree"].unflatten(indices))}
            case "masked_load" | "masked_swap":
                ref, path, *rest = params["args_tree"].unflatten(inputs)
                mask = rest[0 if kind == "masked_load" else 1]
                return {"part": _part(ref, path), "masked": mask is not None}
            case "dma_start" | "dma_wait":
                *refs, device = params["tree"].unflatten(inputs)
                parts = (ref and _part(ref) for ref in refs)
                names = ("source", "target", "received", "sent")
                return dict(zip(names, parts, strict=True)) | _device(device, params)
            case "semaphore_signal":
                ref, path, amount, device, core = params["args_tree"].unflatten(inputs)
                named = {"semaphore": _part(ref, path), "amount": amount, "core": core}
                return named | _device(device, params)
            case "semaphore_wait":
                ref, path, amount, *flag = params["args_tree"].unflatten(inputs)
                takes = flag[0].constant if flag else params["decrement"]
                return {"semaphore": _part(ref, path), "amount": amount, "takes": takes}
        return {}

    def shard_map(self, params: dict[str, Any]) -> dict[str, Any]:
        mesh = params["mesh"]
        if isinstance(mesh, jax.sharding.AbstractMesh):
            chips = tuple(range(mesh.size))
        else:
            chips = tuple(device.id for device in mesh.devices.flat)
        specs = [tuple(spec) for spec in params["in_specs"]]
        return {"mesh": Mesh(dict(mesh.shape), chips), "specs": specs}

    def core_kernel(self, eqn: Any, mesh: Any, jaxpr: Any) -> Kernel:
        ((axis, cores),) = mesh.shape.items()
        self.in_hbm.update([*jaxpr.constvars, *jaxpr.invars][: len(eqn.invars)])
        return self.kernel(eqn, jaxpr, len(eqn.invars), core_axis=axis, cores=cores)

    def grid_kernel(self, eqn: Any) -> Kernel:
        mapping, jaxpr = eqn.params["grid_mapping"], eqn.params["jaxpr"]
        refs, first = self.block(jaxpr).inputs, mapping.num_index_operands
        run_time_sizes = map(self.value, eqn.invars)
        axes = [a for a in range(len(mapping.grid)) if a not in mapping.vmapped_dims]
        semantics = getattr(eqn.params["compiler_params"], "dimension_semantics", None)
        return self.kernel(
            eqn,
            jaxpr,
            first + mapping.num_inputs,
            grid=tuple(
                _constant(size) if isinstance(size, int) else next(run_time_sizes)
                for size in mapping.grid
            ),
            grid_names=mapping.grid_names or (),
            program_axes=tuple(axes),
            parallel_axes=tuple(
                axis
                for axis, meaning in zip(axes, semantics or (), strict=False)
                if getattr(meaning, "value", meaning) == "parallel"
            ),
            prefetched=first,
            windows={
                position: self.window(spec, refs[position].name)
                for position, spec in enumerate(mapping.block_mappings, first)
                if refs[position].space in (VMEM, SMEM)
            },
        )

    def kernel(self, eqn: Any, jaxpr: Any, inputs: int, **rest: Any) -> Kernel:
        aliases = dict(eqn.params.get("input_output_aliases", ()))
        options = eqn.params["compiler_params"]
        return Kernel(
            name=eqn.params["name"] or jaxpr.debug_info.func_name,
            body=self.block(jaxpr),
            inputs=inputs,
            outputs=len(eqn.outvars),
            unused=frozenset(
                i for i, var in enumerate(eqn.outvars, inputs) if var not in self.used
            ),
            aliases={inputs + output: source for source, output in aliases.items()},
            vmem_limit=getattr(options, "vmem_limit_bytes", None),
            skips_barrier=getattr(options, "skip_device_barrier", False),
            **rest,
        )

    def window(self, spec: Any, name: str) -> Window:
        sizes = tuple(getattr(axis, "block_size", 1) for axis in spec.block_shape)
        array = spec.array_aval
        return Window(
            array=Value(array.shape, array.dtype, _bits(array.dtype), HBM, name),
            sizes=sizes,
            units=tuple(
                1 if isinstance(axis, pl.Element) else size
                for axis, size in zip(spec.block_shape, sizes, strict=True)
            ),
            padding=tuple(getattr(a, "padding", (0, 0))[0] for a in spec.block_shape),
            index_map=self.block(spec.index_map_jaxpr),
            slots=getattr(spec.pipeline_mode, "buffer_count", 2),
        )


def _device(device: Any, params: dict[str, Any]) -> dict[str, Any]:
    """A `device_id`: a dict by axis name, a tuple in axis order, or a position."""
    if isinstance(device, Value) and params["device_id_type"].value == "mesh":
        device = (device,)
    return {"device": device}


def _part(ref: Any, transforms: Iterable[Any] = ()) -> Part:
    while not isinstance(ref, Value):
        ref, transforms = ref.ref, (*ref.transforms, *transforms)
    path: list[tuple[Index, ...] | Recast] = []
    shape, dtype = ref.shape, ref.dtype
    for transform in transforms:
        if hasattr(transform, "indices"):
            path.append(tuple(map(_index, transform.indices)))
            kept: list[Any] = [i for i in transform.indices if isinstance(i, pl.Slice)]
            shape = tuple(index.size for index in kept)
        elif not hasattr(transform, "memory_space"):
            recast = transform.transform_type(jax.core.ShapedArray(shape, dtype))
            shape, dtype = recast.shape, recast.dtype
            path.append(Recast(shape, _bits(dtype)))
    return Part(ref, tuple(path))


def _index(index: Any) -> Index:
    if isinstance(index, pl.Slice):
        return Index(_constant(index.start), _constant(index.size), index.stride)
    return Index(_constant(index), None)
