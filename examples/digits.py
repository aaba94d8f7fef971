"""Three worked examples, then softmax regression on handwritten digits: by hand, and ready-made."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import natloss as nl
from natloss.sklearn import SoftmaxClassifier

Floats = NDArray[np.float32]


def show_worked_examples() -> None:
    print(f"A fair coin has an entropy of {nl.entropy([0.5, 0.5], base=2):.3f} bit.")

    q = [0.1, 0.3, 0.6]
    print(f"[1, 0, 0] against {q} costs {nl.cross_entropy([1, 0, 0], q):.6f} nats, or -ln 0.1.")

    p = [0.5, 0.25, 0.25]
    cross_entropy, entropy, kl = nl.decompose(p, q)
    print(f"{p} against it: H(p, q) = H(p) + KL is {cross_entropy:.6f} = {entropy:.6f} + {kl:.6f}.")


def train(
    features: Floats,
    labels: NDArray[np.int64],
    *,
    classes: int,
    epochs: int = 40,
    batch_size: int = 32,
    learning_rate: float = 0.5,
) -> tuple[Floats, Floats]:
    rng = np.random.default_rng(0)
    weight = np.zeros((classes, features.shape[1]), np.float32)
    bias = np.zeros(classes, np.float32)
    for epoch in range(1, epochs + 1):
        order, total = rng.permutation(len(labels)), 0.0
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            logits = nl.Logits(features[batch] @ weight.T + bias)
            loss, gradient = nl.cross_entropy_and_grad(labels[batch], logits, reduction="mean")
            # The gradient is by the logits. The chain rule carries it to the parameters.
            weight -= learning_rate * gradient.T @ features[batch]
            bias -= learning_rate * gradient.sum(axis=0)
            total += loss * len(batch)
        if epoch == 1 or epoch % 10 == 0:
            print(f"  epoch {epoch:2}: training loss {total / len(labels):.4f}")
    return weight, bias


def show_test_result(labels: NDArray[np.int64], logits: Floats) -> None:
    summary = nl.summarize(labels, nl.Logits(logits))
    loss, accuracy = -summary.log_prob.mean(), (summary.top_class == labels).mean()
    print(f"  on {len(labels)} held-out digits: loss {loss:.4f} nats, accuracy {accuracy:.1%}")


def main() -> None:
    show_worked_examples()

    pixels, digits = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (pixels / 16).astype(np.float32), digits, stratify=digits, random_state=0
    )
    print(f"\nSoftmax regression on {len(train_y)} handwritten digits, by a plain SGD loop:")
    weight, bias = train(train_x, train_y, classes=10)
    show_test_result(test_y, test_x @ weight.T + bias)

    print("\nThe same by SoftmaxClassifier, with a light penalty:")
    model = SoftmaxClassifier(C=10).fit(train_x, train_y)
    print(f"  {model.n_iter_[0]} iterations of L-BFGS: objective {model.loss_curve_[-1]:.4f}")
    show_test_result(test_y, model.decision_function(test_x))


if __name__ == "__main__":
    main()
