"""Run in PyTorch's environment: `torch_export.py FOLDER BATCH,STEPS,INPUTS,UNITS ...`"""

import sys

import torch


class Tagger(torch.nn.Module):
    def __init__(self, inputs: int, units: int, last_step: bool) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(inputs, units, batch_first=True)
        self.head = torch.nn.Linear(units, 10)
        self.last_step = last_step

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, _ = self.lstm(x)
        return self.head(y[:, -1] if self.last_step else y)


for sizes in sys.argv[2:]:
    batch, steps, inputs, units = map(int, sizes.split(","))
    for kind in ("classifier", "tagger"):
        torch.manual_seed(0)
        model, x = (
            Tagger(inputs, units, kind == "classifier").eval(),
            torch.zeros(batch, steps, inputs),
        )
        path = f"{sys.argv[1]}/{kind}_{sizes.replace(',', '_')}.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=False)
