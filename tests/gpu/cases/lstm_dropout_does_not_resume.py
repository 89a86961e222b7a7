"""resume=True reaches the unbroken run's weights "dropout included", or warns. cuDNN keeps the state of an
LSTM's dropout itself.
"""

import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import PrefetchCallback
from tests.gpu.common import each
from tests.gpu.resuming import resumes


class Recurrent(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.lstm, self.drop = nn.LSTM(4, 8, 2, batch_first=True, dropout=inside), nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.lstm(x)[0][:, -1])


rows = TensorDataset(torch.randn(64, 5, 4), torch.arange(64) % 8)


def setup():
    return [PrefetchCallback(resume=True, report=False)], [DataLoader(rows, 8, True)]


def resumes_or_warns():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fault = resumes(lambda: Recurrent(0.3), setup)
    return not any("may differ" in str(warning.message) for warning in said) and fault


each({"control: nn.Dropout": lambda: resumes(lambda: Recurrent(0), setup), "nn.LSTM(dropout=0.3)": resumes_or_warns})
