"""One rank of test_frameworks.py, with Hugging Face's Trainer and with Accelerate alone."""

import warnings

import torch
import transformers
from accelerate import Accelerator
from two_ranks import BATCH, EPOCHS, STEPS, as_rank, make_loader, samples, step_record

import feedline as fl

CUTS = (2, 4, 7, 8)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, x, index, by_feedline):
        self.seen.append((index, by_feedline))
        return {"loss": self.layer(x).square().mean()}

    def report(self, epochs):
        steps = [step_record(epoch, *seen) for epoch, seen in zip(epochs, self.seen, strict=True)]
        return {"steps": steps, "weight": self.layer.weight.item()}


class Trainer(fl.torch.TrainerMixin, transformers.Trainer):
    pass


def with_trainer(kind, cut=0):
    model, epochs = Model(), []

    class Noting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            epochs.append(int(state.epoch))

    settings = transformers.TrainingArguments(
        f"trainer-{kind}",
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        save_strategy="no" if cut else "steps",
        save_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    dataset = samples() if kind == "loader" else make_loader(kind)
    trainer = Trainer(model, settings, train_dataset=dataset, callbacks=[Noting()])
    trainer.train(f"trainer-{kind}/checkpoint-{cut}" if cut else None)
    torch.distributed.barrier()
    return model.report(epochs)


def with_accelerate(kind, cut=0):
    accelerator, plain, epochs = Accelerator(cpu=True), Model(), []
    model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.1))
    loader = fl.torch.prepare(accelerator, make_loader(kind))
    accelerator.register_for_checkpointing(loader)
    if cut:
        accelerator.load_state(f"accelerate-{kind}/{cut}")
    for epoch in range(cut // STEPS, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            epochs.append(epoch)
            if not cut:
                accelerator.save_state(f"accelerate-{kind}/{len(epochs)}")
    accelerator.wait_for_everyone()
    return plain.report(epochs)


def train():
    found = {
        f"{name} {kind}": {"whole": fit(kind), "resumed": {cut: [cut, fit(kind, cut)] for cut in CUTS}}
        for name, fit in [("trainer", with_trainer), ("accelerate", with_accelerate)]
        for kind in ("loader", "tensors")
    }
    with warnings.catch_warnings(record=True) as warned:
        Accelerator(cpu=True).prepare(make_loader("loader"))
    return found | {"warnings": [str(warning.message) for warning in warned]}


if __name__ == "__main__":
    as_rank(train)
