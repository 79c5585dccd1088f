"""Serving Lightning from version 2.3, as `lightning.pytorch` and as `pytorch_lightning`."""

import sys
from typing import Any, TypeGuard, TypeVar

from lightning.pytorch import Callback, LightningModule
from lightning_utilities.core.overrides import is_overridden
from packaging.version import Version

from lightning_vocal.errors import UsageError

T = TypeVar("T")

_PACKAGES = ("lightning", "pytorch_lightning")
_OLDEST = {"lightning": (2, 3), "pytorch_lightning": (2, 3), "torch": (2, 8)}


def require_version(package: str) -> None:
    """Refuse an imported package that is too old."""
    found, oldest = sys.modules[package].__version__, _OLDEST[package]
    if Version(found).release[:2] < oldest:
        raise UsageError(f"lightning_vocal needs {package} {oldest[0]}.{oldest[1]} or later, not {found}.")


def lightning_class(instance: object, name: str) -> Any:
    """The class called `name` that `instance` derives from in either package, or None."""
    bases = (each for each in type(instance).__mro__ if each.__module__.partition(".")[0] in _PACKAGES)
    return next((each for each in bases if each.__name__ == name), None)


def is_instance(instance: object, kind: type[T]) -> TypeGuard[T]:
    """`isinstance` for a class of Lightning's, which its twin in the other package also passes."""
    return lightning_class(instance, kind.__name__) is not None


def defines(module: LightningModule, hook: str) -> bool:
    return is_overridden(hook, module, lightning_class(module, "LightningModule"))


class PortableCallback(Callback):
    """A callback that the Trainers of both packages take for one of their own."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _derive_from_both()
        return super().__new__(cls)

    @property
    def state_key(self) -> str:
        """Unique if there is no state, since a Trainer takes the other package's `state_dict` for one."""
        has_state = type(self).state_dict.__module__.partition(".")[0] not in _PACKAGES
        return super().state_key if has_state else f"{super().state_key}@{id(self):x}"

    def _on_attach(self, module: LightningModule) -> None:
        """Called before `setup`, and before the Trainer checks which steps the module has."""

    def __setattr__(self, name: str, value: Any) -> None:
        # No hook runs that early, but the Trainer does set each callback's `log` to the module's.
        super().__setattr__(name, value)
        if name == "log" and is_instance(module := getattr(value, "__self__", None), LightningModule):
            require_version(lightning_class(module, "LightningModule").__module__.partition(".")[0])
            self._on_attach(module)


def _derive_from_both() -> None:
    """Add `pytorch_lightning`'s Callback as a base, once the user has imported it. Importing it is slow."""
    theirs = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
    if theirs is not None and theirs not in PortableCallback.__bases__:
        PortableCallback.__bases__ = Callback, theirs


require_version("torch")
require_version("lightning")
_derive_from_both()  # for a LightningCLI, which checks the class before it builds one
