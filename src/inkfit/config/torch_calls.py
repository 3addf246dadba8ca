"""The torch class and the arguments that a named optimiser or schedule stands for.

Training constructs these calls, and the exported script prints them.
"""

from typing import Any, NamedTuple

from inkfit.config.schema import OptimizationConfig

_OPTIMIZER_CLASSES = {
    "sgd": "SGD",
    "nesterov": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
    "adadelta": "Adadelta",
    "adagrad": "Adagrad",
}


class TorchCall(NamedTuple):
    class_name: str
    arguments: dict[str, Any]  # the keyword arguments after the first positional one


def build_optimizer_call(config: OptimizationConfig) -> TorchCall:
    """The call in `torch.optim`, for any optimiser except muon and own."""
    arguments: dict[str, Any] = {"lr": config.lr}
    if config.momentum:
        arguments["momentum"] = config.momentum
    if config.weight_decay or config.optimiser == "adamw":  # AdamW's default is not 0
        arguments["weight_decay"] = config.weight_decay
    if config.optimiser == "nesterov":
        arguments["nesterov"] = True
    return TorchCall(_OPTIMIZER_CLASSES[config.optimiser], arguments)


def build_scheduler_call(
    config: OptimizationConfig, epochs: int, steps_per_epoch: int
) -> TorchCall | None:
    """The call in `torch.optim.lr_scheduler`, or None for constant, decay and own.

    one-cycle steps after each batch, and the others after each epoch. plateau is given the
    validation loss or, without a validation split, the epoch's training loss.
    """
    match config.schedule:
        case "cosine":
            return TorchCall("CosineAnnealingLR", {"T_max": epochs, "eta_min": config.min_lr})
        case "step":
            return TorchCall("StepLR", {"step_size": config.step_size, "gamma": config.gamma})
        case "exponential":
            return TorchCall("ExponentialLR", {"gamma": config.gamma})
        case "plateau":
            return TorchCall(
                "ReduceLROnPlateau",
                {
                    "factor": config.gamma,
                    "patience": config.plateau_epochs,
                    "min_lr": config.min_lr,
                },
            )
        case "one-cycle":
            arguments = {"max_lr": config.lr, "total_steps": epochs * steps_per_epoch}
            if config.optimiser in ("adadelta", "adagrad"):  # they have no momentum to cycle
                arguments["cycle_momentum"] = False
            return TorchCall("OneCycleLR", arguments)
    return None
