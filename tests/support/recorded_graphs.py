"""A CUDA graph's contract, on the CPU: a replay runs the recorded operators and no Python.

Operators, collectives included, run again on the very tensors that they were recorded with. So a
frozen decision, a stale address or a transfer left unfinished shows as it would on a GPU.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from parallel_core import nested
from parallel_core.comfyui.gguf.weight import GGUFWeight

_ATEN = torch.ops.aten
_READS = {_ATEN._local_scalar_dense, _ATEN.item, _ATEN.nonzero, _ATEN.is_nonzero}


def _waits(func, args, kwargs, output):
    """Tell whether the CPU would wait for a GPU here. Uploads show only on the meta device."""
    sources = [tensor for tensor in nested.tensors([args, kwargs]) if not tensor.is_meta]
    arrives = any(tensor.is_meta for tensor in nested.tensors(output))
    moves = func.overloadpacket in (_ATEN.to, _ATEN._to_copy)
    uploads = arrives and any(moves or tensor.ndim for tensor in sources)
    return uploads or func.overloadpacket in _READS


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tape = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if GGUFWeight in types:
            # A graph holds the kernels that such a weight launches, and not its Python.
            return NotImplemented
        output = func(*args, **kwargs or {})
        self.tape.append((func, args, kwargs or {}, output))
        return output


class _Constants(TorchFunctionMode):
    """`torch.tensor` uploads to a GPU, and for the meta device no operator shows that."""

    def __init__(self):
        super().__init__()
        self.uploads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and output.is_meta and output is not args[0]:
            self.uploads.append(func.__name__)
        return output


class RecordedGraphs:
    """Stands in for one engine's capture of CUDA graphs, in the process of its rank."""

    def __init__(self):
        self.captures = 0
        # This holds the operators of the last recording.
        self.tape = None
        self._recording = False

    def between_graphs(self, action):
        with _disable_current_modes():
            action()
        if self._recording:
            self.tape.append((action, (), {}, None))

    def warm_up(self, function):
        with _Recorder() as recorder, _Constants() as constants:
            output = function()
        waits = [entry[0] for entry in recorder.tape if _waits(*entry)] + constants.uploads
        return output, f"it waits in {waits[0]}" if waits else None

    def record(self, function):
        self.captures += 1
        with _Recorder() as recorder:
            self.tape, self._recording = recorder.tape, True
            output = function()
        self._recording = False
        # A real capture runs nothing, so the run while recording counts as the first replay.
        ran_while_recording = True

        def replay():
            nonlocal ran_while_recording
            if ran_while_recording:
                ran_while_recording = False
                return
            for func, args, kwargs, recorded in recorder.tape:
                result = func(*args, **kwargs)
                for old, new in zip(nested.leaves(recorded), nested.leaves(result), strict=True):
                    if isinstance(new, torch.ScriptObject):
                        new.wait()
                    elif not isinstance(new, torch.Tensor) or not new.numel():
                        # An empty tensor may have been pointed at other memory since.
                        continue
                    elif new.data_ptr() != old.data_ptr():
                        old.copy_(new)

        return output, replay
