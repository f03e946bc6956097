"""The scripts that have a loop of their own, in plain PyTorch or with Accelerate."""

import itertools
import json

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.loops import data
from tests.loops.model import optimizer_for
from tests.loops.starts import Killed


class Loop:
    """The loop that both front ends share. Each gives it `adopt`, `train_on`, `resume` and `save`."""

    def __init__(self, start, rank, trace, model):
        self.start, self.script, self.rank, self.trace, self.bare_model = start, start.script, rank, trace, model
        self.loader = self.takes_epoch = None
        self.held_out = DataLoader(data.held_out(), batch_size=2, collate_fn=data.collator(self.script))
        self.epoch = self.batches_in_epoch = 0

    def run(self):
        script, trace = self.script, self.trace
        if script.made == "once":
            self.make_loader()
        if self.start.saver:
            trace.step, self.epoch = self.resume()
        if script.made == "late":
            self.make_loader()
        for _ in itertools.count() if script.max_steps else range(self.epoch, script.epochs):
            if script.made == "each epoch":
                self.make_loader()
            if self.takes_epoch is not None:
                self.takes_epoch.set_epoch(self.epoch)
            self.train_one_epoch()
            if trace.step == script.max_steps:
                return
            if script.evaluation in ("each epoch", "on the training loader"):
                self.evaluate(self.held_out if script.evaluation == "each epoch" else self.loader)
            self.epoch, self.batches_in_epoch = self.epoch + 1, 0
            if script.save == "after the epoch":
                self.save_if_due(self.epoch)

    def train_one_epoch(self):
        script, trace = self.script, self.trace
        trace.passes += 1
        for batch in self.batches():
            if script.save == "before the step" and not self.is_accumulating():
                self.save_if_due(trace.step)
            self.train_on(batch)
            self.batches_in_epoch += 1
            if self.is_accumulating():
                continue
            trace.step += 1
            if script.evaluation == "every 3 steps" and trace.step % 3 == 0:
                self.evaluate(self.held_out)
            if script.save == "after the step":
                self.save_if_due(trace.step)
            if trace.step == script.max_steps:
                return

    def make_loader(self):
        epoch = self.epoch if self.script.made == "each epoch" else 0
        loader, self.takes_epoch = data.loader(self.script, self.rank, self.start.ranks, epoch)
        self.loader = self.adopt(loader)

    def batches(self):
        return self.loader

    def evaluate(self, loader):
        self.bare_model.eval()
        with torch.no_grad():
            for batch in loader:
                self.bare_model(**batch)
        self.bare_model.train()

    def save_if_due(self, count):
        """A script that saves before the step comes to its last stop again, and saves there a second time."""
        if self.start.saver and count in self.script.stops:
            self.save()
            if count == self.start.stop:
                raise Killed


class PlainLoop(Loop):
    def __init__(self, start, rank, trace, model, cleanup):
        super().__init__(start, rank, trace, model)
        self.model = DistributedDataParallel(model) if start.ranks > 1 else model
        self.optimizer = optimizer_for(self.script, model)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.cleanup, self.micro_steps = cleanup, 0

    def adopt(self, loader):
        self.state["data"] = loader
        return loader

    def train_on(self, batch):
        (self.model(**batch)["loss"] / self.script.accumulation).backward()
        self.micro_steps += 1
        if not self.is_accumulating():
            self.optimizer.step()
            self.optimizer.zero_grad()

    def is_accumulating(self):
        return self.micro_steps % self.script.accumulation != 0

    def resume(self):
        self.checkpointer = self.cleanup.enter_context(dts.Checkpointer(self.start.folder, self.state))
        position = self.checkpointer.resume()
        return position.step, position.epoch

    def save(self):
        self.checkpointer.save(self.trace.step)


class AccelerateLoop(Loop):
    def __init__(self, start, rank, trace, model, cleanup):
        super().__init__(start, rank, trace, model)
        script = self.script
        loaders = DataLoaderConfiguration(
            dispatch_batches=False if script.no_dispatch else None, use_stateful_dataloader=script.stateful
        )
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=script.accumulation, dataloader_config=loaders
        )
        if start.saver == "ours":
            self.handle = cleanup.enter_context(dts.register(self.accelerator, folder=start.folder))
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer_for(script, model))
        if script.evaluation in ("each epoch", "every 3 steps"):
            self.held_out = self.accelerator.prepare(self.held_out)

    def adopt(self, loader):
        loader = self.accelerator.prepare(loader)
        if self.script.made == "each epoch":
            loader.set_epoch(self.epoch)
        return loader

    def train_on(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(**batch)["loss"])
            self.optimizer.step()
            self.optimizer.zero_grad()

    def is_accumulating(self):
        return bool(self.trace.batches) and not self.accelerator.sync_gradients

    def resume(self):
        position = self.handle.resume()
        return position.step, position.epoch

    def save(self):
        self.accelerator.save_state()


class Stock:
    """Accelerate's own recipe, for either loop: `load_state`, and `skip_first_batches` in the first epoch."""

    skip = None

    def resume(self):
        if self.start.number == 0:
            return 0, 0
        self.accelerator.load_state(self.start.folder)
        step, epoch, self.batches_in_epoch = json.loads((self.start.folder / "place.json").read_text())
        self.skip = self.batches_in_epoch
        return step, epoch

    def batches(self):
        skip, self.skip = self.skip, None
        if self.script.front_end == "accelerate" and self.script.evaluation != "on the training loader":
            self.loader.set_epoch(self.epoch)
        is_restored = self.script.front_end == "accelerate" and self.script.stateful and self.script.made == "once"
        return skip_first_batches(self.loader, skip) if skip and not is_restored else self.loader

    def save(self):
        self.accelerator.save_state(self.start.folder)
        if self.rank == 0:
            place = [self.trace.step, self.epoch, self.batches_in_epoch]
            (self.start.folder / "place.json").write_text(json.dumps(place))


class StockPlainLoop(Stock, PlainLoop):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.accelerator = Accelerator(cpu=True)
        self.accelerator.register_for_checkpointing(self.bare_model, self.optimizer)


class StockAccelerateLoop(Stock, AccelerateLoop):
    pass


def train(start, rank, trace, model, cleanup):
    if start.script.front_end == "accelerate":
        loop = StockAccelerateLoop if start.saver == "stock" else AccelerateLoop
    else:
        loop = StockPlainLoop if start.saver == "stock" else PlainLoop
    loop(start, rank, trace, model, cleanup).run()
