"""Train fixtures/gestures.onnx, a small LSTM classifier, and write its data beside it.

The data is synthetic: a three-axis accelerometer traces one of six figures, at a random speed,
size, phase and tilt, with noise. Needs `torch` and `onnx`.

    python scripts/train_fixture.py
"""

from pathlib import Path

import numpy as np
import torch

FIXTURES = Path(__file__).parent.parent / "fixtures"
STEPS, AXES, UNITS = 24, 3, 24

# Each figure gives the three axes, as a function of the phase.
FIGURES = {
    "clockwise": lambda p: (np.sin(p), np.cos(p), 0 * p),
    "anticlockwise": lambda p: (np.sin(p), -np.cos(p), 0 * p),
    "eight": lambda p: (np.sin(p), np.sin(2 * p), 0 * p),
    "shake": lambda p: (np.sin(2 * p), 0.3 * np.sin(p), 0 * p),
    "tap": lambda p: (0 * p, 0 * p, 2 * np.sin(p) ** 5),
    "wave": lambda p: (np.sin(p), 0 * p, 0.6 * np.cos(2 * p)),
}


def gestures(count, rng):
    """Sequences [count, STEPS, AXES] and their classes. float16 keeps the files small."""
    labels = np.arange(count) % len(FIGURES)
    figures = list(FIGURES.values())
    sequences = []
    for label in labels:
        phase = np.linspace(0, 2 * np.pi, STEPS) * rng.uniform(1, 2) + rng.uniform(0, 2 * np.pi)
        tilt = np.eye(AXES) + rng.normal(0, 0.15, (AXES, AXES))
        trace = np.stack(figures[label](phase), 1) @ tilt * rng.uniform(0.6, 1.4)
        sequences.append(trace + rng.normal(0, 0.2, AXES) + rng.normal(0, 0.35, trace.shape))
    return np.array(sequences, np.float16), labels.astype(np.int8)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(AXES, UNITS, batch_first=True)
        self.head = torch.nn.Linear(UNITS, len(FIGURES))

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def tensors(sequences, labels):
    return torch.from_numpy(sequences).float(), torch.from_numpy(labels).long()


def train(x, labels, updates=1500):
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=updates)
    for _ in range(updates):
        batch = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model.eval()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    training, test = gestures(12000, rng), gestures(900, rng)
    model = train(*tensors(*training))
    x, labels = tensors(*test)
    print(f"accuracy on the test set: {(model(x).argmax(1) == labels).float().mean():.2%}")

    np.savez_compressed(FIXTURES / "gestures_calibration.npz", x=training[0][:120])
    np.savez_compressed(FIXTURES / "gestures_test.npz", x=test[0], label=test[1])
    names = {"input_names": ["x"], "output_names": ["logits"]}
    torch.onnx.export(model, (x[:1],), FIXTURES / "gestures.onnx", dynamo=False, **names)


if __name__ == "__main__":
    main()
