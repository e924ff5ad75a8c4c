"""Pretend GPUs. Every tensor stays on the CPU, and carries a label to which CUDA's rules are applied."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
READS = (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__)


def place(tensor):
    return vars(tensor).get("place", CPU)


def placed(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.place = device
    return result


def as_device(wanted):
    device = torch.device(wanted)
    return torch.device("cuda:0") if device == torch.device("cuda") else device


class Pretend(TorchFunctionMode):
    """`transfers` counts copies between the CPU and a GPU, and `peak` is the most bytes that results held on a GPU."""

    transfers = 0
    held = 0
    peak = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        result = self._call(function, args, kwargs)
        if isinstance(result, Tensor) and place(result) != CPU and result._base is None:
            self._count(result.untyped_storage())
        return result

    def _count(self, storage):
        if not hasattr(storage, "is_counted"):
            storage.is_counted = True
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.held -= size

    def _call(self, function, args, kwargs):
        kwargs, name = dict(kwargs or {}), getattr(getattr(function, "__self__", None), "__name__", "")
        if name in ("device", "is_cpu") and function.__name__ == "__get__":
            return place(args[0]) if name == "device" else place(args[0]) == CPU
        if function in (Tensor.to, Tensor.cpu):
            return self._moved(function, *args, **kwargs)
        if function is torch.autograd.grad:
            slopes = function(*args, **kwargs)
            return tuple(placed(slope.view_as(slope), place(own)) for slope, own in zip(slopes, args[1], strict=True))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if function in (Tensor.__getitem__, Tensor.__setitem__) and place(args[0]) != CPU:
            indices = [
                each
                for each in (args[1] if isinstance(args[1], tuple) else args[1:2])
                if isinstance(each, list | range | Tensor)
            ]
            self.transfers += any(not isinstance(each, Tensor) or place(each) == CPU for each in indices)
            tensors = [each for each in tensors if place(each) != CPU]
        if function in (Tensor.copy_, Tensor.__setitem__) and len(tensors) == 2 and not isinstance(args[1], Tensor):
            tensors = tensors[:1]
        devices = {place(each) for each in tensors if each.dim() or place(each) != CPU}
        assert len(devices) < 2, f"{function} mixes {devices}"
        device = devices.pop() if devices else CPU
        assert device == CPU or function not in (Tensor.numpy, Tensor.__array__), "NumPy cannot read a GPU"
        self.transfers += function in READS and device != CPU
        if kwargs.get("device") is not None:
            device, kwargs["device"] = as_device(kwargs["device"]), CPU
            self.transfers += function in (torch.tensor, torch.as_tensor) and device != CPU
        result = function(*args, **kwargs)
        return result if device == CPU else placed(result, device)

    def _moved(self, function, tensor, *args, **kwargs):
        device, dtype = CPU if function is Tensor.cpu else place(tensor), tensor.dtype
        for each in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(each, Tensor):
                device, dtype = place(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                device = as_device(each)
        if device == place(tensor):
            return placed(tensor.to(dtype), device)
        self.transfers += CPU in (device, place(tensor))
        return placed(tensor.to(dtype).clone(), device)
