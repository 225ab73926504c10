from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    """Notes each call of a moefuse operator, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return [operator.overloadpacket.__name__ for operator, _ in self.calls]

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "moefuse":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(keywords or {}))
