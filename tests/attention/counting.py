"""Counts what a piece of code launches, and the bytes that it leaves alive."""

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Count(TorchDispatchMode):
    """Views launch nothing, and are no operations. Bytes are those of `given` and of all that is made within it."""

    def __init__(self, *given):
        super().__init__()
        self.operations, self.peak_bytes, self._sizes = [], 0, {}
        self._note(given)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.operations.append(function)
        self._note(tree_leaves(result))
        return result

    def _note(self, values):
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        for storage in (x.untyped_storage() for x in values if isinstance(x, Tensor)):
            self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    @property
    def live_bytes(self):
        return sum(size for storage, size in self._sizes.items() if not storage.expired())
