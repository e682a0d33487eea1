"""Seeded nestings of modules, wrappers, Statefuls and optimizers, with PyTorch's view of them."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

WRAPPER_NAMES = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def bare(name):
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


class Holder:
    """Hands out its own tensors, and adopts what it is given."""

    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return dict(self.tensors)

    def load_state_dict(self, state):
        self.tensors = dict(state)


class Copier(Holder):
    """Hands out copies, and like many such classes takes only the keys that it knows."""

    def state_dict(self):
        return {key: tensor.clone() for key, tensor in self.tensors.items()}

    def load_state_dict(self, state):
        for key in self.tensors.keys() & state.keys():
            self.tensors[key].copy_(state[key])


class Delegator:
    """Holds other objects, and passes their states on as a training script's own class does."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {key: dict(part.state_dict()) for key, part in self.parts.items()}

    def load_state_dict(self, state):
        for key, part in self.parts.items():
            lenient = {"strict": False} if isinstance(part, nn.Module) else {}
            part.load_state_dict(state.get(key, {}), **lenient)


class Exposer:
    """Hands out the live objects that it holds."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return dict(self.parts)

    def load_state_dict(self, state):
        self.parts.update(state)


@dataclass
class Built:
    state: dict = field(default_factory=dict)
    # By name, without wrappers: how to get the tensor that the state has there now.
    tensors: dict = field(default_factory=dict)
    # By an optimizer's name: it, and its parameters by their names in its model.
    optimizers: dict = field(default_factory=dict)
    has_own_code: bool = False


class Builder:
    """The same `seed` gives the same names and shapes. `variant` picks values, wrappers, the order
    in which layers are declared, and whether an optimizer has taken a step."""

    def __init__(self, seed, variant, is_source):
        self.form, self.variant = random.Random(seed), random.Random(f"{seed} {variant}")
        self.is_source = is_source
        torch.manual_seed(self.variant.getrandbits(32))
        self.built = Built()
        self.built.state = self.children("", 0, self.anything)

    def children(self, name, depth, make):
        keys = self.form.sample("abcde", self.form.randint(1, 3))
        return {key: make(f"{name}.{key}".lstrip("."), depth + 1) for key in keys}

    def anything(self, name, depth):
        kinds = [self.tensor, self.model, self.holder, self.training]
        if depth < 3:
            kinds += [self.dictionary, self.sequence, self.delegator, self.exposer]
        return self.form.choice(kinds)(name, depth)

    def stateful(self, name, depth):
        kinds = [self.model, self.holder, *([self.delegator] if depth < 3 else [])]
        return self.form.choice(kinds)(name, depth)

    def tensor(self, name, _):
        tensor = torch.randn(self.form.choice([(2,), (2, 2), (3, 2)]))
        self.built.tensors[name] = lambda: tensor
        return tensor.numpy() if self.variant.random() < 0.2 and not self.is_source else tensor

    def dictionary(self, name, depth):
        return self.children(name, depth, self.anything)

    def sequence(self, name, depth):
        return [self.tensor(f"{name}.0", depth), self.anything(f"{name}.1", depth + 1)]

    def holder(self, name, depth):
        holder = self.form.choice([Holder, Copier])(
            self.children(name, depth, lambda *_: torch.randn(2))
        )
        for key in holder.tensors:
            self.built.tensors[f"{name}.{key}"] = lambda key=key: holder.tensors.get(key)
        return holder

    def delegator(self, name, depth):
        return Delegator(self.children(name, depth, self.stateful))

    def exposer(self, name, depth):
        return Exposer(self.children(name, depth, self.stateful))

    def model(self, name, _):
        keys = self.form.sample(["p", "q", "r"], self.form.randint(1, 3))
        layers = {key: self.form.choice([nn.Linear, self.norm])(2, 2) for key in keys}
        for key, layer in layers.items():
            for member in layer.state_dict():
                self.built.tensors[f"{name}.{key}.{member}"] = lambda layer=layer, member=member: (
                    getattr(layer, member)
                )
            if self.variant.random() < 0.05:
                self.built.has_own_code = True
                layer.register_load_state_dict_post_hook(lambda m, _: setattr(m, "w", m.weight * 2))
        if self.variant.random() < 0.3:
            self.variant.shuffle(keys)
        inner = [checkpoint_wrapper, *[lambda layer: layer] * 5]
        model = nn.ModuleDict({key: self.variant.choice(inner)(layers[key]) for key in keys})
        for wrap in (nn.DataParallel, torch.compile):
            model = wrap(model) if self.variant.random() < 0.2 else model
        return model

    @staticmethod
    def norm(size, _):
        layer = nn.BatchNorm1d(size)
        for tensor in layer.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) * 1e6)
        return layer

    def training(self, name, depth):
        model = self.model(f"{name}.model", depth)
        kind = self.form.choice([torch.optim.Adam, torch.optim.RMSprop])
        optimizer = kind(model.parameters())
        if self.is_source or self.variant.random() < 0.5:
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        named = {bare(key): parameter for key, parameter in model.named_parameters()}
        self.built.optimizers[f"{name}.optimizer"] = optimizer, named
        parts = {"model": model, "optimizer": optimizer}
        parts = dict(self.variant.sample(list(parts.items()), 2))
        return Exposer(parts) if self.variant.random() < 0.3 else parts


def plain_tree(value, by_name):
    """What a training script would give torch.save. Optimizers go by position unless `by_name`."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [plain_tree(item, by_name) for item in value]
    if hasattr(value, "state_dict"):
        return plain_tree(value.state_dict(), by_name)
    if not isinstance(value, dict):
        return value
    tree = {key: plain_tree(item, by_name) for key, item in value.items()}
    if by_name and "optimizer" in value:
        names = [bare(key) for key, _ in value["model"].named_parameters()]
        saved = tree["optimizer"]
        saved["state"] = {names[position]: held for position, held in saved["state"].items()}
        saved["param_groups"][0]["params"] = names
    return tree


def leaves(tree, prefix=""):
    """Of each tensor: its name without wrappers, its container, and its key there."""
    for key, item in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(item, torch.Tensor):
            yield bare(f"{prefix}{key}"), tree, key
        elif isinstance(item, dict | list):
            yield from leaves(item, f"{prefix}{key}.")
