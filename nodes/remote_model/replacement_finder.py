"""Finds, before each call, all that packs have put in the place of a model's code or settings.

That is its object patches, and whatever has replaced a method or function that it runs. Some packs
replace those only while they sample, or only in some steps, so no earlier look would do.
"""

import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType

from torch import nn

from ...parallel_core.comfyui.loader import seam_of
from ...parallel_core.foreign_code import is_foreign
from ...parallel_core.runtime.job import Job
from ...parallel_core.runtime.replacements import Replacement, Replacements
from . import refusals, replacement_refusals
from .layer_watch import LayerWatch
from .model_code import ModelCode
from .node_names import node_of
from .replacement_pickling import Pickled, ReplacementPickler, register_stock_layers


@dataclass
class _InThisRun:
    """What is known of the replacements that a run has had so far."""

    pickler: ReplacementPickler | None = None
    last: Replacements | None = None
    names: frozenset[str] = frozenset()
    functions: dict[CodeType, FunctionType] = field(default_factory=dict)
    # This is the model's code, and then the same with all that those functions lead to.
    reached: tuple[ModelCode, ModelCode] | None = None


class ReplacementFinder:
    """Finds one model's replacements. It lives as long as the model, and holds that weakly."""

    def __init__(self, denoiser: nn.Module, object_patches: dict[str, object]) -> None:
        """Make this once the host's own stand-ins are on the layers, which share that dict."""
        self._object_patches = object_patches
        self._denoiser = weakref.ref(denoiser)
        self._stock: weakref.ref[nn.Module] | None = None
        self._code = ModelCode.of(denoiser, seam_of(denoiser))
        self._constructors = self._code.replaced_constructors()
        # A layer may have kept a replaced function as it was built, as its activation for example.
        self._kept_by_layers = {
            _path_of(path, name): value
            for path, layer in denoiser.named_modules()
            for name, value in vars(layer).items()
            if isinstance(value, FunctionType) and is_foreign(value)
        }
        self.stock_layers = refusals.stock_layers(denoiser)
        LayerWatch.begin(denoiser, self.stock_layers)
        self._names_at_load = _attribute_names(denoiser)
        self._run = _InThisRun()

    def watch_stock(self, stock: nn.Module, object_patches: Collection[str]) -> None:
        """Nodes before ours see the stock loader's network. It stands for the host's own copy.

        `object_patches` is the live record of those that a stock run has put on it.
        """
        self._stock = weakref.ref(stock)
        register_stock_layers(stock)
        LayerWatch.begin(stock, self.stock_layers, object_patches)

    def use_object_patches(self, patches: Mapping[str, object]) -> None:
        """Take those of the patcher that ComfyUI has just loaded, by their paths."""
        self._object_patches.clear()
        self._object_patches.update(patches)

    def check_layers(self) -> None:
        """Raises a ValueError if the layers have been altered in a way that cannot travel."""
        for subject, value in self._constructors.items():
            refusals.refuse_under_any_plan(
                f"{subject} of {node_of(value)}, with which this model was built"
            )
        for network in self._networks():
            LayerWatch.of(network).check(network)

    def include_method(self, layer: nn.Module, name: str) -> None:
        """Watch the code of a method too, which is called outside the forward."""
        self._code = self._code.with_entry(type(layer), name)

    def find(self) -> Replacements | None:
        """Return the same object as last time, unless something has changed."""
        if not self._code.is_current():
            self._code = self._code.read_anew()
        if not (self._code.replaced or self._object_patches or self._kept_by_layers):
            return None
        run = self._run
        run.pickler = run.pickler or ReplacementPickler(*self._networks())
        # Only a pickle shows what the replacements use, and that may have been replaced too.
        replacements = self._gathered()
        while self._learn_from(pickled := run.pickler.pickle(replacements)):
            if len(more := self._gathered()) == len(replacements):
                break
            replacements = more
        if not (run.last and run.last.serialized.pickles == pickled.serialized.pickles):
            run.last = Replacements(replacements, pickled.serialized, pickled.digest, pickled.names)
        return run.last

    def added_to(self, job: Job) -> Job:
        """Make all checks for a call outside a run, and return its job."""
        self.check_layers()
        job = replace(job, replacements=self.find())
        replacement_refusals.check_stays_on_this_machine(job)
        return job

    def end_run(self) -> None:
        self._run = _InThisRun()

    def _networks(self) -> list[nn.Module]:
        networks = (self._denoiser(), self._stock() if self._stock else None)
        return [network for network in networks if network is not None]

    def _learn_from(self, pickled: Pickled) -> bool:
        """Return whether the pickle has any new name or code."""
        functions = {function.__code__: function for function in pickled.functions}
        if pickled.names <= self._run.names and functions.keys() <= self._run.functions.keys():
            return False
        self._run.names, self._run.reached = self._run.names | pickled.names, None
        self._run.functions |= functions
        return True

    def _gathered(self) -> list[Replacement]:
        reached = self._run.reached
        if not (reached and reached[0] is self._code and reached[1].is_current()):
            reached = self._code, self._code.read_anew(self._run.functions.values())
        self._run.reached = reached
        on_owners = [*reached[1].replaced.items(), *self._added_to_classes()]
        on_layers = {
            **self._kept_by_layers,
            **dict(self._added_to_layers()),
            **self._object_patches,
        }
        # The code is read in no fixed order, and the digest must not depend on that.
        found = [Replacement(owner, name, value) for (owner, name), value in on_owners]
        found.sort(key=lambda replacement: replacement.place)
        return found + [Replacement(None, path, value) for path, value in on_layers.items()]

    def _added_to_layers(self) -> Iterator[tuple[str, object]]:
        """Yield the attributes that a node has added directly, for its replaced code to read."""
        for network in reversed(self._networks()):
            named = self._run.names & _attribute_names(network) - self._names_at_load
            # ComfyUI keeps its own notes on layers, as it loads a model.
            added = {name for name in named if "comfy" not in name and not name.startswith("_")}
            by_patcher = LayerWatch.of(network).object_patches
            for path, layer in network.named_modules() if added else ():
                for name in sorted(added & {*vars(layer), *layer._modules}):
                    place = _path_of(path, name)
                    if not (hasattr(type(layer), name) or f"diffusion_model.{place}" in by_patcher):
                        yield place, getattr(layer, name)

    def _added_to_classes(self) -> Iterator[tuple[tuple[type, str], object]]:
        """Yield the values that replaced code may read from the classes of the model's family."""
        for cls in self._code.classes:
            for name in self._run.names & vars(cls).keys():
                value = vars(cls)[name]
                is_data = not (callable(value) or hasattr(value, "__get__") or name[0] == "_")
                if is_data and cls.__module__.startswith("comfy.ldm."):
                    yield (cls, name), value


def _attribute_names(network: nn.Module) -> set[str]:
    tables = (table for layer in network.modules() for table in (vars(layer), layer._modules))
    return set().union(*tables)


def _path_of(layer_path: str, name: str) -> str:
    return f"{layer_path}.{name}".lstrip(".")
