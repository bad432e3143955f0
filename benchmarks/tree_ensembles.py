"""scikit-learn's tree ensembles beside ONNX Runtime, for one row and for 10,000.

pip install scikit-learn skl2onnx; python benchmarks/tree_ensembles.py
"""

import time

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn import datasets, ensemble

import tensorweld as tw

TRAINED, SCORED = 3_000, 10_000
MODELS = {
    "Random forest, 100 full trees, 3 classes": ensemble.RandomForestClassifier(),
    "Random forest, 50 full trees, regression": ensemble.RandomForestRegressor(50, max_features=5),
    "Random forest, 100 trees of depth 8": ensemble.RandomForestClassifier(max_depth=8),
    "Gradient boosting, 100 trees of depth 3": ensemble.GradientBoostingRegressor(max_features=4),
    "Histogram boosting, 100 trees of 31 leaves": ensemble.HistGradientBoostingRegressor(),
}


def seconds(session, feeds):
    """The best of five passes. Each feed has other rows, so that no branch is learnt by heart."""
    passes = []
    for _ in range(6):
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        passes.append((time.perf_counter() - start) / len(feeds))
    time.sleep(0.1)  # Its threads spin for a while.
    return min(passes[1:])


def main():
    x, classes = datasets.make_classification(
        TRAINED + SCORED, n_informative=12, n_classes=3, random_state=0
    )
    x, amounts = x.astype(np.float32), x[:, 0] * x[:, 1] + x[:, 2] + classes
    for name, model in MODELS.items():
        classifies = hasattr(model, "predict_proba")
        model.set_params(random_state=0).fit(
            x[:TRAINED], (classes if classifies else amounts)[:TRAINED]
        )
        data = to_onnx(model, x[:1], options={"zipmap": False} if classifies else None)
        sessions = [
            peer.InferenceSession(data.SerializeToString()) for peer in (onnxruntime, tw.onnx)
        ]
        cells = [name]
        for feeds in [{"X": row} for row in x[-500:, None]], [{"X": x[TRAINED:]}]:
            wanted, got = (session.run(None, feeds[0])[-1] for session in sessions)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
            theirs, ours = (seconds(session, feeds) for session in sessions)
            shown = f"{theirs * 1e3:.0f} ms" if theirs > 1e-3 else f"{theirs * 1e6:.0f} µs"
            cells += shown, f"{theirs / ours:.1f}x"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
