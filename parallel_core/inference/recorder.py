"""Makes a `Recording`, by running a model on the meta device and watching its operators."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch._ops import OpOverload

from .. import nested
from ..engine.techniques.technique import Forward
from ..layers.attention import COMFY_KERNELS, Attention, imported_attention
from ..layers.weight_guard import call_all_linears
from ..nested import Inputs
from ..overrides import Overrides
from ..planning.meta import (
    OnMeta,
    ReadsValues,
    is_linear,
    meta_linear,
    passing_over_reads,
    storage_id,
)
from ..policies.policy import block_lists
from .recording import (
    ARGUMENT,
    AttentionCall,
    BlockCall,
    BlockTrace,
    LinearCall,
    Operator,
    Recording,
    Sources,
)

_SCALARS = (bool, int, float, str, type(None))
_COPIES = {"cat", "clone", "index", "index_select", "to"}
_MODULE_INTERNALS = vars(nn.Module()).keys()


def record(network: nn.Module, forward: Forward, inputs: Inputs) -> Recording:
    """Record `forward(inputs)`, which runs `network`. The large `inputs` must be meta tensors."""
    before = _attributes(network)
    # Only an earlier recording can have left a meta tensor in the model.
    left = {
        storage_id(t): name for name in before for t in nested.tensors(before[name]) if t.is_meta
    }
    recorder = _Recorder(nested.tensors(inputs)[0].dtype, left)
    with Overrides() as overrides:
        recorder.install(network, overrides)
        for path, members in block_lists(network):
            for key, block in members.named_children():
                run = partial(recorder.run_block, path, key, block, block.forward)
                overrides.set(block, "forward", run)
        try:
            with torch.inference_mode(), recorder:
                recorder.note_reads(forward(inputs))
        except Exception as error:  # A model's code may fail in any way on the meta device.
            recorder.recording.failure = str(error).partition("\n")[0] or type(error).__name__
    for name, value in _attributes(network).items():
        if nested.map_leaves(_described, value) != nested.map_leaves(_described, before.get(name)):
            recorder.recording.remembered = name
    return recorder.recording


def record_block(block: nn.Module, like: BlockCall) -> BlockTrace:
    """Record `block` alone, on the arguments of another call. It raises whatever the block does."""
    recorder = _Recorder(nested.tensors(like.arguments)[0].dtype, {})
    with Overrides() as overrides:
        recorder.install(block, overrides)
        run = partial(recorder.run_block, "", "", block, block.forward)
        with torch.inference_mode(), recorder:
            nested.call_named(run, like.positional, like.arguments)
    return recorder.recording.calls[0].trace


def structure_of(block: nn.Module) -> tuple[object, ...]:
    """Describe a block's layers and settings. Blocks with equal descriptions compute alike."""
    return tuple(
        (
            path,
            type(layer),
            *((name, value) for name, value in vars(layer).items() if isinstance(value, _SCALARS)),
            *(getattr(weight, "shape", None) for weight in layer._parameters.values()),
        )
        for path, layer in block.named_modules()
    )


def _attributes(network: nn.Module) -> dict[str, object]:
    """Copy what the modules keep in Python beside their weights, so that a change shows."""
    return {
        f"{path}.{name}".lstrip("."): nested.map_leaves(lambda leaf: leaf, value)
        for path, module in network.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS
    }


def _channel_range(view: Tensor, width: int) -> range | None:
    """Return the channels that `view` has of a linear's output, if they are consecutive."""
    axes = [
        (n, step) for n, step in zip(view.shape, view.stride(), strict=True) if 0 < step < width
    ]
    count = Size(n for n, _ in axes).numel()
    if 1 + sum((n - 1) * step for n, step in axes) != count:
        return None
    start = int(view.storage_offset()) % width
    return range(start, start + count)


class _Recorder(OnMeta):
    """Fills one `Recording`. Its tables go by storage, so that they cover views too."""

    def __init__(self, dtype: torch.dtype, left: dict[int, str]) -> None:
        """`left` names the attributes that hold tensors of earlier calls."""
        super().__init__(dtype)
        self._left = left
        self.recording = Recording()
        self._traces: dict[Hashable, BlockTrace] = {}
        self._producers: dict[int, BlockCall] = {}
        self._last_results: list[Tensor] = []
        self._alive: list[Tensor] = []  # Or else a new storage could take a recorded address.
        # These describe the block that is running.
        self._trace: BlockTrace | None = None
        self._layer = ""
        self._sources: dict[int, Sources] = {}
        self._linear_outputs: dict[int, tuple[list[LinearCall], int]] = {}
        self._joined: dict[int, tuple[int, ...]] = {}
        self._is_muted = False

    def install(self, network: nn.Module, overrides: Overrides) -> None:
        """Put stand-ins in place of the linears, and of ComfyUI's attention kernel."""
        call_all_linears(network, overrides)
        for layer in network.modules():
            # Tensor parallel's wrapper must stay, and has a stand-in within it already.
            if is_linear(layer) and getattr(layer.forward, "func", None) is None:
                overrides.set(layer, "forward", partial(meta_linear, layer))
        for name, module in list(sys.modules.items()):
            # Another pack's lazy module would import itself, and may fail, if it were asked.
            is_module = issubclass(type(module), ModuleType)
            names = object.__getattribute__(module, "__dict__") if is_module else {}
            for kernel in names.keys() & COMFY_KERNELS:
                overrides.set(module, kernel, partial(self._run_kernel, name, names[kernel]))

    def run_block(
        self,
        list_path: str,
        key: str,
        block: nn.Module,
        forward: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if self._trace is not None:  # One block calls another, which is then a layer of it.
            return forward(*args, **kwargs)
        signature = nested.signature_of(block)
        arguments = nested.name_arguments(signature, args, kwargs)
        inherited = set()
        for name, value in arguments.items():
            tensors = nested.tensors(value)
            if tensors and all(any(t is last for last in self._last_results) for t in tensors):
                inherited.add(name)
            else:
                self.note_reads(value)
        call = BlockCall(list_path, key, block, arguments, len(args), inherited)

        described = nested.map_leaves(_described, arguments | {"transformer_options": None})
        alike = (structure_of(block), repr(described))
        if alike in self._traces:
            with self._muted():
                output = nested.map_tensors(torch.empty_like, self._traces[alike].output)
        else:
            self._traces[alike] = self._trace_block(call, partial(forward, *args, **kwargs))
            output = self._traces[alike].output
        call.trace = self._traces[alike]
        self.recording.calls.append(call)
        self._last_results = nested.tensors(output)
        self._alive += self._last_results
        self._producers |= {storage_id(tensor): call for tensor in self._last_results}
        return output

    def note_reads(self, value: object) -> None:
        """Note that something other than the next block reads the tensors in `value`."""
        for tensor in nested.tensors(value):
            if producer := self._producers.get(storage_id(tensor)):
                producer.is_read_outside = True

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Inputs | None = None,
    ) -> object:
        output = super().__torch_dispatch__(func, types, args, kwargs)
        if self._is_muted:
            return output
        name, spec = func.overloadpacket.__name__, nested.tree_spec(args)
        given, made = nested.tensors([args, kwargs]), nested.tensors(output)
        self.recording.operators.append((name, spec))
        for address in self._left.keys() & map(storage_id, given):
            self.recording.remembered = self._left[address]
        if self._trace is None:
            # A cast to the dtype that a tensor has already returns that very tensor.
            if not (given and made and made[0] is given[0] and not func._schema.is_mutable):
                self.note_reads(given)
            return output
        shapes = ([tensor.shape for tensor in tensors] for tensors in (given, made))
        self._trace.operators.append(Operator(name, self._layer, func.is_view, spec, *shapes))
        self._note_channels(made)
        addresses = set(map(storage_id, given))
        if func._schema.is_mutable or not addresses.issuperset(map(storage_id, made)):
            self._mark(made, self._sources_of(given))
            if name in _COPIES:
                self._note_copy(given, made[0])
            if name == "cat" and len(args) > 1 and args[1] in (-1, made[0].ndim - 1):
                self._note_joined(given, made[0])
        return output

    def _note_joined(self, parts: Sequence[Tensor], joined: Tensor) -> None:
        self._joined[storage_id(joined)] = tuple(part.shape[-1] for part in parts)
        found = [self._linear_outputs.get(storage_id(part), ([], 0)) for part in parts]
        if all(width == part.shape[-1] for (_, width), part in zip(found, parts, strict=True)):
            for call in (call for calls, _ in found for call in calls):
                call.is_joined = True

    def _trace_block(self, call: BlockCall, run: Callable[[], object]) -> BlockTrace:
        trace = self._trace = BlockTrace()
        self._sources, self._linear_outputs, self._joined = {}, {}, {}
        for name, value in call.arguments.items():
            for tensor in nested.tensors(value):
                self._mark([tensor], self._sources_of([tensor]) | {ARGUMENT + name})
        try:
            with Overrides() as overrides:
                for path, layer in call.module.named_modules():
                    if path:
                        inner = partial(self._run_layer, path, layer, layer.forward)
                        overrides.set(layer, "forward", inner)
                trace.output = run()
        finally:
            self._trace = None
        trace.output_sources = [self._sources_of([t]) for t in nested.tensors(trace.output)]
        return trace

    def _run_layer(
        self,
        path: str,
        layer: nn.Module,
        forward: Callable[..., object],
        /,
        *args: Any,
        **kwargs: object,
    ) -> object:
        trace, outer, self._layer = self._trace, self._layer, path
        assert trace
        given, attentions = nested.tensors([args, kwargs]), len(trace.attentions)
        sources = self._sources_of(given)
        try:
            output = passing_over_reads(partial(self._noting_reads, forward), *args, **kwargs)
        except ReadsValues as error:
            if len(trace.attentions) > attentions:  # No layer around this one may be passed over.
                raise RuntimeError(error) from error
            raise
        finally:
            self._layer = outer
        if is_linear(layer) and isinstance(output, Tensor):
            x = given[0]
            call = LinearCall(x.shape[:-1].numel(), sources, self._joined.get(storage_id(x), ()))
            call = trace.linears.setdefault(path, call)
            call.sources |= sources
            trace.flop += 2 * output.numel() * x.shape[-1]
            self._mark([output], frozenset([path]))
            self._linear_outputs[storage_id(output)] = ([call], output.shape[-1])
        elif hasattr(layer, "normalized_shape"):
            trace.norms[path] = (sources, given[0].shape[-1])
        return output

    def _noting_reads(
        self, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        try:
            return forward(*args, **kwargs)
        except ReadsValues:
            self.recording.passed_over = True
            raise

    def _run_kernel(
        self, python_module: str, kernel: Callable[..., Tensor], /, *args: Any, **options: Any
    ) -> Tensor:
        given = nested.tensors(args[:3]) or [options[name] for name in "qkv"]
        mask = args[4] if len(args) > 4 else options.get("mask")
        sources, calls = self._sources_of(given), []

        def attend(attention: Attention) -> Tensor:
            query, key = attention.query.shape, attention.key.shape
            key_heads = key[2] * given[1].numel() // key.numel()
            masked = (attention.mask, self._sources_of(nested.tensors(mask)))
            calls.append(
                AttentionCall(self._layer, python_module, query, key, key_heads, sources, *masked)
            )
            return attention.query.new_empty(query)

        with self._muted():
            output = imported_attention(attend, kernel, *args, **options)
        if self._trace is None:
            self.note_reads(given)
        else:
            self._trace.attentions += calls
            self._mark([output], sources)
        return output

    @contextmanager
    def _muted(self) -> Iterator[None]:
        """The operators within this are the recorder's own, and not the model's."""
        with Overrides() as overrides:
            overrides.set(self, "_is_muted", True)
            yield

    def _note_channels(self, views: Sequence[Tensor]) -> None:
        for tensor in views:
            if found := self._linear_outputs.get(storage_id(tensor)):
                calls, width = found
                if channels := _channel_range(tensor, width):
                    for call in calls:
                        call.edges |= {channels.start, channels.stop}

    def _note_copy(self, given: Sequence[Tensor], made: Tensor) -> None:
        """A linear's output keeps its channels when its tokens are reordered, joined or cast."""
        found = filter(None, (self._linear_outputs.get(storage_id(tensor)) for tensor in given))
        calls = [call for own, width in found if (width,) == made.shape[-1:] for call in own]
        if calls and made.is_contiguous():
            self._linear_outputs[storage_id(made)] = (calls, made.shape[-1])

    def _mark(self, tensors: Sequence[Tensor], sources: Sources) -> None:
        self._alive += tensors
        self._sources |= dict.fromkeys(map(storage_id, tensors), sources)

    def _sources_of(self, tensors: Sequence[Tensor]) -> Sources:
        return frozenset().union(*(self._sources.get(storage_id(t), ()) for t in tensors))


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, _SCALARS) else type(value)
