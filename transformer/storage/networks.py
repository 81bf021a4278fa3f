"""Between a network and what is saved of it: its architecture and its weights.

An architecture holds the arguments of `Transformer`, and "class_name" if the network is an instance of a subclass.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transformer.errors import UnsupportedModelError, UserError
from transformer.model import Transformer


def get_architecture(network: Transformer) -> dict[str, Any]:
    return network.arguments | ({} if type(network) is Transformer else {"class_name": type(network).__name__})


def find_architecture_difference(architecture: Mapping[str, Any], saved: Mapping[str, Any] | None) -> str | None:
    """Describe the first difference from the architecture that was `saved` with some weights, if they have one.

    Tensor shapes do not determine arguments such as num_heads. Dropout has no effect on inference.
    """
    if not saved:
        return None
    for key in [*saved, "class_name"]:
        if key != "dropout" and architecture.get(key) != saved.get(key):
            return f"{key}={architecture.get(key)}, but the weights have {key}={saved.get(key)}"
    return None


def check_exportable(network: Transformer, format_name: str) -> None:
    """Other runtimes have their own code for the layers, so they would ignore what a subclass changes."""
    if type(network) is not Transformer:
        raise UnsupportedModelError(
            f"{format_name} implements only the plain Transformer, but this model has "
            f"model.class_name={type(network).__name__}. It cannot be exported."
        )


def _iterate_classes(base: type[Transformer]) -> Iterator[type[Transformer]]:
    yield base
    for subclass in base.__subclasses__():  # in order of definition
        yield from _iterate_classes(subclass)


def _find_network_class(name: str) -> type[Transformer]:
    """Among the classes that the program has already defined. The name may come from a file, so nothing is imported."""
    # A notebook can define a class again in the same module. Then the latest definition counts.
    classes_by_module = {x.__module__: x for x in _iterate_classes(Transformer) if x.__name__ == name}
    if not classes_by_module:
        raise UserError(
            f"The model has class_name={name}, but this program has defined no subclass of Transformer with that name. "
            "Define or import the class in a Python program, and train or load the model from there."
        )
    if len(classes_by_module) > 1:
        raise UserError(
            f"class_name={name} is ambiguous: the modules {' and '.join(classes_by_module)} each define such a "
            "subclass of Transformer. Import only one of them."
        )
    [network_class] = classes_by_module.values()
    try:  # loading passes every argument, even if training did not
        inspect.signature(network_class).bind(**inspect.signature(Transformer).parameters)
    except TypeError as error:
        raise UserError(
            f"{name}.__init__ must accept the arguments of Transformer, and require no other ({error})."
        ) from None
    return network_class


def create_network(architecture: Mapping[str, Any]) -> Transformer:
    """Return a network with random weights. Its `arguments` are its complete architecture."""
    arguments = dict(architecture)
    network_class = _find_network_class(arguments.pop("class_name")) if "class_name" in arguments else Transformer
    network = network_class(**arguments)
    network.arguments = get_architecture(network)
    return network


class _SkipInitialization(TorchFunctionMode):
    """Skips random weight initialization, which would dominate load time although its result is overwritten."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def create_uninitialized_network(architecture: Mapping[str, Any]) -> Transformer:
    """Return a network in eval mode with uninitialized weights, for `set_weights` to fill."""
    with _SkipInitialization():
        return create_network(architecture).eval()


def get_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the detached parameters by name. Unlike in `state_dict()`, the tied embedding matrix appears only once."""
    return {name: parameter.detach() for name, parameter in network.named_parameters()}


def set_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights` into `network`. If a name or shape differs, raise ValueError before copying anything."""
    parameters = get_weights(network)
    check_state_dict(weights, parameters)
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])


def check_state_dict(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise ValueError for the first missing or wrongly shaped tensor, or else for the first unexpected one."""
    for name, tensor in expected.items():
        if name not in actual:
            raise ValueError(f"state dict mismatch: {name} is missing")
        actual_shape, expected_shape = tuple(actual[name].shape), tuple(tensor.shape)
        if actual_shape != expected_shape:
            raise ValueError(f"state dict mismatch: {name} has shape {actual_shape}, expected {expected_shape}")
    for name in actual:
        if name not in expected:
            raise ValueError(f"state dict mismatch: {name} is unexpected")
