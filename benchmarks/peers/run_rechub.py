"""Train torch-rechub's DeepFM for an epoch and print its seconds and test loss: DATA.npz SETTINGS_JSON."""

import json
import os
import sys
import time

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch
from sklearn.metrics import log_loss
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer
from torch_rechub.utils.data import DataGenerator

data, settings = np.load(sys.argv[1]), json.loads(sys.argv[2])
torch.manual_seed(0)
features = [SparseFeature(f"C{i}", int(size), settings["n_factors"]) for i, size in enumerate(data["sizes"])]
train, test = (
    {feature.name: column.copy() for feature, column in zip(features, data[part].T, strict=True)}
    for part in ("train", "test")
)
batches, test_batches, _ = DataGenerator(train, data["train_labels"]).generate_dataloader(
    test, data["test_labels"], test, data["test_labels"], batch_size=settings["batch_size"]
)
model = DeepFM(features, features, {"dims": settings["hidden_units"], "dropout": settings["dropout"]})
trainer = CTRTrainer(model)
start = time.perf_counter()
trainer.train_one_epoch(batches)
seconds = time.perf_counter() - start
print(json.dumps([seconds, log_loss(data["test_labels"], trainer.predict(model, test_batches))]))
