"""Every checkpoint of Lightning's resumes, also where it reads ahead from a loader that has no `len`."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch.tolist()))
        return self.layer(batch.float()[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, savers=(), checkpoint=None, **limits):
    model = Model()
    lightning.Trainer(
        accelerator="cpu",
        callbacks=list(savers),
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **limits,
    ).fit(model, loader(), ckpt_path=checkpoint)
    return model.steps


def filtered():
    return fl.Dataset.range(12).shuffle(seed=0).filter(lambda n: n % 3).batch(2)


def endless():
    return filtered().repeat()


@pytest.mark.parametrize(
    ("pipeline", "limits"),
    [
        (filtered, {"max_epochs": 3}),
        (filtered, {"max_epochs": 3, "limit_train_batches": 3}),
        (endless, {"max_steps": 7}),
        (endless, {"max_epochs": 3, "limit_train_batches": 3}),
    ],
    ids=["finite", "finite and limited", "endless", "endless and limited"],
)
def test_a_pipeline_resumes_at_the_next_batch(mode, tmp_path, pipeline, limits):
    whole = check_every_checkpoint(lambda: pipeline().to_torch(), tmp_path, limits)
    assert whole[0] == (0, pipeline().peek()[0].tolist())


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 1000 * index + int(torch.randint(1000, ()))


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Drawn()[index] for index in range(8))


@pytest.mark.parametrize("limits", [{}, {"limit_train_batches": 3}], ids=["whole", "limited"])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("dataset", [Drawn, Streamed])
def test_a_data_loader_resumes_with_the_same_draws(tmp_path, dataset, workers, limits):
    def loader():
        torch.manual_seed(0)
        return fl.torch.DataLoader(dataset(), 2, shuffle=dataset is Drawn, **workers)

    check_every_checkpoint(loader, tmp_path, limits | {"max_epochs": 3})


def check_every_checkpoint(loader, tmp_path, limits):
    savers = [
        ModelCheckpoint(tmp_path / "steps", "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(tmp_path / "ends", "{step}", save_top_k=-1),
    ]
    whole = fit(loader, savers, **limits)
    resumed, expected = {}, {}
    for path in sorted(tmp_path.glob("*/*.ckpt")):
        name = f"{path.parent.name}/{path.stem}"
        resumed[name] = fit(loader, checkpoint=path, **limits)
        expected[name] = whole[int(path.stem.removeprefix("step=")) :]
    assert len(expected) >= len(whole)
    assert resumed == expected
    return whole
