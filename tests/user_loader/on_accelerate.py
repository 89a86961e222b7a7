"""Each function runs on every rank of a job, and compares a `Prefetcher` with Accelerate's own loader."""

import faulthandler
import multiprocessing
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lit_prefetch import Prefetcher
from tests.helpers import Drawing, Numbers, Stream, flat, our_threads, plain, seed_all
from tests.images.stand_ins import WithoutKernels, using


def stock(loader):
    return loader


def new_accelerator(**config):
    return Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=DataLoaderConfiguration(**config))


def train(wrap, loader, inputs=lambda batch: batch, **config):
    """Return all that a loop can see in two epochs."""
    seed_all(0)
    accelerator = new_accelerator(**config)
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
    model, optimizer, prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader())
    seen = []
    wrapped = wrap(prepared)
    for _ in range(2):
        for batch in map(inputs, wrapped):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.sin()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            state = repr(prepared.state_dict()) if prepared.use_stateful_dataloader else None
            seen.append([plain(batch), accelerator.sync_gradients, plain(accelerator.gather_for_metrics(batch)), state])
    assert isinstance(prepared, DataLoader)
    return seen, plain(dict(model.state_dict()))


LOADERS = {
    "plain": lambda: DataLoader(Numbers(77), 4, True),
    "drawing": lambda: DataLoader(Drawing(77), 4, True),
    "workers": lambda: DataLoader(Drawing(77), 4, True, num_workers=1),
    "stream": lambda: DataLoader(Stream(77), 4),
}
CONFIGS = [
    {},
    {"use_stateful_dataloader": True},
    {"use_seedable_sampler": True, "split_batches": True},
    {"dispatch_batches": True},
    {"dispatch_batches": False},
    {"dispatch_batches": True, "use_stateful_dataloader": True},
]


def batches_steps_metrics_and_states_equal_stock():
    for name, loader in LOADERS.items():
        for config in CONFIGS:
            assert train(Prefetcher, loader, **config) == train(stock, loader, **config), (name, config)


def the_metrics_get_each_sample_once_and_a_thread_reads():
    accelerator = new_accelerator(use_stateful_dataloader=False)
    gathered, threads = [], set()
    for batch in Prefetcher(accelerator.prepare(DataLoader(Numbers(77), 4, True)), timeout=60):
        gathered.append(accelerator.gather_for_metrics(batch))
        threads |= our_threads()
    assert sorted(flat(gathered)) == list(range(77))
    assert threads


def a_wrapper_in_between_keeps_the_flags_in_step():
    class Wrapper:
        def __init__(self, loader):
            self.batches = lambda: (batch for batch in loader)

        def __iter__(self):
            return self.batches()

    def wrap(prepared):
        return Prefetcher(Wrapper(prepared), timeout=60)

    assert train(wrap, LOADERS["plain"]) == train(stock, LOADERS["plain"])


def photos():
    steps = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return ImageFolder("photos", transforms.Compose(steps))


def the_cache_and_the_gpu_give_the_same_pixels():
    def run(wrap):
        return train(wrap, lambda: DataLoader(photos(), 2, True, num_workers=1), lambda batch: batch[0].mean((2, 3)))

    def keeping(**options):
        return lambda prepared: made.append(Prefetcher(prepared, **options)) or made[-1]

    made = []
    expected = run(stock)
    assert run(keeping(cache="10MB")) == expected
    assert made[-1]._prefetch_cache.table.lookups().hits >= 6
    with using(WithoutKernels()):
        assert run(keeping(decode="gpu")) == expected
    assert made[-1]._source.fusings[0].stats.gpu_images


def a_saved_state_goes_on_as_it_does_in_stock():
    def rest(wrap):
        accelerator = new_accelerator(use_stateful_dataloader=True)
        batches = iter(wrap(accelerator.prepare(DataLoader(Numbers(40), 4))))
        first = [next(batches), next(batches)]
        accelerator.save_state(f"state-{accelerator.process_index}")
        accelerator = new_accelerator(use_stateful_dataloader=True)
        loader = wrap(accelerator.prepare(DataLoader(Numbers(40), 4)))
        accelerator.load_state(f"state-{accelerator.process_index}")
        return flat(first), flat(loader), flat(loader)

    first, second, whole = rest(Prefetcher)
    assert (first, second, whole) == rest(stock)
    assert first + second == whole


def skipping_batches_keeps_the_order_in_either_order_of_the_calls():
    def second_epoch(skip):
        seed_all(0)
        prepared = new_accelerator(use_seedable_sampler=True).prepare(DataLoader(Numbers(40), 4, True))
        prepared.set_epoch(1)
        return flat(skip(prepared))

    expected = second_epoch(lambda prepared: skip_first_batches(prepared, 2))
    assert second_epoch(lambda prepared: skip_first_batches(Prefetcher(prepared), 2)) == expected
    assert second_epoch(lambda prepared: Prefetcher(skip_first_batches(prepared, 2))) == expected


def calls_that_would_give_other_data_are_refused():
    accelerator = new_accelerator()
    for prepare in (accelerator.prepare, accelerator.prepare_data_loader):
        with pytest.raises(TypeError, match=r"Prefetcher\(accelerator.prepare\(loader\)\)"):
            prepare(Prefetcher(DataLoader(Numbers(8))))
    prepared = accelerator.prepare(DataLoader(Numbers(8)))
    with pytest.raises(TypeError, match="device_transform"):
        accelerator.skip_first_batches(Prefetcher(prepared, device_transform=abs), 1)
    with pytest.raises(ValueError, match="save_state"):
        Prefetcher(prepared, resume=True)
    with pytest.raises(ValueError, match="leave out device"):
        Prefetcher(prepared, "meta")
    prefetcher = Prefetcher(prepared)
    assert accelerator.prepare(prefetcher) is prefetcher


def hugging_faces_trainer_trains_evaluates_and_resumes_as_in_stock():
    from transformers import Trainer, TrainingArguments

    class Ours(Trainer):
        def get_train_dataloader(self):
            return Prefetcher(super().get_train_dataloader(), cache="10MB")

        def get_eval_dataloader(self, eval_dataset=None):
            return Prefetcher(super().get_eval_dataloader(eval_dataset))

    class Model(torch.nn.Linear):
        def forward(self, pixels, labels):
            logits = super().forward(pixels.mean((2, 3)))
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def collate(samples):
        return dict(zip(("pixels", "labels"), torch.utils.data.default_collate(samples), strict=True))

    def run(kind, resume=None):
        seed_all(0)
        sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 5, "gradient_accumulation_steps": 4}
        options = {"use_cpu": True, "disable_tqdm": True, "remove_unused_columns": False, "dataloader_num_workers": 1}
        arguments = TrainingArguments(kind.__name__, num_train_epochs=3, save_steps=1, **sizes, **options)
        trainer = kind(Model(3, 2), arguments, collate, photos(), photos())
        trainer.compute_metrics = lambda result: {"logits": str(result.predictions.tolist())}
        trainer.train(resume and f"{kind.__name__}/checkpoint-{resume}")
        return plain(dict(trainer.model.state_dict())), trainer.evaluate()["eval_logits"]

    assert run(Ours) == run(Trainer)
    for step in (4, 5):
        assert run(Ours, step) == run(Trainer, step)


CHECKS = [
    batches_steps_metrics_and_states_equal_stock,
    the_metrics_get_each_sample_once_and_a_thread_reads,
    a_wrapper_in_between_keeps_the_flags_in_step,
    the_cache_and_the_gpu_give_the_same_pixels,
    a_saved_state_goes_on_as_it_does_in_stock,
    skipping_batches_keeps_the_order_in_either_order_of_the_calls,
    calls_that_would_give_other_data_are_refused,
    hugging_faces_trainer_trains_evaluates_and_resumes_as_in_stock,
]

if __name__ == "__main__":
    multiprocessing.set_start_method("fork", force=True)
    faulthandler.dump_traceback_later(150, exit=True)
    # A failed check ends the job. A rank that went on to the next one would wait for the others for ever.
    for check in CHECKS:
        check()
    Path(f"passed-{new_accelerator().process_index}").touch()
