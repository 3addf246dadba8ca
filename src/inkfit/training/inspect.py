"""Inspecting a network: its layers, gradients, autograd graph, one step, and an LR range test."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from inkfit.inference.results import (
    AutogradGraph,
    Inspection,
    LayerStep,
    LearningRateSearch,
    TrainingStep,
)
from inkfit.inference.run import Run
from inkfit.training.devices import seed_training, select_device
from inkfit.training.inputs import Inputs
from inkfit.training.networks.custom import ModuleAdapter
from inkfit.training.plan import TrainingPlan
from inkfit.training.trainer import Trainer, create_trainer
from inkfit.training.weights import load_weights, read_weights

_GRADIENT_SAMPLE_COUNT = 500
_RANGE_TEST_STEPS = 100


def inspect_plan(
    plan: TrainingPlan, custom_module: nn.Module | None, run: Run | None
) -> Inspection:
    """Inspect the network, untrained or with the weights of `run`. `custom_module` is copied."""
    import torchinfo

    device, recipe, split = torch.device("cpu"), plan.recipe, plan.eval_split
    with seed_training(recipe.sampling.seed, device):
        trainer = create_trainer(plan, device, copy.deepcopy(custom_module), run is None)
        network, store = trainer.network, trainer.store
        if run is not None:
            load_weights(network.module, read_weights(run.folder), run.folder)
            store.refresh_features()
        module, example = network.full_model, store.get_image_inputs(split, slice(1))
        if isinstance(adapter := module, ModuleAdapter):  # show only the user's own layers
            adapter.uses_channels_last = False
            module, example = adapter.network, (adapter.create_example_input(example[0]),)
        indices = trainer.sampler.sample_epoch_indices(0)[: recipe.sampling.batch_size]
        inputs = store.get_eval_inputs(split, slice(_GRADIENT_SAMPLE_COUNT))
        labels = torch.as_tensor(split.labels[:_GRADIENT_SAMPLE_COUNT])
        loss = trainer.criterion(network.model.eval()(*inputs), labels)
        graph = _build_autograd_graph(loss, network.module)
        trainer.optimizer.zero_grad()
        loss.backward()
        gradients = network.measure_gradients()
        table = torchinfo.summary(module, input_data=example, verbose=0)
        return Inspection(
            name=recipe.name if run is None else run.name,
            table=str(table),
            parameters=table.total_params,
            graph=graph,
            gradients=gradients,
            step=_record_step(trainer, indices),
        )


def search_learning_rates(
    plan: TrainingPlan, custom_module: nn.Module | None, device_name: str | None
) -> LearningRateSearch:
    """Raise the learning rate at each step until the loss diverges (Smith's LR range test)."""
    device, recipe = select_device(device_name), plan.recipe
    rates, losses, moving_average = np.geomspace(1e-5, 10, _RANGE_TEST_STEPS), [], 0.0
    with seed_training(recipe.sampling.seed, device):
        trainer = create_trainer(plan, device, copy.deepcopy(custom_module), initialize=True)
        store, order = trainer.store, trainer.sampler.sample_epoch_indices(0).to(device)
        batch_size = min(recipe.sampling.batch_size, len(order))
        for step, lr in enumerate(rates, 1):
            positions = torch.arange(batch_size, device=device) + step * batch_size
            indices = order[positions % len(order)]
            inputs = store.get_train_inputs(indices, 1)
            _, loss = _run_step(trainer, inputs, store.labels[indices], lr)
            moving_average = 0.7 * moving_average + 0.3 * loss
            losses.append(moving_average / (1 - 0.7**step))
            if not losses[-1] < 3 * losses[0]:
                break
    # The rate with the lowest loss is close to diverging, so suggest a tenth of it.
    suggestion = float(f"{rates[np.nanargmin(losses)] / 10:.1g}")
    return LearningRateSearch(rates[: len(losses)].tolist(), losses, suggestion)


def _run_step(trainer: Trainer, inputs: Inputs, labels: Tensor, lr: float) -> tuple[Tensor, float]:
    """One step of `Trainer.train` at a fixed `lr`, outside any epoch. Returns logits and loss."""
    with trainer.autocast():
        logits = trainer.network.model(*inputs).float()
    loss = trainer.criterion(logits, labels)
    trainer.optimizer.zero_grad()
    loss.backward()
    trainer.optimizer.step(lr)
    return logits.detach(), loss.item()


def _record_step(trainer: Trainer, indices: Tensor) -> TrainingStep:
    lr, parameters = trainer.plan.recipe.learning.lr, trainer.network.parameters
    before = {name: parameter.detach().numpy().copy() for name, parameter in parameters.items()}
    inputs, labels = trainer.store.get_train_inputs(indices, 1), trainer.store.labels[indices]
    trainer.network.model.train()
    logits, loss = _run_step(trainer, inputs, labels, lr)
    layers = {
        name: LayerStep(before[name], parameter.grad.numpy(), parameter.detach().numpy())
        for name, parameter in parameters.items()
        if parameter.grad is not None
    }
    return TrainingStep(inputs[0].numpy(), labels.numpy(), logits.numpy(), loss, lr, layers)


def _build_autograd_graph(loss: Tensor, module: nn.Module) -> AutogradGraph:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    nodes, labels, edges = [loss.grad_fn], [], []
    for index, node in enumerate(nodes):  # breadth-first: the list grows during the iteration
        assert node is not None
        if (leaf := getattr(node, "variable", None)) is None:
            labels.append(node.name())
        else:
            labels.append(f"{names.get(id(leaf), 'input')}\n{tuple(leaf.shape)}")
        for source, _ in node.next_functions:
            if source is not None:
                if source not in nodes:
                    nodes.append(source)
                edges.append((nodes.index(source), index))
    return AutogradGraph(labels, edges)
