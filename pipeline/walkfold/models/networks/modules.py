"""The networks as torch modules. Each maps [rows, steps, inputs], oldest first, to outputs."""

import numpy as np
import torch
from torch import nn

CELLS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


class Recurrent(nn.Module):
    """With a `vocabulary`, takes tokens [rows, steps] and embeds each in `inputs` dimensions."""

    def __init__(
        self,
        cell: str,
        inputs: int,
        units: int,
        outputs: int,
        layers: int = 1,
        dropout: float = 0.0,
        vocabulary: int = 0,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, inputs) if vocabulary else None
        layer_dropout = dropout if layers > 1 else 0.0
        self.cells = CELLS[cell](inputs, units, layers, batch_first=True, dropout=layer_dropout)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(units, outputs)
        if self.embedding:
            nn.init.uniform_(self.embedding.weight, -0.05, 0.05)
        if cell != "rnn":
            self._init_forget_bias(units)

    def _init_forget_bias(self, units: int) -> None:
        """Set the forget gate's bias to 1. It is the second gate in both LSTM and GRU."""
        for _, _, input_bias, _ in self.cells.all_weights:
            nn.init.ones_(input_bias[units : 2 * units])

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        states, _ = self.cells(self.embedding(batch) if self.embedding else batch)
        return self.head(self.dropout(states[:, -1]))

    def layer_weights(self) -> list[list[np.ndarray]]:
        return [_to_arrays(*layer) for layer in (*self.cells.all_weights, self.head.parameters())]


class Perceptron(nn.Module):
    """`inputs` is the flattened size: steps times features."""

    def __init__(
        self, inputs: int, units: int, outputs: int, layers: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(units if i else inputs, units) for i in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(units, outputs)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        values = batch.flatten(1)
        for layer in self.hidden:
            values = self.dropout(layer(values).relu())
        return self.head(values)

    def layer_weights(self) -> list[list[np.ndarray]]:
        return [_to_arrays(*layer.parameters()) for layer in (*self.hidden, self.head)]


def _to_arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [tensor.detach().cpu().numpy().T.copy() for tensor in tensors]
