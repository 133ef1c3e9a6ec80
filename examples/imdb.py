"""The sentiment of IMDb reviews, from an embedding and an LSTM in walkfold's training loop.

    python examples/imdb.py imdb.parquet

The data is the Large Movie Review Dataset (Maas et al., ACL 2011), from
https://ai.stanford.edu/~amaas/data/sentiment/. Give its unpacked aclImdb folder, or a Parquet file
with the columns `text`, `label` (0 or 1) and `split` ("train" or "test").
"""

from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import typer

from walkfold.models import Task
from walkfold.models.networks.modules import Recurrent
from walkfold.models.networks.training import Examples, Schedule, predict, train_network
from walkfold.report import learning_curves

VOCABULARY = 10_000
PADDING, UNKNOWN = 0, 1
VALIDATION_SHARE = 0.1


def read_reviews(path: Path) -> pl.DataFrame:
    if path.is_file():
        return pl.read_parquet(path)
    return pl.DataFrame(
        {"text": file.read_text("utf-8"), "label": label, "split": split}
        for split in ("train", "test")
        for label, folder in enumerate(("neg", "pos"))
        for file in sorted((path / split / folder).glob("*.txt"))
    )


def tokenize_reviews(reviews: pl.DataFrame) -> pl.Series:
    text = reviews["text"].str.to_lowercase().str.replace_all("<br />", " ")
    return text.str.extract_all(r"[\w']+|[!?]")


def encode_reviews(reviews: pl.DataFrame, codes: dict[str, int], length: int) -> Examples:
    """The last words of each review as numbers, padded on the left."""
    tokens = np.full((len(reviews), length), PADDING, np.int16)
    for row, review in zip(tokens, tokenize_reviews(reviews).list.tail(length), strict=True):
        row[length - len(review) :] = [codes.get(word, UNKNOWN) for word in review.to_list()]
    return Examples(tokens, reviews["label"].to_numpy().copy())


def show_epoch(curves: dict[str, list[float]]) -> None:
    print(*(f"{name} {values[-1]:.4f}" for name, values in curves.items()), sep="  ", flush=True)


def main(
    data: Path, epochs: int = 10, length: int = 400, seed: int = 0, out: Path = Path("plots")
) -> float:
    reviews = read_reviews(data).sample(fraction=1, shuffle=True, seed=seed)
    known, unseen = reviews.filter(split="train"), reviews.filter(split="test")
    held_out = int(VALIDATION_SHARE * len(known))
    counts = Counter(
        word for review in tokenize_reviews(known[held_out:]) for word in review.to_list()
    )
    commonest = counts.most_common(VOCABULARY)
    codes = {word: code for code, (word, _) in enumerate(commonest, UNKNOWN + 1)}
    train, valid, test = (
        encode_reviews(part, codes, length) for part in (known[held_out:], known[:held_out], unseen)
    )

    network, curves = train_network(
        lambda: Recurrent("lstm", inputs=32, units=32, outputs=2, vocabulary=len(codes) + 2),
        train,
        valid,
        Task("log", classes=2),
        Schedule(epochs, patience=2, batch_size=128, optimizer="rmsprop"),
        seed,
        on_epoch=show_epoch,
    )
    out.mkdir(parents=True, exist_ok=True)
    learning_curves(curves).savefig(out / "imdb.png")
    accuracy = float(np.mean(predict(network, test.inputs).argmax(axis=1) == test.target))
    print(f"Test accuracy: {accuracy:.2%}")
    return accuracy


if __name__ == "__main__":
    typer.run(main)
