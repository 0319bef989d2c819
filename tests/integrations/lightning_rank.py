"""One rank of test_frameworks.py: a whole run with each kind of loader, and then runs from its checkpoints."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from two_ranks import BATCH, EPOCHS, RANKS, as_rank, make_loader, samples, step_record

import feedline as fl

#: The steps that each has behind it.
CHECKPOINTS = {"step=2": 2, "step=4": 4, "step=7": 7, "step=8": 8, "epoch=0": 4, "epoch=1": 8}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.steps.append(
            step_record(self.current_epoch, batch["index"], batch["by_feedline"])
            | {"draws": batch.get("draw", torch.empty(0)).tolist()}
        )
        return self.layer(batch["x"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_draws(rows):
    return torch.utils.data.default_collate(rows) | {"draw": torch.rand(2)}


def loader_of(kind):
    if kind != "drawing":
        return make_loader(kind)
    torch.manual_seed(torch.distributed.get_rank())
    return fl.torch.DataLoader(samples(), BATCH, shuffle=True, num_workers=1, collate_fn=with_draws)


def fit(kind, checkpoint=None):
    savers = [
        ModelCheckpoint(kind, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(f"{kind}-ends", "{epoch}", save_top_k=-1),
    ]
    if checkpoint:
        savers, checkpoint = [], f"{kind}{'-ends' * checkpoint.startswith('epoch')}/{checkpoint}.ckpt"
    model = Model()
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=savers,
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    ).fit(model, loader_of(kind), ckpt_path=checkpoint)
    return {"steps": model.steps, "weight": model.layer.weight.item()}


def train():
    return {
        kind: {
            "whole": fit(kind),
            "resumed": {name: [done, fit(kind, name)] for name, done in CHECKPOINTS.items()},
        }
        for kind in ("loader", "tensors", "drawing")
    }


if __name__ == "__main__":
    as_rank(train)
